package transport

import (
	"bytes"
	"context"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// slowConn reads a kilobyte at a time, with a pause before each.
type slowConn struct {
	net.Conn
	pause func()
}

func (c slowConn) Read(p []byte) (int, error) {
	c.pause()
	return c.Conn.Read(p[:min(len(p), 1024)])
}

// overPipe connects a host and a guest in memory, so that the clock can be fake.
func overPipe(t *testing.T, pause func()) (host, guestConn *Conn) {
	near, far := net.Pipe()
	config, err := newTLS(nil)
	require.NoError(t, err)
	l := newListener(nil, config, &ListenOptions{AllowPlaintext: true})
	go l.secured.Offer(&batchingConn{Conn: slowConn{far, pause}})
	server := &http.Server{Handler: http.HandlerFunc(l.upgrade), ConnContext: withConn}
	go func() { _ = server.Serve(securedListener{l}) }()
	guestConn, err = guest{link: Link{Addr: "host:1", Token: l.link.Token}, allowPlaintext: true}.upgrade(t.Context(), near, Direct)
	require.NoError(t, err)
	host, err = l.Accept(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() {
		l.secured.Close()
		near.Close()
		host.Close()
		guestConn.Close()
	})
	return host, guestConn
}

func TestSlowLinkIsNotTakenForDead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, guest := overPipe(t, func() { time.Sleep(200 * time.Millisecond) })
		go func() { _, _ = guest.Receive(context.Background()) }()
		frame, start := bytes.Repeat([]byte("x"), MaxFrame), time.Now()
		go func() { assert.NoError(t, guest.Send(context.Background(), frame)) }()
		got, err := host.Receive(context.Background())
		require.NoError(t, err)
		assert.Len(t, got, MaxFrame)
		assert.Greater(t, time.Since(start), 3*time.Minute)
	})
}

func TestSilentPeerIsDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		host, guest := overPipe(t, func() {})
		host.stop() // on a pipe, which has no buffer, two pings at once would block each other
		ctx, silence := context.WithCancel(context.Background())
		go func() {
			for ctx.Err() == nil {
				_, _ = host.Receive(context.Background())
			}
		}()
		lost := make(chan error, 1)
		go func() {
			_, err := guest.Receive(context.Background())
			lost <- err
		}()
		time.Sleep(time.Hour)
		require.Empty(t, lost, "an idle connection stays")

		silence()
		require.NoError(t, guest.Send(context.Background(), []byte("the last that it reads")))
		time.Sleep(2*pingInterval + pongTimeout + time.Second)
		assert.Len(t, lost, 1)
	})
}
