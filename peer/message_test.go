package peer

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/authtest"
	"github.com/acp/acp/peer/transport"
)

func TestMessageAndReceipts(t *testing.T) {
	for name, opts := range map[string]func() *Options{"unsigned": func() *Options { return nil }, "signed": signed} {
		t.Run(name, func(t *testing.T) {
			host, guest := pair(t, opts(), opts())
			parts := []Part{
				Text("héllo <b> 🌍\x00"),
				File("https://files.example/a.pdf", "application/pdf", "a.pdf"),
				Data([]byte(`{"n":12345678901234567890123,"x":2.0}`)),
				{Type: "data", Content: []byte("null"), Extra: []byte(`{"note":"kept"}`)},
			}
			sent := send(t, guest, Message{Parts: parts, ContextID: "ctx"})
			got := await(t, host, EventMessage, 1)[0].Message
			assert.Equal(t, Message{ID: sent.ID, Peer: host.Peers()[0].ID, Role: RoleUser, Parts: parts, ContextID: "ctx"}, *got)
			assert.Equal(t, "héllo <b> 🌍\x00", got.Parts[0].Text())
			assert.Equal(t, sent.ID, await(t, guest, EventDelivered, 1)[0].MessageID)
			assert.Zero(t, guest.Stats().Read)

			inbox, remaining, missed := host.Receive(10)
			assert.Equal(t, []int{1, 0, 0}, []int{len(inbox), remaining, missed})
			assert.Equal(t, sent.ID, await(t, guest, EventRead, 1)[0].MessageID)
			assert.True(t, host.Peers()[0].Encrypted)
			assert.Equal(t, name == "signed", host.Peers()[0].Proven)
		})
	}
}

func TestBadMessagesAreNotSent(t *testing.T) {
	host, guest := pair(t, nil, signed())
	for name, c := range map[string]struct {
		m        Message
		expected error
	}{
		"no parts":     {Message{}, ErrInvalid},
		"role":         {Message{Role: "boss", Parts: newTextMessage("x").Parts}, ErrInvalid},
		"not UTF-8":    {newTextMessage("\xff"), ErrInvalid},
		"not JSON":     {Message{Parts: []Part{Data([]byte("{"))}}, ErrInvalid},
		"infinite":     {Message{Parts: []Part{Data([]byte("1e999"))}}, ErrInvalid},
		"deep":         {Message{Parts: []Part{Data([]byte(strings.Repeat("[", 129) + strings.Repeat("]", 129)))}}, ErrInvalid},
		"no url":       {Message{Parts: []Part{File("a.pdf", "", "")}}, ErrInvalid},
		"part type":    {Message{Parts: []Part{{Type: "video"}}}, ErrInvalid},
		"long id":      {Message{ID: strings.Repeat("x", 257), Parts: newTextMessage("x").Parts}, ErrInvalid},
		"large":        {newTextMessage(strings.Repeat("x", transport.MaxFrame)), ErrTooLarge},
		"unknown peer": {Message{Peer: "peer_001", Parts: newTextMessage("x").Parts}, ErrNotFound},
	} {
		_, err := guest.Send(t.Context(), c.m)
		assert.ErrorIs(t, err, c.expected, name)
	}
	send(t, guest, newTextMessage("good"))
	assert.Equal(t, "good", await(t, host, EventMessage, 1)[0].Message.Parts[0].Text())
}

func TestSameIDIsSentOnce(t *testing.T) {
	host, guest := pair(t, nil, nil)
	m := Message{ID: "once", Parts: newTextMessage("x").Parts}
	first, second := send(t, guest, m), send(t, guest, m)
	assert.False(t, first.Duplicate)
	first.Duplicate = true
	assert.Equal(t, first, second)
	last := send(t, guest, newTextMessage("y"))
	assert.Equal(t, last.ID, await(t, host, EventMessage, 2)[1].MessageID)
}

