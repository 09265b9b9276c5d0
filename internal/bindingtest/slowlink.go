package bindingtest

import (
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// A Bottleneck is one direction of a link with a limited rate and an unlimited queue.
type Bottleneck struct {
	BitsPerSecond int // 0 is unlimited

	mu        sync.Mutex
	busyUntil time.Time
}

// Enqueue returns how long byteCount bytes that are sent now take to pass.
func (b *Bottleneck) Enqueue(byteCount int) time.Duration {
	if b.BitsPerSecond == 0 {
		return 0
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	delay := max(0, time.Until(b.busyUntil)) + time.Duration(byteCount)*8*time.Second/time.Duration(b.BitsPerSecond)
	b.busyUntil = time.Now().Add(delay)
	return delay
}

// SlowLinkRate is the rate, in bits per second, that [CheckSlowLink] expects in each direction.
const SlowLinkRate = 128_000

// CheckSlowLink has [Echo] return 1 MiB, while a second dialog has short turns. It runs in virtual time.
// transferCount is how often the binding carries that body, in both directions together.
func CheckSlowLink(t *testing.T, binding acp.Binding, address acp.Address, transferCount int) {
	const size = 1 << 20
	transferTime := time.Duration(transferCount) * size * 8 * time.Second / SlowLinkRate
	var suspensions sync.Map
	var opts acp.ClientOptions
	opts.Hooks.State = func(id acp.ADID, state acp.State) {
		if state == acp.Suspended {
			suspensions.Store(id, time.Now())
		}
	}
	client := Client(t, binding, opts)
	large, small := Initiate(t, client, address), Initiate(t, client, address)
	suspensions.Clear()

	start := time.Now()
	sent, err := large.Send(t.Context(), acp.Text(strings.Repeat("x", size)))
	require.NoError(t, err)
	answered := Go(func() int {
		answer, _ := sent.Answer(t.Context())
		return len(answer.Body)
	})
	var slowestTurn time.Duration
	for len(answered) == 0 {
		require.Less(t, time.Since(start), transferTime*5/4, "the answer must arrive at about the link's rate")
		turnStart := time.Now()
		RequireEcho(t, small, "short")
		slowestTurn = max(slowestTurn, time.Since(turnStart))
		time.Sleep(3 * time.Second)
	}
	assert.Equal(t, size, <-answered)
	t.Logf("the transfer took %v of at least %v, and the slowest short turn %v", time.Since(start), transferTime, slowestTurn)
	for id, at := range suspensions.Range {
		t.Errorf("dialog %v was suspended after %v", id, at.(time.Time).Sub(start))
	}
}
