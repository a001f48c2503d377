-- Two more functions of each algorithm, for reservations:
--   pin(rule, cost)                      what a reservation of this charge has to remember
--   unpin(rule, pin, reserved, excess)   the record to give back to, and how much of the excess

function fixed_window.pin(rule) return rule.newest[AT] end

function fixed_window.unpin(rule, opened, _, excess)
  for _, record in ipairs(rule.state) do
    if record[ID] == rule.id and record[AT] == opened then return record, min(excess, record[USED]) end
  end
end

sliding_window.pin, sliding_window.unpin = fixed_window.pin, fixed_window.unpin

-- Giving back what a reservation did not need must not undo a refill that a full bucket would have
-- spilled. So `held` is the part of `used` that is only reserved, and refills go to the rest first.
-- `eaten` counts what they took of `held`, which no reservation from before then gets back. `born`
-- tells this record from those before the bucket was last full.
function token_bucket.pin(rule, cost)
  local record = rule.newest
  if not record[CODE] then
    record[CODE], record[LIMIT], record[HELD], record[EATEN], record[BORN] = rule.code, rule.limit, 0, 0, now
  end
  record[HELD] = min(record[HELD] + cost, record[USED])
  return { record[BORN], record[EATEN] }
end

function token_bucket.unpin(rule, pin, reserved, excess)
  local record = rule.newest
  if not record or record[BORN] ~= pin[1] then return nil end
  local own = min(max(reserved - (record[EATEN] - pin[2]), 0), record[HELD])
  record[HELD] = record[HELD] - own
  return record, min(own, excess)
end

