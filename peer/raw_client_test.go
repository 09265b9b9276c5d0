package peer

import (
	"bytes"
	"crypto/ed25519"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/internal/vectors"
	"github.com/acp/acp/peer/transport"
)

// recorded returns the frames of an exchange between two Python nodes, by their number.
func recorded(t *testing.T) map[int]string {
	frames := map[int]string{}
	for line := range bytes.Lines(vectors.Read(t, "peer-transcript.jsonl")) {
		var l struct {
			N     int            `json:"n"`
			Frame jsontext.Value `json:"frame"`
			Sig   string         `json:"card_sig_after_redaction"`
		}
		require.NoError(t, json.Unmarshal(line, &l))
		text := string(l.Frame)
		if before, after, ok := strings.Cut(text, `"card_sig": "`); ok {
			text = before + `"card_sig": "` + l.Sig + after[len(l.Sig):]
		}
		frames[l.N] = text
	}
	require.Len(t, frames, 9)
	return frames
}

// nodeAtRecording returns a node whose clock stands at the start of the recording.
func nodeAtRecording(t *testing.T, name string) *Node {
	n := newNode(t, &Options{Name: name, Key: identity.NewKey(nil)})
	n.forgotten = time.Date(2027, 1, 2, 8, 36, 2, 0, time.UTC)
	n.now = func() time.Time { return time.Date(2027, 1, 2, 8, 36, 2, 0, time.UTC) }
	return n
}

// expect reads a frame, which must equal the recorded one.
func (s rawClient) expect(n *Node, recorded string) {
	text, err := s.conn.Receive(testContext(s))
	require.NoError(s, err)
	_, err = identity.VerifyFrame(text, n.opts.Key.Public(), n.now())
	require.NoError(s, err)
	var frames [2]map[string]any
	for i, text := range [][]byte{[]byte(recorded), text} {
		require.NoError(s, json.Unmarshal(text, &frames[i]))
		for name, value := range frames[i] {
			if value == nil || name == "identity" || name == "ts" || name == "server_seq" || name == "message_id" {
				delete(frames[i], name)
			}
		}
	}
	assert.Equal(s, frames[0], frames[1])
}

const recordedTask = "task_2a3481a5fecb"

func TestTranscriptAsHost(t *testing.T) {
	frames, host := recorded(t), nodeAtRecording(t, "alpha")
	guest := dialRawClient(t, listen(t, host), nil)
	guest.write(frames[1])
	guest.write(frames[3])
	guest.write(frames[4])
	hello := await(t, host, EventMessage, 2)[0].Message
	assert.Equal(t, []Part{Text("héllo <alpha> 🌍"), File("https://files.example/a.pdf", "application/pdf", "a.pdf"), Data([]byte(`{"n": 1, "x": 2.0}`))}, hello.Parts)
	update(t, host, Update{TaskID: recordedTask, State: InputRequired})
	guest.expect(host, frames[5])
	guest.write(frames[6])
	waitTask(t, host, recordedTask, Working)
	update(t, host, Update{TaskID: recordedTask, State: Completed, Artifact: &Artifact{Parts: []Part{Data([]byte(`{"sum":5}`))}}})
	guest.expect(host, frames[7])
	guest.write(frames[8])
	ping := await(t, host, EventMessage, 4)[3].Message
	require.True(t, ping.WantsReply)
	require.NoError(t, host.Reply(t.Context(), *ping, Text("pong")))
	guest.expect(host, frames[9])
	assert.Zero(t, host.Stats().Refused)
	assert.True(t, host.Peers()[0].Proven)
}

func TestTranscriptAsGuest(t *testing.T) {
	frames, guest := recorded(t), nodeAtRecording(t, "beta")
	ln, err := transport.Listen(t.Context(), "127.0.0.1:0", nil)
	require.NoError(t, err)
	defer ln.Close()
	joined := make(chan Peer)
	go func() {
		p, err := guest.Join(testContext(t), transport.Link{Addr: ln.Link().Addr, Token: ln.Link().Token})
		assert.NoError(t, err)
		joined <- p
	}()
	conn, err := ln.Accept(testContext(t))
	require.NoError(t, err)
	defer conn.Close()
	host := rawClient{t, conn}
	host.write(frames[2])
	require.Equal(t, frameCard, host.read()["type"])
	require.Equal(t, "alpha", (<-joined).Card.Name)

	send(t, guest, Message{ContextID: "ctx_1", Parts: []Part{Text("héllo <alpha> 🌍"), File("https://files.example/a.pdf", "application/pdf", "a.pdf"), Data([]byte(`{"n":1,"x":2.0}`))}})
	host.expect(guest, frames[3])
	send(t, guest, Message{TaskID: recordedTask, Parts: newTextMessage("add 2 and some number").Parts})
	host.expect(guest, frames[4])
	host.write(frames[5])
	waitTask(t, guest, recordedTask, InputRequired)
	_, err = guest.ContinueTask(t.Context(), Message{TaskID: recordedTask, Parts: newTextMessage("3").Parts})
	require.NoError(t, err)
	assert.Equal(t, "working", host.read()["status"], "which the recorded guest fails to announce")
	host.expect(guest, frames[6])
	host.write(frames[7])
	assert.JSONEq(t, `{"sum":5}`, string(waitTask(t, guest, recordedTask).Artifacts[0].Parts[0].Content))
	go func() {
		host.expect(guest, frames[8])
		host.write(frames[9])
	}()
	reply, _, err := guest.Call(testContext(t), Message{ID: "msg_sync", Parts: newTextMessage("ping").Parts})
	require.NoError(t, err)
	assert.Equal(t, "pong", reply.Parts[0].Text())
	assert.Zero(t, guest.Stats().Refused)
}

