-- A token bucket is one record of the tokens that are missing, which expires when it is full.
local token_bucket = { update = false, takes_charge = fixed_window.takes_charge, time_to_regain = false, refills = true }
algorithms[3] = token_bucket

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

function token_bucket.update(rule, record)
  local elapsed = now - record[AT]
  -- After the clock has stepped back, it refills from the new time on.
  if elapsed < 0 then record[EXPIRES] = max(record[EXPIRES] + elapsed, now + 1) end
  -- A part of another period means nothing in this one.
  if record[CODE] and record[CODE] ~= rule.code then record[PART] = 0 end

  local tokens, part = muldiv(max(elapsed, 0), rule.limit, rule.period)
  part = part + record[PART]
  if part >= rule.period then tokens, part = tokens + 1, part - rule.period end
  local used = max(record[USED] - tokens, 0)
  record[USED], record[AT], record[PART] = used, now, part
  if record[CODE] and record[HELD] > used then
    record[EATEN], record[HELD] = record[EATEN] + record[HELD] - used, used
  end
  return (rule.limit == 0 and fixed_window.update(rule, record)) or elapsed < 0
end

function token_bucket.time_to_regain(rule, units)
  if rule.limit == 0 then return fixed_window.time_to_regain(rule, units) end
  local CENTURY = 100 * 366 * 86400e6
  local whole, rest = muldiv(units, rule.period, rule.limit)
  return min(whole + ceil((rest - rule.newest[PART]) / rule.limit), CENTURY)
end

