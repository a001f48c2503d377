-- The usage under one key and subkey: a run of records, each of five little-endian doubles, with
-- times in microseconds.
--   code     period in ms * 4 + algorithm; negative if the record goes on
--   expires  when the record stops counting
--   used     units charged
--   at       when it was opened; for a token bucket, when it was last refilled
--   part     a token bucket's: as of `at`, `part`/period of the next token had come back
-- That of a rule with a name, a calendar or a reservation in a bucket goes on with four more:
--   limit    the rule's
--   held, eaten, born   see pins.lua
-- and with its label, which ends in a zero byte. Usage belongs to the label, or else to the code.
-- Limits below 2^40 and periods below 2^45 microseconds keep every number an exact integer.

local ID, EXPIRES, USED, AT, PART, CODE, LIMIT, HELD, EATEN, BORN = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local decode, encode = struct.unpack, struct.pack

local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

-- A list of the live records, oldest first, and when the stored key expires.
local function load(packed)
  local state, offset = { nil, expires = 0, changed = false }, 1 -- With room for one record.
  while packed and offset <= #packed do
    local code, expires, used, at, part, record
    code, expires, used, at, part, offset = decode('<ddddd', packed, offset)
    if code > 0 then
      record = { code, expires, used, at, part }
    else
      local limit, held, eaten, born, label
      limit, held, eaten, born, label, offset = decode('<dddds', packed, offset)
      record = { label ~= '' and label or -code, expires, used, at, part, -code, limit, held, eaten, born }
    end
    if expires > now then state[#state + 1] = record end
    if expires > state.expires then state.expires = expires end
  end
  return state
end

local parts = {}
local function save(key, state)
  local count, expires = 0, 0
  for i = 1, #state do
    local record = state[i]
    if record[USED] > 0 then
      local id = record[ID]
      count = count + 1
      parts[count] = not record[CODE] and encode('<ddddd', unpack(record))
        or encode('<ddddddddds', -record[CODE], record[EXPIRES], record[USED], record[AT], record[PART],
          record[LIMIT], record[HELD], record[EATEN], record[BORN], id == record[CODE] and '' or id)
      if record[EXPIRES] > expires then expires = record[EXPIRES] end
    end
  end
  if count == 0 then return redis.pcall('DEL', key) end
  local packed = count == 1 and parts[1] or table.concat(parts, '', 1, count)
  if expires == state.expires then return redis.pcall('SET', key, packed, 'KEEPTTL') end
  return redis.pcall('SET', key, packed, 'PXAT', string.format('%d', ceil(expires / 1000)))
end

-- Each algorithm, by its number in the protos, is a table of these functions:
--   update(rule, record)          brings a record up to now, and says if it had to correct its times.
--                                 rule.newest is the one before it
--   takes_charge(rule, record)    whether a charge goes to this newest record, and not to a new one
--   time_to_regain(rule, units)   microseconds until that much of the rule's usage has come back
-- Redis builds these anew for each run, so each table is made with room for all of them.
local algorithms = { false, false, false }

