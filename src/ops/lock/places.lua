-- The places under a key are one sorted set, so that Redis evicts or moves them as a whole:
--   'h' .. holder  when its place runs out, in ms. All the other scores are negative
--   'f' .. holder  minus its fence
--   'a' .. holder  minus the attempt that won the place, or 0 once the holder has asked again
--   'last'         minus the latest fence
--   'wanted'       there if a caller was turned away since the last Release

local call = redis.call
local time = call('TIME')
local now_us = time[1] * 1e6 + time[2]
local now = math.floor(now_us / 1000)

local function vacate(places, holder, ...)
  return redis.pcall('ZREM', places, 'h' .. holder, 'f' .. holder, 'a' .. holder, ...)
end

