package progress

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/datagram"
)

const maxLength = 16

func addFragment(s *Set, cursor string, offset uint64, text string) *Draft {
	return s.AddFragment(datagram.Datagram{Name: cursor, Number: offset, Input: 1, ContentType: "text/plain", Data: []byte(text)}, maxLength)
}

func TestDraftKeepsTheUnbrokenPrefix(t *testing.T) {
	var s Set
	d := addFragment(&s, "a", 0, "abc")
	addFragment(&s, "a", 5, "f\xc3")
	assert.Equal(t, "abc", string(d.Data))
	assert.True(t, d.HasGap())

	addFragment(&s, "a", 2, "cdef\xc3")
	assert.False(t, d.HasGap())
	assert.Equal(t, "abcdef", string(d.GetDisplayable()))
	addFragment(&s, "a", 7, "\xa9")
	assert.Equal(t, "abcdefé", string(d.GetDisplayable()))

	s.Finish("abort", 1)
	assert.Empty(t, s)
}

func TestFragmentsPastALimitAreDropped(t *testing.T) {
	var s Set
	assert.Nil(t, addFragment(&s, "a", maxLength, "x"))
	for i := range maxDrafts {
		require.NotNil(t, addFragment(&s, fmt.Sprint(IntermediatePrefix, i), 0, "x"))
	}
	assert.Nil(t, addFragment(&s, "a", 0, "x"))
}

func TestEarlierReplyIsShownWhileARetryRepeatsIt(t *testing.T) {
	var s Set
	addFragment(&s, "first", 0, "Two rooms")
	addFragment(&s, "second", 0, "Two")
	addFragment(&s, IntermediatePrefix+"note", 0, "searching")
	assert.Nil(t, s.Find("first"))
	assert.Equal(t, "Two rooms", string(s.FindShown(1).GetShown()))
	addFragment(&s, "second", 3, " beds")
	assert.Equal(t, "Two beds", string(s.FindShown(1).GetShown()))
}

func TestSplitEndsWithTheLengthAfterMaxCount(t *testing.T) {
	var fragments []string
	(&Draft{Data: []byte("abcdefgh")}).Split([16]byte{}, 1, 2, 2, func(f datagram.Datagram) {
		fragments = append(fragments, fmt.Sprintf("%d:%s", f.Number, f.Data))
	})
	assert.Equal(t, []string{"1:bc", "3:de", "8:"}, fragments)
}

func TestSendSchedule(t *testing.T) {
	d, now := Draft{Data: []byte("ab")}, time.Unix(1000, 0)
	assert.Equal(t, 0, d.MarkSent(now))
	assert.Equal(t, now.Add(PauseTimeout), d.GetSendTime())
	d.Data = append(d.Data, 'c')
	assert.Equal(t, now.Add(packInterval), d.GetSendTime())
	assert.Equal(t, 2, d.MarkSent(now))
	assert.Equal(t, 3, d.MarkSent(now))
	assert.Equal(t, now.Add(reminderInterval), d.GetSendTime())
}
