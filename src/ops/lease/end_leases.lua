-- Wakes the callers, on any replica, that wait for a helper key: all, or those of one `part` of it.
-- They also poll, so a Redis that refuses this only makes them slower.
local function wake(helper, part)
  redis.pcall('PUBLISH', helper:match('^[^:]*:') .. '\255w', helper .. '\255' .. part)
end

-- The scripts that change an entry end its leases with these. The hash of leases comes as an
-- argument and not as a key: a script that names a missing key beside another cannot run while
-- their slot migrates. Where the hash is out of reach, Fill still sees that the entry differs.

local function end_leases(hashes)
  if #hashes > 1 and redis.pcall('EXISTS', unpack(hashes)) == 0 then return end
  for _, leases in ipairs(hashes) do
    if redis.pcall('UNLINK', leases) == 1 then wake(leases, '') end
  end
end

local function end_lease(leases, name)
  if redis.pcall('HDEL', leases, name) == 1 then wake(leases, name .. '\255') end
end

