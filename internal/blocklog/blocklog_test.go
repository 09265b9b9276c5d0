package blocklog

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// newRecord returns data of a size that fills a block with a few records. Some are empty.
func newRecord(number uint64) []byte {
	return bytes.Repeat([]byte{byte(number)}, int(number%4)*maxBlockSize/8)
}

func newLog(numbers ...uint64) (l Log) {
	for _, number := range numbers {
		l.Append(number, newRecord(number))
	}
	return l
}

func listNumbers(t *testing.T, l Log, first, last uint64, reverse bool) []uint64 {
	numbers := []uint64{}
	for number, data := range l.ListRecords(first, last, reverse) {
		require.True(t, bytes.Equal(newRecord(number), data), "record %d", number)
		numbers = append(numbers, number)
	}
	return numbers
}

func TestEveryRangeIsListedAndRetained(t *testing.T) {
	numbers := []uint64{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 15, 16, 17}
	l := newLog(numbers...)
	for first := range uint64(19) {
		for last := range uint64(19) {
			expected := slices.DeleteFunc(slices.Clone(numbers), func(n uint64) bool { return n < first || n > last })
			retained := l
			retained.Retain(first, last)
			require.Equal(t, expected, listNumbers(t, retained, 0, 99, false))
			require.Equal(t, expected, listNumbers(t, l, first, last, false))
			slices.Reverse(expected)
			require.Equal(t, expected, listNumbers(t, l, first, last, true))
		}
	}
}

func TestCopyIsASnapshot(t *testing.T) {
	l := newLog(1, 2, 3, 4, 5)
	snapshot := l
	l.Append(6, []byte("later"))
	l.Retain(1, 4)
	l.Append(5, []byte("replacement"))
	assert.Equal(t, []uint64{1, 2, 3, 4, 5}, listNumbers(t, snapshot, 0, 99, false))
}
