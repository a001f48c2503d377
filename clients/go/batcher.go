package tallybox

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

const (
	// maxHold is the longest that a call waits for company, however slow the answers before it.
	maxHold = time.Millisecond
	// These two keep a Batch under the server's default max_request_size.
	maxOperations    = 256
	maxOperationSize = 16 << 10

	// The numbers of BatchRequest.operations and of OperationResult.error.
	operationsField, errorField protowire.Number = 1, 1
)

// batcher gathers concurrent calls into Batch RPCs, as Nagle's algorithm gathers bytes: a call
// leaves at once unless another left within maxHold and is still unanswered.
//
// Each caller encodes its own request and decodes its own result. So a bad request fails no other,
// and nothing touches a caller's messages once it has given up.
type batcher struct {
	conn *grpc.ClientConn

	mutex     sync.Mutex
	queue     []*queuedCall
	heldUntil time.Time
	timer     *time.Timer
	// departures counts the RPCs sent. Only the answer to the latest ends the hold, or else a few
	// slow answers would split the callers into ever more, ever smaller batches.
	departures uint64
}

type queuedCall struct {
	ctx           context.Context
	operationCase protowire.Number
	request       []byte

	// Once done is closed: an encoded OperationResult, or the failure of the whole Batch.
	done    chan struct{}
	result  []byte
	failure *Error
}

func (b *batcher) send(ctx context.Context, rpc *method, request, reply proto.Message) *Error {
	if departure, now := b.leaveAtOnce(); now {
		defer b.endHold(departure)
		return sendAlone(ctx, b.conn, rpc.path, request, reply)
	}
	size := proto.Size(request)
	if size > maxOperationSize {
		return sendAlone(ctx, b.conn, rpc.path, request, reply)
	}
	encoded, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(make([]byte, 0, size), request)
	if err != nil {
		return invalid(err)
	}
	call := &queuedCall{ctx: ctx, operationCase: rpc.operationCase.Number(), request: encoded, done: make(chan struct{})}
	b.enqueue(call)
	select {
	case <-call.done:
	case <-ctx.Done():
		return contextError(ctx)
	}
	failure := call.decode(reply)
	if failure != nil && call.mayPassAlone(failure) {
		return sendAlone(ctx, b.conn, rpc.path, request, reply)
	}
	return failure
}

func (b *batcher) leaveAtOnce() (departure uint64, now bool) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if len(b.queue) > 0 || time.Now().Before(b.heldUntil) {
		return 0, false
	}
	return b.startHold(), true
}

// startHold needs the mutex.
func (b *batcher) startHold() (departure uint64) {
	b.heldUntil = time.Now().Add(maxHold)
	b.departures++
	return b.departures
}

func (b *batcher) enqueue(call *queuedCall) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.queue = append(b.queue, call)
	if len(b.queue) == 1 {
		departure := b.departures
		b.timer = time.AfterFunc(time.Until(b.heldUntil), func() { b.endHold(departure) })
	}
	if len(b.queue) == maxOperations {
		b.depart()
	}
}

func (b *batcher) endHold(departure uint64) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if departure != b.departures {
		return
	}
	b.heldUntil = time.Time{}
	if len(b.queue) > 0 {
		b.depart()
	}
}

// depart needs the mutex.
func (b *batcher) depart() {
	b.timer.Stop()
	go b.sendBatch(b.queue, b.startHold())
	b.queue = make([]*queuedCall, 0, len(b.queue))
}

func (b *batcher) sendBatch(queue []*queuedCall, departure uint64) {
	var operations []byte
	var latest time.Time
	calls := queue[:0]
	for _, call := range queue {
		if call.ctx.Err() != nil {
			continue
		}
		if deadline, _ := call.ctx.Deadline(); deadline.After(latest) {
			latest = deadline
		}
		size := protowire.SizeTag(call.operationCase) + protowire.SizeBytes(len(call.request))
		operations = protowire.AppendVarint(protowire.AppendTag(operations, operationsField, protowire.BytesType), uint64(size))
		operations = protowire.AppendBytes(protowire.AppendTag(operations, call.operationCase, protowire.BytesType), call.request)
		calls = append(calls, call)
	}
	ctx, cancel := context.WithDeadline(context.Background(), latest)
	defer cancel()

	// Fields that a message does not know pass through it as bytes.
	var request, response emptypb.Empty
	request.ProtoReflect().SetUnknown(operations)
	failure := sendAlone(ctx, b.conn, pb.CacheService_Batch_FullMethodName, &request, &response)
	b.endHold(departure)

	results := []byte(response.ProtoReflect().GetUnknown())
	for _, call := range calls {
		call.failure = failure
		_, call.result, results = firstField(results)
		close(call.done)
	}
}

func (c *queuedCall) decode(reply proto.Message) *Error {
	if c.failure != nil {
		failure := *c.failure
		return &failure
	}
	number, body, _ := firstField(c.result)
	if number == c.operationCase && proto.Unmarshal(body, reply) == nil {
		return nil
	}
	var failed pb.OperationError
	if number == errorField && proto.Unmarshal(body, &failed) == nil {
		return &Error{Code: codes.Code(failed.Code), Reason: Reason(failed.Reason), Message: failed.Message}
	}
	return &Error{Code: codes.Internal, Message: "the answer does not match the request"}
}

// mayPassAlone tells whether the call was refused, unrun, for what may be its company's fault.
func (c *queuedCall) mayPassAlone(failure *Error) bool {
	if c.failure == nil {
		return failure.Reason == ErrReplyTooLarge
	}
	return failure.Code == codes.InvalidArgument || failure.Code == codes.OutOfRange || failure.Code == codes.PermissionDenied
}

// firstField splits off a field that holds a message. Without one, it returns zeros.
func firstField(message []byte) (number protowire.Number, body, rest []byte) {
	number, _, tagSize := protowire.ConsumeTag(message)
	if tagSize < 0 {
		return 0, nil, nil
	}
	body, size := protowire.ConsumeBytes(message[tagSize:])
	if size < 0 {
		return 0, nil, nil
	}
	return number, body, message[tagSize+size:]
}
