-- Raises the record of a group's active backend to a term, and renews it.
-- KEYS:   the record
-- ARGV:   the term, the retention in ms
-- Result: the term that it now holds

local held = redis.call('GET', KEYS[1])
if held and tonumber(held) > tonumber(ARGV[1]) then return held end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return ARGV[1]
