package peer

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func update(t *testing.T, n *Node, u Update) {
	_, err := n.UpdateTask(t.Context(), u)
	require.NoError(t, err)
}

func waitTask(t *testing.T, n *Node, id string, or ...State) Task {
	task, err := n.WaitTask(testContext(t), "", id, or...)
	require.NoError(t, err)
	return task
}

func TestWholeTask(t *testing.T) {
	worker, requester := pair(t, signed(), signed())
	first := Message{ID: "m1", Parts: newTextMessage("add 2 and some number").Parts}
	task, err := requester.StartTask(t.Context(), first)
	require.NoError(t, err)
	again, err := requester.StartTask(t.Context(), first)
	require.NoError(t, err)
	assert.Equal(t, task.ID, again.ID, "repeating the start makes no second task")
	input := Message{TaskID: task.ID, Parts: newTextMessage("3").Parts}
	_, err = requester.ContinueTask(t.Context(), input)
	require.ErrorIs(t, err, ErrTransition)

	await(t, worker, EventMessage, 1)
	update(t, worker, Update{TaskID: task.ID, State: InputRequired})
	send(t, worker, Message{TaskID: task.ID, Role: RoleAgent, Parts: newTextMessage("which number?").Parts})
	await(t, requester, EventMessage, 1)
	_, err = requester.ContinueTask(t.Context(), input)
	require.NoError(t, err)
	waitTask(t, worker, task.ID, Working)
	sum := Artifact{Parts: []Part{Data([]byte(`{"sum":5}`))}}
	update(t, worker, Update{TaskID: task.ID, State: Completed, Artifact: &sum})

	for _, n := range []*Node{requester, worker} {
		done := waitTask(t, n, task.ID)
		assert.Equal(t, []Artifact{sum}, done.Artifacts)
		assert.Len(t, done.History, 3)
		assert.Equal(t, n == worker, done.Inbound)
		var states []State
		events := await(t, n, EventStatus, 5)
		for _, e := range events {
			states = append(states, e.State)
		}
		assert.Equal(t, []State{Submitted, Working, InputRequired, Working, Completed}, states)
		assert.Less(t, await(t, n, EventArtifact, 1)[0].Seq, events[4].Seq)
	}
}

func TestTransitions(t *testing.T) {
	states := []State{Submitted, Working, InputRequired, Cancelling, Completed, Failed, Canceled}
	legal := []string{ // from each of states, to each of states
		"y y . y . y y",
		". y y y y y y",
		". y y y y y y",
		". . . y y y y",
		". . . . y . .",
		". . . . . y .",
		". . . . . . y",
	}
	n := newNode(t, nil)
	for i, from := range states {
		for j, to := range states {
			id := fmt.Sprint(from, ">", to)
			require.NoError(t, n.RestoreTask(Task{ID: id, Peer: "p", Inbound: true, State: from}))
			_, err := n.UpdateTask(t.Context(), Update{TaskID: id, State: to})
			task, _ := n.Task("", id)
			if legal[i][2*j] == 'y' {
				assert.NoError(t, err, id)
				assert.Equal(t, to, task.State)
			} else {
				assert.ErrorIs(t, err, ErrTransition, id)
				assert.Equal(t, from, task.State)
			}
		}
	}
	_, err := n.UpdateTask(t.Context(), Update{TaskID: "working>working", State: "dreaming"})
	assert.ErrorIs(t, err, ErrInvalid)
	_, err = n.UpdateTask(t.Context(), Update{TaskID: "completed>completed", Artifact: &Artifact{}})
	assert.ErrorIs(t, err, ErrTransition)
}

func TestUpdateWaitsForItsPeer(t *testing.T) {
	worker, requester := newNode(t, nil), newNode(t, nil)
	tcpProxy, link := newTCPProxy(t, listen(t, worker))
	join(t, requester, link)
	task, err := requester.StartTask(t.Context(), newTextMessage("work"))
	require.NoError(t, err)
	await(t, worker, EventMessage, 1)
	tcpProxy.cut(true)
	await(t, worker, EventDisconnected, 1)
	update(t, worker, Update{TaskID: task.ID, State: Failed, Error: "no luck"})
	tcpProxy.cut(false)
	assert.Equal(t, "no luck", waitTask(t, requester, task.ID).Error)
}

