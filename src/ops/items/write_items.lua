-- Runs a collection command over any number of items, then sets the TTL.
-- KEYS:   the collection
-- ARGV:   the TTL in ms or '', the command's name, an option to repeat before the items or '',
--         then the items
-- Result: the sum of the command's replies, or its one reply

return write_in_chunks(ARGV[2], ARGV[3], 4, ARGV[1])
