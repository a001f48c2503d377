package tallybox

import (
	"context"
	"errors"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// A Reason says why a call failed. Test for one with errors.Is(err, tallybox.ErrWrongType).
type Reason string

func (r Reason) Error() string { return string(r) }

// Error is the failure of a call. After codes.Unavailable it is safe to make the call again. After
// [ErrOutcomeUnknown] or [ErrDeadlineExceeded], a write may have been applied.
type Error struct {
	Code codes.Code
	// Reason is empty if the failure came from the connection or a proxy.
	Reason  Reason
	Message string

	// lost means that the request may have reached the server, and no answer came.
	lost bool
	// pushback is how long the server asked to be left alone. Negative means for good.
	pushback time.Duration
}

func (e *Error) Error() string {
	return "tallybox: " + e.name() + ": " + e.Message
}

// Is matches the error's [Reason], and the context error of the same meaning.
func (e *Error) Is(target error) bool {
	return target == e.Reason ||
		target == context.DeadlineExceeded && e.Code == codes.DeadlineExceeded ||
		target == context.Canceled && e.Code == codes.Canceled
}

// GRPCStatus lets status.Code read the error.
func (e *Error) GRPCStatus() *status.Status {
	return status.New(e.Code, e.Message)
}

func (e *Error) name() string {
	if e.Reason == "" {
		return e.Code.String()
	}
	return string(e.Reason)
}

// errorOf reads what gRPC returned. sent tells whether a connection took the request.
func errorOf(err error, trailer metadata.MD, sent bool) *Error {
	failed := status.Convert(err)
	e := &Error{Code: failed.Code(), Message: failed.Message()}
	for _, detail := range failed.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "tallybox" {
			e.Reason = Reason(info.Reason)
		}
	}
	if pushback := trailer.Get("grpc-retry-pushback-ms"); len(pushback) > 0 {
		milliseconds, _ := strconv.ParseInt(pushback[0], 10, 32)
		e.pushback = time.Duration(milliseconds) * time.Millisecond
	}
	switch e.Code {
	case codes.DeadlineExceeded:
		e.Reason = ErrDeadlineExceeded
	case codes.Unavailable, codes.Internal, codes.Canceled, codes.Unknown:
		if e.Reason == "" && sent {
			e.Code, e.lost = codes.Unavailable, true
		}
	}
	return e
}

func contextError(ctx context.Context) *Error {
	return errorOf(status.FromContextError(ctx.Err()).Err(), nil, false)
}

func invalid(err error) *Error {
	return &Error{Code: codes.InvalidArgument, Reason: ErrInvalidField, Message: err.Error()}
}

// unreachable tells a failure to get an answer from a refusal.
func unreachable(err error) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && (e.Code == codes.Unavailable || e.Code == codes.DeadlineExceeded || e.Reason == ErrOutcomeUnknown)
}
