package integration

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

const guideID = "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"

// The exchange of the draft's worked example, as the guide gives it.
var (
	guideRequest = toCRLF(`INITIATE https://agent.example.com/travel ACP/1.0
CSeq: 1 INITIATE
ADID: 9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d
From: spiffe://example.org/ns/agent/client-1
To: spiffe://example.com/ns/agent/travel
Authorization: Bearer <token>
Supported-Modalities: text/plain, image/*, audio/opus
Session-TTL: 259200
Content-Length: 0

`)
	guideResponse = toCRLF(`ACP/1.0 200 OK
CSeq: 1 INITIATE
ADID: 9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d
Session-TTL: 259200
Tail-Seq: 0
Tail-Hash: sha256-AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA
Min-Seq: 1
Content-Length: 0

`)
)

func toCRLF(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") }

// A rawClient writes messages without an acp.Client.
type rawClient struct {
	*fixture
	conn      *pipeConn
	identity  acp.Identity
	id        acp.ADID
	cseq      uint64
	responses *acp.Reader
}

func (f *fixture) newRawClient(identity acp.Identity) *rawClient {
	p, err := f.connect(f.ctx, identity)
	require.NoError(f, err)
	go func() { _, _ = io.Copy(io.Discard, p.streams[acp.LogChannel]) }()
	id, _ := acp.ParseADID(guideID)
	return &rawClient{fixture: f, conn: p, identity: identity, id: id, cseq: 1, responses: acp.NewReader(p.streams[acp.ControlChannel])}
}

func (c *rawClient) sendText(ch acp.Channel, text string) *acp.Message {
	c.Helper()
	go func() { _, _ = io.WriteString(c.conn.streams[ch], text) }()
	m, err := c.responses.ReadMessage()
	require.NoError(c, err)
	return m
}

// sendRequest fills in the fields of a valid request, and returns its response.
func (c *rawClient) sendRequest(method string, m acp.Message, fields ...string) *acp.Message {
	c.Helper()
	c.cseq++
	m.Method, m.URI, m.ADID, m.CSeq = method, uri, c.id, acp.CSeq{Number: c.cseq, Method: method}
	ch := acp.LogChannel
	if method != "APPEND" {
		if ch = acp.ControlChannel; m.From == "" {
			m.From = c.identity
		}
	}
	for i := 0; i < len(fields); i += 2 {
		m.Set(fields[i], fields[i+1])
	}
	b, err := m.AppendBinary(nil)
	require.NoError(c, err)
	return c.sendText(ch, string(b))
}

// newEntryMessage returns a meta entry after a position. change runs before it is hashed.
func newEntryMessage(after acp.Position, change ...func(*acp.Entry)) acp.Message {
	e := acp.Entry{Seq: after.Seq + 1, Prev: after.Hash, Type: acp.Meta, Author: principal, Timestamp: "2026-11-02T10:00:01Z"}
	for _, f := range change {
		f(&e)
	}
	e.Hash = e.Sum()
	return acp.Message{Entry: e}
}

func newTailMessage(p acp.Position) acp.Message { return acp.Message{Tail: p, HasTail: true} }

func TestGuideExchange(t *testing.T) {
	for _, text := range []string{guideRequest, guideResponse} {
		var m acp.Message
		require.NoError(t, m.UnmarshalBinary([]byte(text)))
		again, err := m.AppendBinary(nil)
		require.NoError(t, err)
		assert.Equal(t, text, string(again))
	}
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		control := f.newRawClient(principal).conn.streams[acp.ControlChannel]
		_, err := io.WriteString(control, strings.Replace(guideRequest, "Authorization: Bearer <token>\r\n", "", 1))
		require.NoError(f, err)
		answer := make([]byte, 1000)
		n, err := control.Read(answer)
		require.NoError(f, err)
		assert.Equal(f, guideResponse, string(answer[:n]))
	})
}

