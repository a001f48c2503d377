-- Charges, peeks at or refunds several rules, all or nothing, on Redis's clock. Mergeable.
-- KEYS:   for each call, the state of each distinct subkey
-- ARGV:   'charge', 'peek' or 'refund'; the cost; then for each rule: which of a call's keys is
--         its state, its algorithm (1 fixed window, 2 sliding window, 3 token bucket), its limit,
--         its period in ms, and its capacity (the burst of a token bucket, else the limit)
-- Result: for each call, allowed (1 or 0); then for each rule: ms until the cost fits (0 if it
--         does, -1 if it never can), what remains, and ms until the allowance is full.
--         In place of allowed, an error: Redis's, or CROWDED if a state has no room for a new rule
--
-- A state is a run of records, each five little-endian doubles, with times in microseconds:
--   rule     period in ms * 4 + algorithm
--   expires  when the record stops counting
--   used     units charged
--   at, part a token bucket's: as of `at`, `part`/period of the next token had come back
-- A fixed window and a token bucket have one record. A sliding window has one for each tenth of
-- the period that saw a charge, expiring one period after the last charge in it.
-- Limits below 2^40 and periods below 2^45 microseconds keep every number an exact integer.

local RECORD, SLIDING, BUCKET = '<ddddd', 2, 3
local RULE, EXPIRES, USED, AT, PART = 1, 2, 3, 4, 5
-- Room for the most rules that a call can have, all sliding.
local MOST_RECORDS = 400
local CENTURY = 100 * 366 * 86400e6
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local try, read_record, write_record = redis.pcall, struct.unpack, struct.pack

local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local action, cost = ARGV[1], tonumber(ARGV[2])

-- The quotient and remainder of a * b / c. Exact even where a * b is not, by long multiplication.
local function muldiv(a, b, c)
  if a * b < 2 ^ 53 then return floor(a * b / c), a * b % c end
  local whole, rest, quotient, remainder = floor(a / c), a % c, 0, 0
  for shift = 42, 0, -7 do
    local partial = remainder * 128 + rest * (floor(b / 2 ^ shift) % 128)
    quotient, remainder = quotient * 128 + floor(partial / c), partial % c
  end
  return whole * b + quotient, remainder
end

-- Brings a token bucket's record up to now.
local function refill(rule, record)
  local tokens, part = muldiv(max(now - record[AT], 0), rule.limit, rule.period)
  part = part + record[PART]
  if part >= rule.period then tokens, part = tokens + 1, part - rule.period end
  record[USED], record[AT], record[PART] = max(record[USED] - tokens, 0), max(now, record[AT]), part
end

-- Points a rule at a state, and notes its usage there and its newest record.
local function inspect(rule, state)
  local used, newest = 0, false
  for i = 1, #state do
    local record = state[i]
    if record[RULE] == rule.id then
      if rule.algorithm == BUCKET then refill(rule, record) end
      if record[USED] > 0 then used, newest = used + record[USED], record end
    end
  end
  rule.state, rule.used, rule.newest = state, used, newest
end

-- Microseconds until `units` of a rule's usage have come back.
local function time_to_regain(rule, units)
  if units <= 0 then return 0 end
  if rule.algorithm == BUCKET and rule.limit > 0 then
    local whole, rest = muldiv(units, rule.period, rule.limit)
    return min(whole + ceil((rest - rule.newest[PART]) / rule.limit), CENTURY)
  end
  local state = rule.state
  for i = 1, #state do
    if state[i][RULE] == rule.id then units = units - state[i][USED] end
    if units <= 0 then return state[i][EXPIRES] - now end
  end
end

