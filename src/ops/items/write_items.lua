-- Runs a collection command over any number of items, then sets the TTL. A command that fails
-- ends the script, so a key of another type keeps the TTL it had.
-- KEYS:   the collection
-- ARGV:   the TTL in ms or '', the command's name, an option to repeat before the items or '',
--         then the items
-- Result: the sum of the command's replies, or its one reply

local ttl, name, option = ARGV[1], ARGV[2], ARGV[3]
local total
for first = 4, #ARGV, CHUNK do
  local last = math.min(first + CHUNK - 1, #ARGV)
  local reply
  if option == '' then
    reply = redis.call(name, KEYS[1], unpack(ARGV, first, last))
  else
    reply = redis.call(name, KEYS[1], option, unpack(ARGV, first, last))
  end
  total = total and total + reply or reply
end
if ttl ~= '' then redis.call('PEXPIRE', KEYS[1], ttl) end
return total
