-- Takes or renews places. Mergeable.
-- KEYS:   for each call, the places (see places.lua)
-- ARGV:   the limit; the TTL in ms; for each call, the holder, the fence to renew or '0', and a
--         random number for this attempt
-- Result: for each call, the fence, 0 for none, or an error; the places taken; and, with no
--         fence, the ms until a place runs out, else -1

local FENCE_KEPT_FOR, MOST_SWEPT = 60000, 8
local limit, ttl = tonumber(ARGV[1]), tonumber(ARGV[2])
local after_now, deadline, kept_for = '(' .. digits(now), digits(now + ttl), digits(ttl + FENCE_KEPT_FOR)

local function earliest(places, after)
  return tonumber(call('ZRANGEBYSCORE', places, after, '+inf', 'WITHSCORES', 'LIMIT', '0', '1')[2])
end

-- The places taken, and when the first runs out. It also clears away a few that have.
local function survey(places)
  local first = earliest(places, '(0')
  if first and first <= now then
    for _, member in ipairs(call('ZRANGEBYSCORE', places, '(0', digits(now), 'LIMIT', '0', MOST_SWEPT)) do
      vacate(places, member:sub(2))
    end
    first = earliest(places, after_now)
  end
  return first and call('ZCOUNT', places, after_now, '+inf') or 0, first or now
end

local function acquire(places, holder, renewing, attempt)
  local own_deadline, own_fence, won_by, last, wanted =
    unpack(call('ZMSCORE', places, 'h' .. holder, 'f' .. holder, 'a' .. holder, 'last', 'wanted'))
  local held, first = 0, now
  if last then held, first = survey(places) end

  local fence, written
  if own_deadline and tonumber(own_deadline) > now then
    fence = (renewing == '0' or tonumber(renewing) == -own_fence) and -own_fence
    won_by = tonumber(attempt) == -won_by and won_by or '0'
    written = fence and redis.pcall('ZADD', places, deadline, 'h' .. holder, won_by, 'a' .. holder)
  elseif renewing == '0' and held < limit then
    fence, held = math.max(1 - (last or 0), now_us), held + 1
    local stored = digits(-fence)
    written = redis.pcall('ZADD', places, deadline, 'h' .. holder, stored, 'f' .. holder,
      '-' .. attempt, 'a' .. holder, stored, 'last')
  end

  if not fence then
    if last and not wanted then redis.pcall('ZADD', places, '-1', 'wanted') end
    return 0, held, first - now
  end
  if type(written) == 'table' then return written, 0, 0 end
  if last then call('PEXPIRE', places, kept_for, 'GT') else call('PEXPIRE', places, kept_for) end
  return fence, held, -1
end

local reply = {}
for i, places in ipairs(KEYS) do
  reply[3 * i - 2], reply[3 * i - 1], reply[3 * i] = acquire(places, ARGV[3 * i], ARGV[3 * i + 1], ARGV[3 * i + 2])
end
return type(reply[1]) == 'table' and #KEYS == 1 and reply[1] or reply
