-- The textbook fixed window.
-- KEYS[1]: the counter. ARGV[1]: the window in milliseconds.
-- Returns the count, and the milliseconds that are left of the window.
local count = redis.call('INCR', KEYS[1])
if count == 1 then
  redis.call('PEXPIRE', KEYS[1], ARGV[1])
end
return { count, redis.call('PTTL', KEYS[1]) }
