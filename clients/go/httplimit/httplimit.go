// Package httplimit limits the requests to a net/http handler.
package httplimit

import (
	"cmp"
	"log/slog"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"time"

	tallybox "github.com/tallybox/tallybox/clients/go"
)

// Middleware charges one for each request, to the subject that key names.
//
// A denied request gets 429 and Retry-After. Every decision adds RateLimit-Limit, -Remaining and
// -Reset, for the rule that is closest to denying. If the limiter fails, the request gets 503.
func Middleware(limiter *tallybox.Limiter, key func(*http.Request) string) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			decision, err := limiter.Allow(r.Context(), key(r))
			if err != nil {
				if r.Context().Err() == nil {
					slog.ErrorContext(r.Context(), "tallybox: could not check a rate limit", "error", err)
				}
				refuse(w, http.StatusServiceUnavailable)
				return
			}
			if len(decision.Rules) > 0 {
				rule := slices.MinFunc(decision.Rules, func(a, b tallybox.RuleStatus) int {
					return cmp.Or(cmp.Compare(a.Remaining, b.Remaining), cmp.Compare(b.ResetAfter, a.ResetAfter))
				})
				w.Header().Set("RateLimit-Limit", strconv.FormatInt(rule.Limit, 10))
				w.Header().Set("RateLimit-Remaining", strconv.FormatInt(rule.Remaining, 10))
				w.Header().Set("RateLimit-Reset", wholeSeconds(rule.ResetAfter))
			}
			if !decision.Allowed {
				w.Header().Set("Retry-After", wholeSeconds(decision.RetryAfter))
				refuse(w, http.StatusTooManyRequests)
				return
			}
			next.ServeHTTP(w, r)
		})
	}
}

// ByAddress names the peer's IPv4 address, or its IPv6 /64, since one host can use a whole /64.
// It trusts no header, so behind a proxy it names the proxy.
func ByAddress(r *http.Request) string {
	peer, err := netip.ParseAddrPort(r.RemoteAddr)
	if err != nil {
		return "address:" + r.RemoteAddr
	}
	address := peer.Addr().Unmap()
	if address.Is6() {
		return "address:" + netip.PrefixFrom(address, 64).Masked().String()
	}
	return "address:" + address.String()
}

func refuse(w http.ResponseWriter, status int) {
	http.Error(w, http.StatusText(status), status)
}

func wholeSeconds(d time.Duration) string {
	return strconv.FormatInt(int64((d+time.Second-1)/time.Second), 10)
}
