package acp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/datagram"
)

const (
	testID       = "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"
	genesis      = "sha256-AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"
	startLine    = "RESUME https://a.example/x ACP/1.0\r\n"
	validMessage = "ACP/1.0 200 OK\r\nCSeq: 7 RESUME\r\nContent-Length: 2\r\n\r\nok"
)

func TestReaderIsLenientWhereItMayBe(t *testing.T) {
	text := "\r\n\nRESUME https://a.example/x ACP/1.0\nadid:" + testID + " \t\nPROOF: 1=a\nX-New: 1\nX-New: 2\nproof:  2=b\nReason: olá\n\n"
	m, err := NewReader(iotest.OneByteReader(strings.NewReader(text))).ReadMessage()
	require.NoError(t, err)
	assert.Equal(t, testID, m.ADID.String())
	assert.Equal(t, "1=a, 2=b", m.Get("Proof"))
	assert.Equal(t, "olá", m.Get("reason"))
	assert.Empty(t, m.Body)
}

var badMessages = []struct {
	text   string
	status int
	fatal  bool
	reason string
}{
	{"hello\r\n\r\n", 400, false, "start line"},
	{"GET / HTTP/1.1\r\n\r\n", 400, false, "start line"},
	{"+\r\nEntry-Hash: " + genesis + "\r\n\r\n", 400, false, "start line"},
	{"RESUME https://a.example/x ACP/2.0\r\n\r\n", 505, false, "ACP/2.0"},
	{"RESUME http://a.example/x ACP/1.0\r\n\r\n", 400, false, "https"},
	{"RESUME https://me:secret@a.example/x ACP/1.0\r\n\r\n", 400, false, "userinfo"},
	{"RESUME https://a.example/x?q ACP/1.0\r\n\r\n", 400, false, "query"},
	{startLine + "ADID: " + strings.ToUpper(testID) + "\r\n\r\n", 400, false, "ADID"},
	{startLine + "ADID: 9b1deb4d-3b7d-1bad-9bdd-2b0d7b3dcb6d\r\n\r\n", 400, false, "ADID"},
	{startLine + "From: a\r\nfrom: b\r\nContent-Length: 3\r\n\r\nabc", 400, false, "From appears twice"},
	{startLine + "Tail-Seq: 01\r\nTail-Hash: " + genesis + "\r\n\r\n", 400, false, "Tail-Seq"},
	{startLine + "Tail-Seq: 9007199254740992\r\nTail-Hash: " + genesis + "\r\n\r\n", 400, false, "Tail-Seq"},
	{startLine + "Tail-Seq: 1\r\n\r\n", 400, false, "Tail-Hash is missing"},
	{startLine + "Tail-Seq: 1\r\nTail-Hash: " + genesis[:49] + "B\r\n\r\n", 400, false, "Tail-Hash"},
	{"INITIATE https://a.example/x ACP/1.0\r\nSession-TTL: -1\r\n\r\n", 400, false, "Session-TTL"},
	{startLine + "Authorization: Bearer secret\x00\r\n\r\n", 400, false, "control character"},
	{startLine + "Reason: a\r\n b\r\n\r\n", 400, false, "line 3"},
	{"CANCEL https://a.example/x ACP/1.0\r\nReason: \xff\r\n\r\n", 400, false, "UTF-8"},
	{startLine + "Content-Length: +1\r\n\r\n", 400, true, "Content-Length"},
	{startLine + "Content-Length : 1\r\n\r\n", 400, true, "line 2"},
	{startLine + "Content-Length: 1\r\nContent-Length: 1\r\n\r\n", 400, true, "twice"},
	{startLine + "Content-Length: 101\r\n\r\n" + strings.Repeat("x", 101), 413, false, "limit is 100"},
	{startLine + strings.Repeat("A: b\r\n", 101) + "\r\n", 413, true, "100 fields"},
	{startLine + "A: " + strings.Repeat("b", 32<<10) + "\r\n\r\n", 413, true, "32768 bytes"},
	{"APPEND https://a.example/x ACP/1.0\r\nADID: " + testID + "\r\n\r\n", 400, false, "Sequence is missing"},
	{"APPEND https://a.example/x ACP/1.0\r\nTimestamp: yesterday\r\n\r\n", 400, false, "Timestamp"},
	{"APPEND https://a.example/x ACP/1.0\r\nEntry-Type: Input\r\n\r\n", 400, false, "Entry-Type"},
	{"APPEND https://a.example/x ACP/1.0\r\nEvent-Cursor: a b\r\n\r\n", 400, false, "Event-Cursor"},
}

