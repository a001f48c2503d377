-- One step of invalidating a tag: forgets the page that has been deleted, and gives the next.
-- KEYS:   the tag's index, its doomed index, a key that does not exist
-- ARGV:   the generation to do away with, or '' for the current one; the size of a page; the
--         generation that the last page came from; then that page's members
-- Result: that goal, the generation that this page comes from, and its members; or nil when done
--
-- The index is renamed in one step, and from then on only shrinks. So any call can go on with what
-- another left, and has to before it can rename the next.

local index, doomed, goal = KEYS[1], KEYS[2], ARGV[1]
local now = digits(now_ms())

local current, draining = redis.call('ZSCORE', index, ''), redis.call('ZSCORE', doomed, '')
if goal == '' then goal = current or draining end
if ARGV[4] and draining == ARGV[3] then redis.call('ZREM', doomed, unpack(ARGV, 4)) end

while draining or (current and current == goal) do
  if draining then
    -- One that is later than the goal is for its own caller to drain.
    if draining ~= goal and current ~= goal then return false end
    local page = redis.call('ZRANGEBYSCORE', doomed, now, '+inf', 'LIMIT', '0', ARGV[2])
    if page[1] then return { goal, draining, page } end
    redis.call('UNLINK', doomed)
    draining = false
  else
    redis.call('RENAME', index, doomed)
    current, draining = false, current
  end
end
return false
