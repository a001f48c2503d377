-- Reads a field only if it fits in the reply.
-- KEYS:   the hash
-- ARGV:   the field, the allowance in bytes
-- Result: the value, nil, or OVERSIZE

local size = redis.call('HSTRLEN', KEYS[1], ARGV[1]) + ITEM_OVERHEAD
if size > tonumber(ARGV[2]) then return redis.error_reply('OVERSIZE ' .. size) end
return redis.call('HGET', KEYS[1], ARGV[1])
