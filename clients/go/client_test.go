package tallybox_test

// The scenarios in clients/conformance test what all clients share. These test what only Go has.

import (
	"context"
	"crypto/rand"
	"errors"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	tallybox "github.com/tallybox/tallybox/clients/go"
	pb "github.com/tallybox/tallybox/clients/go/tallyboxv1"
)

func connect(t *testing.T) *tallybox.Client {
	address := os.Getenv("TALLYBOX_ADDRESS")
	if address == "" {
		t.Fatal("TALLYBOX_ADDRESS must name a server; `make test-clients` starts one")
	}
	client, err := tallybox.NewClient(tallybox.Options{Address: address, Namespace: rand.Text(), Timeout: 30 * time.Second})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

func TestOneRequestCanBeSentManyTimesAmongKeysThatAreNotUTF8(t *testing.T) {
	client, request := connect(t), &pb.IncrRequest{Key: "n"}
	var calls sync.WaitGroup
	for range 50 {
		calls.Go(func() {
			if _, err := client.RPC.Incr(t.Context(), request); err != nil {
				t.Error(err)
			}
			if _, err := client.Incr(t.Context(), "\xff"); !errors.Is(err, tallybox.ErrInvalidField) {
				t.Errorf("got %v, want INVALID_FIELD", err)
			}
		})
	}
	calls.Wait()
	if count, err := client.Incr(t.Context(), "n"); count != 51 {
		t.Errorf("got %d, %v, want 51", count, err)
	}
}

func TestALoaderThatPanicsHandsOver(t *testing.T) {
	cache := tallybox.NewCache[string](connect(t), tallybox.CacheOptions{LeaseTTL: time.Hour, Wait: time.Millisecond})
	func() {
		defer func() { _ = recover() }()
		_, err := cache.GetOrLoad(t.Context(), "key", func(context.Context) (string, error) { panic("in the loader") })
		t.Errorf("the panic did not reach the caller, which got %v", err)
	}()
	value, err := cache.GetOrLoad(t.Context(), "key", func(context.Context) (string, error) { return "second", nil })
	if value != "second" {
		t.Errorf("got %q, %v", value, err)
	}
}

func TestTheTypeDecidesBetweenTextAndJSON(t *testing.T) {
	type name string
	client := connect(t)
	checkStored(t, client, name("12"), `12`)
	checkStored(t, client, netip.MustParseAddr("127.0.0.1"), `127.0.0.1`)
	checkStored[any](t, client, "12", `"12"`)
	checkStored[*string](t, client, nil, `null`)
}

func checkStored[T comparable](t *testing.T, client *tallybox.Client, value T, want string) {
	t.Helper()
	cache := tallybox.NewCache[T](client, tallybox.CacheOptions{})
	setErr := cache.Set(t.Context(), "key", value)
	stored, _, getErr := client.Get(t.Context(), "key")
	read, found, err := cache.Get(t.Context(), "key")
	if string(stored) != want || read != value || !found {
		t.Errorf("stored %s and read %v, want %s: %v", stored, read, want, errors.Join(setErr, getErr, err))
	}
}
