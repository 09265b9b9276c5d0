//go:build js

package webtransport

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync/atomic"
	"syscall/js"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/streams"
	"github.com/acp/acp/web/internal/browser"
)

const (
	// A browser sends nothing on an idle session, so it would take 30 s to detect that the server has died.
	// A restarted server answers a datagram of probeSize bytes with a stateless reset.
	probeInterval     = time.Second
	idleProbeInterval = 14 * time.Second
	probeSize         = 64

	// Chromium fails a stream past the peer's limit, where it should wait.
	streamRetryInterval = 10 * time.Millisecond
	// maxBufferedDatagrams is how many may wait to be read. The default is so few that a burst is lost.
	maxBufferedDatagrams = 1024
)

// A session is a [streams.Session] with [streams.Datagrams].
type session struct {
	transport js.Value
	in, out   js.Value // datagrams
	isIdle    atomic.Bool
	ctx       context.Context
	cancel    context.CancelCauseFunc
}

func newSession(transport js.Value) *session {
	datagrams := transport.Get("datagrams")
	datagrams.Set("incomingHighWaterMark", maxBufferedDatagrams)
	datagrams.Set("incomingMaxBufferedDatagrams", maxBufferedDatagrams) // its newer name
	writable := datagrams.Get("writable")
	if writable.IsUndefined() { // likewise
		writable = datagrams.Call("createWritable")
	}
	s := &session{transport: transport, in: datagrams.Get("readable").Call("getReader"), out: writable.Call("getWriter")}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	go func() {
		_, err := browser.Await(s.ctx, transport.Get("closed"))
		s.cancel(cmp.Or(err, errors.New("the server closed the session")))
	}()
	go s.sendProbes()
	return s
}

// SetAwaiting says whether the client waits for the server, which is the initial state.
func (s *session) SetAwaiting(awaiting bool) { s.isIdle.Store(!awaiting) }

func (s *session) sendProbes() {
	for lastProbe := time.Now(); s.sleep(s.ctx, probeInterval) == nil; {
		if !s.isIdle.Load() || time.Since(lastProbe) >= idleProbeInterval {
			lastProbe = time.Now()
			_ = s.SendDatagram(make([]byte, probeSize)) // the browser reports a failure through transport.closed
		}
	}
}

func (s *session) sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-s.ctx.Done():
		return context.Cause(s.ctx)
	}
}

func (s *session) OpenControl(ctx context.Context) (streams.Stream, error) {
	stream, err := browser.Await(ctx, s.transport.Call("createBidirectionalStream"))
	if err != nil {
		return nil, err
	}
	return struct {
		*browser.Reader
		*writer
	}{browser.NewReader(s.ctx, stream.Get("readable")), s.newWriter(stream.Get("writable"))}, nil
}

func (s *session) Open(ctx context.Context) (streams.Writer, error) {
	for {
		stream, err := browser.Await(s.ctx, s.transport.Call("createUnidirectionalStream"))
		if err == nil {
			return s.newWriter(stream), nil
		}
		if err := s.sleep(ctx, streamRetryInterval); err != nil {
			return nil, err
		}
	}
}

// Serve leaves two-way streams alone: a server opens none.
func (s *session) Serve(accept func(streams.Reader)) error {
	incoming := s.transport.Get("incomingUnidirectionalStreams").Call("getReader")
	for {
		stream, err := browser.ReadNext(s.ctx, incoming)
		if err != nil {
			<-s.ctx.Done()
			return context.Cause(s.ctx)
		}
		accept(browser.NewReader(s.ctx, stream))
	}
}

func (s *session) SendDatagram(b []byte) error {
	_, err := browser.Await(s.ctx, s.out.Call("write", browser.FromBytes(b)))
	return err
}

func (s *session) ReceiveDatagram(ctx context.Context) ([]byte, error) {
	datagram, err := browser.ReadNext(ctx, s.in)
	if err != nil {
		return nil, err
	}
	return browser.Bytes(datagram), nil
}

func (s *session) Close() error {
	s.cancel(acp.ErrClosed)
	return browser.Try(func() { s.transport.Call("close") })
}

// A writer is a [streams.Writer].
type writer struct {
	writer js.Value
	ctx    context.Context
	cancel context.CancelCauseFunc
}

func (s *session) newWriter(stream js.Value) *writer {
	w := &writer{writer: stream.Call("getWriter")}
	w.ctx, w.cancel = context.WithCancelCause(s.ctx)
	return w
}

func (w *writer) Write(p []byte) (int, error) {
	if _, err := browser.Await(w.ctx, w.writer.Call("write", browser.FromBytes(p))); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Close does not wait for the peer to acknowledge the end, as the browser's promise does.
func (w *writer) Close() error {
	w.cancel(io.ErrClosedPipe)
	browser.IgnoreRejection(w.writer.Call("close"))
	return nil
}

// CancelWrite aborts the stream in a later task. Chromium crashes the tab if abort is called after a session
// has failed and before the stream has handled the rejection of its pending write, which takes a microtask.
func (w *writer) CancelWrite() {
	w.cancel(io.ErrClosedPipe)
	browser.QueueTask(func() { browser.IgnoreRejection(w.writer.Call("abort")) })
}
