-- The last of KEYS is a key's hash of leases, and ARGV starts with a lease's name and a token.
-- The name is 'k' for the whole key, or 'f' and a field. Under it is a record of these words:
--   token     or '!' once its load has failed
--   deadline  in ms
--   digest    SHA-1 of the value when it was granted, or '-'
--   awaited   '1' if another caller has found it taken
--   margin    its refresh_before, in ms
--   detail    the ids of its tags, joined; or the failure's message
-- Under 'e' is what Fill noted of the entry, in the same form. There the deadline is the entry's,
-- the margin is 1 if it is left to expire, and the detail is the generations of its tags.

local leases, name, token = KEYS[#KEYS], ARGV[1], ARGV[2]
local FAILED = '!'

local function read_record(under)
  local holder, deadline, digest, rest = (redis.call('HGET', leases, under) or ''):match('^(%S+) (%S+) (%S+)(.*)')
  if not holder then return nil end
  local awaited, margin, detail = rest:match('^ (%d) (%d+) (.*)')
  return {
    token = holder, deadline = tonumber(deadline), digest = digest,
    awaited = awaited == '1', margin = tonumber(margin) or 0, detail = detail or '',
  }
end

-- Returns Redis's error, if it takes no writes.
local function write_record(under, record, now)
  local words = string.format('%s %d %s %d %d ', record.token, record.deadline, record.digest,
    record.awaited and 1 or 0, record.margin)
  local written = redis.pcall('HSET', leases, under, words .. record.detail)
  if type(written) == 'table' then return written end
  local needed = math.max(record.deadline - now, 1)
  if redis.call('PTTL', leases) < needed then redis.call('PEXPIRE', leases, digits(needed)) end
end

-- The caller's lease, if it still holds.
local function own_lease(now)
  local lease = read_record(name)
  return lease and lease.token == token and token ~= FAILED and lease.deadline > now and lease
end

-- An entry that is gone has only expired: a call that removes it ends its leases too.
local function is_unchanged(lease, value)
  return not value or lease.digest == redis.sha1hex(value)
end

