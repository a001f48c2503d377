-- Charges, peeks at or refunds several rules, all or nothing, on Redis's clock.
-- KEYS:   the state of each distinct subkey
-- ARGV:   'charge', 'peek' or 'refund'; the cost; then for each rule: the index in KEYS of its
--         state, its algorithm (1 fixed window, 2 sliding window, 3 token bucket), its limit,
--         its period in ms, and its capacity (the burst of a token bucket, else the limit)
-- Result: allowed (1 or 0); then for each rule: ms until the cost fits (0 if it does, -1 if it
--         never can), what remains, and ms until the allowance is full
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
local CENTURY = 100 * 366 * 86400e6
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max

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

-- Microseconds until `units` of a rule's usage have come back.
local function time_to_regain(rule, units)
  if units <= 0 then return 0 end
  if rule.algorithm == BUCKET then
    if rule.limit == 0 then return rule[1][EXPIRES] - now end
    local whole, rest = muldiv(units, rule.period, rule.limit)
    return min(whole + ceil((rest - rule[1][PART]) / rule.limit), CENTURY)
  end
  for _, record in ipairs(rule) do
    units = units - record[USED]
    if units <= 0 then return record[EXPIRES] - now end
  end
end

local function refill(rule, record)
  local tokens, part = muldiv(max(now - record[AT], 0), rule.limit, rule.period)
  part = part + record[PART]
  if part >= rule.period then tokens, part = tokens + 1, part - rule.period end
  record[USED], record[AT], record[PART] = max(record[USED] - tokens, 0), max(now, record[AT]), part
end

local function charge(rule, state)
  local record, expires = rule[#rule], now + rule.period
  if record and rule.algorithm == SLIDING then
    local slice = rule.period / 10
    if floor(expires / slice) > floor(record[EXPIRES] / slice) then
      record = nil
    else
      record[EXPIRES] = max(record[EXPIRES], expires)
    end
  end
  if not record then
    record = { rule.id, expires, 0, now, 0 }
    rule[#rule + 1], state[#state + 1] = record, record
  end
  record[USED], rule.used = record[USED] + cost, rule.used + cost
end

local function refund(rule)
  local owed = cost
  for i = #rule, 1, -1 do
    local part = min(owed, rule[i][USED])
    rule[i][USED], rule.used, owed = rule[i][USED] - part, rule.used - part, owed - part
  end
end

local function load(key)
  local packed, state = redis.call('GET', key) or '', {}
  for offset = 1, #packed, 40 do
    local rule, expires, used, at, part = struct.unpack(RECORD, packed, offset)
    if expires > now then state[#state + 1] = { rule, expires, used, at, part } end
  end
  return state
end

local function save(key, state)
  local packed, expires = '', 0
  for _, record in ipairs(state) do
    if record[USED] > 0 then
      packed, expires = packed .. struct.pack(RECORD, unpack(record)), max(expires, record[EXPIRES])
    end
  end
  if packed == '' then return redis.call('DEL', key) end
  redis.call('SET', key, packed, 'PXAT', string.format('%d', ceil(expires / 1000)))
end

local states, rules, reply = {}, {}, { 1 }
for i, key in ipairs(KEYS) do states[i] = load(key) end

-- A rule holds its own records, oldest first, beside its settings.
for at = 3, #ARGV, 5 do
  local algorithm, period = tonumber(ARGV[at + 1]), tonumber(ARGV[at + 3])
  local rule = {
    state = states[tonumber(ARGV[at])], id = period * 4 + algorithm, algorithm = algorithm,
    limit = tonumber(ARGV[at + 2]), period = period * 1000, capacity = tonumber(ARGV[at + 4]),
    used = 0, wait = 0,
  }
  for _, record in ipairs(rule.state) do
    if record[RULE] == rule.id then
      if algorithm == BUCKET then refill(rule, record) end
      if record[USED] > 0 then rule[#rule + 1], rule.used = record, rule.used + record[USED] end
    end
  end
  if action ~= 'refund' then
    rule.wait = cost > rule.capacity and -1 or ceil(time_to_regain(rule, rule.used + cost - rule.capacity) / 1000)
    if rule.wait ~= 0 then reply[1] = 0 end
  end
  rules[#rules + 1] = rule
end

local changing = reply[1] == 1 and action ~= 'peek'
for i, rule in ipairs(rules) do
  if changing then
    if action == 'charge' then charge(rule, rule.state) else refund(rule) end
  end
  local full_in = time_to_regain(rule, rule.used)
  if changing and rule.algorithm == BUCKET and rule[1] then rule[1][EXPIRES] = now + full_in end
  reply[3 * i - 1], reply[3 * i], reply[3 * i + 1] = rule.wait, max(rule.capacity - rule.used, 0), ceil(full_in / 1000)
end

if changing then
  for i, key in ipairs(KEYS) do save(key, states[i]) end
end
return reply, not changing
