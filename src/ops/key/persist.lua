-- Removes a TTL. PERSIST alone answers the same for a missing key and for one with no TTL.
-- KEYS:   the key
-- Result: 1 if the key exists, else 0

redis.call('PERSIST', KEYS[1])
return redis.call('EXISTS', KEYS[1])
