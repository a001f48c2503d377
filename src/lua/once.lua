-- Runs a command once for a request id.
-- KEYS:   the id's record, then the command's keys
-- ARGV:   a fingerprint of the request, the retention in ms, then the nested command
-- Result: the command's first reply; REUSED if the id came with another fingerprint
-- A script returns true after its reply to say that nothing happened worth remembering.

local fingerprint = ARGV[1]
local record = redis.call('GET', KEYS[1])
if record then
  if record:sub(1, #fingerprint) ~= fingerprint then return redis.error_reply('REUSED request id') end
  return (cmsgpack.unpack(record:sub(#fingerprint + 1)))
end

local name, keys, args = unnest(KEYS, ARGV, 2, 3)
local reply, forget = run(name, keys, args)
if not forget then
  redis.call('SET', KEYS[1], fingerprint .. cmsgpack.pack(reply), 'PX', ARGV[2])
end
return reply
