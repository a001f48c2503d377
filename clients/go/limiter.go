package tallybox

import (
	"context"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

// A Rule is one limit. Set its Name, Burst or Calendar as the generated type describes.
type Rule = *pb.Rule

// FixedWindow allows limit in a window that opens at its first charge.
func FixedWindow(limit int64, period time.Duration) Rule {
	return &pb.Rule{Limit: limit, Period: durationpb.New(period), Algorithm: pb.Algorithm_ALGORITHM_FIXED_WINDOW}
}

// SlidingWindow allows limit in any span of one period.
func SlidingWindow(limit int64, period time.Duration) Rule {
	return &pb.Rule{Limit: limit, Period: durationpb.New(period), Algorithm: pb.Algorithm_ALGORITHM_SLIDING_WINDOW}
}

// TokenBucket refills evenly, by limit in each period.
func TokenBucket(limit int64, period time.Duration) Rule {
	return &pb.Rule{Limit: limit, Period: durationpb.New(period), Algorithm: pb.Algorithm_ALGORITHM_TOKEN_BUCKET}
}

// A Fallback is what a [Limiter] decides when Tallybox or its Redis cannot be reached.
type Fallback int

// The fallbacks. The default is to return the error.
const (
	FallbackError Fallback = iota
	FallbackAllow
	FallbackDeny
)

// LimiterOptions are the settings of a [Limiter], which needs Rules or a Policy.
type LimiterOptions struct {
	// Rules must all allow a charge, or none of them is charged.
	Rules []Rule
	// Policy names rules in the server's settings.
	Policy string
	// WhenUnreachable is the decision if there is no answer.
	WhenUnreachable Fallback
	// Timeout bounds a decision, and so the wait for a fallback. The default is the client's.
	Timeout time.Duration
	// SettleWithin is how long a reservation can be settled. The default is 10 minutes.
	SettleWithin time.Duration
}

// A Limiter applies the same rules to each subject, such as a user or an address.
type Limiter struct {
	client  *Client
	options LimiterOptions
}

// NewLimiter makes no call: the first decision checks the rules.
func NewLimiter(client *Client, options LimiterOptions) *Limiter {
	if options.Timeout == 0 {
		options.Timeout = client.transport.timeout
	}
	return &Limiter{client, options}
}

// A Charge says more of what is asked than its subject.
type Charge func(*pb.RateLimitRequest)

// Cost charges this much, instead of one.
func Cost(cost int64) Charge {
	return func(request *pb.RateLimitRequest) { request.Cost = &cost }
}

// Costs charges the rules of these names a cost of their own.
func Costs(costs map[string]int64) Charge {
	return func(request *pb.RateLimitRequest) { request.Costs = costs }
}

// Subkey names the part of the subject that a policy's per_subkey rules count.
func Subkey(subkey string) Charge {
	return func(request *pb.RateLimitRequest) { request.Subkey = subkey }
}

// A Decision is the answer to a charge.
type Decision struct {
	Allowed bool
	// RetryAfter is, on a denial, the time until the same charge could pass.
	RetryAfter time.Duration
	// NeverFits means that the cost is more than some rule ever allows.
	NeverFits bool
	// Rules tells where each rule stands. It is empty for a fallback.
	Rules []RuleStatus
	// Unreachable is the failure that made this a fallback, if it is one.
	Unreachable error
}

// RuleStatus is where one rule stands.
type RuleStatus struct {
	Name             string
	Allowed          bool
	Limit, Remaining int64
	// ResetAfter is the time until the allowance is full again.
	ResetAfter time.Duration
}

// Allow charges a subject, exactly once, if every rule allows it.
func (l *Limiter) Allow(ctx context.Context, key string, charge ...Charge) (Decision, error) {
	decision, _, err := l.decide(ctx, l.request(key, pb.RateLimitAction_RATE_LIMIT_ACTION_UNSPECIFIED, charge))
	return decision, err
}

// Peek tells whether a charge would be allowed, and changes nothing.
func (l *Limiter) Peek(ctx context.Context, key string, charge ...Charge) (Decision, error) {
	decision, _, err := l.decide(ctx, l.request(key, pb.RateLimitAction_RATE_LIMIT_ACTION_PEEK, charge))
	return decision, err
}

// A Reservation is an estimate that was charged. One that is never settled stays charged.
type Reservation struct {
	Decision
	limiter *Limiter
	settle  *pb.RateLimitRequest
}

// Reserve charges an estimate, for work whose cost is known only afterwards.
func (l *Limiter) Reserve(ctx context.Context, key string, estimate ...Charge) (Reservation, error) {
	request := l.request(key, pb.RateLimitAction_RATE_LIMIT_ACTION_RESERVE, estimate)
	request.SettleWithin = duration(l.options.SettleWithin)
	decision, token, err := l.decide(ctx, request)
	settle := l.request(key, pb.RateLimitAction_RATE_LIMIT_ACTION_SETTLE, nil)
	settle.Subkey, settle.Reservation = request.Subkey, token
	return Reservation{decision, l, settle}, err
}

// Settle replaces the estimate by the true cost, once. It returns false if there was nothing to
// settle: the reservation was denied, was a fallback, or has run out.
func (r Reservation) Settle(ctx context.Context, actual ...Charge) (bool, error) {
	if r.settle.GetReservation() == "" {
		return false, nil
	}
	request := proto.CloneOf(r.settle)
	for _, apply := range actual {
		apply(request)
	}
	reply, err := r.limiter.client.RPC.RateLimit(ctx, request)
	return reply.GetAllowed(), err
}

func (l *Limiter) request(key string, action pb.RateLimitAction, charge []Charge) *pb.RateLimitRequest {
	request := &pb.RateLimitRequest{Key: key, Action: action, Rules: l.options.Rules, Policy: l.options.Policy}
	for _, apply := range charge {
		apply(request)
	}
	return request
}

func (l *Limiter) decide(ctx context.Context, request *pb.RateLimitRequest) (decision Decision, reservation string, err error) {
	ctx, cancel := context.WithTimeout(ctx, l.options.Timeout)
	defer cancel()
	var reply pb.RateLimitResponse
	err = l.client.transport.call(ctx, request, &reply)
	switch {
	case unreachable(err) && l.options.WhenUnreachable == FallbackAllow:
		return Decision{Allowed: true, Unreachable: err}, "", nil
	case unreachable(err) && l.options.WhenUnreachable == FallbackDeny:
		return Decision{RetryAfter: time.Second, Unreachable: err}, "", nil
	case err != nil:
		return Decision{}, "", err
	}
	rules := make([]RuleStatus, len(reply.Rules))
	for i, rule := range reply.Rules {
		rules[i] = RuleStatus{rule.Name, rule.Allowed, rule.Limit, rule.Remaining, rule.ResetAfter.AsDuration()}
	}
	return Decision{reply.Allowed, reply.RetryAfter.AsDuration(), reply.NeverFits, rules, nil}, reply.Reservation, nil
}
