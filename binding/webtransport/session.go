package webtransport

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"time"

	wt "github.com/quic-go/webtransport-go"

	"github.com/acp/acp/internal/quicnet"
	"github.com/acp/acp/internal/streams"
)

// A session is a [streams.Session] with [streams.Datagrams].
type session struct{ *quicnet.Session }

func (s session) OpenControl(ctx context.Context) (streams.Stream, error) {
	stream, err := s.Web.OpenStreamSync(ctx)
	if err != nil {
		return nil, err
	}
	return newTwoWay(stream), nil
}

func (s session) Open(ctx context.Context) (streams.Writer, error) {
	stream, err := s.Web.OpenUniStreamSync(ctx)
	if err != nil {
		return nil, err
	}
	return writer{stream}, nil
}

func (s session) Serve(accept func(streams.Reader)) error {
	ctx := s.QUIC.Context()
	go func() {
		for {
			stream, err := s.Web.AcceptStream(ctx)
			if err != nil {
				return
			}
			accept(newTwoWay(stream))
		}
	}()
	for {
		stream, err := s.Web.AcceptUniStream(ctx)
		if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		accept(&reader{stream: stream})
	}
}

func (s session) SendDatagram(b []byte) error { return s.Web.SendDatagram(b) }

func (s session) ReceiveDatagram(ctx context.Context) ([]byte, error) {
	return s.Web.ReceiveDatagram(ctx)
}

// A reader is a [streams.IdleReader].
type reader struct {
	stream interface {
		streams.DeadlineReader
		CancelRead(wt.StreamErrorCode)
	}
	firstByte    [1]byte // that AfterReadable has waited for
	hasFirstByte bool
	idleTimer    streams.IdleTimer
}

func (r *reader) Read(p []byte) (int, error) {
	if r.hasFirstByte && len(p) > 0 {
		p[0], r.hasFirstByte = r.firstByte[0], false
		return 1, nil
	}
	return r.stream.Read(p)
}

func (r *reader) ReadUnlessIdle(p []byte, timeout time.Duration) (int, error) {
	if r.hasFirstByte {
		return r.Read(p)
	}
	n, err := r.idleTimer.Read(r.stream, p, timeout)
	switch {
	case !errors.Is(err, os.ErrDeadlineExceeded):
		return n, err
	case n > 0:
		return n, nil
	}
	return 0, os.ErrDeadlineExceeded
}

// AfterReadable waits on a new goroutine, which has a small stack: QUIC streams have no callback.
func (r *reader) AfterReadable(callback func()) {
	go func() {
		n, _ := r.stream.Read(r.firstByte[:]) // the next Read repeats an error
		r.hasFirstByte = n > 0
		callback()
	}()
}

func (r *reader) CancelRead() { r.stream.CancelRead(0) }

type (
	writer struct{ *wt.SendStream }
	twoWay struct {
		*reader
		io.WriteCloser
		stream *wt.Stream
	}
)

func newTwoWay(stream *wt.Stream) twoWay { return twoWay{&reader{stream: stream}, stream, stream} }

func (w writer) CancelWrite() { w.SendStream.CancelWrite(0) }
func (s twoWay) CancelWrite() { s.stream.CancelWrite(0) }
