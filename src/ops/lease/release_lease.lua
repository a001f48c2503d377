-- Gives up a lease, if the caller still holds it.
-- KEYS:   the hash of leases (see get_or_lease.lua)
-- ARGV:   the lease's name, its token
-- Result: the number of leases removed

local lease = redis.call('HGET', KEYS[1], ARGV[1])
if not lease or lease:match('%S+') ~= ARGV[2] then return 0 end
return redis.call('HDEL', KEYS[1], ARGV[1])
