-- Reads a range of a sorted set, giving up as soon as it is known not to fit in the reply.
-- KEYS:   the sorted set
-- ARGV:   'ZRANGE' or 'ZREVRANGE'; then either 'rank', start, stop;
--         or 'score', min, max, the min and max of what comes before, offset, limit (-1 for none);
--         last, the allowance in bytes
-- Result: member, score, member, score...; or OVERSIZE

local key, allowance = KEYS[1], tonumber(ARGV[#ARGV])
local first, last
if ARGV[2] == 'rank' then
  local length = redis.call('ZCARD', key)
  first, last = tonumber(ARGV[3]), tonumber(ARGV[4])
  if first < 0 then first = math.max(first + length, 0) end
  if last < 0 then last = last + length end
  last = math.min(last, length - 1)
else
  -- Turned into ranks, so that each slice below is found without walking the ones before it.
  local before, limit = redis.call('ZCOUNT', key, ARGV[5], ARGV[6]), tonumber(ARGV[8])
  first, last = before + tonumber(ARGV[7]), before + redis.call('ZCOUNT', key, ARGV[3], ARGV[4]) - 1
  if limit >= 0 then last = math.min(last, first + limit - 1) end
end

local framing = math.max(last - first + 1, 0) * 2 * ITEM_OVERHEAD
local items, count, size, wanted = {}, 0, framing, 16
while first <= last and size <= allowance do
  local slice = redis.call(ARGV[1], key, digits(first), digits(math.min(first + wanted - 1, last)), 'WITHSCORES')
  for i = 1, #slice do
    size = size + #slice[i]
    items[count + i] = slice[i]
  end
  first, count = first + wanted, count + #slice
  -- About as many as would still fit, so that a refusal has read little more than its allowance.
  wanted = math.min(math.floor((allowance - size) / (size - framing) * count / 2) + 1, 256)
end
if size > allowance then return redis.error_reply('OVERSIZE ' .. size) end
return items
