package moqt

import (
	"bufio"
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/acp/acp/internal/moqt/wire"
)

const (
	subgroupBuffer = 4 << 10
	writeChunk     = 64 << 10
)

var (
	readBuffers  = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, subgroupBuffer) }}
	writeBuffers = sync.Pool{New: func() any { return new([]byte) }}
)

// A timeoutStream fails a Read that brings nothing for a while, unless it is idle.
type timeoutStream struct {
	receiveStream
	timeout     time.Duration
	isIdle      bool
	hasDeadline bool
}

// idle lets the next Read wait for ever.
func (p *timeoutStream) idle() { p.isIdle = true }

func (p *timeoutStream) Read(b []byte) (int, error) {
	if !p.isIdle {
		_ = p.SetReadDeadline(time.Now().Add(p.timeout))
	} else if p.hasDeadline {
		_ = p.SetReadDeadline(time.Time{})
	}
	p.hasDeadline, p.isIdle = !p.isIdle, false
	return p.receiveStream.Read(b)
}

// A Reader reads the objects of a subgroup or a fetch: Next, then the payload with Read.
// It is valid until the function that was given it returns.
type Reader struct {
	// Subgroup is the stream's header, unless it is a fetch.
	Subgroup wire.Subgroup

	session        *Session
	stream         timeoutStream
	in             *bufio.Reader
	framing        wire.Framing
	remainingBytes uint64 // of the payload
}

func newReader(s *Session, stream receiveStream) *Reader {
	r := &Reader{session: s, stream: timeoutStream{receiveStream: stream, timeout: s.config.StallTimeout}}
	r.in, r.framing = readBuffers.Get().(*bufio.Reader), &r.Subgroup
	r.in.Reset(&r.stream)
	return r
}

func (r *Reader) release() {
	r.Stop()
	r.in.Reset(nil)
	readBuffers.Put(r.in)
}

// Stop refuses the rest of the stream, and ends a blocked call. It may be called at any time.
func (r *Reader) Stop() { r.stream.stop() }

// Next skips what is left of the last payload and returns the next object, or io.EOF after the last.
func (r *Reader) Next() (wire.Object, error) {
	if r.remainingBytes > 0 {
		if _, err := io.Copy(io.Discard, r); err != nil {
			return wire.Object{}, err
		}
	}
	if r.in.Buffered() == 0 {
		r.stream.idle()
	}
	o, err := r.framing.ReadObject(r.in)
	r.remainingBytes = o.Size
	return o, r.session.check(err)
}

// Read reads the payload of the current object.
func (r *Reader) Read(p []byte) (int, error) {
	if r.remainingBytes == 0 {
		return 0, io.EOF
	}
	n, err := r.in.Read(p[:min(uint64(len(p)), r.remainingBytes)])
	if r.remainingBytes -= uint64(n); errors.Is(err, io.EOF) {
		if err = nil; r.remainingBytes > 0 {
			err = r.session.check(wire.Violation("a stream ends inside an object"))
		}
	}
	return n, err
}

// Remaining returns how much of the current payload is unread.
func (r *Reader) Remaining() uint64 { return r.remainingBytes }

// Buffered reports whether more has arrived than has been read.
func (r *Reader) Buffered() bool { return r.in.Buffered() > 0 }

// A Writer writes the objects of a subgroup or a fetch: Begin, then exactly the payload with Write.
// It buffers until Flush or Close. If its request ends before Close, the stream is reset.
type Writer struct {
	stream  sendStream
	framing wire.Framing
	timeout time.Duration
	unwatch func() bool
	buffer  *[]byte // nil while nothing is waiting, so that an idle track holds no memory
	err     error
}

func (r *Request) openWriter(framing wire.Framing, priority uint8) (*Writer, error) {
	ctx, cancel := context.WithTimeout(r.ctx, r.session.config.StallTimeout)
	defer cancel()
	stream, err := r.session.transport.openUni(ctx)
	if err != nil {
		return nil, err
	}
	prioritize(stream, priority)
	return &Writer{stream: stream, framing: framing, timeout: r.session.config.StallTimeout,
		unwatch: context.AfterFunc(r.ctx, stream.reset)}, nil
}

func (w *Writer) getBuffer() *[]byte {
	if w.buffer == nil {
		w.buffer = writeBuffers.Get().(*[]byte)
	}
	return w.buffer
}

// Begin starts an object.
func (w *Writer) Begin(o wire.Object) {
	b := w.getBuffer()
	*b = w.framing.AppendObject(*b, o)
}

// Write writes payload. An error stays, and Flush and Close report it too.
func (w *Writer) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0 && w.err == nil; {
		b := w.getBuffer()
		n := min(len(rest), max(0, writeChunk-len(*b)))
		if *b, rest = append(*b, rest[:n]...), rest[n:]; len(*b) >= writeChunk {
			_ = w.Flush()
		}
	}
	if w.err != nil {
		return 0, w.err
	}
	return len(p), nil
}

// Flush sends what is waiting.
func (w *Writer) Flush() error {
	if b := w.buffer; b != nil {
		if w.err == nil {
			_ = w.stream.SetWriteDeadline(time.Now().Add(w.timeout))
			_, w.err = w.stream.Write(*b)
		}
		*b, w.buffer = (*b)[:0], nil
		writeBuffers.Put(b)
	}
	return w.err
}

// Close flushes, and ends the stream as complete.
func (w *Writer) Close() error {
	if err := w.Flush(); err != nil {
		w.Reset()
		return err
	}
	w.unwatch()
	return w.stream.Close()
}

// Reset ends the stream as incomplete, and ends a blocked call. It may be called at any time.
func (w *Writer) Reset() {
	w.unwatch()
	w.stream.reset()
}
