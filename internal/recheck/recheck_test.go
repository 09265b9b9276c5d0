package recheck

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPassesRepeatWhileThereAreMembers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table Table[int, string]
		var checkCount atomic.Int64
		var runPass func()
		runPass = func() { checkCount.Add(int64(len(table.StartPass(time.Minute, runPass)))) }
		table.Add(1, "a", time.Minute, runPass)
		table.Add(2, "b", time.Minute, runPass)
		synctest.Sleep(2 * time.Minute)
		assert.EqualValues(t, 4, checkCount.Load())

		table.Remove(2)
		table.SchedulePass(time.Second, runPass)
		table.SchedulePass(time.Hour, runPass) // does not postpone it
		synctest.Sleep(time.Second)
		assert.EqualValues(t, 5, checkCount.Load())

		assert.Equal(t, []string{"a"}, table.Close())
		synctest.Sleep(time.Hour)
		assert.EqualValues(t, 5, checkCount.Load())
	})
}
