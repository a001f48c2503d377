-- Adds to counts that expire at the end of their windows. Mergeable.
-- KEYS:   a counter for each call
-- ARGV:   the amount, of which a negative one stops at zero; the window in ms; '1' if windows
--         start at multiples of their length on Redis's clock, rather than at the first increment
-- Result: for each call, the count or its error, and the ms left in the window

local amount, window, aligned = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1'
local call = redis.call
-- A key of another type fails its own call, and not those that came with it.
local attempt = #KEYS > 1 and redis.pcall or call

-- Gives a new count its TTL, and returns that.
local function open_window(key)
  if not aligned then
    call('PEXPIRE', key, ARGV[2])
    return window
  end
  local now = now_ms()
  local left = window - now % window
  call('PEXPIREAT', key, now + left)
  return left
end

local reply, ttl = {}, 0
for i, key in ipairs(KEYS) do
  -- Asked again after a window opens: Redis 7.0 deletes a key at once if its clock has moved past
  -- the new expiry, and the next increment would then make one that never expires.
  if key ~= KEYS[i - 1] or ttl <= 0 then ttl = call('PTTL', key) end
  -- Redis keeps a key through the millisecond in which its TTL reaches zero.
  if ttl == 0 then attempt('SET', key, '0') end

  local count, left = attempt('INCRBY', key, amount), ttl
  if type(count) == 'number' then
    if count < 0 and tonumber(amount) < 0 then count = call('DECRBY', key, count) end
    -- Lua's numbers are doubles, so a large count is read back as text.
    if count >= 2 ^ 53 or count <= -2 ^ 53 then count = call('GET', key) end
    if ttl <= 0 then left = open_window(key) end
  end
  reply[2 * i - 1], reply[2 * i] = count, left
end
return reply
