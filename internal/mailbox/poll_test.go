package mailbox

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// A polledStore has the versions that a Poller compares counters with.
type polledStore struct {
	mu       sync.Mutex
	versions map[string]uint64
	changes  []string
	isLossy  bool // the next list of changes is incomplete
	err      error
	compared []string
}

// startPoller polls once a second, two actors at a time. A stale counter is incremented.
func startPoller(t *testing.T, r *registry, versions map[string]uint64) *polledStore {
	s := &polledStore{versions: versions}
	go Poller[string, *counter]{
		Interval: time.Second, PageSize: 2, Invalidate: (*counter).increment,
		ListChanges: func() ([]string, bool) {
			s.mu.Lock()
			defer s.mu.Unlock()
			keys, isComplete := s.changes, !s.isLossy
			s.changes, s.isLossy = nil, false
			return keys, isComplete
		},
		RemoveCurrent: func(versions map[string]uint64) error {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.compared = slices.AppendSeq(s.compared, maps.Keys(versions))
			if s.err == nil {
				maps.DeleteFunc(versions, func(key string, version uint64) bool { return s.versions[key] == version })
			}
			return s.err
		},
	}.Run(t.Context(), r)
	return s
}

// runPolls changes the store, waits for pollCount polls, and returns the keys that they compared.
func (s *polledStore) runPolls(pollCount int, change func()) []string {
	s.mu.Lock()
	s.compared = nil
	change()
	s.mu.Unlock()
	time.Sleep(time.Duration(pollCount) * time.Second)
	synctest.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.compared
}

func assertCount(t *testing.T, r *registry, key string, expected int) {
	t.Helper()
	count, err := r.Call(t.Context(), key, (*counter).getCount)
	assert.NoError(t, err)
	assert.Equal(t, expected, count)
}

func TestPollerComparesOnlyWhatMayHaveChanged(t *testing.T) {
	runWithRegistry(t, func(t *testing.T, r *registry) {
		keys := []string{"a", "b", "c"}
		for _, key := range keys {
			r.Post(key, (*counter).increment)
		}
		s := startPoller(t, r, map[string]uint64{"a": 1, "b": 1, "c": 1})
		assert.ElementsMatch(t, keys, s.runPolls(10, func() {}))
		assert.Empty(t, s.runPolls(10, func() {}))

		assert.Equal(t, []string{"b", "b"}, s.runPolls(10, func() { s.versions["b"], s.changes = 2, []string{"b", "absent"} }))
		assertCount(t, r, "b", 2)

		assert.Len(t, s.runPolls(1, func() { s.isLossy = true }), 2)
		s.runPolls(10, func() { s.versions = map[string]uint64{"a": 2, "b": 3, "c": 2}; s.isLossy = true }) // during that scan
		assertCount(t, r, "b", 3)
		assertCount(t, r, "a", 2)
		assertCount(t, r, "c", 2)
	})
}

func TestPollerRepeatsAFailedComparison(t *testing.T) {
	runWithRegistry(t, func(t *testing.T, r *registry) {
		r.Post("a", (*counter).increment)
		s := startPoller(t, r, map[string]uint64{"a": 1})
		s.runPolls(3, func() {})
		s.runPolls(3, func() { s.versions["a"], s.changes, s.err = 2, []string{"a"}, errors.New("store is unavailable") })
		assertCount(t, r, "a", 1)
		s.runPolls(1, func() { s.err = nil })
		assertCount(t, r, "a", 2)
	})
}

func TestPollerFindsAChangeThatWasListedDuringALoad(t *testing.T) {
	runWithRegistry(t, func(t *testing.T, r *registry) {
		loaded := make(chan struct{})
		r.Post("a", func(c *counter) { <-loaded; c.increment() })
		s := startPoller(t, r, map[string]uint64{})
		s.runPolls(3, func() { s.versions["a"], s.changes = 2, []string{"a"} })
		s.runPolls(3, func() { close(loaded) })
		assertCount(t, r, "a", 2)
	})
}