func signCard(t *testing.T, key *identity.Key) []byte {
	card, err := key.SignCard([]byte(`{"name":"raw"}`))
	require.NoError(t, err)
	return card
}

func newTextFrame(t *testing.T, key *identity.Key, id string, at time.Time) string {
	text := fmt.Appendf(nil, `{"type":"acp.message","message_id":%q,"ts":%q,"parts":[{"type":"text","content":"pay 1"}]}`, id, at.Format(time.RFC3339Nano))
	if key != nil {
		var err error
		text, err = key.SignFrame(text)
		require.NoError(t, err)
	}
	return string(text)
}

func TestKeyIsPinned(t *testing.T) {
	host, key, other := newNode(t, nil), identity.NewKey(nil), identity.NewKey(nil)
	s := dialRawClient(t, listen(t, host), signCard(t, key))
	s.write(`{"type":"acp.agent_card","card":` + string(signCard(t, other)) + `}`)
	refused := []struct {
		frame    string
		expected error
	}{
		{newTextFrame(t, nil, "m", time.Now()), identity.ErrSignature},
		{newTextFrame(t, other, "m", time.Now()), identity.ErrSignature},
		{strings.Replace(newTextFrame(t, key, "m", time.Now()), "pay 1", "pay 9", 1), identity.ErrSignature},
		{newTextFrame(t, key, "m", time.Now().Add(10*time.Minute)), identity.ErrStale},
		{newTextFrame(t, key, "m", time.Now().Add(-301*time.Second)), identity.ErrStale},
		{newTextFrame(t, key, "", time.Now()), ErrInvalid},
	}
	for i, c := range refused {
		s.write(c.frame)
		assert.ErrorIs(t, await(t, host, EventError, i+1)[i].Err, c.expected, i)
	}
	good := newTextFrame(t, key, "m", time.Now().Add(-200*time.Second))
	s.write(good)
	s.write(good)
	s.write(newTextFrame(t, key, "last", time.Now()))
	assert.Equal(t, "last", await(t, host, EventMessage, 2)[1].MessageID)
	assert.EqualValues(t, 1, host.Stats().Duplicates)
}

func TestCopiedCardGetsNothing(t *testing.T) {
	host, key := newNode(t, nil), identity.NewKey(nil)
	link := listen(t, host)
	owner := dialRawClient(t, link, signCard(t, key))
	overheard := newTextFrame(t, key, "m1", time.Now())
	owner.write(overheard)
	id := await(t, host, EventMessage, 1)[0].Peer
	owner.conn.Close()
	await(t, host, EventDisconnected, 1)
	require.NoError(t, host.RestoreTask(Task{ID: "t", Peer: id, Inbound: true, State: Working}))
	update(t, host, Update{TaskID: "t", State: Completed})

	replayClient := dialRawClient(t, link, signCard(t, key))
	replayClient.write(overheard)
	replayClient.requireDropped()

	// Nor does it help to encrypt with another key.
	impostor := newNode(t, nil)
	impostor.card.JSON = signCard(t, key)
	_, err := impostor.Join(testContext(t), link)
	require.ErrorIs(t, err, identity.ErrSignature)

	owner = dialRawClient(t, link, signCard(t, key))
	owner.write(newTextFrame(t, key, "m2", time.Now()))
	assert.Equal(t, "completed", owner.read()["status"])
}

func TestTrust(t *testing.T) {
	friend := signed()
	host := newNode(t, &Options{Trust: identity.Policy{Keys: []ed25519.PublicKey{friend.Key.Public()}}})
	link := listen(t, host)
	for _, opts := range []*Options{nil, signed()} {
		_, err := newNode(t, opts).Join(testContext(t), link)
		require.ErrorIs(t, err, identity.ErrUntrusted)
	}
	cardless := dialRawClient(t, link, nil)
	cardless.write(newTextFrame(t, nil, "m", time.Now()))
	cardless.requireDropped()
	replayer := dialRawClient(t, link, signCard(t, friend.Key))
	replayer.write(newTextFrame(t, friend.Key, "sent to an earlier run", time.Now().Add(-time.Minute)))
	replayer.requireDropped()
	_, err := newNode(t, &Options{Key: friend.Key, Trust: identity.Policy{RequireSigned: true}}).Join(testContext(t), link)
	require.ErrorIs(t, err, identity.ErrUntrusted, "a guest judges its host too")
	join(t, newNode(t, friend), link)
	assert.Zero(t, host.Stats().Received)
}

