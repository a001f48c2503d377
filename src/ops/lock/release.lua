-- Gives up places. Mergeable.
-- KEYS:   for each call, the places (see places.lua)
-- ARGV:   for each call, the holder, and the attempt that must have won its place or ''
-- Result: for each call, 1 if the holder had a place, 0 if not, or an error

local function release(places, holder, attempt)
  local deadline, won_by, wanted = unpack(call('ZMSCORE', places, 'h' .. holder, 'a' .. holder, 'wanted'))
  if not deadline or (attempt ~= '' and tonumber(attempt) ~= -won_by) then return 0 end
  local removed = vacate(places, holder, 'wanted')
  if type(removed) == 'table' then return removed end
  if wanted then wake(places, '') end
  return tonumber(deadline) > now and 1 or 0
end

local replies = { 0 }
for i, places in ipairs(KEYS) do replies[i] = release(places, ARGV[2 * i - 1], ARGV[2 * i]) end
return #KEYS == 1 and replies[1] or replies
