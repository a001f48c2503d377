-- Runs a command on a key only if the key holds a given string.
-- KEYS:   the key
-- ARGV:   the expected value; the hash of the leases that the command ends, or ''; the command's
--         name; its arguments after the key
-- Result: 1 if it ran, else 0

local expected = ARGV[1]
if redis.call('STRLEN', KEYS[1]) ~= #expected or redis.call('GET', KEYS[1]) ~= expected then
  return 0
end
redis.call(ARGV[3], KEYS[1], unpack(ARGV, 4))
if ARGV[2] ~= '' then end_leases({ ARGV[2] }) end
return 1
