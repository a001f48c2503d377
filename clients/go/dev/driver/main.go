// Driver runs the commands of clients/conformance through the Go client.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/trace"

	tallybox "github.com/tallybox/tallybox/clients/go"
	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

type command struct {
	ID, Target                    int
	Do, Type, Key, Parent         string
	Address, Namespace, Token, CA string
	Policy, Subkey, Fallback      string
	Keys, Tags                    []string
	Value                         json.RawMessage
	Values                        map[string]string
	By, Cost                      *int64
	Limit, Settle                 int64
	Peek, Error                   bool
	TTL, Timeout, Wait            milliseconds
	LeaseTTL                      milliseconds `json:"lease_ttl"`
	RefreshBefore                 milliseconds `json:"refresh_before"`
	FailureTTL                    milliseconds `json:"failure_ttl"`

	cancel  context.CancelFunc
	resumes chan *command
}

type milliseconds struct{ time.Duration }

func (m *milliseconds) UnmarshalJSON(text []byte) (err error) {
	if m.Duration = tallybox.NoExpiry; string(text) != `"forever"` {
		m.Duration, err = time.ParseDuration(string(text) + "ms")
	}
	return err
}

type record struct {
	Name   string `json:"name"`
	Scores []int  `json:"scores"`
}

type message = map[string]any

var (
	client    *tallybox.Client
	commands  sync.Map
	printing  sync.Mutex
	errLoader = errors.New(strings.Repeat("é", 2000))
)

func main() {
	otel.SetTracerProvider(trace.NewTracerProvider())
	for input := json.NewDecoder(os.Stdin); ; {
		var line []*command
		if input.Decode(&line) != nil {
			return
		}
		for _, c := range line {
			ctx := propagation.TraceContext{}.Extract(context.Background(), propagation.MapCarrier{"traceparent": c.Parent})
			ctx, c.cancel = context.WithCancel(ctx)
			c.resumes = make(chan *command, 1)
			commands.Store(c.ID, c)
			go func() {
				if result, err := c.perform(ctx); err != nil {
					c.say("fails", nameOf(err))
				} else {
					c.say("gives", result)
				}
			}()
		}
	}
}

func (c *command) say(what string, value any) {
	printing.Lock()
	defer printing.Unlock()
	if err := json.NewEncoder(os.Stdout).Encode(message{"id": c.ID, what: value}); err != nil {
		panic(err)
	}
}

func nameOf(err error) string {
	for name, known := range map[string]error{"LOADER": errLoader, "LOCK_BUSY": tallybox.ErrLockBusy, "LOCK_LOST": tallybox.ErrLockLost} {
		if errors.Is(err, known) {
			return name
		}
	}
	if _, shared := errors.AsType[*tallybox.LoadError](err); shared {
		return "LOAD_FAILED"
	}
	failure, ofCall := errors.AsType[*tallybox.Error](err)
	switch {
	case errors.Is(err, context.Canceled):
		return "CANCELLED"
	case ofCall && failure.Reason != "":
		return string(failure.Reason)
	case ofCall:
		return strings.ToUpper(failure.Code.String())
	}
	return err.Error()
}

func (c *command) perform(ctx context.Context) (any, error) {
	switch c.Do {
	case "connect":
		return nil, c.connect()
	case "resume", "cancel":
		target, _ := commands.Load(c.Target)
		if c.Do == "cancel" {
			target.(*command).cancel()
		} else {
			target.(*command).resumes <- c
		}
		return nil, nil
	case "get", "set":
		return map[string]func(context.Context, *command) (any, error){
			"": typed[string], "text": typed[string], "bytes": typed[[]byte], "integer": typed[int64], "record": typed[record],
		}[c.Type](ctx, c)
	case "get_many":
		return cacheFor[string](c).GetMany(ctx, c.Keys...)
	case "set_many":
		return nil, cacheFor[string](c).SetMany(ctx, c.Values)
	case "delete":
		return client.Delete(ctx, c.Keys...)
	case "expire":
		return client.Expire(ctx, c.Key, c.TTL.Duration)
	case "ttl":
		ttl, found, err := client.TTL(ctx, c.Key)
		if ttl == tallybox.NoExpiry {
			return "forever", err
		}
		return ifFound(ttl.Milliseconds(), found, err)
	case "incr":
		if c.Timeout.Duration != 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, c.Timeout.Duration)
			defer cancel()
		}
		if c.By != nil {
			return client.IncrBy(ctx, c.Key, *c.By, c.TTL.Duration)
		}
		return client.Incr(ctx, c.Key)
	case "zincr_by":
		reply, err := client.RPC.ZIncrBy(ctx, &pb.ZIncrByRequest{Key: c.Key, Member: "ada"})
		return reply.GetScore(), err
	case "invalidate":
		return client.InvalidateTags(ctx, c.Tags...)
	case "limit", "reserve":
		return c.limit(ctx)
	case "load":
		return cacheFor[string](c).GetOrLoad(ctx, c.Key, func(ctx context.Context) (string, error) {
			values, err := c.pause(ctx, []string{c.Key})
			return values[c.Key], err
		}, c.Tags...)
	case "load_many":
		return cacheFor[string](c).GetOrLoadMany(ctx, c.Keys, func(ctx context.Context, keys []string) (map[string]string, error) {
			return c.pause(ctx, keys)
		}, c.Tags...)
	case "lock":
		options := tallybox.LockOptions{TTL: c.TTL.Duration, Wait: c.Wait.Duration, Limit: int32(c.Limit)}
		return nil, client.WithLock(ctx, c.Key, options, func(ctx context.Context, fence int64) error {
			_, err := c.pause(ctx, strconv.FormatInt(fence, 10))
			return err
		})
	}
	return nil, errors.New("unknown command")
}

