package integration

import (
	"context"
	"errors"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
)

var errTransient = errors.New("connection to db.internal reset")

// A failureCount is the number of calls that have yet to fail.
type failureCount struct{ atomic.Int64 }

// consume reports whether this call fails.
func (c *failureCount) consume() bool {
	for {
		if remaining := c.Load(); remaining == 0 || c.CompareAndSwap(remaining, remaining-1) {
			return remaining > 0
		}
	}
}

// An unreliableStore is a memory store whose calls can be delayed, or fail a number of times.
type unreliableStore struct {
	acp.Store
	acp.BlobStore
	commitFailures, loadFailures failureCount
	// recordFailures counts the calls of Records that fail after their first record.
	recordFailures failureCount
	commitDelay    atomic.Int64 // a time.Duration
}

func newUnreliableStore() *unreliableStore {
	store := acp.NewMemoryStore()
	return &unreliableStore{Store: store, BlobStore: store.(acp.BlobStore)}
}

func (s *unreliableStore) Commit(ctx context.Context, writes []acp.Write) []error {
	time.Sleep(time.Duration(s.commitDelay.Load()))
	if s.commitFailures.consume() {
		return slices.Repeat([]error{errTransient}, len(writes))
	}
	return s.Store.Commit(ctx, writes)
}

func (s *unreliableStore) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	if s.loadFailures.consume() {
		return acp.Head{}, errTransient
	}
	return s.Store.Load(ctx, id)
}

func (s *unreliableStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return func(yield func(acp.Record, error) bool) {
		for record, err := range s.Store.Records(ctx, id, r) {
			if !yield(record, err) {
				return
			}
			if s.recordFailures.consume() {
				yield(acp.Record{}, errTransient)
				return
			}
		}
	}
}
