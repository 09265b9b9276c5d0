package moqt

import (
	"context"
	"io"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"github.com/quic-go/webtransport-go"

	"github.com/acp/acp/internal/moqt/wire"
)

// A Transport is what a session runs on: see [QUIC] and [WebTransport].
type Transport interface {
	Context() context.Context
	SendDatagram([]byte) error
	ReceiveDatagram(context.Context) ([]byte, error)

	native() bool
	open(context.Context) (sendStream, receiveStream, error)
	accept(context.Context) (sendStream, receiveStream, error)
	openUni(context.Context) (sendStream, error)
	acceptUni(context.Context) (receiveStream, error)
	close(*wire.SessionError)
}

type sendStream interface {
	io.WriteCloser
	Context() context.Context
	SetWriteDeadline(time.Time) error
	reset()
}

type receiveStream interface {
	io.Reader
	SetReadDeadline(time.Time) error
	stop()
}

// The two libraries have the same streams, but each has its own type for error codes.
type (
	librarySender[Code ~uint32 | ~uint64] interface {
		io.WriteCloser
		Context() context.Context
		SetWriteDeadline(time.Time) error
		CancelWrite(Code)
	}
	libraryReceiver[Code ~uint32 | ~uint64] interface {
		io.Reader
		SetReadDeadline(time.Time) error
		CancelRead(Code)
	}
	sender[Code ~uint32 | ~uint64]   struct{ librarySender[Code] }
	receiver[Code ~uint32 | ~uint64] struct{ libraryReceiver[Code] }
)

func (s sender[Code]) reset()  { s.CancelWrite(wire.Cancelled) }
func (r receiver[Code]) stop() { r.CancelRead(wire.Cancelled) }

// prioritize gives a stream a MOQT priority, where the library lets it. Requests stay ahead of all objects.
func prioritize(s sendStream, priority uint8) {
	if s, ok := s.(sender[quic.StreamErrorCode]); ok {
		s.librarySender.(*quic.SendStream).SetPriority(4+int8(priority/64), true)
	}
}

// QUIC returns native QUIC as a Transport.
func QUIC(c *quic.Conn) Transport { return quicTransport{c} }

type quicTransport struct{ *quic.Conn }

func (quicTransport) native() bool { return true }

func (t quicTransport) open(ctx context.Context) (sendStream, receiveStream, error) {
	s, err := t.OpenStreamSync(ctx)
	return sender[quic.StreamErrorCode]{s}, receiver[quic.StreamErrorCode]{s}, err
}

func (t quicTransport) accept(ctx context.Context) (sendStream, receiveStream, error) {
	s, err := t.AcceptStream(ctx)
	if err == nil {
		s.ReleaseStreamCredit() // takes effect when the stream has ended
	}
	return sender[quic.StreamErrorCode]{s}, receiver[quic.StreamErrorCode]{s}, err
}

func (t quicTransport) openUni(ctx context.Context) (sendStream, error) {
	s, err := t.OpenUniStreamSync(ctx)
	return sender[quic.StreamErrorCode]{s}, err
}

func (t quicTransport) acceptUni(ctx context.Context) (receiveStream, error) {
	s, err := t.AcceptUniStream(ctx)
	if err == nil {
		s.ReleaseStreamCredit()
	}
	return receiver[quic.StreamErrorCode]{s}, err
}

func (t quicTransport) close(e *wire.SessionError) {
	_ = t.CloseWithError(quic.ApplicationErrorCode(e.Code), e.Reason)
}

// WebTransport returns a WebTransport session, the only one of its connection, as a Transport.
func WebTransport(s *webtransport.Session, c *quic.Conn) Transport { return webTransport{s, c} }

type webTransport struct {
	*webtransport.Session
	conn *quic.Conn
}

func (webTransport) native() bool { return false }

func (t webTransport) open(ctx context.Context) (sendStream, receiveStream, error) {
	s, err := t.OpenStreamSync(ctx)
	return sender[webtransport.StreamErrorCode]{s}, receiver[webtransport.StreamErrorCode]{s}, err
}

func (t webTransport) accept(ctx context.Context) (sendStream, receiveStream, error) {
	s, err := t.AcceptStream(ctx)
	return sender[webtransport.StreamErrorCode]{s}, receiver[webtransport.StreamErrorCode]{s}, err
}

func (t webTransport) openUni(ctx context.Context) (sendStream, error) {
	s, err := t.OpenUniStreamSync(ctx)
	return sender[webtransport.StreamErrorCode]{s}, err
}

func (t webTransport) acceptUni(ctx context.Context) (receiveStream, error) {
	s, err := t.AcceptUniStream(ctx)
	return receiver[webtransport.StreamErrorCode]{s}, err
}

func (t webTransport) close(e *wire.SessionError) {
	if e.Code == wire.NoError { // only this has left the machine when it returns
		_ = t.conn.CloseWithError(quic.ApplicationErrorCode(http3.ErrCodeNoError), "")
	}
	_ = t.CloseWithError(webtransport.SessionErrorCode(e.Code), e.Reason)
}
