package sqlite

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestListChanges(t *testing.T) {
	path := newTempPath(t)
	s, other := open(t, path), open(t, path)
	var cursor uint64
	listChanges := func() (changes acp.Changes) {
		var err error
		for range 100 { // it times out while a background purge has the writer
			if changes, err = s.ListChanges(t.Context(), cursor); err == nil {
				break
			}
		}
		require.NoError(t, err)
		cursor, changes.Cursor = changes.Cursor, 0
		return changes
	}
	assert.False(t, listChanges().IsComplete)
	head := acp.Head{ID: acp.ADID{1}}
	for range 3 {
		commit(t, other, nextWrite(&head, []byte("data")))
		assert.False(t, listChanges().IsComplete, "after a commit of another connection")
		commit(t, s, nextWrite(&head, []byte("data")))
		assert.Equal(t, acp.Changes{IDs: []acp.ADID{head.ID}, IsComplete: true}, listChanges())
		assert.Equal(t, acp.Changes{IDs: []acp.ADID{}, IsComplete: true}, listChanges())
	}
	require.NoError(t, s.writer.use(t.Context(), func(*conn) error {
		s.changes.add(make([]acp.Write, maxListedChanges+1))
		return nil
	}))
	assert.False(t, listChanges().IsComplete, "after more than maxListedChanges writes")
}
