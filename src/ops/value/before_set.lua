-- Does for a plain SET, which follows it, what store.lua does besides its own.
-- KEYS:   the key
-- ARGV:   its hash of leases
-- Result: 1

make_way(KEYS[1])
end_leases(ARGV)
return 1
