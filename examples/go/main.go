// This program caches a profile, limits a login and keeps a leaderboard in Tallybox, all in one trace.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"os"
	"time"

	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/trace"

	tallybox "github.com/tallybox/tallybox/clients/go"
	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

func run(ctx context.Context, client *tallybox.Client) error {
	profiles := tallybox.NewCache[string](client, tallybox.CacheOptions{TTL: 5 * time.Minute})
	for range 2 {
		profile, err := profiles.GetOrLoad(ctx, "profile:ada", func(context.Context) (string, error) {
			fmt.Println("loading the profile")
			return "Ada Lovelace", nil
		})
		if err != nil {
			return err
		}
		fmt.Println("profile:", profile)
	}

	logins := tallybox.NewLimiter(client, tallybox.LimiterOptions{Rules: []tallybox.Rule{tallybox.FixedWindow(3, 10*time.Minute)}})
	for range 4 {
		switch decision, err := logins.Allow(ctx, "login:ada"); {
		case err != nil:
			return err
		case decision.Allowed:
			fmt.Printf("login allowed, %d left\n", decision.Rules[0].Remaining)
		default:
			fmt.Printf("login denied, retry in %.0fs\n", math.Ceil(decision.RetryAfter.Seconds()))
		}
	}

	for player, points := range map[string]float64{"ada": 120, "grace": 95} {
		if _, err := client.RPC.ZIncrBy(ctx, &pb.ZIncrByRequest{Key: "leaderboard", Member: player, By: &points}); err != nil {
			return err
		}
	}
	topTen, err := client.RPC.ZRange(ctx, &pb.ZRangeRequest{Key: "leaderboard", Stop: new(int64(9)), Reverse: true})
	for i, entry := range topTen.GetMembers() {
		fmt.Printf("%d. %s %.0f\n", i+1, entry.Member, entry.Score)
	}

	if _, err := client.Incr(ctx, "profile:ada"); errors.Is(err, tallybox.ErrNotAnInteger) {
		fmt.Println("a profile is no counter:", tallybox.ErrNotAnInteger)
	}
	return err
}

func main() {
	ctx := context.Background()
	provider := trace.NewTracerProvider()
	if os.Getenv("OTEL_TRACES_EXPORTER") != "none" {
		exporter, err := otlptracehttp.New(ctx)
		if err != nil {
			log.Fatal(err)
		}
		provider.RegisterSpanProcessor(trace.NewBatchSpanProcessor(exporter))
	}
	client, err := tallybox.NewClient(tallybox.Options{
		Address: os.Getenv("TALLYBOX_ADDRESS"), Namespace: "example-go", TracerProvider: provider,
	})
	if err != nil {
		log.Fatal(err)
	}

	traced, span := provider.Tracer("example").Start(ctx, "example")
	err = run(traced, client)
	span.End()
	if err := errors.Join(err, client.Close(), provider.Shutdown(ctx)); err != nil {
		log.Fatal(err)
	}
}
