// This program does what the other examples do, on bare generated stubs, as a language with no client has to.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "example/gen/tallybox/v1"
)

// getOrLoad reads through the cache. Of all the callers that miss at once, one gets the lease and
// loads. The rest wait for it.
func getOrLoad(ctx context.Context, cache pb.CacheServiceClient, key string, load func() ([]byte, error)) ([]byte, error) {
	entry, err := cache.GetOrLease(ctx, &pb.GetOrLeaseRequest{Key: key})
	if err != nil || entry.Found {
		return entry.GetValue(), err
	}
	if entry.Lease == "" { // The wait ran out.
		return load()
	}
	value, err := load()
	if err != nil {
		_, releaseErr := cache.ReleaseLease(ctx, &pb.ReleaseLeaseRequest{Key: key, Lease: entry.Lease})
		return nil, errors.Join(err, releaseErr)
	}
	_, err = cache.Fill(ctx, &pb.FillRequest{Key: key, Lease: entry.Lease, Value: value, Ttl: durationpb.New(5 * time.Minute)})
	return value, err
}

func loadProfile() ([]byte, error) {
	fmt.Println("loading the profile")
	return []byte("Ada Lovelace"), nil
}

func logIn(ctx context.Context, cache pb.CacheServiceClient, user string) error {
	decision, err := cache.RateLimit(ctx, &pb.RateLimitRequest{
		Key:       "login:" + user,
		Rules:     []*pb.Rule{{Limit: 3, Period: durationpb.New(10 * time.Minute)}},
		RequestId: rand.Text(), // With it, a retry cannot charge twice.
	})
	if err != nil {
		return err
	}
	if decision.Allowed {
		fmt.Printf("login allowed, %d left\n", decision.Rules[0].Remaining)
	} else {
		fmt.Printf("login denied, retry in %ds\n", decision.RetryAfterSeconds)
	}
	return nil
}

func updateLeaderboard(ctx context.Context, cache pb.CacheServiceClient) error {
	rounds := []struct {
		player string
		points float64
	}{{"ada", 70}, {"grace", 95}, {"ada", 50}}
	for _, round := range rounds {
		score := &pb.ZIncrByRequest{Key: "leaderboard", Member: round.player, By: &round.points, RequestId: rand.Text()}
		if _, err := cache.ZIncrBy(ctx, score); err != nil {
			return err
		}
	}
	topTen, err := cache.ZRange(ctx, &pb.ZRangeRequest{Key: "leaderboard", Stop: proto.Int64(9), Reverse: true})
	for i, entry := range topTen.GetMembers() {
		fmt.Printf("%d. %s %.0f\n", i+1, entry.Member, entry.Score)
	}
	return err
}

// reasonOf returns the reason of a failure. Messages may change between versions. Reasons do not.
func reasonOf(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.Reason
		}
	}
	return ""
}

func run(ctx context.Context, cache pb.CacheServiceClient) error {
	for range 2 {
		profile, err := getOrLoad(ctx, cache, "profile:ada", loadProfile)
		if err != nil {
			return err
		}
		fmt.Printf("profile: %s\n", profile)
	}
	for range 4 {
		if err := logIn(ctx, cache, "ada"); err != nil {
			return err
		}
	}
	if err := updateLeaderboard(ctx, cache); err != nil {
		return err
	}
	_, err := cache.GetInt(ctx, &pb.GetIntRequest{Key: "profile:ada"})
	fmt.Println("a profile is no counter:", reasonOf(err))
	return nil
}

func connect() (*grpc.ClientConn, error) {
	serviceConfig, err := os.ReadFile(os.Getenv("SERVICE_CONFIG"))
	if err != nil {
		return nil, err
	}
	return grpc.NewClient(os.Getenv("TALLYBOX_ADDRESS"),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(string(serviceConfig)),
		grpc.WithStatsHandler(otelgrpc.NewClientHandler()))
}

func startTracing(ctx context.Context) (*trace.TracerProvider, error) {
	provider := trace.NewTracerProvider()
	otel.SetTracerProvider(provider)
	otel.SetTextMapPropagator(propagation.TraceContext{})
	if os.Getenv("OTEL_TRACES_EXPORTER") == "none" {
		return provider, nil
	}
	exporter, err := otlptracehttp.New(ctx)
	if err != nil {
		return nil, err
	}
	provider.RegisterSpanProcessor(trace.NewBatchSpanProcessor(exporter))
	return provider, nil
}

func main() {
	ctx := context.Background()
	provider, err := startTracing(ctx)
	if err != nil {
		log.Fatal(err)
	}
	conn, err := connect()
	if err != nil {
		log.Fatal(err)
	}

	// Every call names its namespace. A token would go here too: "authorization", "Bearer ...".
	traced, span := provider.Tracer("example").Start(ctx, "example")
	err = run(metadata.AppendToOutgoingContext(traced, "tallybox-namespace", "example-stubs"), pb.NewCacheServiceClient(conn))
	span.End()
	if err := errors.Join(err, conn.Close(), provider.Shutdown(ctx)); err != nil {
		log.Fatal(err)
	}
}