func TestAnswersToAppendAndResume(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{Discard: true}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.sendText(acp.ControlChannel, guideRequest)
		expect := func(m *acp.Message, status int, fields ...string) *acp.Message {
			f.Helper()
			assert.Equal(f, status, m.Status, m.Get("Reason"))
			assert.True(f, m.HasTail && m.MinSeq > 0)
			for i := 0; i < len(fields); i += 2 {
				assert.Equal(f, fields[i+1], m.Get(fields[i]), fields[i])
			}
			return m
		}
		var genesis acp.Position
		keyed := func(e *acp.Entry) { e.Cursor = "key:a" }
		one := expect(c.sendRequest("APPEND", newEntryMessage(genesis, keyed)), 200).Tail
		two := expect(c.sendRequest("APPEND", newEntryMessage(one)), 200).Tail
		assert.Equal(f, two, expect(c.sendRequest("APPEND", newEntryMessage(one)), 200).Tail, "a repeat changes nothing")
		assert.EqualValues(f, 1, expect(c.sendRequest("APPEND", newEntryMessage(two, keyed)), 200).Seq)
		expect(c.sendRequest("APPEND", newEntryMessage(one, func(e *acp.Entry) { e.Cursor = "other" })), 409, "Action", "rebase")
		forked := acp.Position{Seq: 2, Hash: acp.Digest{1}}
		expect(c.sendRequest("APPEND", newEntryMessage(forked)), 409, "Action", "probe")

		expect(c.sendRequest("RESUME", newTailMessage(two)), 200)
		expect(c.sendRequest("RESUME", newTailMessage(one)), 206, "Action", "replay", "Replay-From", "2")
		expect(c.sendRequest("RESUME", newTailMessage(forked)), 409, "Action", "probe")
		expect(c.sendRequest("RESUME", newTailMessage(acp.Position{Seq: 9})), 409, "Action", "probe")
		expect(c.sendRequest("PROBE", newTailMessage(forked), "Proof", "1="+one.Hash.String()), 206, "Replay-From", "2")
		expect(c.sendRequest("PROBE", newTailMessage(forked), "Proof", "1="+forked.Hash.String()), 206, "Replay-From", "1")
		expect(c.sendRequest("PROBE", newTailMessage(acp.Position{Seq: 3}), "Proof", "2="+two.Hash.String()), 200)

		cp := expect(c.sendRequest("CHECKPOINT", acp.Message{}), 200, "CP-Seq", "3").Tail
		assert.Equal(f, cp, expect(c.sendRequest("CHECKPOINT", acp.Message{}), 200).Tail, "the tail is one already")
		assert.EqualValues(f, 3, expect(c.sendRequest("CHECKPOINT", acp.Message{}, "CP-Seq", "3", "CP-Hash", cp.Hash.String()), 200).MinSeq)
		expect(c.sendRequest("RESUME", newTailMessage(one)), 412, "Action", "resync", "CP-Seq", "3", "CP-Hash", cp.Hash.String())
		expect(c.sendRequest("RESUME", newTailMessage(two)), 206, "Replay-From", "3")
		expect(c.sendRequest("PROBE", newTailMessage(forked)), 412)
		assert.EqualValues(f, 1, expect(c.sendRequest("APPEND", newEntryMessage(cp, keyed)), 200).Seq, "keys outlive their entries")

		expect(c.sendRequest("SUSPEND", acp.Message{}), 200)
		end := expect(c.sendRequest("TERMINATE", acp.Message{}), 200).Tail
		expect(c.sendRequest("APPEND", newEntryMessage(end)), 410)
		expect(c.sendRequest("RESUME", newTailMessage(cp)), 206)
		assert.Equal(f, 200, c.sendRequest("DELETE", acp.Message{}).Status)
	})
}

