package mailbox

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRunIfIdleExcludesOtherJobs(t *testing.T) {
	runWithRegistry(t, func(t *testing.T, r *registry) {
		assert.False(t, r.RunIfIdle("a", (*counter).increment), "the actor is not in memory")
		r.Post("a", func(c *counter) {
			c.increment()
			assert.False(t, r.RunIfIdle("a", (*counter).increment), "a job is running")
		})
		synctest.Wait()
		assert.True(t, r.RunIfIdle("a", func(c *counter) {
			r.Post("a", (*counter).increment)
			synctest.Wait()
			assert.Equal(t, 1, c.count)
		}))
		count, err := r.Call(t.Context(), "a", (*counter).getCount)
		require.NoError(t, err)
		assert.Equal(t, 2, count)
	})
}
