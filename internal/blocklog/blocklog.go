// Package blocklog keeps numbered records in memory, packed into blocks so that the collector sees few objects.
package blocklog

import (
	"iter"
	"slices"
	"sort"
)

const maxBlockSize = 64 << 10

// A Log holds records in order of number. A copy is a snapshot, as nothing is overwritten.
type Log struct {
	full []block
	open block // takes the next records
}

// A block holds consecutive records.
type block struct {
	first  uint64
	data   []byte
	bounds []int // where each record starts in data, and where the last one ends
}

// getEnd returns the number after the block's last.
func (b *block) getEnd() uint64 { return b.first + uint64(max(len(b.bounds)-1, 0)) }

// slice returns the part of b with the numbers from first to last, which may be empty.
func (b block) slice(first, last uint64) block {
	first, end := max(first, b.first), min(last+1, b.getEnd())
	if first >= end {
		return block{}
	}
	return block{first, b.data, b.bounds[first-b.first : end-b.first+1]}
}

// Append copies a record whose number is above all others.
func (l *Log) Append(number uint64, data []byte) {
	b := &l.open
	if b.bounds == nil || number != b.getEnd() || len(data) > cap(b.data)-len(b.data) {
		if b.bounds != nil {
			l.full = append(l.full, *b)
		}
		*b = block{number, make([]byte, 0, max(len(data), min(2*cap(b.data), maxBlockSize))), make([]int, 1, len(b.bounds)+1)}
	}
	b.data = append(b.data, data...)
	b.bounds = append(b.bounds, len(b.data))
}

func (l *Log) listBlocks(first, last uint64, reverse bool) iter.Seq[block] {
	from := sort.Search(len(l.full), func(i int) bool { return l.full[i].getEnd() > first })
	to := max(from, sort.Search(len(l.full), func(i int) bool { return l.full[i].first > last }))
	return func(yield func(block) bool) {
		for i := range listIndexes(to-from+1, reverse) {
			b := l.open
			if from+i < to {
				b = l.full[from+i]
			}
			if b = b.slice(first, last); b.bounds != nil && !yield(b) {
				return
			}
		}
	}
}

// Retain drops all records but those from first to last.
func (l *Log) Retain(first, last uint64) {
	*l = Log{full: slices.Collect(l.listBlocks(first, last, false))}
}

// ListRecords yields the records from first to last.
func (l *Log) ListRecords(first, last uint64, reverse bool) iter.Seq2[uint64, []byte] {
	return func(yield func(uint64, []byte) bool) {
		for b := range l.listBlocks(first, last, reverse) {
			for i := range listIndexes(len(b.bounds)-1, reverse) {
				if !yield(b.first+uint64(i), slices.Clip(b.data[b.bounds[i]:b.bounds[i+1]])) {
					return
				}
			}
		}
	}
}

// listIndexes yields 0 to n-1, or the reverse.
func listIndexes(n int, reverse bool) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range n {
			if reverse {
				i = n - 1 - i
			}
			if !yield(i) {
				return
			}
		}
	}
}
