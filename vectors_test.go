package acp

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/syntax"
)

// The vectors come from a second implementation of the protocol.
type vectors struct {
	Entries []map[string]string
	Ladders []struct {
		Tail      uint64
		Lowest    uint64 `json:"lowest_known"`
		Positions []uint64
	}
}

func loadVectors(t testing.TB) (v vectors, transcript []byte) {
	data, err := os.ReadFile("testdata/acp.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &v))
	transcript, err = os.ReadFile("testdata/transcript.acp")
	require.NoError(t, err)
	return v, transcript
}

// TestVectorsAreReproduced builds the dialog again, with our own system entries, and compares every byte.
func TestVectorsAreReproduced(t *testing.T) {
	v, transcript := loadVectors(t)
	id, err := ParseADID(v.Entries[0]["ADID"])
	require.NoError(t, err)
	log := NewLog(id)
	var wire []byte
	for _, expected := range v.Entries {
		body, err := base64.StdEncoding.DecodeString(expected["body_base64"])
		require.NoError(t, err)
		e := Entry{Type: EntryType(expected["Entry-Type"]), ContentType: expected["Content-Type"], Body: body}
		e.Target, _ = syntax.ParseNumber(expected["Target-Seq"])
		switch e.ContentType {
		case checkpointType:
			e = log.Checkpoint("")
		case abortType:
			e = newAbortEntry(5, causeCancel, reasonCancelled, Text("I was about"), DefaultMaxBody)
		case terminateType:
			e = newTerminationEntry(Identity(v.Entries[0]["Author"]), "done")
		}
		e.Author, e.Timestamp, e.Cursor = Identity(expected["Author"]), expected["Timestamp"], expected["Event-Cursor"]
		e = log.Next(e)
		assert.Equal(t, expected["Sequence"], strconv.FormatUint(e.Seq, 10))
		assert.Equal(t, expected["Entry-Hash"], e.Hash.String())
		require.NoError(t, log.Append(e))
		wire, err = (&Message{Method: MethodAppend, URI: "https://agent.example.com/travel", ADID: id, Entry: e}).AppendBinary(wire)
		require.NoError(t, err)
	}
	assert.Equal(t, string(transcript), string(wire))
	assert.True(t, log.Terminated())
}

func TestLadderVectors(t *testing.T) {
	v, _ := loadVectors(t)
	require.NotEmpty(t, v.Ladders)
	for _, expected := range v.Ladders {
		assert.Equal(t, expected.Positions, computeLadder(expected.Tail, expected.Lowest))
	}
}

func TestVerifyTranscript(t *testing.T) {
	v, transcript := loadVectors(t)
	got, err := VerifyTranscript(bytes.NewReader(transcript), Signatures{})
	require.NoError(t, err)
	assert.Equal(t, v.Entries[7]["Entry-Hash"], got.Tail.Hash.String())
	assert.Len(t, got.Authors, 2)
	assert.Zero(t, got.Signed)

	from := func(seq string) []byte {
		at := bytes.Index(transcript, []byte("\r\nSequence: "+seq+"\r\n"))
		return transcript[bytes.LastIndex(transcript[:at], []byte("APPEND ")):]
	}
	got, err = VerifyTranscript(bytes.NewReader(from("4")), Signatures{})
	require.NoError(t, err)
	assert.EqualValues(t, 4, got.First)

	replace := func(old, text string) []byte { return bytes.Replace(transcript, []byte(old), []byte(text), 1) }
	for name, c := range map[string]struct {
		transcript []byte
		seq        uint64
		reason     string
	}{
		"no checkpoint first": {from("2"), 2, "checkpoint"},
		"changed body":        {replace("Lisbon", "London"), 1, "Entry-Hash"},
		"changed target":      {replace("Target-Seq: 5\r", "Target-Seq: 1\r"), 6, "cannot close"},
		"missing entry":       {bytes.Replace(transcript, from("3"), from("4"), 1), 4, "Sequence mismatch: expected 3"},
		"cut short":           {transcript[:len(transcript)-3], 8, "ends in the middle"},
		"another dialog":      {replace("6d\r\nSequence: 2", "6e\r\nSequence: 2"), 2, "another dialog"},
		"after the end":       {append(bytes.Clone(transcript), transcript...), 1, "Sequence mismatch"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := VerifyTranscript(bytes.NewReader(c.transcript), Signatures{})
			var broken *ChainError
			require.ErrorAs(t, err, &broken)
			assert.Equal(t, c.seq, broken.Seq)
			assert.Contains(t, broken.Reason, c.reason)
		})
	}
}
