package mailbox

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestKeyedQueuesAskForOneGoroutinePerKey(t *testing.T) {
	var q KeyedQueues[string, int]
	assert.True(t, q.Put("a", 1))
	assert.True(t, q.Put("b", 2))
	assert.Equal(t, []int{1}, q.Take("a"))
	assert.False(t, q.Put("a", 3))
	assert.Equal(t, []int{3}, q.Take("a"))
	assert.Nil(t, q.Take("a"))
	assert.True(t, q.Put("a", 4))
}
