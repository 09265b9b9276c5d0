//go:build !js

package websocket

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"

	"github.com/coder/websocket"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/stream"
	"github.com/acp/acp/internal/race"
	"github.com/acp/acp/internal/tlsid"
)

// headerClient, in the response, names the identity that the client's certificate proved.
// It is missing when the certificate went no further than a proxy.
const headerClient = "ACP-Client"

// New returns a binding that proves the identity in conf, and checks servers by it.
// It goes through the HTTP proxy in HTTPS_PROXY, if there is one.
// Where a proxy ends TLS the server sees no certificate, and the client needs an [acp.Prover].
func New(conf *tls.Config) acp.Binding {
	return stream.Dialer(func(ctx context.Context, address acp.Address) (io.ReadWriteCloser, acp.Endpoints, error) {
		rw, ends, err := dial(ctx, conf, address)
		if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" && strings.Contains(alert.Error(), "certificate") {
			err = fmt.Errorf("%w: the server refuses our certificate: %w", acp.ErrIdentity, err)
		}
		if err != nil {
			err = fmt.Errorf("over WebSocket: %w", err)
		}
		return rw, ends, err
	})
}

func dial(ctx context.Context, conf *tls.Config, address acp.Address) (io.ReadWriteCloser, acp.Endpoints, error) {
	if !strings.HasPrefix(address.URI, "https://") {
		return nil, acp.Endpoints{}, errors.New("the URI is not https")
	}
	release, err := race.AcquireDialSlot(ctx, address.URI)
	if err != nil {
		return nil, acp.Endpoints{}, err
	}
	defer release()
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: tlsid.Client(conf, address)}
	transport.TLSClientConfig.NextProtos = []string{"http/1.1"}
	if request, err := http.NewRequest(http.MethodGet, address.URI, nil); err == nil {
		if proxy, _ := transport.Proxy(request); proxy != nil && proxy.Scheme == "https" {
			transport.DialTLSContext = new(tls.Dialer).DialContext // or the proxy would have to prove that it is the agent
		}
	}
	defer transport.CloseIdleConnections() // which also ends a handshake that ctx has left behind
	ws, response, err := websocket.Dial(ctx, address.URI, &websocket.DialOptions{
		Subprotocols: []string{subprotocol},
		HTTPClient: &http.Client{
			Transport:     transport,
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	})
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err // without the URI again
	}
	if err != nil {
		return nil, acp.Endpoints{}, err
	}
	if ws.Subprotocol() != subprotocol {
		_ = ws.CloseNow()
		return nil, acp.Endpoints{}, errors.New("the server does not speak " + subprotocol)
	}
	ends := tlsid.Endpoints(conf, *response.TLS)
	if response.Header.Get(headerClient) != string(ends.Local) {
		ends.Local = ""
	}
	return tlsid.MonitorStream(conf, *response.TLS, newSocket(ws)), ends, nil
}

// A socket is a WebSocket's binary messages as one stream.
// The library's NetConn has timers and contexts for deadlines that nobody sets.
type socket struct {
	ws      *websocket.Conn
	message io.Reader // nil between messages
}

func newSocket(ws *websocket.Conn) *socket {
	ws.SetReadLimit(-1) // a message is never held whole
	return &socket{ws: ws}
}

func (s *socket) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil && len(p) > 0 {
		if s.message == nil {
			messageType, message, err := s.ws.Reader(context.Background())
			if err != nil {
				return 0, err
			} else if messageType != websocket.MessageBinary {
				const reason = "WebSocket messages must be binary"
				s.ws.Close(websocket.StatusUnsupportedData, reason)
				return 0, errors.New(reason)
			}
			s.message = message
		}
		if n, err = s.message.Read(p); err == io.EOF { // a wrapped EOF is that of the connection
			s.message, err = nil, nil
		}
	}
	return n, err
}

// Write sends one message.
func (s *socket) Write(p []byte) (int, error) {
	if err := s.ws.Write(context.Background(), websocket.MessageBinary, p); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Close skips the closing handshake, which waits for seconds on a peer that is gone.
func (s *socket) Close() error { return s.ws.CloseNow() }
