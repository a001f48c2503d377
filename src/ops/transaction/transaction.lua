-- Runs commands if every guard holds.
-- KEYS:   one per guard, then the commands' keys, then any that it does not use
-- ARGV:   the number of guards; for each, 'exists', 'absent' or 'equals', and a value;
--         the number of commands; for each, whether it takes an allowance, and the nested command;
--         last, if any of them does, the allowance in bytes that they share
-- Result: nil if a guard failed, else each command's reply or error

local function holds(key, kind, value)
  if kind ~= 'equals' then return (redis.call('EXISTS', key) == 1) == (kind == 'exists') end
  return redis.call('TYPE', key).ok == 'string'
    and redis.call('STRLEN', key) == #value
    and redis.call('GET', key) == value
end

local guards = tonumber(ARGV[1])
for i = 1, guards do
  if not holds(KEYS[i], ARGV[2 * i], ARGV[2 * i + 1]) then return false end
end

-- Redis says these only of a script's first write. Going on would apply just a part: a removal is
-- let through even when memory is full, and every write after it is too.
local function takes_no_writes(failure)
  local code = failure:match('%S*')
  return code == 'OOM' or code == 'READONLY' or code == 'NOREPLICAS' or code == 'MISCONF'
end

-- Finding that a collection is too large costs as much as reading one that just fits. So each
-- overflow halves the room for the next, and one transaction cannot tie Redis up.
local function room_for(name, allowance, overflows)
  if name ~= 'hgetall' and name ~= 'zrange' then return allowance end
  return math.max(allowance / 2 ^ overflows, math.min(allowance, 65536))
end

local replies, messages, overflows, allowance = {}, {}, 0, nil
local key_at, arg_at = guards + 1, 2 * guards + 3
for i = 1, tonumber(ARGV[arg_at - 1]) do
  local measured = ARGV[arg_at] == '1'
  local name, keys, args
  name, keys, args, key_at, arg_at = unnest(key_at, arg_at + 1)
  if measured then
    allowance = allowance or tonumber(ARGV[#ARGV])
    args[#args + 1] = room_for(name, allowance, overflows)
  end

  if name == 'PUBLISH' then
    messages[#messages + 1] = { i, keys, args }
  else
    local reply = attempt(name, keys, args)
    local failure = type(reply) == 'table' and reply.err
    if failure and takes_no_writes(failure) then return reply end
    if measured then allowance = allowance - size(reply) end
    if is_oversize(reply) then overflows = overflows + 1 end
    replies[i] = reply
  end
end

-- Last, because a replica would publish, and then the repeat elsewhere would publish again.
for _, message in ipairs(messages) do
  replies[message[1]] = attempt('PUBLISH', message[2], message[3])
end
return replies
