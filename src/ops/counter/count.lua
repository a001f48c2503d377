-- Adds to counters, unless a bound stops it. Mergeable.
-- KEYS:   a counter for each call
-- ARGV:   the amount; the furthest count that it may start from, or ''; a TTL in ms for a counter
--         that has none, or ''; for each call, its hash of leases
-- Result: for each call, the new count; or 0 and the count that a bound kept; or its error

local amount, last_start, ttl = ARGV[1], ARGV[2], ARGV[3]
local try = redis.pcall

-- Compares integers of any length, where Lua's doubles would round them.
local function is_less(a, b)
  local negative = a:byte() == 45
  if negative ~= (b:byte() == 45) then return negative end
  if negative then a, b = b, a end
  return #a < #b or (#a == #b and a < b)
end

-- The reply for a counter that is to stay as it is. The server refuses one that is no integer.
local function refusal(key)
  local stored = try('GETRANGE', key, '0', '20')
  if type(stored) == 'table' then return stored end
  local count, past = stored == '' and '0' or stored, nil
  if amount:byte() == 45 then past = is_less(count, last_start) else past = is_less(last_start, count) end
  if not past then return false end
  return { 0, (stored == '' and redis.call('EXISTS', key) == 1) and stored or count }
end

local replies, changed = { false }, { nil }
for call, key in ipairs(KEYS) do
  local reply = last_start ~= '' and refusal(key) or try('INCRBY', key, amount)
  if type(reply) == 'number' then
    -- Lua's numbers are doubles, so a large count is read back as text.
    if reply >= 2 ^ 53 or reply <= -2 ^ 53 then reply = redis.call('GET', key) end
    if ttl ~= '' then redis.call('PEXPIRE', key, ttl, 'NX') end
    changed[#changed + 1] = ARGV[3 + call]
  end
  replies[call] = reply
end
end_leases(changed)
return #KEYS == 1 and replies[1] or replies
