package admin_test

import (
	"net/http"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/store/postgres"
)

// waitForTurns returns the turns in a state once there are any, since a lease may lapse for a moment under load.
func (f *fixture) waitForTurns(state string) []acp.TurnInfo {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		if turns := f.getJSON[acp.TurnPage]("/turns/" + state).Turns; len(turns) > 0 || time.Now().After(deadline) {
			return turns
		}
	}
}

func TestAnyReplicaOnPostgresShowsAndRepairsTurns(t *testing.T) {
	databaseURL := pgtest.URL(t)
	startReplica := func() *fixture {
		store, err := postgres.Open(t.Context(), databaseURL)
		require.NoError(t, err)
		t.Cleanup(func() { store.Close() })
		return newFixture(t, store)
	}
	first := startReplica()
	dialog := first.createDialog("alice", "fail", "wait", "stream", "hello")
	var conversation chat.Conversation
	var second *fixture
	for event, err := range dialog.EventsAfter(t.Context(), acp.Position{}) {
		require.NoError(t, err)
		conversation.Apply(event)
		if e, ok := event.(acp.Entry); ok && e.Operator() != "" && e.Target != 0 {
			break
		} else if _, ok := event.(acp.Progress); !ok || second != nil {
			continue
		}
		second = startReplica()
		var turns []acp.TurnInfo
		for _, state := range []string{"failed", "waiting", "queued", "running"} {
			turns = second.waitForTurns(state)
			require.Len(t, turns, 1, state)
		}
		assert.Equal(t, http.StatusSeeOther, second.sendAsOperator(formatPath(dialog)+"/take-over", url.Values{}).Code)
		assert.Len(t, second.getJSON[acp.TurnPage]("/turns/taken-over").Turns, 2)
		_, err = second.server.DialogForOperator("ann", dialog.ID()).Reply(t.Context(), turns[0].Input, acp.Text("In person."))
		require.NoError(t, err)
	}
	messages, err := acp.JSON(conversation.Messages())
	require.NoError(t, err)
	assert.Contains(t, string(messages.Body), `"In person."`)
	assert.NotContains(t, string(messages.Body), "first <img", "the agent's unfinished reply is discarded")
}