func TestBadMessageFailsAlone(t *testing.T) {
	for _, c := range badMessages {
		r := NewReader(strings.NewReader(c.text + validMessage))
		r.MaxBody = func() int { return 100 }
		_, err := r.ReadMessage()
		var bad *MessageError
		require.ErrorAs(t, err, &bad, c.reason)
		assert.Equal(t, c.status, bad.Err.Status, c.reason)
		assert.Equal(t, c.fatal, bad.Fatal, c.reason)
		assert.Contains(t, bad.Err.Reason, c.reason)
		assert.NotContains(t, bad.Err.Reason, "secret")
		if !c.fatal {
			m, err := r.ReadMessage()
			require.NoError(t, err, c.reason)
			assert.Equal(t, "ok", string(m.Body))
		}
	}
}

func TestMemoryFollowsWhatArrives(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := NewReader(strings.NewReader(startLine + "Content-Length: 16000000\r\n\r\nabc")).ReadMessage()
	runtime.ReadMemStats(&after)
	require.ErrorIs(t, err, io.ErrUnexpectedEOF)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
}

func TestSerializerRefusesWhatWouldAddAField(t *testing.T) {
	for _, m := range []Message{
		{Status: 200, From: "a\r\nTo: b"},
		{Status: 200, Entry: Entry{ContentType: "a\nb"}},
		{Status: 200, Fields: []Field{{"A: b\r\nC", "d"}}},
		{Status: 200, Fields: []Field{{"content-length", "9"}}},
		{Status: 200, CSeq: CSeq{1, "A\r\nB: c"}},
		{Method: "A", URI: "https://a.example/ ACP/1.0\r\n"},
		{},
	} {
		_, err := m.AppendBinary(nil)
		assert.Error(t, err, "%+v", m)
	}
}

func readAll(r io.Reader) (messages []*Message, err error) {
	in := NewReader(r)
	for {
		m, err := in.ReadMessage()
		if bad, ok := errors.AsType[*MessageError](err); ok && !bad.Fatal {
			continue
		} else if err != nil {
			return messages, err
		}
		messages = append(messages, m)
	}
}

func writeRun(messages []*Message) (b []byte, err error) {
	var prev *Message
	for _, m := range messages {
		if b, err = m.AppendHead(b, prev); err != nil {
			return nil, err
		}
		b, prev = append(b, m.Body...), m
	}
	return b, nil
}

func TestRunLeavesOutWhatFollows(t *testing.T) {
	_, transcript := loadVectors(t)
	messages, _ := readAll(bytes.NewReader(transcript))
	run, err := writeRun(messages)
	require.NoError(t, err)
	assert.Equal(t, 6, bytes.Count(run, []byte("+\r\nEntry-Hash")))
	again, _ := readAll(bytes.NewReader(run))
	assert.Equal(t, messages, again)
}

// interleaved returns the APPENDs of a client that has two dialogs, in turn.
func newInterleavedAppends(bodies ...string) (messages []*Message) {
	logs := []*Log{NewLog(NewADID()), NewLog(NewADID())}
	for i, body := range bodies {
		log := logs[i%2]
		e := newEntry(Input, "text/plain", []byte(body))
		e.Author = "did:key:someone"
		e = log.Next(e)
		log.extend(&e)
		messages = append(messages, &Message{Method: MethodAppend, URI: "https://a.example/x", CSeq: CSeq{e.Seq, MethodAppend}, ADID: log.id, Entry: e})
	}
	return messages
}

func TestRunCarriesManyDialogs(t *testing.T) {
	messages := newInterleavedAppends("a", "b", "too large", "c", "d", "e")
	messages[3].Set(fieldTraceParent, "not inherited")
	messages[5].ContentType = ""
	run, err := writeRun(messages)
	require.NoError(t, err)
	assert.Equal(t, 2, bytes.Count(run, []byte(fieldAuthor)), "only the first, and the one that lacks a field of the one before it")

	in := NewReader(bytes.NewReader(run))
	in.MaxBody = func() int { return 1 }
	for _, expected := range messages {
		var m Message
		if err := in.ReadInto(&m); len(expected.Body) > 1 {
			require.ErrorIs(t, err, ErrTooLarge)
		} else {
			require.NoError(t, err)
			assert.Equal(t, expected, &m)
		}
	}
}

// TestPreviousHeaderChangesNoMessage changes each byte of a head in turn. A reader that has
// just seen the valid one, and predicts its lines, must read what a new reader does.
func TestPreviousHeaderChangesNoMessage(t *testing.T) {
	validMessage, err := newInterleavedAppends("body")[0].AppendBinary(nil)
	require.NoError(t, err)
	for i := range validMessage {
		for _, byte := range []byte("\r\n \t:0Ax\x00\xff") {
			changed := bytes.Clone(validMessage)
			changed[i] = byte
			expected, expectedErr := NewReader(bytes.NewReader(changed)).ReadMessage()
			in := NewReader(bytes.NewReader(append(bytes.Clone(validMessage), changed...)))
			_, err := in.ReadMessage()
			require.NoError(t, err)
			actual, err := in.ReadMessage()
			require.Equal(t, expected, actual, "%q", changed)
			require.Equal(t, fmt.Sprint(expectedErr), fmt.Sprint(err), "%q", changed)
		}
	}
}