func TestRefusalsChangeNothing(t *testing.T) {
	const other, unknownPrincipal = acp.Identity("spiffe://example.org/other"), acp.Identity("spiffe://example.org/stranger")
	authorize := func(_ context.Context, r acp.Request) error {
		if r.From == unknownPrincipal {
			return acp.ErrNotFound
		}
		return nil
	}
	runWithFixture(t, echoAgent, acp.ServerOptions{Authorize: authorize, Limits: acp.Limits{Body: 1000}}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.sendText(acp.ControlChannel, guideRequest)
		one := c.sendRequest("APPEND", newEntryMessage(acp.Position{}, func(e *acp.Entry) { e.Cursor = "key:a" })).Tail
		before, err := f.options.Store.Load(f.ctx, c.id)
		require.NoError(f, err)
		appendWith := func(change func(*acp.Entry)) *acp.Message {
			return c.sendRequest("APPEND", newEntryMessage(one, change))
		}
		wrongDigest := newEntryMessage(one)
		wrongDigest.Body = []byte("x")
		elsewhere := f.newRawClient(principal)
		elsewhere.id = acp.NewADID()

		for i, expected := range []struct {
			answer *acp.Message
			status int
			reason string
		}{
			{c.sendRequest("DANCE", acp.Message{}), 501, "DANCE"},
			{c.sendRequest("RESUME", acp.Message{}), 400, "Tail-Seq"},
			{c.sendRequest("RESUME", acp.Message{From: other, HasTail: true}), 403, "From"},
			{c.sendRequest("PROBE", newTailMessage(one), "Proof", strings.Repeat("1="+one.Hash.String()+",", 17)), 400, "16"},
			{c.sendRequest("CANCEL", acp.Message{Entry: acp.Entry{Target: 1}}), 422, "input"},
			{c.sendRequest("CHECKPOINT", acp.Message{}, "CP-Seq", "1", "CP-Hash", one.Hash.String()), 422, "checkpoint"},
			{c.sendRequest("INITIATE", acp.Message{To: agentIdentity}), 409, "in use"},
			{c.sendRequest("APPEND", wrongDigest), 422, "Entry-Hash"},
			{appendWith(func(e *acp.Entry) { e.Author = agentIdentity }), 403, "Author"},
			{appendWith(func(e *acp.Entry) { e.Type = acp.Output }), 403, "output"},
			{appendWith(func(e *acp.Entry) { e.Target = 1 }), 400, "Target-Seq"},
			{appendWith(func(e *acp.Entry) { e.Body = make([]byte, 1001) }), 413, "1000"},
			{appendWith(func(e *acp.Entry) { e.ContentType = "video/mp4" }), 415, "video/mp4"},
			{appendWith(func(e *acp.Entry) { e.Cursor, e.Body = "key:a", []byte("x") }), 422, "content"},
			{c.sendText(acp.ControlChannel, strings.Replace(guideRequest, "ACP/1.0", "ACP/1.1", 1)), 505, "ACP/1.1"},
			{c.sendText(acp.LogChannel, guideRequest), 400, "log channel"},
			{elsewhere.sendRequest("RESUME", newTailMessage(one)), 404, "dialog"},
			{elsewhere.sendRequest("INITIATE", acp.Message{To: other}), 403, "To"},
			{f.newRawClient(other).sendRequest("RESUME", newTailMessage(one)), 403, "principal"},
			{f.newRawClient(other).sendRequest("INITIATE", acp.Message{To: agentIdentity}), 409, "in use"},
			{f.newRawClient(unknownPrincipal).sendRequest("RESUME", newTailMessage(one)), 404, "dialog"},
			{f.newRawClient("").sendRequest("RESUME", acp.Message{From: principal, HasTail: true}), 401, "certificate"},
			{f.newRawClient(other+acp.Identity(strings.Repeat("x", 2048))).sendRequest("INITIATE", acp.Message{To: agentIdentity}), 413, "identity"},
			{f.newRawClient(other).sendText(acp.ControlChannel, "hello\r\n\r\n"), 400, "start line"},
		} {
			name := fmt.Sprint("case ", i)
			assert.Equal(f, expected.status, expected.answer.Status, name)
			assert.Contains(f, expected.answer.Get("Reason"), expected.reason, name)
			assert.Equal(f, i == 6, expected.answer.HasTail, "only the owner sees the tail: "+name)
		}
		synctest.Wait()
		after, err := f.options.Store.Load(f.ctx, c.id)
		require.NoError(f, err)
		assert.Equal(f, before, after)
		assert.Equal(f, 200, c.sendRequest("APPEND", newEntryMessage(one)).Status, "the connection goes on")
	})
}

