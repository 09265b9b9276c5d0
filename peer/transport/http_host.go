package transport

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"
)

// The HTTP route tunnels the byte stream of a connection through plain requests, so TLS
// still runs from end to end. Every response is finite, so a proxy may buffer it.
//
//	POST /stream/open        creates a tunnel, and returns its ID
//	POST /stream/ID?seq=N    carries bytes to the host
//	GET  /stream/ID?seq=N    long-polls for bytes from the host: server-sent events with base64 data
//	POST /stream/ID/close    ends the tunnel
//
// Each direction counts its requests from 0. A lost or repeated request ends the tunnel.

const (
	tunnelPath     = "/stream/"
	pollTimeout    = 15 * time.Second // below the idle timeout of common proxies
	requestTimeout = 2 * time.Minute
	maxChunk       = 16 << 10  // bytes of one event
	maxBatch       = 256 << 10 // bytes of one request or response, before encoding
	batchDelay     = time.Millisecond
)

// A tunnel is the host's end of the HTTP route.
type tunnel struct {
	pipe             net.Conn // the other end is the admitted connection
	upload, download tunnelDirection
}

type tunnelDirection struct {
	mu      sync.Mutex // held for a whole request
	nextSeq uint64
}

func (l *Listener) registerTunnelRoutes(mux *http.ServeMux) {
	mux.HandleFunc("POST "+tunnelPath+"open", l.openTunnel)
	mux.HandleFunc("POST "+tunnelPath+"{id}", l.newTunnelHandler((*tunnel).handleUpload))
	mux.HandleFunc("GET "+tunnelPath+"{id}", l.newTunnelHandler((*tunnel).handlePoll))
	mux.HandleFunc("POST "+tunnelPath+"{id}/close", l.newTunnelHandler(func(t *tunnel, _ http.ResponseWriter, _ *http.Request) error {
		return t.pipe.Close()
	}))
}

// openTunnel admits a connection like any other: it has handshakeTimeout to show the token.
func (l *Listener) openTunnel(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Cache-Control", "no-store")
	if r.Header.Get("Origin") != "" || r.Context().Value(connKey{}).(*batchingConn).route != Direct {
		http.Error(w, "a tunnel cannot be opened from a web page or inside another route", http.StatusForbidden)
		return
	}
	id := rand.Text()
	inner, outer := net.Pipe()
	l.tunnels.Store(id, &tunnel{pipe: outer})
	stop := context.AfterFunc(l.ctx, func() { outer.Close() })
	l.admit(closeHookConn{inner, func() { stop(); l.tunnels.Delete(id) }}, HTTP)
	w.Header().Set("Content-Type", "text/plain")
	_, _ = io.WriteString(w, id) // a tunnel that is not used times out
}

// newTunnelHandler returns a handler that ends the request's tunnel if handle fails.
func (l *Listener) newTunnelHandler(handle func(*tunnel, http.ResponseWriter, *http.Request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		value, _ := l.tunnels.Load(r.PathValue("id"))
		t, ok := value.(*tunnel)
		if !ok {
			http.Error(w, "the tunnel is closed", http.StatusGone)
			return
		}
		controller, deadline := http.NewResponseController(w), time.Now().Add(requestTimeout)
		if err := errors.Join(controller.SetReadDeadline(deadline), controller.SetWriteDeadline(deadline), handle(t, w, r)); err != nil {
			t.pipe.Close()
			http.Error(w, "the tunnel is closed: "+err.Error(), http.StatusGone)
		}
	}
}

// advance checks the request's seq parameter. The caller holds d.mu.
func (d *tunnelDirection) advance(r *http.Request) error {
	if seq := r.URL.Query().Get("seq"); seq != strconv.FormatUint(d.nextSeq, 10) {
		return fmt.Errorf("expected seq %d, got %.20q", d.nextSeq, seq)
	}
	d.nextSeq++
	return nil
}

func (t *tunnel) handleUpload(w http.ResponseWriter, r *http.Request) error {
	t.upload.mu.Lock()
	defer t.upload.mu.Unlock()
	if err := t.upload.advance(r); err != nil {
		return err
	}
	_, err := io.Copy(t.pipe, http.MaxBytesReader(w, r.Body, maxBatch))
	return err
}

func (t *tunnel) handlePoll(w http.ResponseWriter, r *http.Request) error {
	t.download.mu.Lock()
	defer t.download.mu.Unlock()
	if err := t.download.advance(r); err != nil {
		return err
	}
	defer context.AfterFunc(r.Context(), func() { t.pipe.Close() })() // the guest has disconnected
	batch, err := readBatch(t.pipe, time.Now().Add(pollTimeout))
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for chunk := range slices.Chunk(batch, maxChunk) {
		if _, err := fmt.Fprintf(w, "data: %s\n\n", base64.StdEncoding.EncodeToString(chunk)); err != nil {
			return err
		}
	}
	return nil
}

// readBatch waits until deadline for bytes, and then adds those that follow within batchDelay.
// It returns an error only if pipe is closed and no bytes were read.
func readBatch(pipe net.Conn, deadline time.Time) (batch []byte, _ error) {
	buffer := make([]byte, maxChunk)
	for len(batch)+len(buffer) <= maxBatch {
		_ = pipe.SetReadDeadline(deadline) // Read reports a closed pipe
		n, err := pipe.Read(buffer)
		batch, deadline = append(batch, buffer[:n]...), time.Now().Add(batchDelay)
		if err != nil && len(batch) == 0 && !errors.Is(err, os.ErrDeadlineExceeded) {
			return nil, err
		} else if err != nil {
			break
		}
	}
	return batch, nil
}

// A closeHookConn calls onClose at each Close.
type closeHookConn struct {
	net.Conn
	onClose func()
}

func (c closeHookConn) Close() error {
	c.onClose()
	return c.Conn.Close()
}
