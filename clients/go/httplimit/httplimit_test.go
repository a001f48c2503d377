package httplimit_test

import (
	"crypto/rand"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	tallybox "github.com/tallybox/tallybox/clients/go"
	"github.com/tallybox/tallybox/clients/go/httplimit"
)

// serve starts a limited web server, and returns what makes a request to it.
func serve(t *testing.T, address string, options tallybox.LimiterOptions) func() *http.Response {
	client, err := tallybox.NewClient(tallybox.Options{Address: address, Namespace: rand.Text(), Timeout: 30 * time.Second})
	if err != nil {
		t.Fatal(err)
	}
	options.Rules = []tallybox.Rule{tallybox.TokenBucket(100, time.Minute), tallybox.FixedWindow(2, time.Hour)}
	limit := httplimit.Middleware(tallybox.NewLimiter(client, options), httplimit.ByAddress)
	server := httptest.NewServer(limit(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusNoContent)
	})))
	t.Cleanup(func() {
		server.Close()
		client.Close()
	})
	return func() *http.Response {
		response, err := server.Client().Get(server.URL)
		if err != nil {
			t.Fatal(err)
		}
		response.Body.Close()
		return response
	}
}

func TestHeadersFollowTheTightestRuleUntilItDenies(t *testing.T) {
	address := os.Getenv("TALLYBOX_ADDRESS")
	if address == "" {
		t.Fatal("TALLYBOX_ADDRESS must name a server; `make test-clients` starts one")
	}
	get := serve(t, address, tallybox.LimiterOptions{})
	aboutAnHour := func(header string) bool {
		seconds, _ := strconv.Atoi(header)
		return 3000 < seconds && seconds <= 3600
	}
	for _, want := range []struct {
		status    int
		remaining string
	}{{204, "1"}, {204, "0"}, {429, "0"}} {
		response := get()
		header := response.Header.Get
		if response.StatusCode != want.status || header("RateLimit-Remaining") != want.remaining ||
			header("RateLimit-Limit") != "2" || !aboutAnHour(header("RateLimit-Reset")) ||
			aboutAnHour(header("Retry-After")) != (want.status == 429) {
			t.Errorf("got %d %v, want %+v", response.StatusCode, response.Header, want)
		}
	}
}

func TestWithoutAServerTheFallbackDecides(t *testing.T) {
	nowhere := "unix://" + filepath.Join(t.TempDir(), "absent")
	for fallback, want := range map[tallybox.Fallback]int{tallybox.FallbackError: 503, tallybox.FallbackAllow: 204, tallybox.FallbackDeny: 429} {
		response := serve(t, nowhere, tallybox.LimiterOptions{WhenUnreachable: fallback, Timeout: 50 * time.Millisecond})()
		if response.StatusCode != want || response.Header.Get("RateLimit-Limit") != "" {
			t.Errorf("fallback %d: got %d %v, want %d", fallback, response.StatusCode, response.Header, want)
		}
	}
}

func TestByAddressGroupsAnIPv6Network(t *testing.T) {
	for peer, want := range map[string]string{
		"192.0.2.1:1234":           "address:192.0.2.1",
		"[::ffff:192.0.2.1]:1234":  "address:192.0.2.1",
		"[2001:db8:0:1:a::b]:1234": "address:2001:db8:0:1::/64",
	} {
		if got := httplimit.ByAddress(&http.Request{RemoteAddr: peer}); got != want {
			t.Errorf("%s: got %s, want %s", peer, got, want)
		}
	}
}
