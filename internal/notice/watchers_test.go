package notice

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/acp/acp/internal/clock"
)

// A recordingTransport keeps the address of each notice, which is 0 for a broadcast.
type recordingTransport struct {
	Transport
	addresses []uint64
}

func (r *recordingTransport) Publish(notice []byte) { r.PublishTo(0, notice) }
func (r *recordingTransport) PublishTo(address uint64, _ []byte) {
	r.addresses = append(r.addresses, address)
}
func (r *recordingTransport) SubscribeAt(context.Context, uint64, func([]byte)) {}

func TestOnlyAServerThatRenewsItsEntryStaysAWatcher(t *testing.T) {
	transport, now := new(recordingTransport), clock.Instant(1)
	sender, running, stopped := NewBus(transport, 1), NewBus(transport, 2), NewBus(transport, 3)
	list := running.Update(stopped.Update(nil, true, now), true, now)
	listRecipients := func() []uint64 {
		transport.addresses = nil
		sender.SetRoute([16]byte{}, list)
		sender.Publish([16]byte{}, Commit, nil)
		return transport.addresses
	}
	for range 2 {
		assert.ElementsMatch(t, []uint64{2, 3}, listRecipients())
		now = running.GetUpdateTime(list, true, now)
		list = running.Update(list, true, now)
	}
	assert.Equal(t, clock.Instant(1).Add(watchDuration), now)
	assert.Equal(t, []uint64{2}, listRecipients())
}

func TestServerWaitsForAnExpiryInAFullList(t *testing.T) {
	var list Watchers
	transport, start := new(recordingTransport), clock.Instant(1)
	for i := range maxWatchers {
		list = NewBus(transport, uint64(2+i)).Update(list, true, start+clock.Instant(i))
	}
	late := NewBus(transport, 1)
	updateTime := late.GetUpdateTime(list, true, start+maxWatchers)
	assert.Equal(t, start.Add(watchDuration), updateTime)
	assert.Len(t, late.Update(list, true, updateTime), maxWatchers)
}
