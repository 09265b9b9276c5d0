package groupcommit

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// commitAll commits the numbers below writeCount concurrently, and checks that each gets its own error.
func commitAll(t *testing.T, writeCount int, onCommit func(batchSize int)) {
	c := Committer[int]{Apply: func(writes []int) (errs []error) {
		onCommit(len(writes))
		for _, n := range writes {
			errs = append(errs, fmt.Errorf("%d", n))
		}
		return errs
	}}
	var writers sync.WaitGroup
	for n := range writeCount {
		writers.Go(func() { assert.EqualError(t, c.Commit(&[1]int{n}), fmt.Sprint(n)) })
	}
	writers.Wait()
}

func TestSlowCommitsAreSharedOnOneProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const writeCount = 3 * maxBatchSize
	var commitCount, appliedCount atomic.Int64
	commitAll(t, writeCount, func(batchSize int) {
		assert.LessOrEqual(t, batchSize, maxBatchSize)
		commitCount.Add(1)
		appliedCount.Add(int64(batchSize))
		// Like a sync in a system call, this keeps the processor.
		for end := time.Now().Add(fastCommit + time.Duration(batchSize)*fastWrite); time.Now().Before(end); {
			continue
		}
	})
	assert.EqualValues(t, writeCount, appliedCount.Load())
	assert.Less(t, int(commitCount.Load()), writeCount/4)
}

func TestFastCommitsDoNotWaitForEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		var startedCount atomic.Int64
		c := Committer[bool]{Apply: func(blocks []bool) []error {
			if blocks[0] {
				startedCount.Add(1)
				<-release
			}
			return make([]error, len(blocks))
		}}
		assert.NoError(t, c.Commit(&[1]bool{false})) // takes no virtual time
		for range 3 {
			go func() { assert.NoError(t, c.Commit(&[1]bool{true})) }()
			synctest.Wait()
		}
		assert.EqualValues(t, 3, startedCount.Load())
		close(release)
	})
}
