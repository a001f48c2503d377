-- Removes a field only if it holds a given value.
-- KEYS:   the hash
-- ARGV:   the field, the expected value, the hash of leases
-- Result: the number of fields removed

local field, expected = ARGV[1], ARGV[2]
if redis.call('HSTRLEN', KEYS[1], field) ~= #expected or redis.call('HGET', KEYS[1], field) ~= expected then
  return 0
end
end_lease(ARGV[3], 'f' .. field)
return redis.call('HDEL', KEYS[1], field)
