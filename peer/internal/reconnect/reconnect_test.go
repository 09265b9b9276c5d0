package reconnect

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestDelaysDoubleWithJitter(t *testing.T) {
	delays, seen := NewBackoff(), map[time.Duration]bool{}
	for i := range 30 {
		upperBound := min(100*time.Millisecond<<i, MaxDelay)
		delay := delays.NextBackOff()
		assert.InDelta(t, upperBound*3/4, delay, float64(upperBound/4+time.Microsecond))
		seen[delay] = true
	}
	assert.Greater(t, len(seen), 25)
}
