// Package tallybox is the client of Tallybox, a cache-and-counter service in front of Redis or
// Valkey.
//
// A [Client] stores bytes, counts and takes locks. A [Cache] stores typed values, and loads a
// missing one once across all processes. A [Limiter] decides on rate limits. Every other RPC is a
// method of [Client.RPC].
//
// Concurrent calls travel together, and may apply in any order. A call whose answer is lost is
// repeated only if that cannot apply it twice.
package tallybox

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

// Options are the settings of a [Client]. Each has a default.
type Options struct {
	// Address is host:port or unix:///path. The default is localhost:50051. Calls are spread over
	// all the addresses that a host has.
	Address string
	// Namespace holds every key. The default is the server's choice.
	Namespace string
	// Token is the credential, if the server asks for one.
	Token string
	// TLS turns TLS on. An empty tls.Config trusts the system's roots.
	TLS *tls.Config
	// Timeout bounds a call and its retries, if its context has no deadline. The default is 5 s.
	Timeout time.Duration
	// TracerProvider makes the spans. The default is the global one.
	TracerProvider trace.TracerProvider
	// Logger hears of failures that no call returns. The default is slog.Default.
	Logger *slog.Logger
	// DialOptions go to grpc.NewClient, after the client's own.
	DialOptions []grpc.DialOption
}

// A Client is safe for concurrent use. Make one, and keep it for the life of the process.
type Client struct {
	// RPC and Admin are the generated stubs, with this client's connection, batching, retries
	// and errors. Their streams are plain gRPC streams.
	RPC   pb.CacheServiceClient
	Admin pb.AdminServiceClient

	transport *transport
	logger    *slog.Logger
}

// NewClient does not wait for the server. The first call connects, and a connection that breaks
// is replaced.
func NewClient(options Options) (*Client, error) {
	security := insecure.NewCredentials()
	if options.TLS != nil {
		security = credentials.NewTLS(options.TLS)
	}
	// gRPC's own pauses grow to two minutes, which would outlast the outage that caused them.
	reconnect := backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second}
	conn, err := grpc.NewClient(cmp.Or(options.Address, "localhost:50051"), append([]grpc.DialOption{
		grpc.WithTransportCredentials(security),
		grpc.WithPerRPCCredentials(headersOf(options)),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: 5 * time.Second}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 30 * time.Second, Timeout: 10 * time.Second}),
		// A window that grows by itself costs a ping for each answer.
		grpc.WithStaticStreamWindowSize(4 << 20),
		grpc.WithStaticConnWindowSize(16 << 20),
		// The server's max_reply_size is the limit.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(1<<31 - 1)),
	}, options.DialOptions...)...)
	if err != nil {
		return nil, fmt.Errorf("tallybox: %w", err)
	}
	transport := &transport{
		ClientConn: conn,
		batcher:    &batcher{conn: conn},
		timeout:    cmp.Or(options.Timeout, 5*time.Second),
		tracer:     cmp.Or(options.TracerProvider, otel.GetTracerProvider()).Tracer("tallybox"),
		idPrefix:   rand.Text()[:16],
	}
	return &Client{
		RPC:       pb.NewCacheServiceClient(transport),
		Admin:     pb.NewAdminServiceClient(transport),
		transport: transport,
		logger:    cmp.Or(options.Logger, slog.Default()),
	}, nil
}

// Close ends the connection, and with it the calls in flight.
func (c *Client) Close() error {
	return c.transport.Close()
}

// headers go with every call.
type headers map[string]string

func headersOf(options Options) headers {
	all := headers{}
	if options.Namespace != "" {
		all["tallybox-namespace"] = options.Namespace
	}
	if options.Token != "" {
		all["authorization"] = "Bearer " + options.Token
	}
	return all
}

func (h headers) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return h, nil
}

// RequireTransportSecurity is false because a sidecar or a mesh may be what secures the way.
func (headers) RequireTransportSecurity() bool { return false }
