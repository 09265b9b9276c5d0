package transport

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"time"

	"github.com/coder/websocket"
)

// MaxFrame is the size of the largest frame, in bytes.
const MaxFrame = 1 << 20

const (
	handshakeTimeout = 10 * time.Second
	pingInterval     = 20 * time.Second
	pongTimeout      = 30 * time.Second
	writeBatch       = 64 << 10 // bytes gathered for one write
)

// Reasons why a connection is refused.
var (
	ErrBadToken  = errors.New("the host does not know the link's token")
	ErrWrongKey  = errors.New("the host does not hold the key in the link")
	ErrPlaintext = errors.New("the token and all messages would cross the network unencrypted, and plaintext is not allowed")
)

// A Route is the way that a connection takes.
type Route string

// The routes, in the order in which Dial tries them.
const (
	Direct  Route = "direct"
	Punched Route = "punched"
	Relayed Route = "relayed"
	HTTP    Route = "http"
)

// A Conn carries text frames in both directions. One goroutine may Send while
// another is in Receive. Keep calling Receive: it also answers the pings by
// which each end notices that the other is gone.
type Conn struct {
	ws           *websocket.Conn
	batchingConn *batchingConn
	stop         context.CancelFunc
}

func newConn(ws *websocket.Conn, w *batchingConn) *Conn {
	ws.SetReadLimit(MaxFrame)
	ctx, stop := context.WithCancel(context.Background())
	c := &Conn{ws: ws, batchingConn: w, stop: stop}
	go c.keepAlive(ctx)
	return c
}

func (c *Conn) keepAlive(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pingInterval):
		}
		// On a slow link a ping would wait behind a large frame, and fail.
		if c.batchingConn.hasRecentActivity() {
			continue
		}
		pong, cancel := context.WithTimeout(context.Background(), pongTimeout)
		err := c.ws.Ping(pong)
		cancel()
		if err != nil && !c.batchingConn.hasRecentActivity() {
			_ = c.ws.CloseNow()
			return
		}
	}
}

// Route tells how the connection was made.
func (c *Conn) Route() Route { return c.batchingConn.route }

// PeerKey returns the key that the other end proved it holds, or nil if the
// connection is not encrypted.
func (c *Conn) PeerKey() ed25519.PublicKey { return c.batchingConn.key }

// Send writes the frames, in as few packets as it can. If ctx ends first, so
// does the connection.
func (c *Conn) Send(ctx context.Context, frames ...[]byte) error {
	for _, f := range frames {
		if len(f) > MaxFrame {
			return fmt.Errorf("a frame of %d bytes is over the limit of %d", len(f), MaxFrame)
		}
	}
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, func() { _ = c.ws.CloseNow() })()
	}
	c.batchingConn.hold()
	var err error
	for i := 0; i < len(frames) && err == nil; i++ {
		err = c.ws.Write(context.Background(), websocket.MessageText, frames[i])
	}
	return errors.Join(err, c.batchingConn.release())
}

// Receive returns the next frame. If ctx ends first, so does the connection.
func (c *Conn) Receive(ctx context.Context) ([]byte, error) {
	kind, frame, err := c.ws.Read(ctx)
	if err == nil && kind != websocket.MessageText {
		c.ws.Close(websocket.StatusUnsupportedData, "text frames only")
		return nil, errors.New("the peer sent a binary frame")
	}
	return frame, err
}

// Close sends a close frame, and waits some seconds at most for the other end's.
func (c *Conn) Close() error {
	c.stop()
	return c.ws.Close(websocket.StatusNormalClosure, "")
}
