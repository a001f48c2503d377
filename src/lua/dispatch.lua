-- Comes first in the scripts that run other commands, followed by the `scripts` they may run.
--
-- A nested command takes its keys from KEYS, and from ARGV: its name, its number of keys, its
-- number of arguments, then those arguments. The name is a script's or a Redis command's.

local scripts = {}

-- Reads the nested command that starts at KEYS[key_at] and ARGV[arg_at].
-- Returns its name, keys and arguments, and where the next one starts.
local function unnest(KEYS, ARGV, key_at, arg_at)
  local keys, args = {}, {}
  for i = 1, tonumber(ARGV[arg_at + 1]) do keys[i] = KEYS[key_at + i - 1] end
  for i = 1, tonumber(ARGV[arg_at + 2]) do args[i] = ARGV[arg_at + 2 + i] end
  return ARGV[arg_at], keys, args, key_at + #keys, arg_at + 3 + #args
end

local function run(name, keys, args)
  if scripts[name] then return scripts[name](keys, args) end
  if not keys[1] then return redis.call(name, unpack(args)) end
  local reply = redis.call(name, keys[1], unpack(args))
  -- Lua's numbers are doubles, so a large count is read back as text.
  if name == 'INCRBY' and math.abs(reply) >= 2 ^ 53 then return redis.call('GET', keys[1]) end
  return reply
end

