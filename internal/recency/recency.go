// Package recency decides when a dialog moves in the index by activity, so that most entries do not rewrite that index.
package recency

import "sync"

const (
	// maxLag is by how much a rank may be older than the activity, in microseconds.
	maxLag = 1_000_000
	// exactMoveCount is how many dialogs may move within maxLag only to keep the order exact.
	exactMoveCount = 32
)

// A Ranker gives out the ranks of one process. A rank is about a time in Unix microseconds. The zero value is ready.
type Ranker struct {
	mu          sync.Mutex
	last        int64
	periodStart int64
	moveCount   int
}

func isNear(a, b int64) bool { return max(a-b, b-a) < maxLag }

// GetRank returns the rank of a dialog after an activity. current is its rank so far, or 0.
// The order of ranks is that of the calls, except under load: then it may be wrong by up to a second.
func (r *Ranker) GetRank(current, activity, now int64) int64 {
	if !isNear(activity, now) {
		return max(activity, 1)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !isNear(r.periodStart, now) {
		r.periodStart, r.moveCount = now, 0
	}
	if isNear(current, now) {
		if current == r.last || r.moveCount == exactMoveCount {
			return current
		}
		r.moveCount++
	}
	if r.last++; r.last < now || !isNear(r.last, now) { // the clock may have gone back
		r.last = now
	}
	return r.last
}
