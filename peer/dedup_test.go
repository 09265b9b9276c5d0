package peer

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/peer/identity"
)

const afterWindow = 38 * time.Second

// installClock gives nodes that are not yet connected a clock that advance moves forward.
func installClock(nodes ...*Node) (advance func(time.Duration)) {
	var offset atomic.Int64
	for _, n := range nodes {
		n.now = func() time.Time { return time.Now().Add(time.Duration(offset.Load())) }
	}
	return func(d time.Duration) { offset.Add(int64(d)) }
}

func newMessageWithID(id, text string) Message { return Message{ID: id, Parts: []Part{Text(text)}} }

func awaitTexts(t *testing.T, n *Node, count int) (texts []string) {
	t.Helper()
	for _, e := range await(t, n, EventMessage, count) {
		texts = append(texts, e.Message.Parts[0].Text())
	}
	return texts
}

func TestMessageIDIsReusableAfterTheWindow(t *testing.T) {
	for name, newOptions := range map[string]func() *Options{"unsigned": func() *Options { return nil }, "signed": signed} {
		t.Run(name, func(t *testing.T) {
			host, guest := newNode(t, newOptions()), newNode(t, newOptions())
			advance := installClock(host, guest)
			join(t, guest, listen(t, host))
			for i, text := range []string{"first", "second", "second"} {
				require.False(t, send(t, guest, newMessageWithID("m", text)).Duplicate)
				require.True(t, send(t, guest, newMessageWithID("m", text)).Duplicate)
				await(t, guest, EventDelivered, i+1)
				advance(afterWindow)
			}
			assert.Equal(t, []string{"first", "second", "second"}, awaitTexts(t, host, 3))
		})
	}
}

func TestReuseIsDeliveredWhenOnlyTheSendersWindowHasEnded(t *testing.T) {
	host, guest := newNode(t, nil), newNode(t, nil)
	advanceSender := installClock(guest)
	join(t, guest, listen(t, host))
	send(t, guest, newMessageWithID("m", "first"))
	await(t, guest, EventDelivered, 1)
	advanceSender(afterWindow)
	send(t, guest, newMessageWithID("m", "second"))
	send(t, guest, newTextMessage("last"))
	assert.Equal(t, []string{"first", "second"}, awaitTexts(t, host, 2))
}

func TestRetransmissionAfterTheWindowIsDropped(t *testing.T) {
	host, guest := newNode(t, signed()), newNode(t, signed())
	advance := installClock(host, guest)
	proxy, link := newTCPProxy(t, listen(t, host))
	host.Handle(func(e Event) {
		if e.MessageID == "m" {
			proxy.cut(true) // before the receipt
		}
	})
	id := join(t, guest, link).ID
	m := Message{ID: "m", Peer: id, Parts: []Part{Text("once <é>"), Data([]byte(`{ "b": 1.0, "a": "\u00e9" }`))}}
	send(t, guest, m)
	await(t, guest, EventDisconnected, 1)
	advance(2 * signatureRenewalAge)

	assert.True(t, send(t, guest, m).Duplicate, "the first is still queued")
	_, err := guest.Send(t.Context(), Message{ID: "m", Peer: id, Parts: newTextMessage("other").Parts})
	require.ErrorContains(t, err, "not yet acknowledged")
	proxy.cut(false)
	await(t, guest, EventDelivered, 1)
	assert.EqualValues(t, 1, host.Stats().Received)
	assert.EqualValues(t, 1, host.Stats().Duplicates)
}

func TestSignedFrameIsNotReplayableAfterTheWindow(t *testing.T) {
	host, key := newNode(t, nil), identity.NewKey(nil)
	advance := installClock(host)
	client := dialRawClient(t, listen(t, host), signCard(t, key))
	accepted := newTextFrame(t, key, "m", host.now())
	dropped := newTextFrame(t, key, "m", host.now().Add(time.Second))
	for _, frame := range []string{accepted, dropped, newTextFrame(t, key, "barrier", host.now())} {
		client.write(frame)
	}
	await(t, host, EventMessage, 2)

	advance(afterWindow)
	reused := newTextFrame(t, key, "m", host.now())
	for _, frame := range []string{accepted, dropped, reused, newTextFrame(t, key, "second barrier", host.now())} {
		client.write(frame)
	}
	require.Equal(t, "m", await(t, host, EventMessage, 3)[2].MessageID)
	await(t, host, EventMessage, 4)

	advance(afterWindow)
	for _, frame := range []string{accepted, dropped, reused, newTextFrame(t, key, "last", host.now())} {
		client.write(frame)
	}
	assert.Equal(t, "last", await(t, host, EventMessage, 5)[4].MessageID)
}

func TestMessageIDIsUniqueWithinATask(t *testing.T) {
	worker, requester := newNode(t, nil), newNode(t, nil)
	advance := installClock(worker, requester)
	join(t, requester, listen(t, worker))
	m := Message{ID: "m", TaskID: "t", Parts: newTextMessage("first").Parts}
	send(t, requester, m)
	await(t, requester, EventDelivered, 1)
	advance(afterWindow)

	assert.True(t, send(t, requester, m).Duplicate)
	m.Parts = newTextMessage("second").Parts
	_, err := requester.Send(t.Context(), m)
	require.ErrorContains(t, err, `task "t" already has a different message with message_id "m"`)
	m.TaskID = "other"
	send(t, requester, m)
	assert.Equal(t, []string{"first", "second"}, awaitTexts(t, worker, 2))
}
