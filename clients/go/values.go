package tallybox

import (
	"context"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

// NoExpiry is the TTL of a key that is kept for ever. A TTL of zero leaves it to the server, which
// gives a value its namespace's default.
const NoExpiry time.Duration = 1<<63 - 1

// Get reads a value. An empty value is found.
func (c *Client) Get(ctx context.Context, key string) (value []byte, found bool, err error) {
	var reply pb.GetResponse
	err = c.transport.call(ctx, &pb.GetRequest{Key: key}, &reply)
	return reply.GetValue(), reply.Found, err
}

// GetMany reads several values, and leaves out those that are missing.
func (c *Client) GetMany(ctx context.Context, keys ...string) (map[string][]byte, error) {
	reply, err := c.RPC.MGet(ctx, &pb.MGetRequest{Keys: keys})
	if err != nil {
		return nil, err
	}
	values := make(map[string][]byte, len(keys))
	for i, result := range reply.Results {
		if result.Found {
			values[keys[i]] = result.GetValue()
		}
	}
	return values, nil
}

// Set stores a value.
func (c *Client) Set(ctx context.Context, key string, value []byte, ttl time.Duration) error {
	request := &pb.SetRequest{Key: key, Data: &pb.SetRequest_Value{Value: value}, Ttl: duration(ttl), NoExpiry: ttl == NoExpiry}
	return c.transport.call(ctx, request, new(pb.SetResponse))
}

// SetMany stores several values. If it fails, some of them may be stored.
func (c *Client) SetMany(ctx context.Context, values map[string][]byte, ttl time.Duration) error {
	return each(slices.Collect(maps.Keys(values)), func(_ int, key string) error {
		return c.Set(ctx, key, values[key], ttl)
	})
}

// Delete removes keys of any type, and returns how many there were.
func (c *Client) Delete(ctx context.Context, keys ...string) (int64, error) {
	reply, err := c.RPC.Del(ctx, &pb.DelRequest{Keys: keys})
	return reply.GetDeleted(), err
}

// Expire gives a key a new TTL, and tells whether the key exists.
func (c *Client) Expire(ctx context.Context, key string, ttl time.Duration) (bool, error) {
	reply, err := c.RPC.Expire(ctx, &pb.ExpireRequest{Key: key, Ttl: duration(ttl), NoExpiry: ttl == NoExpiry})
	return reply.GetApplied(), err
}

// TTL tells how long a key has left, which may be [NoExpiry].
func (c *Client) TTL(ctx context.Context, key string) (ttl time.Duration, found bool, err error) {
	reply, err := c.RPC.TTL(ctx, &pb.TTLRequest{Key: key})
	if reply.GetState() == pb.TTLState_TTL_STATE_NO_EXPIRY {
		return NoExpiry, true, nil
	}
	return reply.GetTtl().AsDuration(), reply.GetState() == pb.TTLState_TTL_STATE_EXPIRES, err
}

// Incr adds one to a counter, exactly once, and returns the new count.
func (c *Client) Incr(ctx context.Context, key string) (int64, error) {
	return c.IncrBy(ctx, key, 1, 0)
}

// IncrBy adds any amount to a counter. A ttl other than zero goes to a counter that has none.
func (c *Client) IncrBy(ctx context.Context, key string, amount int64, ttl time.Duration) (int64, error) {
	var reply pb.IncrResponse
	err := c.transport.call(ctx, &pb.IncrRequest{Key: key, By: &amount, Ttl: duration(ttl)}, &reply)
	return reply.Value, err
}

// InvalidateTags removes the entries that were loaded under any of the tags, and returns how many.
func (c *Client) InvalidateTags(ctx context.Context, tags ...string) (int64, error) {
	reply, err := c.RPC.InvalidateTags(ctx, &pb.InvalidateTagsRequest{Tags: tags})
	return reply.GetDeleted(), err
}

// duration leaves the field unset for zero and for NoExpiry.
func duration(d time.Duration) *durationpb.Duration {
	if d == 0 || d == NoExpiry {
		return nil
	}
	return durationpb.New(d)
}

// each makes a call for every item, concurrently so that they travel together.
func each[T any](items []T, call func(index int, item T) error) error {
	if len(items) == 1 {
		return call(0, items[0])
	}
	var group errgroup.Group
	group.SetLimit(4 * maxOperations)
	for index, item := range items {
		group.Go(func() error { return call(index, item) })
	}
	return group.Wait()
}
