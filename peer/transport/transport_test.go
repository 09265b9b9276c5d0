package transport

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/authtest"
)

func testContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func echo(ln *Listener) {
	for {
		c, err := ln.Accept(context.Background())
		if err != nil {
			return
		}
		go func() {
			defer c.Close()
			for {
				frame, err := c.Receive(context.Background())
				if err != nil || c.Send(context.Background(), frame) != nil {
					return
				}
			}
		}()
	}
}

func echoHost(t *testing.T, opts *ListenOptions) Link {
	ln, err := Listen(testContext(t), "127.0.0.1:0", opts)
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	go echo(ln)
	return ln.Link()
}

func roundTrip(t *testing.T, c *Conn, frames ...[]byte) {
	ctx := testContext(t)
	go func() { assert.NoError(t, c.Send(ctx, frames...)) }()
	for _, expected := range frames {
		got, err := c.Receive(ctx)
		require.NoError(t, err)
		require.True(t, bytes.Equal(expected, got))
	}
}

func TestLinkText(t *testing.T) {
	key := encodeKey(make([]byte, 32))
	for in, expected := range map[string]string{
		"acp://10.0.0.1:9/tok_a":                 "acp://10.0.0.1:9/tok_a",
		" ACP://example.test/tok_a/\r\n":         "acp://example.test:7801/tok_a",
		"acp://[::1]:9/t#" + key + "@[::1]:7800": "acp://[::1]:9/t#" + key + "@[::1]:7800",
	} {
		link, err := ParseLink(in)
		require.NoError(t, err, in)
		assert.Equal(t, expected, link.String())
	}
	for _, in := range []string{
		"", "ws://h:1/secret", "acp+wss://h/acp/secret", "acp://h:1/", "acp://:1/secret", "acp://h:0/secret", "acp://h:70000/secret",
		"acp://h:1/secret?x=1", "acp://h:1/secret%zz", "acp://h:1/a/secret", "acp://h:1/secret#" + key[:40], "acp://h:1/secret#" + key + "@",
	} {
		_, err := ParseLink(in)
		require.Error(t, err, in)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestDirect(t *testing.T) {
	link := echoHost(t, nil)
	plain := link
	plain.Key = nil
	for _, l := range []Link{link, plain} {
		c, err := Dial(testContext(t), l, nil)
		require.NoError(t, err)
		assert.Equal(t, Direct, c.Route())
		assert.Equal(t, l.Key, c.PeerKey())
		roundTrip(t, c, []byte("a"), bytes.Repeat([]byte("b"), MaxFrame), []byte{}, []byte("c"))
		require.ErrorContains(t, c.Send(t.Context(), make([]byte, MaxFrame+1)), "limit")
		roundTrip(t, c, []byte("still up"))
		require.NoError(t, c.Close())
	}
}

func TestHostLearnsTheGuestsKey(t *testing.T) {
	ln, err := Listen(testContext(t), "127.0.0.1:0", nil)
	require.NoError(t, err)
	defer ln.Close()
	public, private, _ := ed25519.GenerateKey(nil)
	guest, err := Dial(testContext(t), ln.Link(), &DialOptions{Key: private})
	require.NoError(t, err)
	host, err := ln.Accept(testContext(t))
	require.NoError(t, err)
	assert.Equal(t, public, host.PeerKey())
	go guest.Close()
	_, err = host.Receive(testContext(t))
	assert.Equal(t, websocket.StatusNormalClosure, websocket.CloseStatus(err))
	host.Close()
}

func TestRefusals(t *testing.T) {
	link := echoHost(t, nil)
	wrong := link
	wrong.Token = "tok_wrong"
	_, err := Dial(testContext(t), wrong, nil)
	require.ErrorIs(t, err, ErrBadToken)

	wrong = link
	wrong.Key, _, _ = ed25519.GenerateKey(nil)
	_, err = Dial(testContext(t), wrong, nil)
	require.ErrorIs(t, err, ErrWrongKey)

	target := "ws://" + link.Addr + "/" + link.Token
	_, resp, err := websocket.Dial(testContext(t), target, &websocket.DialOptions{HTTPHeader: http.Header{"Origin": {"http://" + link.Addr}}})
	require.Error(t, err)
	assert.Equal(t, http.StatusForbidden, resp.StatusCode)

	for expected, send := range map[websocket.StatusCode]func(*websocket.Conn) error{
		websocket.StatusUnsupportedData: func(ws *websocket.Conn) error { return ws.Write(t.Context(), websocket.MessageBinary, []byte("x")) },
		websocket.StatusMessageTooBig: func(ws *websocket.Conn) error {
			return ws.Write(t.Context(), websocket.MessageText, bytes.Repeat([]byte("x"), MaxFrame+1))
		},
	} {
		ws, _, err := websocket.Dial(testContext(t), target+"/", nil)
		require.NoError(t, err)
		require.NoError(t, send(ws))
		_, _, err = ws.Read(testContext(t))
		assert.Equal(t, expected, websocket.CloseStatus(err))
	}
}

// listenAndClose returns an address on loopback that answers no handshake.
func listenAndClose(t *testing.T) string {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	go func() {
		for c, err := ln.Accept(); err == nil; c, err = ln.Accept() {
			c.Close()
		}
	}()
	return ln.Addr().String()
}

func TestPunchedOutlivesTheRelay(t *testing.T) {
	relay, err := ListenRelay("127.0.0.1:0", nil)
	require.NoError(t, err)
	link := echoHost(t, &ListenOptions{Relay: relay.Addr().String(), Advertise: listenAndClose(t)})
	c, err := Dial(testContext(t), link, nil)
	require.NoError(t, err)
	defer c.Close()
	assert.Equal(t, Punched, c.Route())
	require.NoError(t, relay.Close())
	roundTrip(t, c, []byte("a"), bytes.Repeat([]byte("b"), MaxFrame))

	// The host finds the relay again when it returns.
	relay, err = ListenRelay(relay.Addr().String(), nil)
	require.NoError(t, err)
	defer relay.Close()
	authtest.WaitUntil(t, func() bool {
		c, err := Dial(testContext(t), link, nil)
		return err == nil && assert.NoError(t, c.Close())
	})
}

type recordingWriter struct {
	mu   sync.Mutex
	seen bytes.Buffer
}

func (t *recordingWriter) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.seen.Write(p)
}

func TestRelayCannotRead(t *testing.T) {
	var relayed recordingWriter
	relay, err := listenRelay("127.0.0.1:0", &RelayOptions{}, func(w io.Writer, r io.Reader) (int64, error) {
		return io.Copy(w, io.TeeReader(r, &relayed))
	})
	require.NoError(t, err)
	link := echoHost(t, &ListenOptions{Relay: relay.Addr().String()})

	sock, err := openSocket(link.Relay)
	require.NoError(t, err)
	config, err := newTLS(nil)
	require.NoError(t, err)
	st, _, err := sock.sendRequest(testContext(t), config, "join "+encodeKey(link.Key))
	require.NoError(t, err)
	st.socket = sock
	c, err := guest{link: link, tls: withPinnedKey(config, link.Key)}.upgrade(testContext(t), st, Relayed)
	require.NoError(t, err)
	secret := strings.Repeat("confidential ", 1000)
	roundTrip(t, c, []byte(secret))
	require.NoError(t, c.Close())
	require.NoError(t, relay.Close())

	assert.Greater(t, relayed.seen.Len(), 2*len(secret))
	assert.NotContains(t, relayed.seen.String(), "confidential")
	assert.NotContains(t, relayed.seen.String(), link.Token)
}

func TestRelayRefusals(t *testing.T) {
	public, private, _ := ed25519.GenerateKey(nil)
	relay, err := ListenRelay("127.0.0.1:0", &RelayOptions{Hosts: []ed25519.PublicKey{public}})
	require.NoError(t, err)
	defer relay.Close()
	_, err = Listen(testContext(t), "127.0.0.1:0", &ListenOptions{Relay: relay.Addr().String()})
	require.ErrorContains(t, err, "does not serve")

	link := echoHost(t, &ListenOptions{Key: private, Relay: relay.Addr().String(), Advertise: listenAndClose(t)})
	link.Token = "tok_wrong"
	_, err = Dial(testContext(t), link, nil)
	require.ErrorIs(t, err, ErrBadToken)
	link.Key, _, _ = ed25519.GenerateKey(nil)
	_, err = Dial(testContext(t), link, nil)
	require.ErrorContains(t, err, "not at this relay")
}
