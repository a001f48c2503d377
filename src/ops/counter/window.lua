-- Adds to counts that expire at the end of their windows. Mergeable.
-- KEYS:   a counter for each call
-- ARGV:   the amount, of which a negative one stops at zero; the window in ms; '1' if windows
--         start at multiples of their length on Redis's clock, rather than at the first increment;
--         for each call, its hash of leases or ''
-- Result: for each call, the count or its error, and the ms left in the window

local amount, window = ARGV[1], tonumber(ARGV[2])
local call = redis.call
-- A key of another type fails its own call, and not those that came with it.
local attempt = #KEYS > 1 and redis.pcall or call

-- How long a window that opens now lasts, and the command that says so. The clock is read before
-- any write, so that a Redis that denies it leaves no count without a TTL.
local longest, expire, expiry = window, 'PEXPIRE', ARGV[2]
if ARGV[3] == '1' then
  local now = now_ms()
  longest = window - now % window
  expire, expiry = 'PEXPIREAT', digits(now + longest)
end

local reply, opened, ttl = {}, {}, 0
for i, key in ipairs(KEYS) do
  -- Asked again after a window opens: Redis 7.0 deletes a key at once if its clock has moved past
  -- the new expiry, and the next increment would then make one that never expires.
  if key ~= KEYS[i - 1] or ttl <= 0 or ttl > longest then ttl = call('PTTL', key) end
  -- Redis keeps a key through the millisecond in which its TTL reaches zero.
  if ttl == 0 then attempt('SET', key, '0') end

  local count, left = attempt('INCRBY', key, amount), ttl
  if type(count) == 'number' then
    if count < 0 and tonumber(amount) < 0 then count = call('DECRBY', key, digits(count)) end
    -- As text: Lua's doubles would round a large count, and to once.lua 0 is a denial.
    if count >= 2 ^ 53 or count <= 0 then count = call('GET', key) end
    -- No window has more time left than its length, whatever set its TTL or the clock.
    if ttl <= 0 or ttl > longest then
      call(expire, key, expiry)
      left = longest
      -- From here on the count only rises, which a Fill sees by itself.
      if ARGV[3 + i] ~= '' then opened[#opened + 1] = ARGV[3 + i] end
    end
  end
  reply[2 * i - 1], reply[2 * i] = count, left
end
end_leases(opened)
return reply
