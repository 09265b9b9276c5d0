// Package accept holds what the listeners of all bindings have in common.
package accept

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/url"
	"strings"
	"time"

	"github.com/acp/acp"
)

// Timeout bounds each step of a connection's set-up.
const Timeout = 2 * acp.T1

// A Queue hands connections from the goroutines that set them up to [acp.Listener.Accept].
type Queue = QueueOf[acp.Conn]

// QueueOf is a [Queue] for any type of connection.
type QueueOf[C io.Closer] struct {
	conns chan C
	ctx   context.Context
	fail  context.CancelCauseFunc
}

// NewQueue returns an open Queue.
func NewQueue() *Queue { return NewQueueOf[acp.Conn]() }

// NewQueueOf returns an open QueueOf.
func NewQueueOf[C io.Closer]() *QueueOf[C] {
	q := &QueueOf[C]{conns: make(chan C)}
	q.ctx, q.fail = context.WithCancelCause(context.Background())
	return q
}

// Offer waits until c is accepted. It closes c if that takes too long or the queue ends.
func (q *QueueOf[C]) Offer(c C) {
	select {
	case q.conns <- c:
		return
	case <-q.ctx.Done():
	case <-time.After(Timeout):
	}
	c.Close()
}

// Accept returns the next connection.
func (q *QueueOf[C]) Accept(ctx context.Context) (zero C, _ error) {
	select {
	case c := <-q.conns:
		return c, nil
	case <-q.ctx.Done():
		return zero, context.Cause(q.ctx)
	case <-ctx.Done():
		return zero, context.Cause(ctx)
	}
}

// Context ends with the queue.
func (q *QueueOf[C]) Context() context.Context { return q.ctx }

// Fail ends the queue, and makes Accept return cause.
func (q *QueueOf[C]) Fail(cause error) { q.fail(cause) }

// Close ends the queue, and makes Accept return [net.ErrClosed].
func (q *QueueOf[C]) Close() error {
	q.fail(net.ErrClosed)
	return nil
}

// Address returns the address of an agent at path, behind a listener that asked for the
// host and port in asked, and got bound. One that listens everywhere is named localhost.
func Address(requestedAddr string, bound net.Addr, path string, agent acp.Identity) acp.Address {
	host, _, _ := net.SplitHostPort(requestedAddr)
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "localhost"
	}
	_, port, _ := net.SplitHostPort(bound.String())
	u := url.URL{Scheme: "https", Host: net.JoinHostPort(host, port), Path: "/" + strings.TrimPrefix(path, "/")}
	return acp.Address{URI: u.String(), Agent: agent}
}

// Origins are the web pages that may connect, besides those of the server's own host name.
type Origins []string

// Check reports a member that could never match.
func (o Origins) Check() error {
	for _, origin := range o {
		if origin != "*" && canonical(origin) == "" {
			return fmt.Errorf(`acp: %q is not an origin, such as "https://app.example.com", or "*"`, origin)
		}
	}
	return nil
}

// Allow reports whether a request with these Origin and Host fields may connect.
// Only a browser sends an Origin. The server's own pages may come from any port.
func (o Origins) Allow(origin, host string) bool {
	if origin == "" {
		return true
	}
	page := canonical(origin)
	for _, allowed := range o {
		if allowed == "*" || page != "" && page == canonical(allowed) {
			return true
		}
	}
	u, err := url.Parse(page)
	return page != "" && err == nil && strings.EqualFold(u.Hostname(), (&url.URL{Host: host}).Hostname())
}

// canonical returns an origin as a browser writes it, or "" if it is none.
func canonical(origin string) string {
	u, err := url.Parse(strings.ToLower(strings.TrimSuffix(origin, "/")))
	if err != nil || u.Hostname() == "" || strings.Contains(u.Host, "*") || *u != (url.URL{Scheme: u.Scheme, Host: u.Host}) || u.Scheme == "" {
		return ""
	}
	defaultPort := map[string]string{"http": ":80", "https": ":443"}[u.Scheme]
	return strings.TrimSuffix(u.String(), defaultPort)
}
