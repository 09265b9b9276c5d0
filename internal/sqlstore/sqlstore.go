// Package sqlstore holds what the SQL stores have in common: reading by pages, and the
// rules for values that both keep in the same way.
package sqlstore

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/acp/acp"
)

// Timeout is how long a store waits for its database before it fails.
const Timeout = 10 * time.Second

// PageRows is the most heads or items that a page holds.
const PageRows = 256

// Paginate yields the values of one page after another. Read returns the page at a position,
// and the next position or nil. What it returns beside an error is yielded before the error.
func Paginate[T, P any](start P, read func(P) (page []T, next *P, err error)) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for at := &start; at != nil; {
			page, next, err := read(*at)
			for _, v := range page {
				if !yield(v, nil) {
					return
				}
			}
			if err != nil {
				yield(*new(T), err)
				return
			}
			at = next
		}
	}
}

// firstReverseRows is the length of the first page of a long reverse range, whose reader mostly stops after a few records.
const firstReverseRows = 64

// PaginateRecords yields a range of records by pages. Read returns the first of those in a range, and whether there may be more.
func PaginateRecords(r acp.Range, read func(acp.Range) ([]acp.Record, bool, error)) iter.Seq2[acp.Record, error] {
	end := r.To
	return Paginate(r, func(r acp.Range) ([]acp.Record, *acp.Range, error) {
		if r.From > r.To {
			return nil, nil, nil
		}
		window := r
		if r.Reverse && r.To == end && r.To-r.From > 2*firstReverseRows {
			window.From = r.To - firstReverseRows + 1
		}
		page, more, err := read(window)
		if (!more || len(page) == 0) && window != r {
			r.To = window.From - 1
			return page, &r, err
		} else if !more || len(page) == 0 {
			return page, nil, err
		}
		switch last := page[len(page)-1].Seq; {
		case r.Reverse && last > r.From:
			r.To = last - 1
		case !r.Reverse && last < r.To:
			r.From = last + 1
		default:
			return page, nil, err
		}
		return page, &r, err
	})
}

// PaginateItems yields the items with a prefix by pages. Read returns the first of
// those with from <= key < below, and whether there may be more.
func PaginateItems(prefix string, read func(from, below []byte) ([]acp.Item, bool, error)) iter.Seq2[acp.Item, error] {
	return Paginate(prefix, func(from string) ([]acp.Item, *string, error) {
		page, more, err := read([]byte(from), []byte(prefix+"\x80")) // keys are ASCII
		if !more || len(page) == 0 {
			return page, nil, err
		}
		return page, new(page[len(page)-1].Key + "\x00"), err
	})
}

// PaginateHeads yields the heads that match a filter by pages. ByID returns those of up to [PageRows] dialogs.
// Scan serves the other filters: it returns up to PageRows heads that come after one, whose Due is
// set only once a head has been read.
func PaginateHeads(f acp.Filter, byID func([]acp.ADID) ([]acp.Head, error), scan func(after acp.Head) ([]acp.Head, error)) iter.Seq2[acp.Head, error] {
	if f.IDs != nil {
		return Paginate(f.IDs, func(ids []acp.ADID) ([]acp.Head, *[]acp.ADID, error) {
			if len(ids) <= PageRows {
				page, err := byID(ids)
				return page, nil, err
			}
			page, err := byID(slices.Clip(ids[:PageRows]))
			return page, new(ids[PageRows:]), err
		})
	}
	return Paginate(acp.Head{ID: f.After}, func(after acp.Head) ([]acp.Head, *acp.Head, error) {
		page, err := scan(after)
		if len(page) < PageRows {
			return page, nil, err
		}
		return page, &page[len(page)-1], err
	})
}

// EncodeDue returns a due time as it is stored: in Unix milliseconds, or 0 for never.
func EncodeDue(due time.Time) int64 {
	if due.IsZero() {
		return 0
	}
	return max(due.UnixMilli(), 1) // anything earlier is just as overdue
}

// DecodeDue is the inverse of [EncodeDue].
func DecodeDue(millis int64) time.Time {
	if millis == 0 {
		return time.Time{}
	}
	return time.UnixMilli(millis)
}

// IsLazyBatch reports whether a batch needs no sync. A purge always does: its blobs cannot come back.
func IsLazyBatch(writes []acp.Write) bool {
	for i := range writes {
		if !writes[i].Lazy || writes[i].Purge {
			return false
		}
	}
	return true
}

// NewFormatError is the error for a store that a later release has written.
func NewFormatError(found, known int64) error {
	return fmt.Errorf("the store has format %d, and this program knows only format %d: upgrade the program", found, known)
}
