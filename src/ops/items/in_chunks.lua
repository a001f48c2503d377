-- Runs a command on KEYS[1] over ARGV from `start` on, then sets the TTL unless that is ''. A
-- command that fails ends the script, so a key of another type keeps the TTL it had.
local function write_in_chunks(name, option, start, ttl)
  local total
  for first = start, #ARGV, CHUNK do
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
end

