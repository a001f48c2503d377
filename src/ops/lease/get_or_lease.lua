-- Reads an entry, and leases it if it is missing or due for a refresh and nobody is loading it.
-- KEYS:   the key, its hash of leases
-- ARGV:   the lease's name ('k', or 'f' and a field), a token, the lease's TTL in ms,
--         refresh_before in ms (0 for never), the allowance in bytes
-- Result: the value or nil, and the token or nil; or OVERSIZE
-- A lease is '<token> <deadline in ms> <SHA-1 of the value when it was granted, or ->'.

local key, leases, name, token = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local field = name ~= 'k' and name:sub(2)

local size = (field and redis.call('HSTRLEN', key, field) or redis.call('STRLEN', key)) + #token + 2 * ITEM_OVERHEAD
if size > tonumber(ARGV[5]) then return redis.error_reply('OVERSIZE ' .. size) end

local value
if field then value = redis.call('HGET', key, field) else value = redis.call('GET', key) end
if value then
  local left = ARGV[4] ~= '0' and redis.call('PTTL', key) or -1
  if left < 0 or left >= tonumber(ARGV[4]) then return { value, false } end
end

local now = now_ms()
local digest = value and redis.sha1hex(value) or '-'
local holder, deadline, granted_on = (redis.call('HGET', leases, name) or ''):match('(%S+) (%S+) (%S+)')
-- A lease on an entry that has since changed can never be filled, so nobody waits for it.
if holder and tonumber(deadline) > now and granted_on == digest then
  return { value, holder == token and token }
end

local lease_ttl = tonumber(ARGV[3])
local granted = redis.pcall('HSET', leases, name, string.format('%s %.0f %s', token, now + lease_ttl, digest))
-- Out of memory, a hit is still worth returning.
if type(granted) == 'table' then return value and { value, false } or granted end
if redis.call('PTTL', leases) < lease_ttl then redis.call('PEXPIRE', leases, lease_ttl) end

-- New leases keep the hash alive, so each also clears away some that were abandoned.
if field then
  local sample = redis.call('HRANDFIELD', leases, 2, 'WITHVALUES')
  for i = 1, #sample, 2 do
    if tonumber(sample[i + 1]:match(' (%S+) ')) <= now then redis.call('HDEL', leases, sample[i]) end
  end
end
return { value, token }
