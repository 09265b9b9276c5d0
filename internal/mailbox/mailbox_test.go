package mailbox

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

var errClosed = errors.New("closed")

// A counter stays in memory while its count is not 0, or it has waiters.
type counter struct {
	count    int
	isClosed bool
	waiters  Waiters[*counter]
}

func (c *counter) GetWaiters() *Waiters[*counter] { return &c.waiters }

func (c *counter) Reconcile() (version uint64, stay bool) {
	c.waiters.Check(c)
	return uint64(c.count), !c.isClosed && (c.count != 0 || len(c.waiters) > 0)
}

func (c *counter) increment()             { c.count++ }
func (c *counter) close()                 { c.isClosed = true }
func (c *counter) getCount() (int, error) { return c.count, nil }

type registry = Registry[string, *counter]

func runWithRegistry(t *testing.T, test func(*testing.T, *registry)) {
	synctest.Test(t, func(t *testing.T) {
		r := New(func(string) *counter { return new(counter) }, errClosed)
		defer func() {
			if !r.IsClosed() {
				r.Close((*counter).close)
			}
		}()
		test(t, r)
	})
}

func TestPoolStartsEveryFunctionWhileOthersBlock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Pool
		defer p.Close()
		var startedCount atomic.Int32
		release := make(chan struct{})
		defer close(release)
		const roundCount = 2 * maxIdleWorkers
		for range roundCount {
			p.Go(func() { startedCount.Add(1); <-release })
			p.Go(func() { startedCount.Add(1); runtime.Goexit() })
			p.Go(func() { p.Go(func() { startedCount.Add(1) }) })
		}
		synctest.Wait()
		assert.EqualValues(t, 3*roundCount, startedCount.Load())
	})
}

func TestOutboxBatchesAndDropsPastItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p Pool
		defer p.Close()
		var o Outbox[int]
		batches := make(chan []int)
		o.Init(&p, 2, func(batch []int) { batches <- append([]int(nil), batch...) })
		for n := range 5 {
			o.Put(n)
			synctest.Wait()
		}
		assert.Equal(t, []int{0}, <-batches)
		assert.Equal(t, []int{1, 2}, <-batches)
	})
}

func TestJobsRunInOrderAndAnIdleActorLeaves(t *testing.T) {
	runWithRegistry(t, func(t *testing.T, r *registry) {
		for n := range 100 {
			r.Post("a", func(c *counter) { assert.Equal(t, n, c.count); c.increment() })
		}
		r.Post("idle", func(*counter) {})
		synctest.Wait()
		assert.True(t, r.Notify("a", (*counter).increment))
		assert.False(t, r.Notify("idle", (*counter).increment))
	})
}

func TestCallerStopsWaitingForAStalledJob(t *testing.T) {
	runWithRegistry(t, func(t *testing.T, r *registry) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start, release, undone := time.Now(), make(chan int), make(chan int, 1)
		running := &Call[*counter, int]{Job: func(*counter) (int, error) { return <-release, nil }}
		running.Undo = func(_ *counter, result int) { undone <- result }
		_, err := r.Submit(ctx, "a", running)
		assert.ErrorIs(t, err, ErrAbandoned)
		assert.Equal(t, time.Second+GracePeriod, time.Since(start))

		err = r.Do(ctx, "a", func(*counter) error { t.Error("the abandoned job ran"); return nil })
		assert.Equal(t, context.DeadlineExceeded, err)
		mandatory := &Call[*counter, int]{Job: func(c *counter) (int, error) { c.increment(); return 0, nil }, IsMandatory: true}
		_, err = r.Submit(ctx, "a", mandatory)
		assert.ErrorIs(t, err, ErrAbandoned)

		release <- 7
		assert.Equal(t, 7, <-undone)
		count, _ := r.Call(t.Context(), "a", (*counter).getCount)
		assert.Equal(t, 1, count)
	})
}

func TestAwaitEndsByConditionContextOrClose(t *testing.T) {
	runWithRegistry(t, func(t *testing.T, r *registry) {
		awaitCount := func(ctx context.Context, expected int) error {
			_, err := r.Await(ctx, "a", nil, func(c *counter) (int, bool, error) { return 0, c.count == expected, nil })
			return err
		}
		time.AfterFunc(time.Second, func() { r.Post("a", (*counter).increment) })
		assert.NoError(t, awaitCount(t.Context(), 1))

		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		assert.NoError(t, awaitCount(cancelled, 1), "a condition that holds takes precedence")
		assert.ErrorIs(t, awaitCount(cancelled, 2), context.Canceled)

		time.AfterFunc(time.Second, func() { r.Close((*counter).close) })
		assert.ErrorIs(t, awaitCount(t.Context(), 2), errClosed)
		assert.False(t, r.Post("a", (*counter).increment))
	})
}
