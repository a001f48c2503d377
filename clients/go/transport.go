package tallybox

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	spancodes "go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
)

const (
	retries    = 4
	firstPause = 50 * time.Millisecond
	// idMargin keeps a request id past its call's deadline, for an attempt that Redis runs late.
	idMargin = 5 * time.Second
)

// transport lies under the generated stubs. It gives each call its deadline, span, request id and
// retries.
type transport struct {
	*grpc.ClientConn
	batcher  *batcher
	timeout  time.Duration
	tracer   trace.Tracer
	idPrefix string
	lastID   atomic.Uint64
}

// Invoke takes the calls of the generated stubs.
func (t *transport) Invoke(ctx context.Context, _ string, args, reply any, options ...grpc.CallOption) error {
	request := args.(proto.Message)
	if methodOf(request).lacksID(request) {
		request = proto.Clone(request) // Its owner may send it again, as a new call.
	}
	// Every stub passes this option, which only marks the method for statistics.
	options = slices.DeleteFunc(options, func(option grpc.CallOption) bool {
		_, static := option.(grpc.StaticMethodCallOption)
		return static
	})
	return t.call(ctx, request, reply.(proto.Message), options...)
}

// call may write a request id into the request.
func (t *transport) call(ctx context.Context, request, reply proto.Message, options ...grpc.CallOption) error {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, t.timeout)
		defer cancel()
	}
	rpc := methodOf(request)
	var span trace.Span
	if trace.SpanContextFromContext(ctx).IsSampled() {
		ctx, span = t.startSpan(ctx, rpc)
		defer span.End()
	}
	failure := t.retry(ctx, rpc, request, reply, options)
	if failure == nil {
		return nil
	}
	if span != nil {
		// The name alone, because a message may quote a key.
		span.SetAttributes(attribute.String("error.type", failure.name()))
		span.SetStatus(spancodes.Error, failure.name())
	}
	return failure
}

func (t *transport) startSpan(ctx context.Context, rpc *method) (context.Context, trace.Span) {
	ctx, span := t.tracer.Start(ctx, rpc.path[1:], trace.WithSpanKind(trace.SpanKindClient),
		trace.WithAttributes(attribute.String("rpc.system.name", "grpc"), attribute.String("rpc.method", rpc.path[1:])))
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	outgoing, _ := metadata.FromOutgoingContext(ctx)
	outgoing = outgoing.Copy()
	for name, value := range carrier {
		outgoing.Set(name, value)
	}
	return metadata.NewOutgoingContext(ctx, outgoing), span
}

func (t *transport) retry(ctx context.Context, rpc *method, request, reply proto.Message, options []grpc.CallOption) *Error {
	deadline, _ := ctx.Deadline()
	ownID := rpc.lacksID(request)
	if ownID {
		id := t.idPrefix + strconv.FormatUint(t.lastID.Add(1), 36)
		keep := durationpb.New(max(time.Until(deadline), 0) + idMargin)
		request.ProtoReflect().Set(rpc.requestID, protoreflect.ValueOfString(id))
		request.ProtoReflect().Set(rpc.requestIDTTL, protoreflect.ValueOfMessage(keep.ProtoReflect()))
	}
	repeatable := rpc.harmless || rpc.requestID != nil

	// inDoubt means that a write may have been applied, which a new call would apply again.
	inDoubt := false
	for attempt := 0; ; attempt++ {
		failure := t.attempt(ctx, rpc, request, reply, options)
		if failure != nil && ctx.Err() != nil {
			return contextError(ctx)
		}
		if failure == nil || failure.Code != codes.Unavailable {
			return failure
		}
		// Given an id, the server says REDIS_UNAVAILABLE also when Redis's reply was lost.
		inDoubt = inDoubt || failure.lost && (ownID || !repeatable) || ownID && failure.Reason == ErrRedisUnavailable
		pause := max(firstPause<<attempt, failure.pushback)
		pause += rand.N(pause / 2)
		if attempt == retries || inDoubt && !repeatable || failure.pushback < 0 || pause >= time.Until(deadline) {
			if inDoubt {
				return &Error{Code: codes.Unknown, Reason: ErrOutcomeUnknown, Message: failure.Message}
			}
			return failure
		}
		if !sleep(ctx, pause) {
			return contextError(ctx)
		}
	}
}

func (t *transport) attempt(ctx context.Context, rpc *method, request, reply proto.Message, options []grpc.CallOption) *Error {
	// Headers, a trace's among them, and options belong to a whole RPC.
	if _, hasHeaders := metadata.FromOutgoingContext(ctx); hasHeaders || len(options) > 0 || !rpc.fitsBatch(request) {
		return sendAlone(ctx, t.ClientConn, rpc.path, request, reply, options...)
	}
	return t.batcher.send(ctx, rpc, request, reply)
}

func sendAlone(ctx context.Context, conn *grpc.ClientConn, path string, request, reply proto.Message, options ...grpc.CallOption) *Error {
	var trailer metadata.MD
	var server peer.Peer
	err := conn.Invoke(ctx, path, request, reply, append([]grpc.CallOption{grpc.Trailer(&trailer), grpc.Peer(&server)}, options...)...)
	if err == nil {
		return nil
	}
	// gRPC reports a request that it cannot encode as it does a broken stream.
	if _, err := proto.Marshal(request); err != nil {
		return invalid(err)
	}
	return errorOf(err, trailer, server.Addr != nil)
}

// sleep returns false if the context ends first.
func sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-time.After(pause):
		return true
	case <-ctx.Done():
		return false
	}
}
