-- Sets or clears the TTL of a key.
-- KEYS:   the key
-- ARGV:   the TTL in ms or ''; the key's hash of leases; then any string that the key must hold
-- Result: 1 if the key exists and meets the condition, else 0

local key, expected = KEYS[1], ARGV[3]
if expected and not holds_value(key, expected) or redis.call('EXISTS', key) == 0 then return 0 end
set_ttl(key, ARGV[2], ARGV[1])
return 1
