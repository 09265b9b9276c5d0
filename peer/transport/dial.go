package transport

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/coder/websocket"
)

// routeTimeout is how long a route is tried when there is another behind it.
const routeTimeout = 3 * time.Second

// DialOptions configure a guest. The zero value is ready to use.
type DialOptions struct {
	// Key is how the host knows this guest again. The default is a new key.
	Key ed25519.PrivateKey
	// AllowPlaintext permits a link without a key to another machine.
	AllowPlaintext bool
}

// Dial connects to the host of link by the first route that works.
func Dial(ctx context.Context, link Link, opts *DialOptions) (*Conn, error) {
	opts = cmp.Or(opts, &DialOptions{})
	config, err := newTLS(opts.Key)
	if err != nil {
		return nil, err
	}
	g := guest{link: link, tls: withPinnedKey(config, link.Key), allowPlaintext: opts.AllowPlaintext}
	conn, directErr := g.dialDirect(ctx)
	if directErr == nil {
		return conn, nil
	}
	// Behind a NAT the direct address may be another machine's, so the last error is the one to match.
	err = fmt.Errorf("connecting to %s: %w", link.Addr, directErr)
	isFinal := func() bool { return errors.Is(err, ErrBadToken) || ctx.Err() != nil }
	if link.Relay != "" && !isFinal() {
		conn, relayErr := g.dialThroughRelay(ctx)
		if relayErr == nil {
			return conn, nil
		}
		err = fmt.Errorf("%s; through the relay %s: %w", err.Error(), link.Relay, relayErr)
	}
	if !isFinal() && g.mayReachByHTTP(directErr) {
		conn, httpErr := g.dialHTTP(ctx)
		switch {
		case httpErr == nil:
			return conn, nil
		case errors.Is(httpErr, ErrBadToken):
			return nil, fmt.Errorf("connecting to %s: %w", link.Addr, httpErr)
		}
		err = fmt.Errorf("%w; by HTTP requests: %s", err, httpErr.Error())
	}
	return nil, err
}

type guest struct {
	link           Link
	tls            *tls.Config
	allowPlaintext bool
}

func (g guest) dialDirect(ctx context.Context) (*Conn, error) {
	timeout := handshakeTimeout
	if g.link.Relay != "" {
		timeout = routeTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	c, err := new(net.Dialer).DialContext(ctx, "tcp", g.link.Addr)
	if err != nil {
		return nil, err
	}
	return g.upgrade(ctx, c, Direct)
}

// upgrade secures c and opens the WebSocket on it, or closes it.
func (g guest) upgrade(ctx context.Context, c net.Conn, route Route) (_ *Conn, err error) {
	w := &batchingConn{Conn: c, route: route, key: g.link.Key}
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	if g.link.Key != nil {
		secured := tls.Client(c, g.tls)
		if err := secured.HandshakeContext(ctx); err != nil {
			return nil, err
		}
		w.Conn = secured
	} else if !g.allowPlaintext && !isLocal(c) {
		return nil, ErrPlaintext
	}
	client := &http.Client{
		Transport: &http.Transport{
			DialContext:            func(context.Context, string, string) (net.Conn, error) { return w, nil },
			MaxResponseHeaderBytes: maxHeader,
		},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	target := url.URL{Scheme: "ws", Host: g.link.Addr, Path: "/" + g.link.Token}
	ws, resp, err := websocket.Dial(ctx, target.String(), &websocket.DialOptions{HTTPClient: client})
	if err == nil {
		return newConn(ws, w), nil
	}
	if quoting, ok := errors.AsType[*url.Error](err); ok {
		return nil, quoting.Err // without the URL, which holds the token
	}
	switch {
	case resp != nil && resp.StatusCode == http.StatusUnauthorized:
		return nil, ErrBadToken
	case resp != nil && resp.StatusCode == http.StatusUpgradeRequired:
		return nil, fmt.Errorf("the host refuses: %w", ErrPlaintext)
	}
	return nil, err
}
