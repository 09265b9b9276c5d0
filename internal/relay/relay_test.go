package relay

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/notice"
	"github.com/acp/acp/internal/progress"
)

type testTransport struct{ notices [][]byte }

func (t *testTransport) Publish(notice []byte) { t.notices = append(t.notices, notice) }

// Subscribe passes on what has been published, and returns.
func (t *testTransport) Subscribe(_ context.Context, handle func([]byte)) {
	notices := t.notices
	t.notices = nil
	for _, n := range notices {
		handle(n)
	}
}

func TestSubscriberGetsOnlyWhatItLacks(t *testing.T) {
	newRelay := func(text string) *Relay {
		return &Relay{Drafts: progress.Set{{Cursor: "c", Input: 1, ContentType: "text/plain", Data: []byte(text)}}}
	}
	transport := new(testTransport)
	runner, runnerBus := newRelay("hello world"), notice.NewBus(transport, 1)
	subscriber, subscriberBus := newRelay("hello"), notice.NewBus(transport, 2)

	subscriber.Subscribe(subscriberBus, [16]byte{6: 0x40, 8: 0x80})
	runnerBus.Receive(t.Context(), func(n notice.Notice) { runner.HandleSubscribe(runnerBus, n) })
	var payloads [][]byte
	subscriberBus.Receive(t.Context(), func(n notice.Notice) { payloads = append(payloads, n.Payload) })
	require.Len(t, payloads, 2)
	fragment, _ := datagram.Parse(payloads[0])
	assert.Equal(t, " world", string(fragment.Data))
	assert.Empty(t, payloads[1])

	subscriber.FollowLease(7)
	assert.Empty(t, subscriber.Drafts)
}
