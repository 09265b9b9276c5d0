package websocket

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"slices"
	"sync"
	"syscall/js"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/stream"
)

// This file calls the browser itself, for the library's js build would bring in net/http and crypto/tls.

// maxBuffered is how many bytes may wait in the browser before Write does.
const maxBuffered = 256 << 10

// New returns a binding on the browser's WebSocket. The browser verifies the
// server's origin and sends no certificate, so the client needs an [acp.Prover].
//
// A browser cannot pin a certificate for a WebSocket. So for local pages Dial also takes an
// http URI on loopback, which has no TLS: whoever holds that port is taken for the agent.
func New() acp.Binding {
	return stream.Dialer(func(ctx context.Context, address acp.Address) (io.ReadWriteCloser, acp.Endpoints, error) {
		s, err := dial(ctx, address.URI)
		if err != nil {
			return nil, acp.Endpoints{}, fmt.Errorf("over WebSocket: %w", err)
		}
		return s, acp.Endpoints{}, nil
	})
}

// A socket is a WebSocket's binary messages as one stream.
type socket struct {
	ws      js.Value
	onEvent js.Func
	opened  chan struct{}
	arrived chan struct{}
	ctx     context.Context // ends with the socket
	cancel  context.CancelCauseFunc
	closing sync.Once

	mu     sync.Mutex
	unread [][]byte // a browser cannot slow the sender down, but the frames within can
}

var events = []string{"onopen", "onmessage", "onclose"}

func dial(ctx context.Context, uri string) (s *socket, err error) {
	u, err := url.Parse(uri)
	switch {
	case err != nil:
		return nil, err
	case u.Scheme == "https":
		u.Scheme = "wss"
	case u.Scheme == "http" && slices.Contains([]string{"localhost", "127.0.0.1", "::1"}, u.Hostname()):
		u.Scheme = "ws"
	default:
		return nil, errors.New("the URI is not https")
	}
	defer func() {
		if thrown := recover(); thrown != nil { // how the constructor refuses
			err = fmt.Errorf("%v", thrown)
		}
	}()
	s = &socket{opened: make(chan struct{}), arrived: make(chan struct{}, 1)}
	s.ws = js.Global().Get("WebSocket").New(u.String(), subprotocol)
	s.ws.Set("binaryType", "arraybuffer")
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	s.onEvent = js.FuncOf(s.handle)
	for _, event := range events {
		s.ws.Set(event, s.onEvent)
	}
	select {
	case <-s.opened:
		return s, nil
	case <-s.ctx.Done():
		err = context.Cause(s.ctx)
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	s.Close()
	return nil, err
}

func (s *socket) handle(_ js.Value, args []js.Value) any {
	switch event := args[0]; event.Get("type").String() {
	case "open":
		close(s.opened)
	case "close":
		s.cancel(fmt.Errorf("the WebSocket closed with code %d", event.Get("code").Int()))
	case "message":
		if event.Get("data").Type() != js.TypeObject {
			s.cancel(errors.New("the server sent a text message"))
			break
		}
		data := js.Global().Get("Uint8Array").New(event.Get("data"))
		b := make([]byte, data.Length())
		js.CopyBytesToGo(b, data)
		s.mu.Lock()
		s.unread = append(s.unread, b)
		s.mu.Unlock()
		select {
		case s.arrived <- struct{}{}:
		default:
		}
	}
	return nil
}

func (s *socket) Read(p []byte) (int, error) {
	for {
		if n := s.take(p); n > 0 || len(p) == 0 {
			return n, nil
		}
		if s.ctx.Err() != nil {
			return 0, context.Cause(s.ctx)
		}
		select {
		case <-s.arrived:
		case <-s.ctx.Done():
		}
	}
}

func (s *socket) take(p []byte) (n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for n < len(p) && len(s.unread) > 0 {
		copied := copy(p[n:], s.unread[0])
		n += copied
		if s.unread[0] = s.unread[0][copied:]; len(s.unread[0]) == 0 {
			s.unread = s.unread[1:]
		}
	}
	return n
}

func (s *socket) Write(p []byte) (int, error) {
	for s.ctx.Err() == nil && s.ws.Get("bufferedAmount").Int() > maxBuffered {
		time.Sleep(4 * time.Millisecond) // no event says when it has drained
	}
	if s.ctx.Err() != nil {
		return 0, context.Cause(s.ctx)
	}
	data := js.Global().Get("Uint8Array").New(len(p))
	js.CopyBytesToJS(data, p)
	s.ws.Call("send", data)
	return len(p), nil
}

func (s *socket) Close() error {
	s.closing.Do(func() {
		s.cancel(acp.ErrClosed)
		for _, event := range events {
			s.ws.Set(event, nil)
		}
		s.onEvent.Release()
		s.ws.Call("close")
	})
	return nil
}
