-- Reads a whole hash, unless that is sure not to fit in the reply.
-- KEYS:   the hash
-- ARGV:   the allowance in bytes
-- Result: field, value, field, value...; or OVERSIZE

local key, allowance = KEYS[1], tonumber(ARGV[1])
local fields = redis.call('HLEN', key)
if fields == 0 then return {} end
local framing = fields * 2 * ITEM_OVERHEAD

-- No more than the bytes of its fields and values, found without reading any value.
local function least_bytes()
  local memory = redis.pcall('MEMORY', 'USAGE', key, 'SAMPLES', '0')
  -- Redis spends less than this on a field's pointers, and at most doubles a string.
  if type(memory) == 'number' then return math.max(math.floor((memory - 128 * fields - 4096) / 2), 0) end
  -- Some managed services have no MEMORY.
  local bytes = 0
  for _, field in ipairs(redis.call('HKEYS', key)) do
    bytes = bytes + #field + redis.call('HSTRLEN', key, field)
  end
  return bytes
end

local size = framing > allowance and framing or framing + least_bytes()
if size <= allowance then
  local items = redis.call('HGETALL', key)
  size = framing
  for i = 1, #items do size = size + #items[i] end
  if size <= allowance then return items end
end
return redis.error_reply('OVERSIZE ' .. size)
