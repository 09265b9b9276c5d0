package acp

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A testChain is a Log with all its entries.
type testChain struct {
	Log
	entries []Entry
}

func (c *testChain) add(t *testing.T, e Entry) Entry {
	t.Helper()
	e.Author, e.Timestamp = "a", "2027-01-01T00:00:00Z"
	e = c.Next(e)
	require.NoError(t, c.Append(e))
	c.entries = append(c.entries, e)
	return e
}

func (c *testChain) readDigest(seq uint64) (Digest, error) { return c.entries[seq-1].Hash, nil }

// newTestChain returns a chain whose entries after forkSeq have the body branch.
func newTestChain(t *testing.T, length, forkSeq uint64, branch string) *testChain {
	c := new(testChain)
	for seq := range length {
		e := Entry{Type: Meta}
		if seq >= forkSeq {
			e.Body = []byte(branch)
		}
		c.add(t, e)
	}
	return c
}

// TestAlignmentOfEverySmallPair aligns two logs for all lengths, fork points and Min-Seqs up to a bound.
func TestAlignmentOfEverySmallPair(t *testing.T) {
	const maxLength = 16
	for serverLength := range uint64(maxLength) {
		for clientLength := range uint64(maxLength) {
			for fork := range min(serverLength, clientLength) + 1 {
				server, client := newTestChain(t, serverLength, fork, "s"), newTestChain(t, clientLength, fork, "c")
				for base := range max(serverLength, 1) {
					if base > 0 {
						server.base = server.entries[base-1].Position()
					}
					checkAlignment(t, server, *client, fork)
				}
			}
		}
	}
}

func checkAlignment(t *testing.T, server *testChain, client testChain, fork uint64) {
	alignment, err := server.AnswerResume(client.Tail(), server.readDigest)
	require.NoError(t, err)
	if alignment.Status == StatusConflict {
		proof, err := client.BuildProof(client.readDigest)
		require.NoError(t, err)
		alignment, err = server.AnswerProbe(client.Tail(), proof, server.readDigest)
		require.NoError(t, err)
	}
	length := client.Tail().Seq
	description := fmt.Sprintf("server %d..%d, client %d, fork %d: %+v", server.MinSeq(), server.Tail().Seq, length, fork, alignment)
	if alignment.Status == StatusResync {
		require.Equal(t, server.MinSeq(), alignment.From, description)
		require.True(t, server.MinSeq() > 1 && (length > fork || length < server.base.Seq), description)
		return
	}
	ancestor := alignment.From - 1
	require.Equal(t, ancestor == server.Tail().Seq, alignment.Status == StatusOK, description)
	require.True(t, ancestor >= server.base.Seq && ancestor <= fork, description)
	require.LessOrEqual(t, length-ancestor, 2*(length-fork), "the ladder overshoots: "+description)
	require.NoError(t, client.Truncate(client.entries[ancestor:]...), description)
	for _, e := range server.entries[ancestor:] {
		require.NoError(t, client.Append(e), description)
	}
	require.Equal(t, server.Tail(), client.Tail(), description)
}

func TestTruncateUndoesAppendAndEveryStateIsRestored(t *testing.T) {
	chain := &testChain{Log: *NewLog(NewADID())}
	var saved [][]byte
	for _, e := range []Entry{
		{Type: Input}, {Type: Input}, {Type: Input}, {Type: Abort, Target: 2}, {Type: System}, {Type: Output, Target: 1},
		{Type: System}, {Type: Meta}, {Type: Output, Target: 3}, newTerminationEntry("a", "b"),
	} {
		if e.Type == System && e.ContentType == "" {
			e = chain.Checkpoint("a")
		}
		data, err := chain.MarshalBinary()
		require.NoError(t, err)
		saved = append(saved, data)
		chain.add(t, e)
	}
	require.ErrorIs(t, chain.Append(chain.Next(chain.entries[7])), ErrBrokenChain)
	require.ErrorIs(t, chain.Truncate(chain.entries[7], chain.entries[9]), ErrBrokenChain)
	require.True(t, chain.Terminated(), "a failed Truncate changes nothing")
	for i, e := range slices.Backward(chain.entries) {
		var expected Log
		require.NoError(t, expected.UnmarshalBinary(saved[i]))
		require.NoError(t, chain.Truncate(e))
		assert.Equal(t, fmt.Sprint(expected), fmt.Sprint(chain.Log))
		saved[i][i]++
		assert.ErrorIs(t, expected.UnmarshalBinary(saved[i]), ErrDamaged)
	}
}

func TestDiscardNeedsOwnCheckpointBelowOpenInputs(t *testing.T) {
	chain, other := &testChain{Log: *NewLog(NewADID())}, &testChain{Log: *NewLog(NewADID())}
	input := chain.add(t, Entry{Type: Input})
	checkpoint := chain.add(t, chain.Checkpoint("a"))
	assert.False(t, chain.Discard(checkpoint))
	chain.add(t, Entry{Type: Output, Target: input.Seq})
	assert.False(t, chain.Discard(input))
	other.add(t, Entry{Type: Meta})
	assert.False(t, chain.Discard(other.add(t, other.Checkpoint("a"))))
	assert.True(t, chain.Discard(checkpoint))
	assert.Equal(t, checkpoint.Seq, chain.MinSeq())
}

func TestAppendRefusesMalformedEntries(t *testing.T) {
	const timestamp = "2027-01-01T00:00:00Z"
	for cause, e := range map[string]Entry{
		"Entry-Type":       {Type: "other", Author: "a", Timestamp: timestamp},
		"Author":           {Type: Meta, Timestamp: timestamp},
		"Timestamp":        {Type: Meta, Author: "a"},
		"turn of entry 99": {Type: Output, Author: "a", Timestamp: timestamp, Target: 99},
	} {
		log := NewLog(NewADID())
		assert.ErrorContains(t, log.Append(log.Next(e)), cause)
	}
}
