-- Reads a member's rank and score together. ZRANK's WITHSCORE needs Redis 7.2.
-- KEYS:   the sorted set
-- ARGV:   'ZRANK' or 'ZREVRANK', the member
-- Result: rank and score, or nil

local rank = redis.call(ARGV[1], KEYS[1], ARGV[2])
return rank and { rank, redis.call('ZSCORE', KEYS[1], ARGV[2]) }
