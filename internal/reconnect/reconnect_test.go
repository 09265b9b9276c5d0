package reconnect

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type testConn struct{ isAwaiting bool }

func (c *testConn) SetAwaiting(isAwaiting bool) { c.isAwaiting = isAwaiting }

func TestLinkRedialsIsSharedAndEndsWhenIdle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dialCount, wakeCount atomic.Int32
		var isEnded atomic.Bool
		pool := NewPool(Host[string, *testConn]{
			Context:     t.Context(),
			StartWorker: func(work func()) bool { go work(); return true },
			WakeDialog:  func([16]byte) { wakeCount.Add(1) },
			Connect: func(ctx context.Context, l *Link[string, *testConn]) (bool, error) {
				if dialCount.Add(1) == 1 {
					return false, errors.New("refused")
				}
				l.SetStatus(new(testConn), nil)
				<-ctx.Done()
				isEnded.Store(true)
				return true, ctx.Err()
			},
		})
		l := pool.Acquire("a")
		require.Same(t, l, pool.Acquire("a"))
		l.RegisterDialog([16]byte{1}, [16]byte{2})
		other, ok := l.RegisterDialog([16]byte{1}, [16]byte{3})
		assert.False(t, ok)
		assert.Equal(t, [16]byte{2}, other)
		l.AddAwaiting(1)
		synctest.Sleep(time.Minute)
		conn, err := l.GetStatus()
		require.NoError(t, err)
		assert.True(t, conn.isAwaiting)
		assert.Positive(t, wakeCount.Load())

		pool.Release(l)
		pool.Release(l)
		synctest.Sleep(idleTimeout - time.Second)
		assert.False(t, isEnded.Load())
		synctest.Sleep(time.Second)
		assert.True(t, isEnded.Load())
		assert.EqualValues(t, 2, dialCount.Load())
	})
}
