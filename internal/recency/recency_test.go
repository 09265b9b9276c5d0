package recency

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

const now = 1_900_000_000_000_000

func TestRanksFollowTheOrderOfCallsWithinOneMicrosecond(t *testing.T) {
	var r Ranker
	a, b := r.GetRank(0, now, now), r.GetRank(0, now, now)
	assert.Less(t, a, b)
	assert.Equal(t, b, r.GetRank(b, now+5, now+5), "the first dialog of the list need not move")
	assert.Greater(t, r.GetRank(a, now, now), b)
}

func TestMovesAreBoundedUnderLoad(t *testing.T) {
	var r Ranker
	ranks, moveCount := make([]int64, 1000), 0
	for step := range int64(100_000) { // 10 s
		at, rank := now+100*step, &ranks[step%1000]
		if next := r.GetRank(*rank, at, at); next != *rank {
			*rank, moveCount = next, moveCount+1
		}
		assert.Less(t, at-*rank, int64(maxLag))
	}
	assert.LessOrEqual(t, moveCount, 10*(len(ranks)+exactMoveCount))
}

func TestRankOfAnOldActivityAndAfterAClockJump(t *testing.T) {
	var r Ranker
	assert.EqualValues(t, now-2*maxLag, r.GetRank(0, now-2*maxLag, now))
	ahead := r.GetRank(0, now+60*maxLag, now+60*maxLag)
	assert.EqualValues(t, now, r.GetRank(ahead, now, now))
}
