package stream

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/accept"
)

// maxHandshakes bounds the connections that are being set up. More wait in the system's queue.
const maxHandshakes = 1024

// A Handshake authenticates the client on a new connection, and returns the stream to use.
// It may leave Peer empty, and the client must then authenticate in band.
type Handshake func(ctx context.Context, conn net.Conn) (io.ReadWriteCloser, acp.Endpoints, error)

// Listen returns a listener for the connections of ln, which it then owns. Handshakes run side
// by side, and a connection whose handshake fails or takes more than ten seconds is closed.
func Listen(ln net.Listener, handshake Handshake) acp.Listener {
	l := &listener{accept.NewQueue(), ln}
	go l.serve(handshake)
	return l
}

type listener struct {
	*accept.Queue
	ln net.Listener
}

func (l *listener) serve(handshake Handshake) {
	handshakes := semaphore.NewWeighted(maxHandshakes)
	for {
		conn, err := l.ln.Accept()
		if netErr, ok := errors.AsType[temporary](err); ok && netErr.Temporary() {
			time.Sleep(100 * time.Millisecond) // as when the process is out of files
			continue
		} else if err != nil {
			l.Fail(err)
			return
		}
		if handshakes.Acquire(l.Context(), 1) != nil {
			conn.Close()
			return
		}
		go func() {
			defer handshakes.Release(1)
			ctx, cancel := context.WithTimeout(l.Context(), accept.Timeout)
			defer cancel()
			stop := context.AfterFunc(ctx, func() { conn.Close() })
			if rw, ends, err := handshake(ctx, conn); err == nil && stop() {
				l.Offer(Server(rw, ends))
			}
		}()
	}
}

type temporary interface {
	error
	Temporary() bool
}

func (l *listener) Close() error {
	l.Queue.Close()
	return l.ln.Close()
}