func TestCallIsAnsweredOnlyByItsPeer(t *testing.T) {
	host, guest := pair(t, nil, nil)
	callee := host.Peers()[0].ID
	link, _ := host.Link()
	other := dialRawClient(t, link, []byte(`{}`))
	go func() {
		call := await(t, guest, EventMessage, 1)[0].Message
		assert.True(t, call.WantsReply)
		other.write(`{"type":"acp.reply","correlation_id":"` + call.ID + `","content":"forged"}`)
		await(t, host, EventError, 1)
		assert.NoError(t, guest.Reply(t.Context(), Message{ID: call.ID}, Text("pong")))
	}()
	reply, _, err := host.Call(testContext(t), Message{Peer: callee, Parts: newTextMessage("ping").Parts})
	require.NoError(t, err)
	assert.Equal(t, "pong", reply.Parts[0].Text())

	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, sent, err := guest.Call(ctx, newTextMessage("unanswered"))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.NotEmpty(t, sent.ID)
}

func TestNothingGoesToAnotherPeer(t *testing.T) {
	host := newNode(t, nil)
	link := listen(t, host)
	_, err := host.Send(t.Context(), newTextMessage("for nobody"))
	require.ErrorIs(t, err, ErrNotConnected)

	alice, bob := newNode(t, &Options{Name: "same"}), newNode(t, &Options{Name: "same"})
	join(t, alice, link)
	task, err := alice.StartTask(t.Context(), Message{ID: "m", TaskID: "shared", Parts: newTextMessage("alice's").Parts})
	require.NoError(t, err)
	aliceID := await(t, host, EventMessage, 1)[0].Peer
	join(t, bob, link)
	_, err = host.Send(t.Context(), newTextMessage("for whom?"))
	require.ErrorIs(t, err, ErrAmbiguous)

	// Bob uses the same ids, and gets a task of his own.
	_, err = bob.StartTask(t.Context(), Message{ID: "m", TaskID: "shared", Parts: newTextMessage("bob's").Parts})
	require.NoError(t, err)
	await(t, host, EventMessage, 2)
	_, err = host.Task("", "shared")
	require.ErrorIs(t, err, ErrAmbiguous)

	require.NoError(t, alice.Close())
	await(t, host, EventDisconnected, 1)
	_, err = host.Send(t.Context(), Message{Peer: aliceID, Parts: newTextMessage("for alice").Parts})
	require.ErrorIs(t, err, ErrNotConnected)
	_, err = host.UpdateTask(t.Context(), Update{Peer: aliceID, TaskID: task.ID, State: Completed})
	require.NoError(t, err)

	send(t, host, newTextMessage("for the one who stayed"))
	assert.Equal(t, "for the one who stayed", await(t, bob, EventMessage, 1)[0].Message.Parts[0].Text())
	bobs, err := bob.Task("", "shared")
	require.NoError(t, err)
	assert.Equal(t, Working, bobs.State)
	assert.ErrorContains(t, host.Close(), "1 frames may not have been delivered")
}

func TestCutsLoseAndRepeatNothing(t *testing.T) {
	host, guest := newNode(t, nil), newNode(t, nil)
	tcpProxy, link := newTCPProxy(t, listen(t, host))
	join(t, guest, link)
	const count = 3000
	for i := 0; i < count; {
		if _, err := guest.Send(t.Context(), newTextMessage(strconv.Itoa(i))); errors.Is(err, ErrNotConnected) {
			await(t, guest, EventConnected, i/500+1)
			continue
		}
		if i++; i%500 == 0 && i < count {
			await(t, guest, EventConnected, i/500)
			tcpProxy.cut(false)
		}
	}
	for i, e := range await(t, host, EventMessage, count) {
		require.Equal(t, strconv.Itoa(i), e.Message.Parts[0].Text())
	}
	await(t, guest, EventDelivered, count)
	assert.EqualValues(t, count, host.Stats().Received)
	assert.NotZero(t, host.Stats().Reconnects)
}

