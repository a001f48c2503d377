-- A sliding window has a record for each tenth of the period that saw a charge. Each such slice is
-- like a fixed window that expires one period after the last charge in it.
local sliding_window = { update = false, takes_charge = false, time_to_regain = fixed_window.time_to_regain }
algorithms[2] = sliding_window

function sliding_window.takes_charge(rule, record)
  local slice = rule.period / 10
  if floor(rule.ends / slice) > floor(record[EXPIRES] / slice) then return false end
  record[EXPIRES] = rule.ends
  return true
end

function sliding_window.update(rule, record)
  if not fixed_window.update(rule, record) then return false end
  -- Slices that were cut short to the same end become one, so that they cannot pile up.
  local earlier = rule.newest
  if earlier and sliding_window.takes_charge(rule, earlier) then
    earlier[USED], rule.used, record[USED] = earlier[USED] + record[USED], rule.used + record[USED], 0
  end
  return true
end