func TestOddFrames(t *testing.T) {
	host := newNode(t, nil)
	s := dialRawClient(t, listen(t, host), nil)
	s.write(`{"id":"old","parts":[{"type":"text","content":"no card, no type"}]}`)
	bad := []string{
		`not JSON`, `[]`, `{"parts":7}`, `{"type":"acp.message"}`, `{"parts":[{"type":"text","text":"x"}]}`, `{"a":1,"a":2}`,
		`{"type":"task.updated","task_id":"none","status":"working"}`,
		newTextFrame(t, identity.NewKey(nil), "signed without a card", time.Now()),
	}
	for _, frame := range bad {
		s.write(frame)
	}
	s.write(`{"type":"custom","x":1}`)
	s.write(`{"type":"task.delegate","task_id":"t","payload":{"n":1}}`)
	s.write(`{"type":"acp.read","message_id":"old"}`)
	await(t, host, EventRead, 1)
	got := await(t, host, EventMessage, 3)
	assert.Equal(t, Message{ID: "old", Peer: got[0].Peer, Role: RoleAgent, Parts: newTextMessage("no card, no type").Parts}, *got[0].Message)
	assert.Equal(t, []Part{Data([]byte(`{"type":"custom","x":1}`))}, got[1].Message.Parts)
	assert.Equal(t, []Part{Data([]byte(`{"n":1}`))}, got[2].Message.Parts)
	assert.EqualValues(t, len(bad), host.Stats().Refused)

	// It advertised no receipts, so the first frame it receives is a message.
	host.Receive(10)
	send(t, host, Message{TaskID: "outbound", Parts: newTextMessage("hi").Parts})
	assert.Equal(t, frameMessage, s.read()["type"])
	s.write(`{"type":"task.updated","task_id":"outbound","status":"working","artifact":"just text"}`)
	s.conn.Close()
	assert.Equal(t, Failed, waitTask(t, host, "t").State)
	task := waitTask(t, host, "outbound")
	assert.Equal(t, Failed, task.State, "nothing would tell this peer again")
	assert.Equal(t, []Part{Data([]byte(`"just text"`))}, task.Artifacts[0].Parts)
}

func TestReceiptsFollowTheCard(t *testing.T) {
	host := newNode(t, nil)
	s := dialRawClient(t, listen(t, host), []byte(`{"capabilities":{"delivery_ack":true,"read_receipt":true}}`))
	s.write(newTextFrame(t, nil, "m", time.Now()))
	s.write(newTextFrame(t, nil, "m", time.Now()))
	assert.Equal(t, frameDelivered, s.read()["type"])
	require.NoError(t, host.MarkRead(Message{ID: "m"}))
	receipt := s.read()
	assert.Equal(t, []any{frameRead, "m", "agent"}, []any{receipt["type"], receipt["message_id"], receipt["from"]})
}

func TestQueuedFrameIsSignedAgain(t *testing.T) {
	n := newNode(t, signed())
	out, err := n.prepare(&frame{Type: frameMessage, MessageID: "m", Parts: newTextMessage("x").Parts})
	require.NoError(t, err)
	later := time.Now().Add(time.Hour)
	n.now = func() time.Time { return later }
	_, err = identity.VerifyFrame(n.renewSignature(out), n.opts.Key.Public(), later)
	assert.NoError(t, err)
}

// FuzzReceive checks that whatever a peer sends, what the node keeps of it can be written as JSON again.
func FuzzReceive(f *testing.F) {
	f.Add([]byte(`{"type":"task.updated","task_id":"t","status":"completed","artifact":{"parts":[{"type":"data","content":1,"x":[]}],"y":2}}`))
	f.Add([]byte(`{"type":"task.delegate","id":"m","task_id":"u","payload":{"parts":[{"type":"file","url":"a:b"}]}}`))
	f.Add([]byte(`{"type":"acp.refused","message_id":"m","code":"ERR_LIMIT","error":"x"}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		n := newNode(t, nil)
		require.NoError(t, n.RestoreTask(Task{ID: "t", Peer: "p", State: Working}))
		s := newSession(n, nil, nil)
		s.remote, s.peer.Card.reliable = n.remotes["p"], true
		s.remote.session = s
		s.receive(text)
		s.remote.session = nil
		for _, e := range n.events.kept {
			_, err := json.Marshal([]any{e.Message, e.Artifact})
			require.NoError(t, err)
		}
	})
}
