-- Comes first in the scripts that run other commands, followed by the `scripts` they may run.
--
-- A nested command takes its keys from KEYS, and from ARGV: its name, its number of keys, its
-- number of arguments, then those arguments. The name is a script's or a Redis command's.

local scripts = {}

local function run(name, keys, args)
  if scripts[name] then return scripts[name](keys, args) end
  if not keys[1] then return redis.call(name, unpack(args)) end
  return redis.call(name, keys[1], unpack(args))
end

-- Runs a nested command. If it fails, its error is its reply, and the script goes on.
local function attempt(name, keys, args)
  local succeeded, reply = pcall(run, name, keys, args)
  if succeeded then return reply end
  return redis.error_reply(type(reply) == 'table' and reply.err or reply)
end

