package transport

import (
	"crypto/ed25519"
	"net"
	"slices"
	"sync"
	"sync/atomic"
)

// A batchingConn is the byte stream under a WebSocket. It can gather writes, which the
// WebSocket library would send one by one.
type batchingConn struct {
	net.Conn
	route  Route
	key    ed25519.PublicKey
	closed func() // if not nil, called on each Close

	// Activity since the last call of hasRecentActivity.
	hasRead    atomic.Bool
	hasWritten atomic.Bool

	mu      sync.Mutex
	holding bool
	held    []byte
}

func (w *batchingConn) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.holding && len(w.held)+len(p) <= writeBatch {
		w.held = append(w.held, p...)
		return len(p), nil
	}
	if err := w.flush(); err != nil {
		return 0, err
	}
	written := 0
	for piece := range slices.Chunk(p, writeBatch) {
		n, err := w.Conn.Write(piece)
		if written += n; err != nil {
			return written, err
		}
		w.hasWritten.Store(true)
	}
	return written, nil
}

func (w *batchingConn) Read(p []byte) (int, error) {
	n, err := w.Conn.Read(p)
	w.hasRead.Store(true)
	return n, err
}

// hasRecentActivity reports whether bytes have come since the last call, or a write that is under way has moved.
func (w *batchingConn) hasRecentActivity() bool {
	hasRead, hasWritten := w.hasRead.Swap(false), w.hasWritten.Swap(false)
	idle := w.mu.TryLock()
	if idle {
		w.mu.Unlock()
	}
	return hasRead || hasWritten && !idle
}

func (w *batchingConn) hold() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.holding = true
}

func (w *batchingConn) release() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.holding = false
	return w.flush()
}

func (w *batchingConn) flush() error {
	if len(w.held) == 0 {
		return nil
	}
	_, err := w.Conn.Write(w.held)
	w.held = w.held[:0]
	w.hasWritten.Store(true)
	return err
}

func (w *batchingConn) Close() error {
	if w.closed != nil {
		w.closed()
	}
	w.Conn.Close() // TLS reports an end that hung up first, but the WebSocket has its own close handshake
	return nil
}

// isLocal reports whether c never leaves this machine.
func isLocal(c net.Conn) bool {
	addr, ok := c.RemoteAddr().(*net.TCPAddr)
	return ok && addr.IP.IsLoopback()
}
