package tallybox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

var (
	// ErrLockBusy means that others held the lock for the whole wait.
	ErrLockBusy = errors.New("tallybox: the lock is held by another")
	// ErrLockLost means that the lock could not be renewed in time, so another may hold it.
	ErrLockLost = errors.New("tallybox: the lock was lost")
)

// LockOptions are the settings of [Client.WithLock]. Each has a default.
type LockOptions struct {
	// TTL is how long a process that died keeps the lock. The default is 10 s.
	TTL time.Duration
	// Wait is how long to wait for the lock. The default is not to.
	Wait time.Duration
	// Limit makes a semaphore, which this many may hold at once. The default is 1.
	Limit int32
}

// WithLock runs work while it holds a lock, which it renews, and releases at the end.
//
// If the lock is lost, work's context is cancelled with the cause [ErrLockLost], and the error
// that WithLock returns matches it. The fence rises with each grant, so that what the lock guards
// can refuse a holder that was overtaken.
func (c *Client) WithLock(ctx context.Context, key string, options LockOptions, work func(ctx context.Context, fence int64) error) error {
	ttl := cmp.Or(options.TTL, 10*time.Second)
	request := &pb.AcquireRequest{
		Key: key, Holder: rand.Text(), Limit: new(cmp.Or(options.Limit, 1)),
		Ttl: durationpb.New(ttl), Wait: durationpb.New(options.Wait),
	}
	asking, cancel := c.allowWait(ctx, options.Wait)
	defer cancel()
	asked := time.Now()
	grant, err := c.RPC.Acquire(asking, request)
	if err == nil && !grant.Acquired {
		return ErrLockBusy
	}
	release := func() {
		_, err := c.RPC.Release(context.WithoutCancel(ctx), &pb.ReleaseRequest{Key: key, Holder: request.Holder})
		c.warn(ctx, "could not release a lock, which is left to run out", err)
	}
	if err != nil {
		if errors.Is(err, context.Canceled) || errors.Is(err, ErrDeadlineExceeded) {
			go release() // The grant may have been on its way.
		}
		return err
	}
	defer release()

	renewal := proto.CloneOf(request)
	renewal.Fence, renewal.Wait = grant.Fence, durationpb.New(0)
	// The TTL began at some point of the wait, so after a long one only a renewal tells what is left.
	if time.Since(asked) > ttl/3 {
		asked = time.Now()
		if renewed, err := c.RPC.Acquire(ctx, renewal); !renewed.GetAcquired() {
			return cmp.Or(err, ErrLockLost)
		}
	}

	// Renewal outlives a cancelled ctx, since work may take a while to stop.
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	working, lose := context.WithCancelCause(ctx)
	defer lose(nil)
	go func() {
		c.keepLock(renewing, renewal, asked)
		lose(ErrLockLost)
	}()
	err = work(working, grant.Fence)
	if context.Cause(working) == ErrLockLost {
		return errors.Join(ErrLockLost, err)
	}
	return err
}

// keepLock renews a lock until it is lost or ctx ends. It counts a TTL from when its request was
// sent, so it gives up before the server does.
func (c *Client) keepLock(ctx context.Context, renewal *pb.AcquireRequest, renewed time.Time) {
	ttl := renewal.Ttl.AsDuration()
	for pause := ttl / 3; sleep(ctx, min(pause, time.Until(renewed.Add(ttl)))); {
		asked := time.Now()
		inTime, cancel := context.WithDeadline(ctx, renewed.Add(ttl))
		reply, err := c.RPC.Acquire(inTime, renewal)
		cancel()
		switch {
		case reply.GetAcquired():
			renewed, pause = asked, ttl/3
		case err == nil || time.Since(renewed) >= ttl:
			return
		default:
			pause = ttl / 10
		}
	}
}
