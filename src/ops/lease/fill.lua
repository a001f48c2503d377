-- Ends a lease, storing the loaded value if the lease is still good.
-- KEYS:   the key, its hash of leases (see get_or_lease.lua)
-- ARGV:   the lease's name, its token, the value, the TTL in ms or ''
-- Result: 1 if the value was stored, else 0

local key, leases, name, value, ttl = KEYS[1], KEYS[2], ARGV[1], ARGV[3], ARGV[4]
local field = name ~= 'k' and name:sub(2)

local holder, deadline, granted_on = (redis.call('HGET', leases, name) or ''):match('(%S+) (%S+) (%S+)')
if holder ~= ARGV[2] then return 0 end

-- An error here means that the key now holds another type, which is a change like any other.
local current
if field then current = redis.pcall('HGET', key, field) else current = redis.pcall('GET', key) end
local unchanged = type(current) ~= 'table' and granted_on == (current and redis.sha1hex(current) or '-')

local good = unchanged and tonumber(deadline) > now_ms()
if good and field then
  redis.call('HSET', key, field, value)
  if ttl ~= '' then redis.call('PEXPIRE', key, ttl, 'LT') end
elseif good and ttl ~= '' then
  redis.call('SET', key, value, 'PX', ttl)
elseif good then
  redis.call('SET', key, value)
end
redis.call('HDEL', leases, name)
return good and 1 or 0
