-- Describes a key.
-- KEYS:   the key
-- Result: type, length and PTTL, or nil

local LENGTH = { string = 'STRLEN', hash = 'HLEN', zset = 'ZCARD', list = 'LLEN', set = 'SCARD', stream = 'XLEN' }

local kind = redis.call('TYPE', KEYS[1]).ok
if kind == 'none' then return false end
return { kind, LENGTH[kind] and redis.call(LENGTH[kind], KEYS[1]) or 0, redis.call('PTTL', KEYS[1]) }
