// Bench measures the Go client beside go-redis, as clients/bench.py describes.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	tallybox "github.com/tallybox/tallybox/clients/go"
	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

const inFlight, keyCount, allowance = 64, 1000, 1_000_000

func main() {
	ctx := context.Background()
	client := must(tallybox.NewClient(tallybox.Options{Address: os.Args[1]}))
	stub := pb.NewCacheServiceClient(must(grpc.NewClient(os.Args[1], grpc.WithTransportCredentials(insecure.NewCredentials()))))
	library := redis.NewClient(&redis.Options{Addr: os.Args[2], PoolSize: inFlight})
	limiter := tallybox.NewLimiter(client, tallybox.LimiterOptions{Rules: []tallybox.Rule{tallybox.TokenBucket(allowance, time.Hour)}})
	libraryLimiter := redis_rate.NewLimiter(library)
	for _, key := range keys("value") {
		check(client.Set(ctx, key, make([]byte, 100), 0))
	}

	get := func(key string) {
		_, _, err := client.Get(ctx, key)
		check(err)
	}
	libraryGet := func(key string) { must(library.Get(ctx, key).Bytes()) }
	measure("get/client", inFlight, "value", get)
	measure("get/library", inFlight, "value", libraryGet)
	measure("incr/client", inFlight, "count", func(key string) { must(client.Incr(ctx, key)) })
	measure("incr/library", inFlight, "count", func(key string) { must(library.Incr(ctx, key).Result()) })
	measure("limit/client", inFlight, "go", func(key string) { must(limiter.Allow(ctx, key)) })
	measure("limit/library", inFlight, "go", func(key string) { must(libraryLimiter.Allow(ctx, key, redis_rate.PerHour(allowance))) })
	measure("lone/client", 1, "value", get)
	measure("lone/library", 1, "value", libraryGet)
	measure("lone/stub", 1, "value", func(key string) {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		must(stub.Get(ctx, &pb.GetRequest{Key: key}))
	})
}

// keys are spelled as Redis has them, so that the client and the library read the same ones.
func keys(kind string) (all []string) {
	for i := range keyCount {
		all = append(all, "default:"+kind+":"+strconv.Itoa(i))
	}
	return all
}

func measure(name string, callers int, kind string, operation func(key string)) {
	names := keys(kind)
	run := func(seconds string) int64 {
		var done atomic.Int64
		var group sync.WaitGroup
		end := time.Now().Add(must(time.ParseDuration(seconds + "s")))
		for range callers {
			group.Go(func() {
				for time.Now().Before(end) {
					operation(names[done.Add(1)%keyCount])
				}
			})
		}
		group.Wait()
		return done.Load()
	}
	run(os.Args[3])
	started, cpuBefore := time.Now(), cpuTime()
	operations := run(os.Args[4])
	fmt.Println(name, operations, time.Since(started).Seconds(), (cpuTime() - cpuBefore).Seconds())
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
