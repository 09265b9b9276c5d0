package mailbox

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	maxIdleWorkers = 512
	// yieldThreshold is the queue length at which a connection's reader yields the processor.
	yieldThreshold = 20
)

// A Pool starts functions in order, on as few goroutines as it can. One goroutine runs many in a
// row, so that a turn seldom changes goroutines, and what they send accumulates into large writes.
//
// A function may block: while any waits to start, one more worker is on its way to the queue.
type Pool struct {
	// LastCommitWasBatched tells an [Outbox] that many blocked functions have just resumed, and will soon add to it.
	LastCommitWasBatched atomic.Bool

	mu            sync.Mutex
	queue         []func() // pending from index next
	next          int
	workerPending bool        // a worker is on its way to the queue
	idle          []chan bool // true wakes a worker, and false ends it
	closed        bool
}

// Go has f run soon, and does not wait for it.
func (p *Pool) Go(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.next > len(p.queue)/2 {
		p.queue, p.next = slices.Delete(p.queue, 0, p.next), 0
	}
	p.queue = append(p.queue, f)
	p.wakeWorker()
}

// YieldIfBacklogged lets the workers start on a long queue before the caller adds to it. Without that the
// dialogs of a connection form one batch, and each end of the connection waits while the other processes it.
func (p *Pool) YieldIfBacklogged() {
	p.mu.Lock()
	backlog := len(p.queue) - p.next
	p.mu.Unlock()
	if backlog >= yieldThreshold {
		runtime.Gosched()
	}
}

func (p *Pool) wakeWorker() {
	if p.workerPending || p.next == len(p.queue) {
		return
	}
	p.workerPending = true
	if last := len(p.idle) - 1; last >= 0 {
		p.idle[last] <- true
		p.idle = p.idle[:last]
	} else {
		go p.runWorker()
	}
}

func (p *Pool) runWorker() {
	for wake, woken := make(chan bool, 1), true; woken; woken = <-wake {
		p.mu.Lock()
		p.workerPending = false
		for p.next < len(p.queue) {
			f := p.queue[p.next]
			p.queue[p.next] = nil
			p.next++
			p.wakeWorker()
			p.mu.Unlock()
			f()
			p.mu.Lock()
		}
		if p.closed || len(p.idle) == maxIdleWorkers {
			p.mu.Unlock()
			return
		}
		p.idle = append(p.idle, wake)
		p.mu.Unlock()
	}
}

// StopIdleWorkers ends the goroutines that wait for work.
func (p *Pool) StopIdleWorkers() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, wake := range p.idle {
		wake <- false
	}
	p.idle = nil
}

// Close makes each worker end when it has no work. Functions still run.
func (p *Pool) Close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.StopIdleWorkers()
}
