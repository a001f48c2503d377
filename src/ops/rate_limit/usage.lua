-- Tells the usage of every rule in a state.
-- KEYS:   the state
-- ARGV:   the allowance in bytes
-- Result: for each rule, its label, and as packed doubles its code, what it has used, the ms until
--         none of that counts, and a 0 that makes it no shorter than in a gRPC reply; or OVERSIZE

local totals = {}
for _, record in ipairs(load(redis.call('GET', KEYS[1]))) do
  local code = record[CODE] or record[ID]
  local algorithm = algorithms[code % 4]
  if algorithm.refills and record[CODE] then
    local period = floor(code / 4) * 1000
    algorithm.update({ code = code, limit = record[LIMIT], period = period, ends = now + period }, record)
  end
  if record[USED] > 0 then
    local total = totals[record[ID]] or { used = 0 }
    totals[record[ID]] = { code = code, used = total.used + record[USED], expires = record[EXPIRES] }
  end
end

local reply, size = {}, 0
for id, total in pairs(totals) do
  local label = id == total.code and '' or id
  reply[#reply + 1] = label
  reply[#reply + 1] = encode('<dddd', total.code, total.used, ceil((total.expires - now) / 1000), 0)
  size = size + #label + #reply[#reply] + 2 * ITEM_OVERHEAD
end
if size > tonumber(ARGV[1]) then return redis.error_reply('OVERSIZE ' .. size) end
return reply
