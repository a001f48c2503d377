-- Runs a command once for a request id. Mergeable.
-- KEYS:   for each call, its id's record, which no other call names; then its command's keys
-- ARGV:   the retention in ms; the nested command; for each call, a fingerprint of its request
-- Result: the command's first reply, or REUSED if the id came with another fingerprint.
--         For several calls, a list of those
-- A record is the fingerprint, then the reply in MessagePack.

local name, keys_per_call, last_arg = ARGV[2], ARGV[3] + 1, ARGV[4] + 4
local calls, args = #ARGV - last_arg, { unpack(ARGV, 5, last_arg) }

-- Answers the repeats, and gathers the keys of the new calls.
local replies, keys, new = { false }, { nil }, 0
for call = 1, calls do
  local at, fingerprint = (call - 1) * keys_per_call + 1, ARGV[last_arg + call]
  local record = redis.call('GET', KEYS[at])
  if not record then
    replies[call], new = false, new + 1
    for i = 1, keys_per_call - 1 do keys[#keys + 1] = KEYS[at + i] end
  elseif record:sub(1, #fingerprint) == fingerprint then
    replies[call] = cmsgpack.unpack(record:sub(#fingerprint + 1))
  else
    replies[call] = redis.error_reply('REUSED request id')
  end
end

local merged = new > 1 and (name == 'rate_limit' or name == 'window') and attempt(name, keys, args)
local done = 0
for call = 1, calls do
  if not replies[call] then
    local reply
    if not merged then
      reply = attempt(name, new == 1 and keys or { keys[done + 1] }, args)
    elseif merged.err then
      reply = merged
    else
      reply = { unpack(merged, done * #merged / new + 1, (done + 1) * #merged / new) }
    end

    -- A call that failed or was denied has counted nothing, and may be made again.
    local verdict = type(reply) == 'table' and (reply[1] or reply)
    if type(verdict) == 'table' then
      reply = verdict
    elseif not (name == 'rate_limit' and verdict == 0) then
      local record = ARGV[last_arg + call] .. cmsgpack.pack(reply)
      redis.call('SET', KEYS[(call - 1) * keys_per_call + 1], record, 'PX', ARGV[1])
    end
    replies[call], done = reply, done + 1
  end
end
return calls > 1 and replies or replies[1]
