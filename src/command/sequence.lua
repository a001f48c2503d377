-- Runs commands in order, and stops after a read that does not fit its allowance.
-- KEYS:   the commands' keys, then any that it does not use
-- ARGV:   for each command, its allowance and the nested command; last, the allowance in bytes that
--         they all share. A command's own is a number of bytes, '=' for what the read before it
--         left over, or '' if it returns no stored data
-- Result: each command's reply or error, as far as it got

local function get(key, allowance)
  local length = redis.pcall('STRLEN', key)
  if type(length) == 'table' then return length end
  if length + ITEM_OVERHEAD > allowance then
    return redis.error_reply('OVERSIZE ' .. length + ITEM_OVERHEAD)
  end
  return redis.call('GET', key)
end

local replies, shared, own = {}, tonumber(ARGV[#ARGV]), 0
local key_at, arg_at = 1, 1
while arg_at < #ARGV do
  local allowance, name, keys, args, reply = ARGV[arg_at]
  name, keys, args, key_at, arg_at = unnest(key_at, arg_at + 1)
  if allowance == '' then
    reply = attempt(name, keys, args)
  else
    own = tonumber(allowance) or own
    args[#args + 1] = math.min(own, shared)
    if name == 'GET' then reply = get(keys[1], args[1]) else reply = attempt(name, keys, args) end
    local taken = size(reply)
    own, shared = own - taken, shared - taken
  end
  replies[#replies + 1] = reply
  if is_oversize(reply) then break end
end
return replies