func TestOwnEntryIsDeliveredUnlessNoEchoIsAgreed(t *testing.T) {
	for extensions, first := range map[string]uint64{"": 1, "no-echo": 2} {
		runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
			p, err := f.connect(f.ctx, principal)
			require.NoError(f, err)
			c := &rawClient{fixture: f, conn: p, identity: principal, id: acp.NewADID(), responses: acp.NewReader(p.streams[acp.ControlChannel])}
			assert.Equal(f, extensions, c.sendRequest("INITIATE", acp.Message{To: agentIdentity}, "Extensions", extensions).Get("Extensions"))
			c.sendRequest("APPEND", newEntryMessage(acp.Position{}, func(e *acp.Entry) { e.Type = acp.Input }))
			delivered, err := acp.NewReader(p.streams[acp.LogChannel]).ReadMessage()
			require.NoError(f, err)
			assert.Equal(f, first, delivered.Seq)
		})
	}
}

func TestShutdownEndsAHold(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.sendText(acp.ControlChannel, guideRequest)
		c.sendRequest("APPEND", newEntryMessage(acp.Position{}))
		require.Equal(f, "rebase", c.sendRequest("APPEND", newEntryMessage(acp.Position{}, func(e *acp.Entry) { e.Cursor = "late" })).Get("Action"))
		f.restartServer()
		start := time.Now()
		_, err := f.server.Dialog(c.id).Append(f.ctx, acp.Text("at once"))
		require.NoError(f, err)
		assert.Zero(f, time.Since(start))
	})
}

func TestRepeatedCSeqIsDiscarded(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.sendText(acp.ControlChannel, guideRequest)
		_, err := io.WriteString(c.conn.streams[acp.ControlChannel], guideRequest)
		require.NoError(f, err)
		assert.Equal(f, "RESUME", c.sendRequest("RESUME", newTailMessage(acp.Position{})).CSeq.Method)
	})
}

func TestBadAssetStaysInvisible(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.sendText(acp.ControlChannel, guideRequest)
		upload := func(c *rawClient, size, offset int, data string) {
			w, err := c.conn.OpenAsset(f.ctx, c.id, 0)
			require.NoError(f, err)
			fmt.Fprintf(w, "ADID: %s\r\nAsset-Ref: %s\r\nAsset-Size: %d\r\nOffset: %d\r\n\r\n%s", c.id, helloRef, size, offset, data)
			w.Close()
			synctest.Wait()
		}
		held := func() *acp.Message { return c.sendRequest("RETRIEVE", acp.Message{}, "Asset-Ref", helloRef) }
		for data, reason := range map[string]string{"jello": "digest", "hello!": "longer"} {
			upload(c, 5, 0, data)
			assert.Equal(f, 422, held().Status)
			assert.Contains(f, held().Get("Reason"), reason)
			assert.Equal(f, 404, c.sendRequest("RETRIEVE", acp.Message{}, "Asset-Ref", helloRef, "Offset", "0").Status)
		}

		upload(c, 5, 0, "hel")
		assert.Equal(f, "3", held().Get("Offset"))
		assert.Equal(f, 404, c.sendRequest("RETRIEVE", acp.Message{}, "Asset-Ref", helloRef, "Offset", "0").Status)
		otherPrincipalClient := f.newRawClient("spiffe://example.org/other")
		otherPrincipalClient.sendRequest("LIST", acp.Message{})
		upload(otherPrincipalClient, 5, 3, "lo")
		assert.Equal(f, "3", held().Get("Offset"))
		upload(c, 5, 3, "lo")
		assert.Equal(f, "5", held().Get("Offset"))

		ref, _ := acp.ParseDigest(helloRef)
		_, err := f.server.Dialog(c.id).OpenAsset(f.ctx, acp.Asset{Ref: ref, Size: 4})
		require.ErrorIs(f, err, acp.ErrInvalid)
		_, err = f.server.Dialog(f.newDialog().ID()).OpenAsset(f.ctx, acp.Asset{Ref: ref, Size: 5})
		require.ErrorIs(f, err, acp.ErrNotFound, "an asset is visible only in its own dialog")
	})
}

const helloRef = "sha256-LPJNul-wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ"
