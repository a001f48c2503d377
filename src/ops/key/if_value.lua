-- Runs a command that changes a key, only if the key holds a given string.
-- KEYS:   the key
-- ARGV:   the expected value, the key's hash of leases, the command's name, its arguments after
--         the key
-- Result: 1 if it ran, else 0

if not holds_value(KEYS[1], ARGV[1]) then return 0 end
redis.call(ARGV[3], KEYS[1], unpack(ARGV, 4))
end_leases({ ARGV[2] })
return 1
