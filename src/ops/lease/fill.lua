-- Ends a lease, storing the loaded value if the lease is still good.
-- KEYS:   the key, its hash of leases (see record.lua)
-- ARGV:   the lease's name; its token; the value; the TTL in ms or ''; the ids of the tags whose
--         indexes hold the entry; then, with tags, the time from which they do and their generations
-- Result: 1 if the value was stored, else 0. If the lease has other tags, it changes nothing, and
--         returns their ids and the time

local key, field = KEYS[1], name ~= 'k' and name:sub(2)
local value, ttl, tags = ARGV[3], tonumber(ARGV[4]), ARGV[5]

local now = now_ms()
local lease = own_lease(now)
if not lease then return 0 end
if lease.detail ~= tags then return { lease.detail, now } end

-- An error here means that the key now holds another type, which is a change like any other.
local current
if field then current = redis.pcall('HGET', key, field) else current = redis.pcall('GET', key) end
local good = type(current) ~= 'table' and is_unchanged(lease, current)

if good and field then
  redis.call('HSET', key, field, value)
  if ttl then redis.call('PEXPIRE', key, ARGV[4], 'LT') end
elseif good then
  -- Counted from before the indexes were written, so that the entry does not outlive them.
  local expiry = ttl and (ARGV[6] or now) + ttl
  if ttl then redis.call('SET', key, value, 'PXAT', digits(expiry)) else redis.call('SET', key, value) end
  local is_brief = ttl and ttl <= lease.margin
  if is_brief or tags ~= '' then
    write_record('e', { token = '-', deadline = expiry, digest = '-', margin = is_brief and 1 or 0, detail = ARGV[7] or '' }, now)
  else
    redis.call('HDEL', leases, 'e')
  end
end
redis.call('HDEL', leases, name)
if lease.awaited then wake(leases, name .. '\255') end
return good and 1 or 0
