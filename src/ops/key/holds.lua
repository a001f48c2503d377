-- Whether a key holds this string, without reading a longer one.
local function holds_value(key, expected)
  return redis.call('STRLEN', key) == #expected and redis.call('GET', key) == expected
end