// fillBacklog gives n more than half as many messages as it keeps, as if they had come.
func fillBacklog(n *Node, taskID string) (count int) {
	big := newTextMessage(strings.Repeat("x", 1<<20))
	n.mu.Lock()
	defer n.mu.Unlock()
	for ; count<<20 <= maxEventBytes/2+1<<20; count++ {
		n.emit(Event{Type: EventMessage, TaskID: taskID, Message: &big})
	}
	return count
}

// requireHeldBack fills the sender's outbox, which no receipt then empties.
func requireHeldBack(t *testing.T, from, to *Node) {
	for range maxOutbox {
		send(t, from, newTextMessage("x"))
	}
	authtest.WaitUntil(t, func() bool { return to.Stats().Received == maxOutbox })
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	_, err := from.Send(ctx, newTextMessage("one more"))
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func TestUnreadInboxHoldsBackTheSender(t *testing.T) {
	host, guest := pair(t, nil, nil)
	count := fillBacklog(host, "")
	requireHeldBack(t, guest, host)
	inbox, _, missed := host.Receive(maxEvents)
	assert.Equal(t, []int{count + maxOutbox, 0}, []int{len(inbox), missed})
	await(t, guest, EventDelivered, maxOutbox)
}

func TestUnreadMessagesOfTasksHoldBackNobody(t *testing.T) {
	host, guest := pair(t, nil, nil)
	fillBacklog(host, "task")
	send(t, guest, newTextMessage("x"))
	await(t, guest, EventDelivered, 1)
}

func TestSlowReaderHoldsBackTheSender(t *testing.T) {
	host, guest := pair(t, nil, nil)
	for e, err := range host.Events(testContext(t), 0) {
		require.NoError(t, err)
		if e.Seq == 1 {
			fillBacklog(host, "task")
			requireHeldBack(t, guest, host)
		} else if _, latest := host.KeptEvents(); e.Seq == latest {
			await(t, guest, EventDelivered, maxOutbox)
			break
		}
	}
}

func TestLostEventsAreNeverSkipped(t *testing.T) {
	n := newNode(t, nil)
	n.mu.Lock()
	for range maxEvents + 5 {
		n.emit(Event{Type: EventMessage, Message: &Message{}})
	}
	n.mu.Unlock()
	for after, expected := range map[uint64]error{4: ErrEventsLost, 5: nil, maxEvents + 6: ErrEventsLost} {
		for e, err := range n.Events(t.Context(), after) {
			require.ErrorIs(t, err, expected)
			if err == nil {
				assert.Equal(t, after+1, e.Seq)
			}
			break
		}
	}
	inbox, remaining, missed := n.Receive(2)
	assert.Equal(t, []int{6, maxEvents - 2, 5}, []int{int(inbox[0].Seq), remaining, missed})
}

func TestIDCacheEviction(t *testing.T) {
	var cache idCache
	now := time.Now()
	contains := func(i int) bool { _, ok := cache.get(fmt.Sprint(i)); return ok }
	for i := range maxCachedIDs + 1 {
		cache.put(fmt.Sprint(i), idRecord{usedAt: now.UnixNano(), signedAt: int64(i + 1)}, now)
	}
	assert.False(t, contains(0))
	assert.True(t, contains(1))
	assert.EqualValues(t, 1, cache.maxEvictedSignedAt)
	cache.put("later", idRecord{}, now.Add(dedupWindow+time.Second))
	assert.Equal(t, minCachedIDs, cache.records.Len())
	assert.True(t, contains(maxCachedIDs))
}

func BenchmarkRoundTrip(b *testing.B) {
	host, guest := pair(b, nil, nil)
	go func() {
		for e, err := range host.Events(b.Context(), 0) {
			if err == nil && e.Type == EventMessage {
				_, _ = host.Send(b.Context(), Message{Parts: e.Message.Parts})
			}
		}
	}()
	m := newTextMessage(strings.Repeat("x", 256))
	b.ReportAllocs()
	b.ResetTimer()
	send(b, guest, m)
	left := b.N
	for e, err := range guest.Events(b.Context(), 0) {
		require.NoError(b, err)
		if e.Type == EventMessage {
			if left--; left == 0 {
				return
			}
			send(b, guest, m)
		}
	}
}
