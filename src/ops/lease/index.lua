-- Keeps a lease, or its entry, in the index of a tag.
-- KEYS:   the index
-- ARGV:   'enter', 'extend' or 'fill'; the lease's member; the ms to keep it for; then, to enter,
--         minus a generation for a new index, and to fill, the entry's member
-- Result: minus the generation; or nil if the index has lost the lease, which is never added back

local MOST_SWEPT = 1000
local index, step, lease, ttl = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3])
local now = now_ms()

if step == 'enter' then
  redis.call('ZADD', index, 'NX', ARGV[4], '')
elseif not redis.call('ZSCORE', index, lease) then
  return false
end
redis.call('ZADD', index, 'GT', digits(now + ttl), step == 'fill' and ARGV[4] or lease)
if step == 'fill' then redis.call('ZREM', index, lease) end

-- The generation has rank 0, and what has expired comes next.
local expired = redis.call('ZCOUNT', index, '(0', '(' .. digits(now))
if expired > 0 then redis.call('ZREMRANGEBYRANK', index, '1', digits(math.min(expired, MOST_SWEPT))) end

local generation = redis.call('ZSCORE', index, '')
if redis.call('PTTL', index) < ttl then redis.call('PEXPIRE', index, ARGV[3]) end
return generation
