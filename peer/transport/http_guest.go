package transport

import (
	"bufio"
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"
)

// mayReachByHTTP reports whether the HTTP route can succeed after the direct route failed with directErr.
func (g guest) mayReachByHTTP(directErr error) bool {
	if g.link.Key == nil { // the host is another implementation, and a proxy could read the token
		return false
	}
	if opErr, ok := errors.AsType[*net.OpError](directErr); !ok || opErr.Op != "dial" {
		return true
	}
	proxy, _ := http.ProxyFromEnvironment(&http.Request{URL: &url.URL{Scheme: "http", Host: g.link.Addr}})
	return proxy != nil
}

func (g guest) dialHTTP(ctx context.Context) (*Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	c := &tunnelClient{
		url: (&url.URL{Scheme: "http", Host: g.link.Addr, Path: tunnelPath}).String(),
		// The idle timeout is below the host's, so that no request is sent on a connection that the host is closing.
		transport: &http.Transport{Proxy: http.ProxyFromEnvironment, MaxResponseHeaderBytes: maxHeader, IdleConnTimeout: handshakeTimeout / 2},
	}
	err := c.request(ctx, http.MethodPost, "open", nil, func(body io.Reader) error {
		id, err := io.ReadAll(io.LimitReader(body, maxLine))
		c.url += url.PathEscape(string(id))
		return err
	})
	if err != nil {
		c.transport.CloseIdleConnections()
		return nil, err
	}
	inner, outer := net.Pipe()
	go c.run(outer)
	return g.upgrade(ctx, inner, HTTP)
}

// A tunnelClient is the guest's end of the HTTP route.
type tunnelClient struct {
	url       string
	transport *http.Transport
}

// run copies between pipe and the host until either end closes.
func (c *tunnelClient) run(pipe net.Conn) {
	defer c.transport.CloseIdleConnections()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		defer pipe.Close()
		for seq := 0; ; seq++ {
			if c.request(ctx, http.MethodGet, fmt.Sprint("?seq=", seq), nil, func(body io.Reader) error { return copyEvents(pipe, body) }) != nil {
				return
			}
		}
	}()
	for seq := 0; ; seq++ {
		batch, err := readBatch(pipe, time.Time{})
		if err != nil || c.request(ctx, http.MethodPost, fmt.Sprint("?seq=", seq), batch, nil) != nil {
			break
		}
	}
	pipe.Close()
	closeCtx, cancelClose := context.WithTimeout(ctx, routeTimeout)
	defer cancelClose()
	_ = c.request(closeCtx, http.MethodPost, "/close", nil, nil) // otherwise the host's ping times out
}

// request sends body to c.url+suffix, and passes the response body to read, which may be nil.
func (c *tunnelClient) request(ctx context.Context, method, suffix string, body []byte, read func(io.Reader) error) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	r, err := http.NewRequestWithContext(ctx, method, c.url+suffix, bytes.NewReader(body))
	if err != nil {
		return err
	}
	r.Header.Set("Content-Type", "application/octet-stream")
	response, err := c.transport.RoundTrip(r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("expected status 200, got %d", response.StatusCode)
	}
	if read == nil {
		return nil
	}
	return read(response.Body)
}

// copyEvents writes the decoded data of each server-sent event to w.
func copyEvents(w io.Writer, events io.Reader) error {
	lines := bufio.NewScanner(events)
	for lines.Scan() {
		if text, ok := bytes.CutPrefix(lines.Bytes(), []byte("data: ")); ok {
			chunk, err := base64.StdEncoding.AppendDecode(nil, text)
			if err == nil {
				_, err = w.Write(chunk)
			}
			if err != nil {
				return err
			}
		}
	}
	return lines.Err()
}
