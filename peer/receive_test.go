package peer

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNewConnectionWaitsForTheHandler(t *testing.T) {
	host, guest := newNode(t, nil), newNode(t, nil)
	storing, stored := context.WithCancel(t.Context())
	defer stored()
	handled := make(chan string, 2)
	host.Handle(func(e Event) {
		if e.MessageID == "slow" {
			<-storing.Done()
		}
		if e.Type == EventMessage {
			handled <- e.MessageID
		}
	})
	tcpProxy, link := newTCPProxy(t, listen(t, host))
	id := join(t, guest, link).ID
	send(t, guest, Message{ID: "slow", Parts: newTextMessage("1").Parts})
	send(t, guest, Message{ID: "quick", Parts: newTextMessage("2").Parts})
	await(t, host, EventMessage, 1)
	tcpProxy.cut(false)
	await(t, guest, EventConnected, 2)

	brief, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, guest.WaitSettled(brief, id, "slow"), context.DeadlineExceeded, "it was acknowledged before it was stored")
	stored()
	require.NoError(t, guest.WaitSettled(testContext(t), id, "quick"))
	assert.Equal(t, []string{"slow", "quick"}, []string{<-handled, <-handled})
}

func TestFirstMessageAfterTheTaskEndIsDelivered(t *testing.T) {
	requester := newNode(t, nil)
	worker := dialRawClient(t, listen(t, requester), []byte(`{"capabilities":{"reliable":true}}`))
	await(t, requester, EventConnected, 1)
	sent := send(t, requester, Message{ID: "m1", TaskID: "t", Parts: newTextMessage("work").Parts})
	worker.read()
	worker.write(`{"type":"task.updated","task_id":"t","status":"completed"}`)
	worker.write(`{"type":"acp.refused","message_id":"m1","code":"ERR_ILLEGAL_TRANSITION"}`)
	require.NoError(t, requester.WaitSettled(testContext(t), sent.Peer, "m1"))
	assert.EqualValues(t, 1, requester.Stats().Delivered)
}
