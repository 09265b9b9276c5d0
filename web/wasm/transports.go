//go:build js

package main

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/fallback"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/web/internal/webtransport"
)

// After a failed dial the next one starts between half of an interval and the whole interval after it started.
// The interval doubles with each failure. Its maximum lets a page find a restarted server within 3 s,
// unless the browser adds its own delay after a long outage.
const (
	minRetryInterval = 500 * time.Millisecond
	maxRetryInterval = 2 * time.Second
)

// transports is the binding for the option of that name. Each transport has at most one handshake in flight to an address.
type transports struct {
	all         []transport
	activeNames sync.Map // acp.Address to the name of the transport that last connected
	backoffs    sync.Map // acp.Address to its backoff, if the last dial failed
}

type transport struct {
	name    string
	binding acp.Binding
}

type backoff struct {
	interval time.Duration
	retryAt  time.Time
}

func newTransports(options args) *transports {
	names := getList(options, "transports", args.getString)
	if len(names) == 0 {
		throwBadArgument("transports is empty")
	}
	t := new(transports)
	for i, name := range names {
		var binding acp.Binding
		switch {
		case slices.Contains(names[:i], name):
			continue
		case name == "webtransport":
			binding = &webtransport.Binding{Hashes: newHashSource(options)}
		case name != "websocket":
			throwBadArgument(`the transport %q is neither "webtransport" nor "websocket"`, name)
		case options.getBool("plainLoopback"):
			binding = plainLoopback{websocket.New()}
		default:
			binding = websocket.New()
		}
		t.all = append(t.all, transport{name, binding})
	}
	return t
}

func (t *transports) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	interval := minRetryInterval
	if stored, ok := t.backoffs.Load(address); ok {
		previous := stored.(backoff)
		select {
		case <-time.After(time.Until(previous.retryAt)):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		interval = min(2*previous.interval, maxRetryInterval)
	}
	retryAt := time.Now().Add(addJitter(interval))
	conn, err := t.dialOnce(ctx, address)
	if err != nil {
		t.backoffs.Store(address, backoff{interval, retryAt})
		return nil, err
	}
	t.backoffs.Delete(address)
	t.activeNames.Store(address, conn.transportName)
	return conn.Conn, nil
}

// addJitter returns a random duration in [interval/2, interval).
func addJitter(interval time.Duration) time.Duration { return interval/2 + rand.N(interval/2) }

var errHandshakePending = errors.New("the server has not answered the handshake yet")

// dialOnce tries the transports in order. Once WebSocket has failed, it does not wait for WebTransport beyond
// the time of a retry: Chromium can delay that handshake for a minute, and the next dial joins it.
func (t *transports) dialOnce(ctx context.Context, address acp.Address) (namedConn, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	deadline := time.Now().Add(addJitter(maxRetryInterval))
	bindings := make([]acp.Binding, len(t.all))
	for i, transport := range t.all {
		bindings[i] = dialFunc(func(ctx context.Context, address acp.Address) (acp.Conn, error) {
			conn, err := transport.binding.Dial(ctx, address)
			if err == nil {
				return namedConn{conn, transport.name}, nil
			}
			if transport.name == "websocket" {
				time.AfterFunc(time.Until(deadline), func() { cancel(errHandshakePending) })
			}
			return nil, err
		})
	}
	conn, err := fallback.New(bindings[0], bindings[1:]...).Dial(ctx, address)
	if err != nil {
		return namedConn{}, err
	}
	return conn.(namedConn), nil
}

func (t *transports) getActiveName(address acp.Address) any {
	name, _ := t.activeNames.Load(address)
	return name
}

type namedConn struct {
	acp.Conn
	transportName string
}

type dialFunc func(context.Context, acp.Address) (acp.Conn, error)

func (f dialFunc) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	return f(ctx, address)
}

// plainLoopback omits TLS for loopback hosts, because a browser accepts no self-signed certificate on a WebSocket.
type plainLoopback struct{ acp.Binding }

func (p plainLoopback) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	if u, err := url.Parse(address.URI); err == nil && slices.Contains([]string{"localhost", "127.0.0.1", "::1"}, u.Hostname()) {
		address.URI = strings.Replace(address.URI, "https://", "http://", 1)
	}
	return p.Binding.Dial(ctx, address)
}

// newHashSource returns the source of the option of that name, which is a list or a function.
func newHashSource(options args) func(context.Context, acp.Address) ([][]byte, error) {
	const option = "certificateHashes"
	if !options.getObject("functions").getBool(option) {
		hashes := getList(options, option, args.getCertificateHash)
		return func(context.Context, acp.Address) ([][]byte, error) { return hashes, nil }
	}
	return func(ctx context.Context, address acp.Address) (_ [][]byte, err error) {
		defer recoverBadArgument(&err)
		answer, err := callPageFunction(ctx, option, address.String())
		if err != nil {
			return nil, err
		}
		return getList(answer, option, args.getCertificateHash), nil
	}
}

// getCertificateHash reads a SHA-256 in hexadecimal, with or without the colons that openssl prints.
func (a args) getCertificateHash(name string) []byte {
	return getParsed(a, name, func(s string) ([]byte, error) {
		hash, err := hex.DecodeString(strings.ReplaceAll(strings.TrimSpace(s), ":", ""))
		if err != nil || len(hash) != sha256.Size {
			return nil, errors.New("a certificate's SHA-256 is 64 hexadecimal digits")
		}
		return hash, nil
	})
}
