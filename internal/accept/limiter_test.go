//go:build !js

package accept

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestHandshakesAreQueuedAndThenRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter, slotCount := NewHandshakeLimiter(), handshakesPerProcessor*runtime.GOMAXPROCS(0)
		var admitted atomic.Int32
		var handshakes sync.WaitGroup
		for range slotCount + maxQueueLength {
			handshakes.Go(func() {
				if limiter.acquireSlot(t.Context()) == nil {
					admitted.Add(1)
				}
			})
			synctest.Wait()
		}
		assert.EqualValues(t, slotCount, admitted.Load())
		assert.True(t, limiter.IsFull())
		require.ErrorIs(t, limiter.acquireSlot(t.Context()), ErrOverloaded)

		time.Sleep(maxSlotTime)
		synctest.Wait()
		assert.EqualValues(t, slotCount+min(slotCount, maxQueueLength), admitted.Load(), "a handshake that never ends gives its slot back")
		handshakes.Wait()
		assert.False(t, limiter.IsFull())
	})
}

func TestAFinishedHandshakeFreesItsSlotAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter, start := NewHandshakeLimiter(), time.Now()
		for range 10_000 {
			handshake, finish := context.WithCancel(t.Context())
			require.NoError(t, limiter.acquireSlot(handshake))
			finish()
		}
		assert.Zero(t, time.Since(start))
	})
}
