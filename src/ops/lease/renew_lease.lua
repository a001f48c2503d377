-- Extends a lease, and adds to its tags.
-- KEYS:   the hash of leases (see record.lua)
-- ARGV:   the lease's name; its token; its TTL in ms; the ids of the tags to add; the ids of the
--         tags that it is known to have; then the time, once the indexes of all those hold it
-- Result: 1 if the lease held, else 0. If the indexes are still to be written, it changes nothing,
--         and returns the ids of the lease's tags and the time

local now = now_ms()
local lease, added = own_lease(now), ARGV[4]
if not lease then return 0 end
if lease.detail ~= ARGV[5] or (added ~= '' and not ARGV[6]) then return { lease.detail, now } end

lease.deadline, lease.detail = now + ARGV[3], lease.detail .. added
return write_record(name, lease, now) or 1
