package memstore

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestUpdateComparesVersionsAndTracksUsage(t *testing.T) {
	s, id := New[[16]byte, string](), [16]byte{1}
	head := Head[[16]byte, string]{ID: id, Version: 1, Owner: "ann", Size: 5, Due: time.Unix(10, 0), State: []byte("a")}
	setItem := func(c *Contents) { c.SetItem("k", []byte("v")) }
	require.True(t, s.Update(0, &head, false, setItem))
	assert.False(t, s.Update(0, &head, true, setItem))
	assert.Equal(t, head, s.GetHead(id))
	assert.Equal(t, []Item{{"k", []byte("v")}}, s.ListItems(id, "k"))
	assert.Empty(t, s.ListDue(time.Unix(9, 0)))
	assert.Len(t, s.ListDue(time.Unix(10, 0)), 1)
	assert.Empty(t, s.ListByOwner("ann", id))
	_, size, _ := s.Usage(t.Context(), "ann")
	assert.EqualValues(t, 5, size)

	require.True(t, s.Update(1, &Head[[16]byte, string]{ID: id}, true, func(*Contents) {}))
	assert.Empty(t, s.ListByID([][16]byte{id}))
	assert.Empty(t, s.usage)
}
