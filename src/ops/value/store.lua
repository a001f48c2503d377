-- Stores values. Mergeable.
-- KEYS:   a key for each call
-- ARGV:   '1' to store only where the key is free; for each call, the value, the TTL in ms or '',
--         and the key's hash of leases
-- Result: for each call, 1 if it stored, nil if not, or its error

local only_if_free, try = ARGV[1] == '1', redis.pcall

local function set(key, value, ttl, ...)
  if ttl == '' then return try('SET', key, value, ...) end
  return try('SET', key, value, 'PX', ttl, ...)
end

local replies, changed = { false }, { nil }
for call, key in ipairs(KEYS) do
  local value, ttl, reply = ARGV[3 * call - 1], ARGV[3 * call], nil
  if only_if_free then
    reply = set(key, value, ttl, 'NX')
  else
    make_way(key)
    reply = set(key, value, ttl)
  end
  if reply and reply.ok then reply, changed[#changed + 1] = 1, ARGV[3 * call + 1] end
  replies[call] = reply
end
end_leases(changed)
if #KEYS == 1 then return replies[1] end
return replies
