package runs

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestKeyCacheListsOnlyARunThatItKnowsCompletely(t *testing.T) {
	cache := NewKeyCache(1)
	for _, key := range []string{FormatItem(1, "a"), FormatItem(11, "b"), FormatStateItem("c")} {
		cache.Add(key)
	}
	keys, isComplete := cache.List(1)
	assert.True(t, isComplete)
	assert.Equal(t, []string{FormatItem(1, "a")}, keys)
	_, isComplete = cache.List(11)
	assert.False(t, isComplete)

	for i := range maxCachedKeys {
		cache.Add(FormatItem(1, fmt.Sprint(i)))
	}
	_, isComplete = cache.List(1)
	assert.False(t, isComplete)
}