func TestLocalTaskCanBeHandedOver(t *testing.T) {
	worker, requester := pair(t, nil, nil)
	task, err := requester.CreateTask(newTextMessage("later"))
	require.NoError(t, err)
	assert.Equal(t, Submitted, task.State)
	_, err = requester.CreateTask(Message{TaskID: task.ID, Parts: newTextMessage("twice").Parts})
	require.ErrorIs(t, err, ErrInvalid)
	send(t, requester, Message{TaskID: task.ID, Parts: newTextMessage("now").Parts})
	await(t, worker, EventMessage, 1)
	update(t, requester, Update{TaskID: task.ID, State: Canceled})
	assert.Equal(t, Canceled, waitTask(t, worker, task.ID).State)
	assert.Len(t, requester.Tasks(), 1)
}

func TestRefusedTaskFails(t *testing.T) {
	worker, requester := pair(t, nil, nil)
	for i := range maxOpenTasks {
		require.NoError(t, worker.RestoreTask(Task{ID: fmt.Sprint(i), Peer: worker.Peers()[0].ID, State: Working}))
	}
	task, err := requester.StartTask(t.Context(), newTextMessage("one too many"))
	require.NoError(t, err)
	assert.Contains(t, waitTask(t, requester, task.ID).Error, "1000 tasks")
	assert.ErrorIs(t, await(t, requester, EventError, 1)[0].Err, ErrLimit)
	assert.Zero(t, worker.Stats().Received)
}

func TestOnlyFinishedTasksAreForgotten(t *testing.T) {
	n, big := newNode(t, nil), newTextMessage(strings.Repeat("x", 1_000_000))
	var ids []string
	for {
		task, err := n.CreateTask(big)
		if err != nil {
			require.ErrorIs(t, err, ErrLimit)
			break
		}
		ids = append(ids, task.ID)
		require.Less(t, len(ids), 40)
	}
	update(t, n, Update{TaskID: ids[3], State: Canceled})
	_, err := n.CreateTask(big)
	require.NoError(t, err)
	for i, id := range ids {
		_, err := n.Task("", id)
		assert.Equal(t, i == 3, err != nil)
	}
}

func TestAbsentPeersAreForgottenEmptyOnesFirst(t *testing.T) {
	n := newNode(t, nil)
	require.NoError(t, n.RestoreTask(Task{ID: "open", Peer: "first", State: Working}))
	for i := range maxPeers + 10 {
		require.NoError(t, n.RestoreTask(Task{ID: fmt.Sprint(i), Peer: fmt.Sprint(i), State: Completed}))
	}
	assert.Len(t, n.Peers(), maxPeers)
	_, err := n.Task("first", "open")
	assert.NoError(t, err)
}

func TestEndedTaskTakesNoMoreInput(t *testing.T) {
	worker, opts := newNode(t, nil), signed()
	link, first := listen(t, worker), Message{ID: "m1", TaskID: "t", Parts: newTextMessage("one").Parts}
	requester := newNode(t, opts)
	join(t, requester, link)
	send(t, requester, first)
	await(t, worker, EventMessage, 1)
	update(t, worker, Update{TaskID: "t", State: Completed})
	waitTask(t, requester, "t")
	second := Message{TaskID: "t", Parts: newTextMessage("two").Parts}
	_, err := requester.Send(t.Context(), second)
	require.ErrorIs(t, err, ErrTransition)
	assert.True(t, send(t, requester, first).Duplicate)
	send(t, worker, Message{TaskID: "t", Role: RoleAgent, Parts: newTextMessage("the worker may still speak").Parts})
	await(t, requester, EventMessage, 1)

	// After a restart the asker does not know that the task has ended, and must not wait for ever.
	for _, m := range []Message{first, second} {
		require.NoError(t, requester.Close())
		requester = newNode(t, opts)
		join(t, requester, link)
		send(t, requester, m)
		assert.Contains(t, waitTask(t, requester, "t").Error, "task t is already completed")
	}
	assert.EqualValues(t, 1, worker.Stats().Received)
}

func TestTaskCannotCompleteWithAGap(t *testing.T) {
	requester := newNode(t, nil)
	worker := dialRawClient(t, listen(t, requester), []byte(`{}`))
	await(t, requester, EventConnected, 1)
	send(t, requester, Message{TaskID: "t", Parts: newTextMessage("write a lot").Parts})
	for range maxTaskBytes/1_000_000 + 1 {
		worker.write(`{"type":"task.updated","task_id":"t","artifact":{"parts":[{"type":"text","content":"` + strings.Repeat("x", 1_000_000) + `"}]}}`)
	}
	worker.write(`{"type":"task.updated","task_id":"t","status":"completed"}`)
	task := waitTask(t, requester, "t")
	assert.Equal(t, Failed, task.State)
	assert.Contains(t, task.Error, "32 MiB")
}
