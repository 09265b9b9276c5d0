package stream

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-yamux/v5"
	"golang.org/x/sync/semaphore"
)

const (
	minWindowSize     = 8 << 10
	initialWindowSize = 32 << 10
	maxWindowSize     = 16 << 20
	maxWindowGrowth   = 4 // for each round trip
	// maxQueueDelay bounds how long control messages and keep-alives wait behind other data,
	// besides a few round trips. The usual wait is half of it.
	maxQueueDelay = 1500 * time.Millisecond
)

// A sendWindow bounds the bytes that are written but have not reached the peer. Without it the
// buffers of yamux, the kernel and proxies hold many seconds of data on a slow link, and responses
// time out behind that. The acknowledgement is a yamux ping, which every peer answers, and the
// size follows the rate of acknowledgements. A connection that sends little sends no ping.
type sendWindow struct {
	mux         *yamux.Session
	queuedBytes atomic.Int64        // in yamux's queue, which a ping overtakes
	turn        *semaphore.Weighted // makes writers take the window in order

	mu             sync.Mutex
	size           int64
	reservedOffset int64 // these three count bytes from the start of the connection
	ackedOffset    int64
	flushOffset    int64
	minRTT         time.Duration // 0 before the first sample
	nextAck        chan struct{} // closed at the next acknowledgement; nil unless a ping is under way
}

func newSendWindow() *sendWindow {
	return &sendWindow{turn: semaphore.NewWeighted(1), size: initialWindowSize}
}

// reserve waits until the window is open, and returns how many of byteCount bytes may be written.
func (w *sendWindow) reserve(ctx context.Context, byteCount int) (int, error) {
	if !w.turn.TryAcquire(1) && w.turn.Acquire(ctx, 1) != nil {
		return 0, context.Cause(ctx)
	}
	defer w.turn.Release(1)
	w.mu.Lock()
	defer w.mu.Unlock()
	for w.reservedOffset-w.ackedOffset >= w.size {
		if err := w.waitForAck(ctx); err != nil {
			return 0, err
		}
	}
	byteCount = min(byteCount, int(w.size/4), 4*(maxFrameSize-frameHeaderSize))
	w.reservedOffset += int64(byteCount)
	if w.needsAck() {
		w.startPinging()
	}
	return byteCount, nil
}

// flush waits until the peer has received everything that was written before the call.
func (w *sendWindow) flush(ctx context.Context) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reservedOffset++ // so that only a ping that starts after this call counts
	offset := w.reservedOffset
	w.flushOffset = offset
	for w.ackedOffset < offset {
		if err := w.waitForAck(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (w *sendWindow) needsAck() bool {
	return w.reservedOffset-w.ackedOffset > w.size/2 || w.ackedOffset < w.flushOffset
}

// waitForAck is called with w.mu held, and releases it while it waits.
func (w *sendWindow) waitForAck(ctx context.Context) error {
	w.startPinging()
	nextAck := w.nextAck
	w.mu.Unlock()
	defer w.mu.Lock()
	select {
	case <-nextAck:
		return nil
	case <-w.mux.CloseChan():
		return yamux.ErrSessionShutdown
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (w *sendWindow) startPinging() {
	if w.nextAck == nil {
		w.nextAck = make(chan struct{})
		go w.runPings()
	}
}

// runPings pings until no acknowledgement is needed or the session ends.
func (w *sendWindow) runPings() {
	w.mu.Lock()
	defer w.mu.Unlock()
	previousOffset, previousStart := w.reservedOffset, time.Now()
	for {
		offset, start := w.reservedOffset-max(0, w.queuedBytes.Load()), time.Now()
		w.mu.Unlock()
		rtt, err := w.mux.Ping()
		isEarlierPing := time.Since(start) < rtt // Ping joins one that is under way, such as a keep-alive
		w.mu.Lock()
		switch {
		case errors.Is(err, yamux.ErrTimeout): // the keep-alive decides whether the peer is gone
			w.size = minWindowSize
		case err != nil:
			return
		case !isEarlierPing:
			// These bytes both left and arrived since previousStart, so the link is at least that fast.
			w.resize(rtt, float64(offset-previousOffset)/max(time.Since(previousStart), 1).Seconds())
			w.ackedOffset, previousOffset, previousStart = max(w.ackedOffset, offset), offset, start
			close(w.nextAck)
			if w.nextAck = nil; !w.needsAck() {
				return
			}
			w.nextAck = make(chan struct{})
		}
	}
}

// resize keeps the window to what the link carries within the delay limit.
func (w *sendWindow) resize(rtt time.Duration, bytesPerSecond float64) {
	for _, sample := range []time.Duration{rtt, w.mux.RTT()} {
		if sample > 0 && (w.minRTT == 0 || sample < w.minRTT) {
			w.minRTT = sample
		}
	}
	size := float64(w.size)
	if delayLimit := maxQueueDelay + 4*w.minRTT; rtt > delayLimit {
		size *= delayLimit.Seconds() / rtt.Seconds()
	} else {
		size = min(max(size, bytesPerSecond*delayLimit.Seconds()), size*maxWindowGrowth)
	}
	w.size = min(max(int64(size), minWindowSize), maxWindowSize)
}
