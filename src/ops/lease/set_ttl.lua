-- Sets a key's TTL in ms, or clears it for ''. A tagged entry is not kept past the time until
-- which its tags' indexes hold it, or an invalidation would miss it. See record.lua for its note.
local function set_ttl(key, leases, ttl)
  local note = redis.pcall('HGET', leases, 'e')
  local latest = type(note) == 'string' and tonumber(note:match('^%- (%d+) %- %d %d .') or '')
  local current = latest and redis.call('PEXPIRETIME', key)
  if ttl == '' then redis.call('PERSIST', key) else redis.call('PEXPIRE', key, ttl) end
  -- A key that would outlive the note by more than a move between nodes explains is a later one.
  if latest and current > 0 and current <= latest + 1000 then
    redis.call('PEXPIREAT', key, digits(math.max(latest, current)), 'LT')
  end
end

