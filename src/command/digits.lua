-- A whole number as a command's argument. Left to itself, Redis 7.2 writes a round one as 1e+7.
local function digits(number) return string.format('%d', number) end

