-- Runs GET or GETDEL, and may renew the key, only if the value can be returned.
-- KEYS:   the key
-- ARGV:   '1' if the value must be UTF-8; the command's name; to renew, the key's hash of leases
--         and the TTL in ms; the allowance in bytes
-- Result: the value, nil, OVERSIZE or NOTUTF8

-- The forms of a character in RFC 3629, the common ones first.
local function is_utf8(text)
  local forms = {
    '^[%z\1-\127]+', '^[\194-\223][\128-\191]', '^[\225-\236\238\239][\128-\191][\128-\191]',
    '^\224[\160-\191][\128-\191]', '^\237[\128-\159][\128-\191]',
    '^\240[\144-\191][\128-\191][\128-\191]', '^[\241-\243][\128-\191][\128-\191][\128-\191]',
    '^\244[\128-\143][\128-\191][\128-\191]',
  }
  local at, form, tried = 1, 1, 0
  while at <= #text and tried < #forms do
    local _, last = text:find(forms[form], at)
    if last then at, tried = last + 1, 0 else form, tried = form % #forms + 1, tried + 1 end
  end
  return at > #text
end

local size = redis.call('STRLEN', KEYS[1]) + ITEM_OVERHEAD
if size > tonumber(ARGV[#ARGV]) then return redis.error_reply('OVERSIZE ' .. size) end
if ARGV[1] == '1' and not is_utf8(redis.call('GET', KEYS[1]) or '') then
  return redis.error_reply('NOTUTF8 value')
end
local value = redis.call(ARGV[2], KEYS[1])
if value and #ARGV == 5 then set_ttl(KEYS[1], ARGV[3], ARGV[4]) end
return value
