package relay

import (
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
)

// A stream counts as blocked while one write to its client has taken more than blockedWriteTime.
const blockedWriteTime = 250 * time.Millisecond

// maxBlockedStreams is the limit for one agent. A test lowers it.
var maxBlockedStreams = 128

// getConnectionWindow returns twice what the blocked streams can hold,
// because QUIC extends a window only after a quarter of it has been read.
func getConnectionWindow() uint64 { return 2 * uint64(maxBlockedStreams) * tracks.RelayStreamWindow }

// blockedStreams are an agent's streams that wait for slow or stalled clients. Their unread bytes
// use up the flow-control window of the agent's connection, which all clients share. Past the limit
// one is cancelled: the one blocked longest, of the identity that has most. The zero value is ready.
type blockedStreams struct {
	mu      sync.Mutex
	streams map[*writeWatchdog]time.Time // when each became blocked
}

// A writeWatchdog keeps one stream in [blockedStreams] while it is blocked. A nil one watches nothing.
type writeWatchdog struct {
	blocked   *blockedStreams
	identity  acp.Identity
	cancel    func()
	timer     *time.Timer
	timerDone chan struct{}
}

func (b *blockedStreams) newWatchdog(identity acp.Identity, cancel func()) *writeWatchdog {
	w := &writeWatchdog{blocked: b, identity: identity, cancel: cancel, timerDone: make(chan struct{}, 1)}
	w.timer = time.AfterFunc(time.Hour, func() {
		b.add(w)
		w.timerDone <- struct{}{}
	})
	w.timer.Stop()
	return w
}

func (w *writeWatchdog) run(write func() error) error {
	if w == nil {
		return write()
	}
	w.timer.Reset(blockedWriteTime)
	err := write()
	if !w.timer.Stop() {
		<-w.timerDone
		w.blocked.remove(w)
	}
	return err
}

func (b *blockedStreams) add(w *writeWatchdog) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.streams == nil {
		b.streams = make(map[*writeWatchdog]time.Time)
	}
	if b.streams[w] = time.Now(); len(b.streams) <= maxBlockedStreams {
		return
	}
	streamCounts := make(map[acp.Identity]int)
	for stream := range b.streams {
		streamCounts[stream.identity]++
	}
	evicted := w
	for stream, since := range b.streams {
		if excess := streamCounts[stream.identity] - streamCounts[evicted.identity]; excess > 0 || excess == 0 && since.Before(b.streams[evicted]) {
			evicted = stream
		}
	}
	delete(b.streams, evicted)
	evicted.cancel()
}

func (b *blockedStreams) remove(w *writeWatchdog) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.streams, w)
}
