-- Runs a command on a key only if the key holds a given string.
-- KEYS:   the key
-- ARGV:   the expected value, the command's name, its arguments after the key
-- Result: 1 if it ran, else 0

local expected = ARGV[1]
if redis.call('STRLEN', KEYS[1]) ~= #expected or redis.call('GET', KEYS[1]) ~= expected then
  return 0
end
redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3))
return 1