func (c *command) connect() error {
	options := tallybox.Options{Address: c.Address, Namespace: c.Namespace, Token: c.Token, Timeout: c.Timeout.Duration}
	if c.CA != "" {
		pem, err := os.ReadFile(c.CA)
		if err != nil {
			return err
		}
		options.TLS = &tls.Config{RootCAs: x509.NewCertPool()}
		options.TLS.RootCAs.AppendCertsFromPEM(pem)
	}
	var closeErr, err error
	if client != nil {
		closeErr = client.Close()
	}
	client, err = tallybox.NewClient(options)
	return errors.Join(closeErr, err)
}

func (c *command) pause(ctx context.Context, running any) (map[string]string, error) {
	c.say("running", running)
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case resume := <-c.resumes:
		if resume.Error {
			return nil, errLoader
		}
		return resume.Values, nil
	}
}

func (c *command) limit(ctx context.Context) (any, error) {
	fallbacks := map[string]tallybox.Fallback{"allow": tallybox.FallbackAllow, "deny": tallybox.FallbackDeny}
	options := tallybox.LimiterOptions{Policy: c.Policy, Timeout: c.Timeout.Duration, WhenUnreachable: fallbacks[c.Fallback]}
	if c.Policy == "" {
		options.Rules = []tallybox.Rule{tallybox.FixedWindow(c.Limit, time.Hour)}
	}
	limiter, charge := tallybox.NewLimiter(client, options), []tallybox.Charge{tallybox.Subkey(c.Subkey)}
	if c.Cost != nil {
		charge = append(charge, tallybox.Cost(*c.Cost))
	}
	if c.Do == "reserve" {
		reservation, err := limiter.Reserve(ctx, c.Key, charge...)
		settled, settleErr := reservation.Settle(ctx, tallybox.Cost(c.Settle))
		return message{"allowed": reservation.Allowed, "settled": settled}, errors.Join(err, settleErr)
	}
	decide := limiter.Allow
	if c.Peek {
		decide = limiter.Peek
	}
	decision, err := decide(ctx, c.Key, charge...)
	result := message{"allowed": decision.Allowed, "remaining": nil}
	for _, rule := range decision.Rules {
		result["remaining"] = rule.Remaining
	}
	return result, err
}

func cacheFor[T any](c *command) *tallybox.Cache[T] {
	return tallybox.NewCache[T](client, tallybox.CacheOptions{
		TTL: c.TTL.Duration, Wait: c.Wait.Duration, LeaseTTL: c.LeaseTTL.Duration,
		RefreshBefore: c.RefreshBefore.Duration, FailureTTL: c.FailureTTL.Duration,
	})
}

func typed[T any](ctx context.Context, c *command) (any, error) {
	if c.Do == "get" {
		return ifFound(cacheFor[T](c).Get(ctx, c.Key))
	}
	var value T
	if err := json.Unmarshal(c.Value, &value); err != nil {
		return nil, err
	}
	return nil, cacheFor[T](c).Set(ctx, c.Key, value)
}

func ifFound[T any](value T, found bool, err error) (any, error) {
	if !found {
		return nil, err
	}
	return value, err
}
