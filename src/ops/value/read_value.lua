-- Runs GET, GETEX or GETDEL only if the value fits in the reply.
-- KEYS:   the key
-- ARGV:   the command's name, its arguments after the key, the allowance in bytes
-- Result: the value, nil, or OVERSIZE

local size = redis.call('STRLEN', KEYS[1]) + ITEM_OVERHEAD
if size > tonumber(ARGV[#ARGV]) then return redis.error_reply('OVERSIZE ' .. size) end
return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2, #ARGV - 1))
