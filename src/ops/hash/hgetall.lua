-- Reads a whole hash, giving up as soon as it is known not to fit in the reply.
-- KEYS:   the hash
-- ARGV:   the allowance in bytes
-- Result: field, value, field, value...; or OVERSIZE

local allowance = tonumber(ARGV[1])
local size = redis.call('HLEN', KEYS[1]) * 2 * ITEM_OVERHEAD
local items, count, cursor = {}, 0, '0'
while size <= allowance do
  -- A few at a time, because each value may be megabytes long.
  local page = redis.call('HSCAN', KEYS[1], cursor, 'COUNT', '4')
  for _, item in ipairs(page[2]) do
    size, count = size + #item, count + 1
    items[count] = item
  end
  cursor = page[1]
  if cursor == '0' and size <= allowance then return items end
end
return redis.error_reply('OVERSIZE ' .. size)
