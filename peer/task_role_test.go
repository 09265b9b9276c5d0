package peer

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWorkerRefusesAResultFromTheRequester(t *testing.T) {
	worker := newNode(t, nil)
	requester := dialRawClient(t, listen(t, worker), []byte(`{}`))
	requester.write(`{"type":"acp.message","task_id":"t","parts":[{"type":"text","content":"work"}]}`)
	for _, members := range []string{
		`"status":"completed","artifact":"forged"`, `"status":"completed"`, `"artifact":"forged"`,
		`"status":"input_required"`, `"status":"canceled","artifact":"forged"`,
	} {
		requester.write(`{"type":"task.updated","task_id":"t",` + members + `}`)
	}
	requester.write(`{"type":"task.updated","task_id":"t","status":"canceled"}`)
	await(t, worker, EventMessage, 1)
	task := waitTask(t, worker, "t")
	require.Equal(t, Canceled, task.State)
	assert.Empty(t, task.Artifacts)
	for _, e := range await(t, worker, EventError, 5) {
		assert.ErrorIs(t, e.Err, ErrTransition)
	}
}

func TestRequesterCannotReportAResult(t *testing.T) {
	worker, requester := pair(t, nil, nil)
	send(t, requester, Message{TaskID: "t", Parts: newTextMessage("work").Parts})
	for _, u := range []Update{{State: Completed}, {State: InputRequired}, {Artifact: &Artifact{Parts: newTextMessage("forged").Parts}}} {
		u.TaskID = "t"
		_, err := requester.UpdateTask(t.Context(), u)
		require.ErrorContains(t, err, "only the worker of task t")
	}
	update(t, requester, Update{TaskID: "t", State: Failed, Error: "deleted"})
	await(t, worker, EventMessage, 1)
	assert.Equal(t, "deleted", waitTask(t, worker, "t").Error)
}
