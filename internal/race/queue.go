package race

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

// A process with thousands of clients, such as a gateway, could start all their handshakes at once.
// They would share its processors evenly, and all time out together.
const (
	maxHandshakesPerServer = 64
	// maxDialQueueTime leaves half of a client's dial timeout for the handshake.
	maxDialQueueTime = 5 * time.Second
)

var errDialQueueTimeout = fmt.Errorf("this process has had %d other handshakes with the server in flight for %v", maxHandshakesPerServer, maxDialQueueTime)

type dialQueue struct {
	slots     *semaphore.Weighted
	dialCount int
}

var (
	dialQueuesMu sync.Mutex
	dialQueues   = map[string]*dialQueue{} // by server address, while dials are under way
)

// AcquireDialSlot waits until this process may start another handshake with the server that key names.
// An attempt that has to wait postpones the next one of its race.
func AcquireDialSlot(ctx context.Context, key string) (release func(), err error) {
	dialQueuesMu.Lock()
	queue := dialQueues[key]
	if queue == nil {
		queue = &dialQueue{slots: semaphore.NewWeighted(maxHandshakesPerServer)}
		dialQueues[key] = queue
	}
	queue.dialCount++
	dialQueuesMu.Unlock()
	leave := func() {
		dialQueuesMu.Lock()
		defer dialQueuesMu.Unlock()
		if queue.dialCount--; queue.dialCount == 0 {
			delete(dialQueues, key)
		}
	}

	if !queue.slots.TryAcquire(1) {
		if postpone := GetPostponeFunc(ctx); postpone != nil {
			postpone()
		}
		ctx, cancel := context.WithTimeoutCause(ctx, maxDialQueueTime, errDialQueueTimeout)
		defer cancel()
		if queue.slots.Acquire(ctx, 1) != nil {
			leave()
			return nil, context.Cause(ctx)
		}
	}
	return func() {
		queue.slots.Release(1)
		leave()
	}, nil
}
