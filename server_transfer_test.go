package acp

import (
	"runtime"
	"testing"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/progress"
)

func TestIdleFollowerRetainsNoFinishedDraft(t *testing.T) {
	feed, view := &viewFeed{view: new(dialogView)}, new(dialogView)
	data := make([]byte, 1<<10)
	pointer := weak.Make(&data[0])
	for _, drafts := range []progress.Set{{{Data: data}}, nil} {
		feed.publish(new(snapshot[serverRecord]), drafts)
		require.True(t, feed.swapView(&view))
		require.Len(t, view.drafts, len(drafts))
	}
	runtime.GC()
	assert.Nil(t, pointer.Value())
	runtime.KeepAlive(feed)
	runtime.KeepAlive(view)
}
