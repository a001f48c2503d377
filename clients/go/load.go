package tallybox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

// LoadError is the failure of another caller's loader.
type LoadError struct {
	Key     string
	Message string
	// RetryAfter is the time until a caller may load the key again.
	RetryAfter time.Duration
}

func (e *LoadError) Error() string {
	return fmt.Sprintf("tallybox: another caller failed to load %q: %s", e.Key, e.Message)
}

// GetOrLoad reads a key, and on a miss runs load and stores what it returns, under the tags.
//
// Of all who miss together, in any process, one loads and the rest wait. If it fails, they get a
// [LoadError]. If it is cancelled or panics, one of them takes over at once. A loaded value is
// returned even if it cannot be stored, as when the key was deleted during the load.
func (c *Cache[T]) GetOrLoad(ctx context.Context, key string, load func(context.Context) (T, error), tags ...string) (T, error) {
	values, err := c.GetOrLoadMany(ctx, []string{key}, func(ctx context.Context, _ []string) (map[string]T, error) {
		value, err := load(ctx)
		return map[string]T{key: value}, err
	}, tags...)
	return values[key], err
}

// GetOrLoadMany is [Cache.GetOrLoad] for several keys. load gets the keys that fall to this caller,
// and may be called again for others. A key that it leaves out is left out of the result.
func (c *Cache[T]) GetOrLoadMany(ctx context.Context, keys []string, load func(context.Context, []string) (map[string]T, error), tags ...string) (map[string]T, error) {
	read := &readThrough[T]{Cache: c, load: load, tags: tags, values: map[string]T{}}
	// A plain read serves a hit at a fraction of the cost, but knows nothing of tags or of age.
	if len(tags) == 0 && c.options.RefreshBefore == 0 {
		var err error
		if read.values, err = c.GetMany(ctx, keys...); err != nil {
			return nil, err
		}
	}
	pending := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(keys))), func(key string) bool {
		_, found := read.values[key]
		return found
	})

	// A round loads all that it has leased before it returns. So nobody waits while holding a
	// lease, and two callers cannot wait for each other.
	patience := c.options.Wait
	for len(pending) > 0 {
		var err error
		if pending, err = read.round(ctx, pending, 0); err != nil {
			return nil, err
		}
		if len(pending) == 0 {
			break
		}
		if patience <= 0 {
			return nil, &Error{Code: codes.DeadlineExceeded, Reason: ErrDeadlineExceeded, Message: "another caller is still loading the entry"}
		}
		started := time.Now()
		unanswered, err := read.round(ctx, pending[:1], patience)
		if err != nil {
			return nil, err
		}
		patience -= time.Since(started)
		pending = append(unanswered, pending[1:]...)
	}
	return read.values, nil
}

// readThrough is the state of one GetOrLoadMany.
type readThrough[T any] struct {
	*Cache[T]
	load   func(context.Context, []string) (map[string]T, error)
	tags   []string
	values map[string]T
}

// round asks for each key once, loads those that it gets a lease for, and returns those that others
// are loading.
func (r *readThrough[T]) round(ctx context.Context, keys []string, wait time.Duration) (pending []string, err error) {
	answers := make([]*pb.GetOrLeaseResponse, len(keys))
	asking, cancel := r.client.allowWait(ctx, wait)
	defer cancel()
	err = each(keys, func(i int, key string) (err error) {
		answers[i], err = r.client.RPC.GetOrLease(asking, &pb.GetOrLeaseRequest{
			Key: key, Tags: r.tags, Wait: durationpb.New(wait),
			LeaseTtl: duration(r.options.LeaseTTL), RefreshBefore: duration(r.options.RefreshBefore),
		})
		return err
	})

	missing, stale := r.newLeases(), r.newLeases()
	defer missing.release(ctx, nil)
	for i, key := range keys {
		answer := answers[i]
		if answer.GetFound() {
			value, ok := r.decode(ctx, key, answer.Value)
			if !ok { // Its removal has voided any lease.
				pending = append(pending, key)
				continue
			}
			r.values[key] = value
		}
		switch {
		case answer.GetLease() != "" && answer.Found:
			stale.tokens[key] = answer.Lease
		case answer.GetLease() != "":
			missing.tokens[key] = answer.Lease
		case answer.GetFound():
		case answer.GetFailure() != nil:
			err = cmp.Or[error](err, &LoadError{key, answer.Failure.Message, answer.Failure.RetryAfter.AsDuration()})
		default:
			pending = append(pending, key)
		}
	}
	if len(stale.tokens) > 0 {
		go r.refresh(context.WithoutCancel(ctx), stale)
	}
	if err != nil || len(missing.tokens) == 0 {
		return pending, err
	}
	loaded, err := r.loadAndFill(ctx, missing)
	maps.Copy(r.values, loaded)
	return pending, err
}

// refresh has no caller to cancel it or to recover from its panic, so it does both itself.
func (r *readThrough[T]) refresh(ctx context.Context, held *leases) {
	ctx, cancel := context.WithTimeout(ctx, r.options.RefreshBefore+r.options.Wait)
	defer cancel()
	defer held.release(ctx, nil)
	defer func() {
		if cause := recover(); cause != nil {
			r.client.warn(ctx, "a refresh panicked", fmt.Errorf("%v", cause))
		}
	}()
	_, err := r.loadAndFill(ctx, held)
	r.client.warn(ctx, "a refresh failed, so the stale value stands", err)
}

func (r *readThrough[T]) loadAndFill(ctx context.Context, held *leases) (map[string]T, error) {
	keys := slices.Sorted(maps.Keys(held.tokens))
	defer held.keepAlive(ctx)()
	all, err := r.load(ctx, slices.Clone(keys))
	if err != nil {
		if ctx.Err() == nil && !errors.Is(err, context.Canceled) {
			held.release(ctx, err)
		}
		return nil, err
	}
	loaded := make(map[string]T, len(keys))
	for _, key := range keys {
		if value, ok := all[key]; ok {
			loaded[key] = value
		}
	}
	encoded, err := encodeAll(loaded)
	if err != nil {
		return nil, err
	}
	return loaded, held.fill(ctx, encoded)
}

func (c *Cache[T]) newLeases() *leases {
	return &leases{client: c.client, options: &c.options, tokens: map[string]string{}}
}

// allowWait gives a call that waits on the server that much more time than any other.
func (c *Client) allowWait(ctx context.Context, wait time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, wait+c.transport.timeout)
}