// FuzzReader checks that how the bytes are cut makes no difference, and that what is read can be written and read back.
func FuzzReader(f *testing.F) {
	_, transcript := loadVectors(f)
	messages, _ := readAll(bytes.NewReader(transcript))
	run, _ := writeRun(messages)
	f.Add(transcript)
	f.Add(run)
	for _, c := range badMessages {
		if len(c.text) < 1000 {
			f.Add([]byte(c.text + validMessage))
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		whole, _ := readAll(bytes.NewReader(data))
		trickled, _ := readAll(iotest.OneByteReader(bytes.NewReader(data)))
		require.Equal(t, whole, trickled)
		written, err := writeRun(whole)
		if errors.Is(err, ErrTooLarge) { // we write spaces and CRs that it may have spared
			return
		}
		require.NoError(t, err)
		again, _ := readAll(bytes.NewReader(written))
		require.Equal(t, whole, again)
	})
}

func FuzzDatagram(f *testing.F) {
	f.Add([]byte("ACP/1.0 progress " + testID + " abc 12 3 text/plain; charset=utf-8\nhello"))
	f.Add([]byte("ACP/1.0 progress " + testID + " abc 0 3 \n"))
	f.Add([]byte("ACP/1.0 media " + testID + " mic 7\n\x00\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if d, ok := datagram.Parse(data); ok {
			require.Equal(t, string(data), string(d.Encode()))
		}
	})
}

func FuzzAssetHeader(f *testing.F) {
	f.Add(assetHeader{wireID: NewADID(), size: 9, offset: 3}.String())
	f.Add("Asset-Ref: " + genesis + "\nAsset-Size: 0\n\n")
	f.Fuzz(func(t *testing.T, text string) {
		if h, err := NewReader(strings.NewReader(text)).readAssetHeader(); err == nil {
			again, err := NewReader(strings.NewReader(h.String())).readAssetHeader()
			require.NoError(t, err)
			require.Equal(t, h, again)
		}
	})
}

func FuzzProofAndList(f *testing.F) {
	f.Add("3=" + genesis + ", 1=" + genesis)
	f.Add(testID + " 4 " + genesis + " open 1 2 https://a.example/x\n")
	f.Fuzz(func(t *testing.T, text string) {
		if proof, err := parseProof(text); err == nil {
			again, err := parseProof(formatProof(proof))
			require.NoError(t, err)
			require.Equal(t, proof, again)
		}
		if info, err := parseListLine(text, Address{"https://b.example/", "b"}); err == nil {
			require.True(t, strings.HasPrefix(info.Address.URI, "https://b.example"), "a list must not lead to another host")
		}
	})
}

// FuzzRecords seals any bytes as a record, so that the decoders see more than a wrong checksum.
func FuzzRecords(f *testing.F) {
	id := ADID{15: 1}
	unsealed := func(b []byte) []byte { return b[:len(b)-4] }
	encode := func(v codec.Value) []byte { return new(codec.Codec).Encode(id.getSalt(), v) }
	f.Add(unsealed(encodeEntry(new(codec.Codec), id, &Entry{Type: Input, Author: "a", Body: []byte("b")}, 1).Data))
	f.Add(unsealed(encode(&serverRecord{dialogRecord: dialogRecord{role: serverRole, uri: "u", log: Log{open: []uint64{1, 2}}}})))
	f.Add(unsealed(encode(&clientRecord{dialogRecord: dialogRecord{role: clientRole}, queued: queuedRequests{cancels: []Position{{Seq: 1}}}})))
	f.Add(unsealed(encode(&pendingEvent{failure: ErrLimit})))
	f.Fuzz(func(t *testing.T, data []byte) {
		var c codec.Codec
		c.Fixed(data)
		value := c.Seal(id.getSalt(), 0)
		for _, pair := range [][2]headRecord{{new(serverRecord), new(serverRecord)}, {new(clientRecord), new(clientRecord)}} {
			if decodeHead(Head{ID: id, State: value}, pair[0]) == nil {
				require.NoError(t, decodeHead(Head{ID: id, State: encode(pair[0])}, pair[1]))
				require.Equal(t, pair[0], pair[1])
			}
		}
		var p, again pendingEvent
		if decodeItem(id, Item{Value: value}, &p) == nil {
			require.NoError(t, decodeItem(id, Item{Value: encode(&p)}, &again))
			require.Equal(t, p, again)
		}
		value[0] ^= 1
		require.ErrorIs(t, new(storedEntry).decode(id, Record{Data: value}), ErrDamaged)
	})
}

func TestDigestHasOneTextForm(t *testing.T) {
	for last := range byte(255) {
		text := genesis[:len(genesis)-1] + string([]byte{last})
		d, err := ParseDigest(text)
		if assert.Equal(t, strings.IndexByte("AEIMQUYcgkosw048", last) >= 0, err == nil, "%q", text); err == nil {
			assert.Equal(t, text, d.String())
		}
	}
}
