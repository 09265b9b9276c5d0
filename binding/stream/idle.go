package stream

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-yamux/v5"
)

// The fields of a yamux frame header that say whether a stream has become readable.
const (
	frameTypeData = 0
	frameEndFlags = 0x4 | 0x8 // FIN and RST
)

// A frameReader is the source that yamux reads. It follows the frames, so that a silent
// stream needs no goroutine, and records when bytes last arrived.
type frameReader struct {
	source      io.Reader
	lastReceive atomic.Int64 // in nanoseconds since start
	start       time.Time
	failure     atomic.Pointer[error] // replaces the error of source

	// These belong to yamux's receive loop.
	header        [frameHeaderSize]byte
	headerLength  int
	bodyRemaining uint32

	mu        sync.Mutex
	callbacks map[uint32]func() // by stream ID; nil once the session has ended
}

func newFrameReader(source io.Reader) *frameReader {
	return &frameReader{source: source, start: time.Now(), callbacks: map[uint32]func(){}}
}

// Read never reads past the end of a frame. So the call after that means that yamux has processed the frame.
func (r *frameReader) Read(p []byte) (n int, err error) {
	if r.headerLength == frameHeaderSize && r.bodyRemaining == 0 {
		r.headerLength = 0
		if r.header[1] == frameTypeData || binary.BigEndian.Uint16(r.header[2:])&frameEndFlags != 0 {
			r.notifyReadable(binary.BigEndian.Uint32(r.header[4:]))
		}
	}
	if r.headerLength == frameHeaderSize {
		n, err = r.source.Read(p[:min(uint32(len(p)), r.bodyRemaining)])
		r.bodyRemaining -= uint32(n)
	} else {
		n, err = r.source.Read(p[:min(len(p), frameHeaderSize-r.headerLength)])
		r.headerLength += copy(r.header[r.headerLength:], p[:n])
		if r.headerLength == frameHeaderSize && r.header[1] == frameTypeData {
			r.bodyRemaining = binary.BigEndian.Uint32(r.header[8:])
		}
	}
	if n > 0 {
		r.lastReceive.Store(int64(time.Since(r.start)))
	}
	if failure := r.failure.Load(); err != nil && failure != nil {
		err = *failure
	}
	return n, err
}

func (r *frameReader) getLastReceiveTime() time.Time {
	return r.start.Add(time.Duration(r.lastReceive.Load()))
}

// afterReadable runs callback on a new goroutine once stream has data or has ended. Nothing may read it until then.
func (r *frameReader) afterReadable(stream *yamux.Stream, callback func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.callbacks == nil || isReadable(stream) {
		go callback()
	} else {
		r.callbacks[stream.StreamID()] = callback
	}
}

func (r *frameReader) notifyReadable(streamID uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if callback := r.callbacks[streamID]; callback != nil {
		delete(r.callbacks, streamID)
		go callback()
	}
}

// notifyClosed runs all callbacks, since the session has ended.
func (r *frameReader) notifyClosed() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, callback := range r.callbacks {
		go callback()
	}
	r.callbacks = nil
}

// isReadable reports whether stream has data, or has ended.
func isReadable(stream *yamux.Stream) bool {
	_ = stream.SetReadDeadline(time.Now())
	_, err := stream.Read(nil)
	_ = stream.SetReadDeadline(time.Time{})
	return !errors.Is(err, yamux.ErrTimeout)
}

// ReadUnlessIdle implements [streams.IdleReader].
// It waits by reading no bytes: a read that gets some may have to send a window update, which a deadline would drop.
func (r *reader) ReadUnlessIdle(p []byte, timeout time.Duration) (int, error) {
	if _, err := r.idleTimer.Read(r.stream, nil, timeout); errors.Is(err, yamux.ErrTimeout) {
		return 0, os.ErrDeadlineExceeded
	}
	return r.Read(p)
}

// AfterReadable implements [streams.IdleReader].
func (r *reader) AfterReadable(callback func()) { r.source.afterReadable(r.stream, callback) }
