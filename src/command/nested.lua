-- For the scripts that run a list of nested commands within an allowance.

-- Reads the nested command that starts at KEYS[key_at] and ARGV[arg_at].
-- Returns its name, keys and arguments, and where the next one starts.
local function unnest(key_at, arg_at)
  local keys, args = {}, {}
  for i = 1, tonumber(ARGV[arg_at + 1]) do keys[i] = KEYS[key_at + i - 1] end
  for i = 1, tonumber(ARGV[arg_at + 2]) do args[i] = ARGV[arg_at + 2 + i] end
  return ARGV[arg_at], keys, args, key_at + #keys, arg_at + 3 + #args
end

-- What the stored data in a reply takes of an allowance.
local function size(reply)
  if type(reply) == 'string' then return #reply + ITEM_OVERHEAD end
  local total = 0
  if type(reply) == 'table' then
    for i = 1, #reply do total = total + size(reply[i]) end
  end
  return total
end

local function is_oversize(reply)
  return type(reply) == 'table' and reply.err and reply.err:find('^OVERSIZE')
end

