package tallybox

import (
	"cmp"
	"context"
	"reflect"
	"time"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

// CacheOptions are the settings of a [Cache]. Each has a default.
type CacheOptions struct {
	// TTL is how long an entry lives. The default is the namespace's.
	TTL time.Duration
	// Jitter shortens a loaded entry's TTL by a random time up to this.
	Jitter time.Duration
	// RefreshBefore has one caller reload, in the background, an entry with less TTL left than
	// this. Meanwhile every caller gets the stale value. The default is off.
	RefreshBefore time.Duration
	// LeaseTTL is how long a process that died while loading holds up the others. A loader that
	// is alive may take longer. The default is 10 s.
	LeaseTTL time.Duration
	// Wait is how long to wait for other callers' loaders. The default is 30 s.
	Wait time.Duration
	// FailureTTL is how long other callers get a loader's failure, as a [LoadError], instead of
	// loading. The default is 1 s. Negative has the next caller load at once.
	FailureTTL time.Duration
}

// A Cache holds values of one type. Strings and bytes are stored as they are, and the rest as JSON.
//
// An entry that does not decode as T, such as one from an older version of a program, is logged,
// removed unless it has changed meanwhile, and read as a miss.
type Cache[T any] struct {
	client  *Client
	options CacheOptions
}

// NewCache returns a view of the client's keys as values of T.
func NewCache[T any](client *Client, options CacheOptions) *Cache[T] {
	options.LeaseTTL = cmp.Or(options.LeaseTTL, 10*time.Second)
	options.Wait = cmp.Or(options.Wait, 30*time.Second)
	options.FailureTTL = cmp.Or(options.FailureTTL, time.Second)
	return &Cache[T]{client, options}
}

// Get reads a value.
func (c *Cache[T]) Get(ctx context.Context, key string) (value T, found bool, err error) {
	stored, found, err := c.client.Get(ctx, key)
	if found {
		value, found = c.decode(ctx, key, stored)
	}
	return value, found, err
}

// GetMany reads several values, and leaves out those that are missing.
func (c *Cache[T]) GetMany(ctx context.Context, keys ...string) (map[string]T, error) {
	all, err := c.client.GetMany(ctx, keys...)
	if err != nil {
		return nil, err
	}
	values := make(map[string]T, len(all))
	for key, stored := range all {
		if value, ok := c.decode(ctx, key, stored); ok {
			values[key] = value
		}
	}
	return values, nil
}

// Set stores a value.
func (c *Cache[T]) Set(ctx context.Context, key string, value T) error {
	return c.SetMany(ctx, map[string]T{key: value})
}

// SetMany stores several values. If it fails, some of them may be stored.
func (c *Cache[T]) SetMany(ctx context.Context, values map[string]T) error {
	encoded, err := encodeAll(values)
	if err != nil {
		return err
	}
	return c.client.SetMany(ctx, encoded, c.options.TTL)
}

func encodeAll[T any](values map[string]T) (map[string][]byte, error) {
	all := make(map[string][]byte, len(values))
	for key, value := range values {
		encoded, err := encode(value)
		if err != nil {
			return nil, invalid(err)
		}
		all[key] = encoded
	}
	return all, nil
}

func (c *Cache[T]) decode(ctx context.Context, key string, stored []byte) (value T, ok bool) {
	if decoded, err := decode[T](stored); err == nil {
		return decoded, true
	}
	// The cause is not logged, because it would quote the value.
	c.client.logger.WarnContext(ctx, "tallybox: removing an entry that does not decode", "key", key, "type", reflect.TypeFor[T]())
	_, err := c.client.RPC.Del(ctx, &pb.DelRequest{Keys: []string{key}, Condition: &pb.DelRequest_IfValue{IfValue: stored}})
	c.client.warn(ctx, "could not remove the entry", err)
	return value, false
}

// warn logs a failure, if there is one, that is no reason to fail the caller.
func (c *Client) warn(ctx context.Context, what string, err error) {
	if err != nil {
		c.logger.WarnContext(ctx, "tallybox: "+what, "error", err)
	}
}
