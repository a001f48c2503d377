package tallybox

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

// maxFailureSize is the server's limit on the message of a shared failure.
const maxFailureSize = 1024

// leases are the duty to load some keys. Each ends in a fill or a release.
type leases struct {
	client  *Client
	options *CacheOptions
	tokens  map[string]string
}

// keepAlive renews the leases until stop is called. One that was voided stays void, and its fill
// stores nothing.
func (l *leases) keepAlive(ctx context.Context) (stop func()) {
	ctx, stop = context.WithCancel(ctx)
	tokens := maps.Clone(l.tokens)
	go func() {
		for sleep(ctx, l.options.LeaseTTL/3) {
			err := each(slices.Collect(maps.Keys(tokens)), func(_ int, key string) error {
				ctx, cancel := context.WithTimeout(ctx, l.options.LeaseTTL/3)
				defer cancel()
				_, err := l.client.RPC.RenewLease(ctx, &pb.RenewLeaseRequest{Key: key, Lease: tokens[key], LeaseTtl: duration(l.options.LeaseTTL)})
				return err
			})
			if ctx.Err() == nil {
				l.client.warn(ctx, "could not renew a lease", err)
			}
		}
	}()
	return stop
}

// fill fails only on the caller's own mistake, such as a negative TTL. Anything else just leaves
// an entry uncached, which is no reason to throw away what was loaded.
func (l *leases) fill(ctx context.Context, values map[string][]byte) error {
	ctx, ttl := context.WithoutCancel(ctx), l.options.TTL
	keys := slices.Collect(maps.Keys(values))
	filled := make([]bool, len(keys))
	err := each(keys, func(i int, key string) error {
		_, err := l.client.RPC.Fill(ctx, &pb.FillRequest{
			Key: key, Lease: l.tokens[key], Value: values[key],
			Ttl: duration(ttl), NoExpiry: ttl == NoExpiry, Jitter: duration(l.options.Jitter),
		})
		filled[i] = err == nil
		return err
	})
	for i, key := range keys {
		if filled[i] {
			delete(l.tokens, key)
		}
	}
	if errors.Is(err, ErrInvalidField) {
		return err
	}
	l.client.warn(ctx, "could not store a loaded value", err)
	return nil
}

// release gives up the leases that are left, and tells the waiters of the cause if there is one.
func (l *leases) release(ctx context.Context, cause error) {
	var failure *pb.LoadFailure
	if cause != nil && l.options.FailureTTL > 0 {
		message := cause.Error()
		message = strings.ToValidUTF8(message[:min(len(message), maxFailureSize)], "")
		failure = &pb.LoadFailure{Message: message, RetryAfter: duration(l.options.FailureTTL)}
	}
	ctx = context.WithoutCancel(ctx)
	l.client.warn(ctx, "could not release a lease, which is left to run out", each(slices.Collect(maps.Keys(l.tokens)), func(_ int, key string) error {
		_, err := l.client.RPC.ReleaseLease(ctx, &pb.ReleaseLeaseRequest{Key: key, Lease: l.tokens[key], Failure: failure})
		return err
	}))
	clear(l.tokens)
}
