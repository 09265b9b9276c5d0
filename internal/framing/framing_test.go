package framing

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newBuffer(text string) (b Buffer) {
	b.Reset(iotest.OneByteReader(strings.NewReader(text)))
	return b
}

func TestCutLineAcceptsBothEndings(t *testing.T) {
	for text, expectedSize := range map[string]int{"ab\r\nc": 4, "ab\nc": 3} {
		line, size := CutLine([]byte(text))
		assert.Equal(t, "ab", string(line))
		assert.Equal(t, expectedSize, size)
	}
	line, size := CutLine([]byte("ab\r"))
	assert.Empty(t, line)
	assert.Zero(t, size)
}

func TestHeadAndBodyArriveInPieces(t *testing.T) {
	const head = "A\r\nB: c\r\n\r\n"
	b := newBuffer("\r\n\n" + head + "body" + "skipped" + "rest")
	require.NoError(t, b.BufferHead())
	assert.Equal(t, head, string(b.GetUnread()))
	b.Consume(len(head))
	body, err := b.ReadBody(4)
	require.NoError(t, err)
	assert.Equal(t, "body", string(body))
	assert.False(t, b.InMessage())
	require.NoError(t, b.Skip(7))
	_, err = b.ReadBody(5)
	assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
}

func TestEndlessLineIsNotBufferedPastItsLimit(t *testing.T) {
	b := newBuffer(strings.Repeat("x", 1000))
	line, err := b.ReadLine(80)
	require.NoError(t, err)
	assert.Empty(t, line)
	assert.Len(t, b.GetUnread(), 80)
}
