package datagram

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/syntax"
)

const (
	fragmentText = "ACP/1.0 progress 3f2b8c1e-5a47-4d09-9b6e-7c1d2e3f4a6d c1 12 3 text/plain; charset=utf-8\ntwo\nlines"
	frameText    = "ACP/1.0 media 3f2b8c1e-5a47-4d09-9b6e-7c1d2e3f4a6d mic 7\ndata"
)

func TestFragmentRoundTrips(t *testing.T) {
	d, ok := Parse([]byte(fragmentText))
	require.True(t, ok)
	assert.Equal(t, Datagram{ID: d.ID, Name: "c1", Number: 12, Input: 3, ContentType: "text/plain; charset=utf-8", Data: []byte("two\nlines")}, d)
	assert.Equal(t, fragmentText, string(d.Encode()))
	assert.False(t, d.IsLate())
}

func TestMaxHeaderSizeIsThatOfTheLargestNumbers(t *testing.T) {
	d := Datagram{Name: "c1", Number: syntax.MaxNumber, Input: syntax.MaxNumber, ContentType: "text/plain"}
	assert.Len(t, d.Encode(), d.GetMaxHeaderSize())
}

func TestFrameRoundTripsAndExpires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, ok := Parse([]byte(frameText))
		require.True(t, ok)
		assert.Equal(t, frameText, string(d.Encode()))
		time.Sleep(frameLifetime)
		assert.False(t, d.IsLate())
		time.Sleep(time.Nanosecond)
		assert.True(t, d.IsLate())
	})
}

func TestMalformedDatagramsAreRefused(t *testing.T) {
	for old, replacement := range map[string]string{"1.0": "2.0", "progress": "media", "3f2b": "3F2B", " c1 ": "  ", " 12 ": " -1 ", " 3 ": " x ", "plain": "\x00", "\n": ""} {
		_, ok := Parse([]byte(strings.ReplaceAll(fragmentText, old, replacement)))
		assert.False(t, ok, "%q replaced by %q", old, replacement)
	}
}

func TestHubDropsTheOldestFrames(t *testing.T) {
	var h Hub
	frames, unsubscribe := h.Subscribe([16]byte{1})
	h.Publish([16]byte{2}, Datagram{})
	assert.Empty(t, frames)
	for n := range uint64(MaxQueuedFrames + 2) {
		h.Publish([16]byte{1}, Datagram{Number: n})
	}
	assert.Len(t, frames, MaxQueuedFrames)
	assert.EqualValues(t, 2, (<-frames).Number)
	unsubscribe()
	assert.Empty(t, h.subscribers)
}
