package wirejson

import (
	"encoding/json/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDialogIsReadBack(t *testing.T) {
	id := ID{6: 0x40, 8: 0x80}
	dialog := Dialog{ADID: id, Tail: Position{2, Digest{1}}, State: State{Revision: 3, Origin: Origin{ADID: id}}}
	text, err := json.Marshal(&dialog)
	require.NoError(t, err)
	assert.Contains(t, string(text), `"revision":3,"origin":{"adid":"00000000-0000-4000-8000-000000000000"`)
	var parsed Dialog
	require.NoError(t, json.Unmarshal(text, &parsed))
	assert.Equal(t, dialog, parsed)
	assert.ErrorContains(t, json.Unmarshal([]byte(`{"adid":"x"}`), &parsed), "not an ADID")
}

func TestStartNeedsDistinctOpenInputsWithinTheLog(t *testing.T) {
	assert.True(t, (&Start{Tail: Position{Seq: 5}, Open: []uint64{1, 5}}).IsValid(2))
	for _, open := range [][]uint64{{0}, {6}, {2, 2}, {3, 2}, {1, 2, 3}} {
		assert.False(t, (&Start{Tail: Position{Seq: 5}, Open: open}).IsValid(2), "%v", open)
	}
}