local function charge(rule)
  local record, expires = rule.newest, now + rule.period
  if record and rule.algorithm == SLIDING then
    local slice = rule.period / 10
    if floor(expires / slice) > floor(record[EXPIRES] / slice) then
      record = false
    else
      record[EXPIRES] = max(record[EXPIRES], expires)
    end
  end
  if not record then
    record = { rule.id, expires, 0, now, 0 }
    rule.state[#rule.state + 1], rule.newest = record, record
  end
  record[USED], rule.used = record[USED] + cost, rule.used + cost
end

local function refund(rule)
  local owed, state = cost, rule.state
  for i = #state, 1, -1 do
    local part = state[i][RULE] == rule.id and min(owed, state[i][USED]) or 0
    state[i][USED], rule.used, owed = state[i][USED] - part, rule.used - part, owed - part
  end
end

-- A list of the live records, oldest first, and when the stored key expires.
local function load(packed)
  local state = { nil, expires = 0 } -- With room for one record.
  for offset = 1, packed and #packed or 0, 40 do
    local rule, expires, used, at, part = read_record(RECORD, packed, offset)
    if expires > now then state[#state + 1] = { rule, expires, used, at, part } end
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
      count = count + 1
      parts[count] = write_record(RECORD, record[1], record[2], record[3], record[4], record[5])
      if record[EXPIRES] > expires then expires = record[EXPIRES] end
    end
  end
  if count == 0 then return try('DEL', key) end
  local packed = count == 1 and parts[1] or table.concat(parts, '', 1, count)
  if expires == state.expires then return try('SET', key, packed, 'KEEPTTL') end
  return try('SET', key, packed, 'PXAT', string.format('%d', ceil(expires / 1000)))
end

local rules, keys_per_call = {}, 1
for at = 3, #ARGV, 5 do
  local algorithm, period = tonumber(ARGV[at + 1]), tonumber(ARGV[at + 3])
  rules[#rules + 1] = {
    key = tonumber(ARGV[at]), id = period * 4 + algorithm, algorithm = algorithm,
    limit = tonumber(ARGV[at + 2]), period = period * 1000, capacity = tonumber(ARGV[at + 4]),
    state = false, used = 0, newest = false, wait = 0,
  }
  keys_per_call = max(keys_per_call, rules[#rules].key)
end

-- However many calls share a state, it is read once and written once.
local stored, states, changed = redis.call('MGET', unpack(KEYS)), {}, {}
local reply, length = {}, 0
for first = 0, #KEYS - 1, keys_per_call do
  local allowed, crowded = true, false
  for i = 1, #rules do
    local rule = rules[i]
    local key = KEYS[first + rule.key]
    states[key] = states[key] or load(stored[first + rule.key])
    inspect(rule, states[key])
    local excess = action == 'refund' and 0 or rule.used + cost - rule.capacity
    rule.wait = excess <= 0 and 0 or cost > rule.capacity and -1 or ceil(time_to_regain(rule, excess) / 1000)
    allowed = allowed and excess <= 0
    crowded = crowded or (action == 'charge' and not rule.newest and #rule.state >= MOST_RECORDS)
  end

  length = length + 1
  reply[length] = crowded and redis.error_reply('CROWDED state') or allowed and 1 or 0
  local changing = allowed and not crowded and action ~= 'peek'
  for i = 1, #rules do
    local rule = rules[i]
    if changing then
      if action == 'charge' then charge(rule) else refund(rule) end
    end
    local full_in, remaining = time_to_regain(rule, rule.used), rule.capacity - rule.used
    local bucket = rule.algorithm == BUCKET and rule.newest
    -- A bucket whose limit was lowered takes longer to fill, and must be kept for longer.
    if changing or (bucket and action == 'charge' and now + full_in > bucket[EXPIRES] + 1000) then
      if bucket then bucket[EXPIRES] = now + full_in end
      changed[KEYS[first + rule.key]] = rule.state
    end
    reply[length + 1], reply[length + 2], reply[length + 3] = rule.wait, remaining > 0 and remaining or 0, ceil(full_in / 1000)
    length = length + 3
  end
end

for key, state in pairs(changed) do
  local outcome = save(key, state)
  if type(outcome) == 'table' and outcome.err then
    if #KEYS == keys_per_call then return outcome end
    -- Redis refuses only a script's first write, so nothing is stored. The denials still stand.
    for at = 1, length, 1 + 3 * #rules do
      if reply[at] == 1 then reply[at] = outcome end
    end
    break
  end
end
return reply
