-- Gives up a lease, if the caller still holds it, and may leave its failure in its place.
-- KEYS:   the hash of leases (see record.lua)
-- ARGV:   the lease's name; its token; then, for a failure, how long it stands in ms, its message,
--         and the ids of the tags whose indexes hold the lease for that long
-- Result: 1 if the lease held, else 0. If a failed lease has other tags, it changes nothing, and
--         returns their ids and the time

local now = now_ms()
local lease = own_lease(now)
if not lease then return 0 end

local failed = ARGV[3]
if failed then
  if lease.detail ~= ARGV[5] then return { lease.detail, now } end
  lease.token, lease.deadline, lease.detail = FAILED, now + ARGV[3], ARGV[4]
end
-- Out of memory, the next caller loads instead.
if not failed or write_record(name, lease, now) then redis.call('HDEL', leases, name) end
if lease.awaited then wake(leases, name .. '\255') end
return 1
