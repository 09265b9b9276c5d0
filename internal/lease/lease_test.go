package lease

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/acp/acp/internal/clock"
)

func TestLeaseExcludesOthersUntilItEnds(t *testing.T) {
	l := ForTurn(1, 10_000)
	assert.True(t, l.Excludes(2, 14_999))
	assert.False(t, l.Excludes(2, 15_000))
	assert.False(t, l.Excludes(1, 10_000))
	assert.False(t, Lease{Until: 15_000}.Excludes(2, 10_000))
	assert.EqualValues(t, 11_650, l.GetRenewalTime())
}

func TestStoreFailurePostponesATakeover(t *testing.T) {
	l := ForTurn(1, 10_000)
	assert.EqualValues(t, 15_000, l.GetTakeoverTime(0))
	assert.EqualValues(t, 16_000, l.GetTakeoverTime(14_000))
	assert.Zero(t, Lease{}.GetTakeoverTime(14_000))
}

func TestHoldRenewal(t *testing.T) {
	h := Hold{Timeout: 5 * time.Second, Deadline: 60_000}
	for name, c := range map[string]struct {
		until, now, expected clock.Instant
		idle                 time.Duration
	}{
		"after progress":      {5_000, 4_000, 8_000, time.Second},
		"without progress":    {5_000, 4_000, 5_000, 4 * time.Second},
		"too small extension": {5_000, 4_000, 5_000, 3900 * time.Millisecond},
		"up to the deadline":  {59_000, 58_000, 60_000, 0},
	} {
		assert.Equal(t, c.expected, h.Renew(c.until, c.now, c.idle), name)
	}
}

func TestConfirmationIsValidOnlyJustAfterACommit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const start = clock.Instant(1_000_000)
		var c Confirmation
		c.Record(ForTurn(1, start), start)
		assert.False(t, c.IsValid(start), "the agent has not waited for the commit")
		c.RecordResume()
		assert.False(t, c.IsValid(start), "the clock does not show the delay")
		time.Sleep(MaxAgentDelay)
		assert.True(t, c.IsValid(start.Add(ConfirmationLifetime)-1))
		assert.False(t, c.IsValid(start.Add(ConfirmationLifetime)))
		assert.False(t, c.IsValid(start-1), "the clock has gone back")
		c.Revoke()
		assert.False(t, c.IsValid(start))
		c.Record(Lease{Holder: 1, Until: start + 1}, start)
		assert.False(t, c.IsValid(start+1), "the lease has ended")
		assert.True(t, c.IsValid(start))
		time.Sleep(time.Nanosecond)
		assert.False(t, c.IsValid(start), "the agent has run for too long")
	})
}
