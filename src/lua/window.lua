-- Adds to a count that expires at the end of its window.
-- KEYS:   the counter
-- ARGV:   the amount, of which a negative one stops at zero; the window in ms; '1' if windows
--         start at multiples of their length on Redis's clock, rather than at the first increment
-- Result: the count, and the ms left in the window

local key = KEYS[1]
local left = redis.call('PTTL', key)
-- Redis keeps a key through the millisecond in which its TTL reaches zero.
if left == 0 then redis.call('DEL', key) end

local count = redis.call('INCRBY', key, ARGV[1])
if count < 0 and tonumber(ARGV[1]) < 0 then count = redis.call('DECRBY', key, count) end
-- Lua's numbers are doubles, so a large count is read back as text.
if count >= 2 ^ 53 or count <= -2 ^ 53 then count = redis.call('GET', key) end

if left <= 0 then
  left = tonumber(ARGV[2])
  if ARGV[3] == '1' then
    local time = redis.call('TIME')
    local now = time[1] * 1000 + math.floor(time[2] / 1000)
    left = left - now % left
    redis.call('PEXPIREAT', key, now + left)
  else
    redis.call('PEXPIRE', key, ARGV[2])
  end
end
return { count, left }
