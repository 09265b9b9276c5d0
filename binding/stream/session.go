package stream

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/libp2p/go-yamux/v5"
	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/streams"
)

// yamux resets streams past the peer's limit instead of making them wait, so each end keeps
// count of those that it opens. The limit includes the streams that readers are done with,
// since yamux forgets one only after it has told the writer.
const (
	maxOpen     = 64
	maxIncoming = 2*maxOpen + streams.MaxReading

	codeDone = 1 // in a reset by the reader; those by yamux have 0

	maxFrameSize    = 16 << 10
	frameHeaderSize = 12
)

// A session is a [streams.Session]. The client's first stream is control, and the others
// run one way: the reader resets a stream when it is done, and the writer may open another.
type session struct {
	mux       *yamux.Session
	open      *semaphore.Weighted
	window    *sendWindow
	conn      io.WriteCloser
	source    *frameReader
	keepAlive *keepAlive
}

func newSession(rw io.ReadWriteCloser, client bool) *session {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard
	config.MaxIncomingStreams = maxIncoming
	config.MaxStreamWindowSize = 1 << 20
	config.MaxMessageSize = maxFrameSize
	config.ReadBufSize = 0         // TLS has a buffer already
	config.EnableKeepAlive = false // its timers cannot be aligned, or follow SetAwaiting
	config.ConnectionWriteTimeout = pingTimeout
	config.MeasureRTTInterval = 5 * time.Minute // each measurement wakes both ends of an idle connection
	s := &session{open: semaphore.NewWeighted(maxOpen), window: newSendWindow(), conn: rw, source: newFrameReader(rw)}
	s.keepAlive = &keepAlive{source: s.source, conn: rw, isClient: client}
	start := yamux.Server
	if client {
		start = yamux.Client
	}
	mux, err := start(netConn{s}, config, nil)
	if err != nil {
		panic(err) // only a bad config fails
	}
	s.mux, s.window.mux, s.keepAlive.mux = mux, mux, mux
	s.keepAlive.scheduleCheck()
	return s
}

// SetAwaiting says whether the client waits for the server, which is the initial state.
func (s *session) SetAwaiting(awaiting bool) { s.keepAlive.isIdle.Store(!awaiting) }

func (s *session) OpenControl(ctx context.Context) (streams.Stream, error) {
	st, err := s.mux.OpenStream(ctx)
	if err != nil {
		return nil, err
	}
	return twoWay{&reader{stream: st, source: s.source}, writer{st, s.window, s.source}}, nil
}

func (s *session) Open(ctx context.Context) (streams.Writer, error) {
	if s.open.Acquire(ctx, 1) != nil {
		return nil, context.Cause(ctx)
	}
	st, err := s.mux.OpenStream(ctx)
	if err != nil {
		s.open.Release(1)
		return nil, err
	}
	streamCtx, cancel := context.WithCancelCause(context.Background())
	s.source.afterReadable(st, func() {
		_, err := st.Read(make([]byte, 1))
		if reset, ok := errors.AsType[*yamux.StreamError](err); ok && reset.Remote && reset.ErrorCode != codeDone {
			s.Close() // an entry may be lost, and only the loss of the connection says so
		}
		_ = st.Reset()
		cancel(err)
		s.open.Release(1)
	})
	return pacedWriter{writer{st, s.window, s.source}, streamCtx}, nil
}

// Flush implements [streams.Flusher].
func (s *session) Flush(ctx context.Context) error { return s.window.flush(ctx) }

func (s *session) Serve(accept func(streams.Reader)) error {
	for {
		st, err := s.mux.AcceptStream()
		switch {
		case err != nil:
			return err
		case st.StreamID() == 1:
			accept(twoWay{&reader{stream: st, source: s.source}, writer{st, s.window, s.source}})
		default:
			accept(&reader{stream: st, source: s.source})
		}
	}
}

func (s *session) Close() error { return s.mux.Close() }

type (
	reader struct {
		stream    *yamux.Stream
		source    *frameReader
		idleTimer streams.IdleTimer
	}
	writer struct {
		stream *yamux.Stream
		window *sendWindow
		source *frameReader
	}
	twoWay struct {
		*reader
		writer
	}
)

func (r *reader) Read(p []byte) (int, error) {
	n, err := r.stream.Read(p)
	if n > 0 && errors.Is(err, yamux.ErrTimeout) {
		return n, nil // yamux does not clear the deadline of a stream that the peer has closed
	}
	if err != io.EOF && errors.Is(err, io.EOF) { //nolint:errorlint // a wrapped EOF is that of the whole connection
		err = errors.New(err.Error())
	}
	return n, err
}

func (r *reader) CancelRead() {
	_ = r.stream.ResetWithError(codeDone)
	r.source.notifyReadable(r.stream.StreamID())
}

func (w writer) CancelWrite() {
	_ = w.stream.Reset()
	w.source.notifyReadable(w.stream.StreamID())
}

func (w writer) Close() error { return w.stream.CloseWrite() }

func (w writer) Write(p []byte) (int, error) {
	n, err := w.stream.Write(p)
	w.window.queuedBytes.Add(int64(n))
	return n, err
}

// A pacedWriter waits for the send window. Every stream but control has one.
type pacedWriter struct {
	writer
	ctx context.Context // ends with the stream
}

func (w pacedWriter) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		var n int
		if n, err = w.window.reserve(w.ctx, len(p)-written); err == nil {
			n, err = w.writer.Write(p[written : written+n])
			written += n
		}
	}
	return written, err
}

// A netConn is what yamux asks for. It needs no deadlines: keep-alives find a dead peer.
type netConn struct{ *session }

func (c netConn) Read(p []byte) (int, error) { return c.source.Read(p) }

func (c netConn) Close() error {
	c.keepAlive.stop()
	c.source.notifyClosed()
	return c.conn.Close()
}

// Write is given one whole frame at a time.
func (c netConn) Write(frame []byte) (int, error) {
	c.window.queuedBytes.Add(-int64(len(frame) - frameHeaderSize)) // only data frames have more than a header
	return c.conn.Write(frame)
}

func (netConn) LocalAddr() net.Addr              { return nil }
func (netConn) RemoteAddr() net.Addr             { return nil }
func (netConn) SetDeadline(time.Time) error      { return nil }
func (netConn) SetReadDeadline(time.Time) error  { return nil }
func (netConn) SetWriteDeadline(time.Time) error { return nil }
