-- Writes fields, and ends the leases on them.
-- KEYS:   the hash
-- ARGV:   the TTL in ms or '', its hash of leases, then field, value, field, value...
-- Result: the number of new fields

local added = write_in_chunks('HSET', '', 3, ARGV[1])
if redis.pcall('EXISTS', ARGV[2]) == 1 then
  end_lease(ARGV[2], 'k')
  for i = 3, #ARGV, 2 do end_lease(ARGV[2], 'f' .. ARGV[i]) end
end
return added
