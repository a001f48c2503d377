-- A fixed window is one record, which expires when the window ends.
local fixed_window = { update = false, takes_charge = false, time_to_regain = false }
algorithms[1] = fixed_window

-- No window has longer to run than one that opens now, whatever its rule was or the clock did.
function fixed_window.update(rule, record)
  if record[EXPIRES] <= rule.ends then return false end
  record[EXPIRES] = rule.ends
  return true
end

function fixed_window.takes_charge() return true end

function fixed_window.time_to_regain(rule, units)
  local state = rule.state
  for i = 1, #state do
    if state[i][ID] == rule.id then units = units - state[i][USED] end
    if units <= 0 then return state[i][EXPIRES] - now end
  end
end

