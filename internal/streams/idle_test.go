package streams

import (
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestIdleTimerEndsOnlyItsOwnRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const timeout = time.Second
		stream, peer := net.Pipe()
		defer stream.Close()
		var timer IdleTimer
		buffer := make([]byte, 1)
		// A byte that arrives just as the timer fires may be read or not, and must not be lost.
		for _, delay := range []time.Duration{timeout / 2, timeout - 1, timeout, 2 * timeout, 0} {
			start := time.Now()
			time.AfterFunc(delay, func() { _, _ = peer.Write([]byte{1}) })
			n, err := timer.Read(stream, buffer, timeout)
			assert.Equal(t, min(delay, timeout), time.Since(start))
			if delay > timeout || delay == timeout && n == 0 {
				require.ErrorIs(t, err, os.ErrDeadlineExceeded)
				n, err = stream.Read(buffer)
			}
			require.NoError(t, err, "delay %v", delay)
			assert.Equal(t, 1, n)
		}
	})
}
