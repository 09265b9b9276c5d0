// Package groupcommit lets concurrent writers share one commit, and so one sync.
package groupcommit

import (
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	maxBatchSize = 1024
	// A commit that takes less than fastCommit, plus fastWrite for each write, has no sync to share.
	fastCommit = 20 * time.Microsecond
	fastWrite  = 2 * time.Microsecond
	// slowStreak is how many slow commits in a row start batching. One alone may only have been preempted.
	slowStreak = 4
	// While commits are fast, one in sampleInterval is timed: two readings of the clock cost a tenth of such a commit.
	sampleInterval = 8
)

// A Committer batches writes of type W. It has no goroutine: a writer that finds no commit
// in progress becomes the leader, so a lone write stays on its own goroutine.
type Committer[W any] struct {
	// Apply commits a batch, and returns an error for each write.
	Apply func(writes []W) []error

	// directCredit is above 0 while commits are cheaper than waiting for a batch would be.
	directCredit atomic.Int32

	mu        sync.Mutex
	queue     []*request[W]
	hasLeader bool
}

type request[W any] struct {
	write   W
	err     error
	promote chan bool // true makes it the leader; false says that err is set
}

var epoch = time.Now()

// Commit applies one write, along with any others that are waiting. The array saves an allocation.
func (c *Committer[W]) Commit(write *[1]W) error {
	if credit := c.directCredit.Load(); credit == slowStreak && rand.Uint32()%sampleInterval != 0 {
		return c.Apply(write[:])[0]
	} else if credit > 0 {
		return c.applyTimed(write[:])[0]
	}
	own := &request[W]{write: write[0], promote: make(chan bool, 1)}
	c.mu.Lock()
	c.queue = append(c.queue, own)
	isFollower := c.hasLeader
	c.hasLeader = true
	c.mu.Unlock()
	if isFollower && !<-own.promote {
		return own.err
	}

	batch := c.collectBatch()
	writes := make([]W, len(batch))
	for i, r := range batch {
		writes[i] = r.write
	}
	for i, err := range c.applyTimed(writes) {
		batch[i].err = err
		batch[i].promote <- false
	}
	c.promoteNext()
	return own.err
}

// collectBatch yields to runnable writers for as long as that adds to the queue.
// A blocking sync would keep the processor from them until the runtime notices.
func (c *Committer[W]) collectBatch() []*request[W] {
	c.mu.Lock()
	defer c.mu.Unlock()
	for previous := 0; len(c.queue) > previous && len(c.queue) < maxBatchSize; {
		previous = len(c.queue)
		c.mu.Unlock()
		runtime.Gosched()
		c.mu.Lock()
	}
	batch := c.queue[:min(len(c.queue), maxBatchSize)]
	c.queue = c.queue[len(batch):]
	return batch
}

func (c *Committer[W]) promoteNext() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.hasLeader = len(c.queue) > 0
	if c.hasLeader {
		c.queue[0].promote <- true
	} else {
		c.queue = nil
	}
}

func (c *Committer[W]) applyTimed(writes []W) []error {
	start := time.Since(epoch)
	errs := c.Apply(writes)
	isFast := time.Since(epoch)-start < fastCommit+time.Duration(len(writes))*fastWrite
	if credit := c.directCredit.Load(); isFast && credit != slowStreak {
		c.directCredit.Store(slowStreak)
	} else if !isFast && credit > 0 {
		c.directCredit.Add(-1)
	}
	return errs
}
