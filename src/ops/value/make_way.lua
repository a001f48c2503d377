-- Removes a collection that SET is about to replace. SET would free it on the spot, which takes
-- Redis 100 ms for a million members; UNLINK does that in the background.
local function make_way(key)
  local kind = redis.call('TYPE', key).ok
  if kind == 'none' or kind == 'string' then return end
  -- This changes nothing, but fails where the SET would, as when Redis is out of memory.
  if redis.pcall('SETNX', key, '') == 0 then redis.pcall('UNLINK', key) end
end

