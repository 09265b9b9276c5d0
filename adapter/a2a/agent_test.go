package acpa2a_test

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"iter"
	"strings"
	"testing"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	acpa2a "github.com/acp/acp/adapter/a2a"
	"github.com/acp/acp/chat"
)

func startExecutor(t *testing.T, executor a2asrv.AgentExecutor) *acp.Dialog {
	return acptest.Start(t, acpa2a.NewAgent(executor), nil).Dialog()
}

func askAgent(t *testing.T, d *acp.Dialog, content acp.Content) acp.Entry {
	t.Helper()
	reply, err := d.Ask(t.Context(), content)
	require.NoError(t, err)
	return reply
}

// listRunParts returns the parts of the first run, as a user interface gets them.
func listRunParts(t *testing.T, d *acp.Dialog) (parts chat.Parts) {
	var conversation chat.Conversation
	for e, err := range d.History(t.Context(), acp.Range{}) {
		require.NoError(t, err)
		conversation.Apply(e)
	}
	for _, part := range conversation.Messages()[1].Parts {
		parts = append(parts, part.Part)
	}
	return parts
}

func TestExecutorWaitsSurviveRestarts(t *testing.T) {
	opts := &acp.ServerOptions{Store: acp.NewMemoryStore()}
	content, id := acp.Text("Lisbon"), acp.ADID{}
	for _, round := range []struct{ question, answer string }{{"Nights?", "2"}, {"Sign in.", "done"}, {}} {
		started := acptest.Start(t, acpa2a.NewAgent(newHotel(func(context.Context) {})), opts)
		var d *acp.Dialog
		if id.IsZero() {
			d = started.Dialog()
		} else {
			d = must(started.Client.Resume(t.Context(), acptest.Address, id))
		}
		reply := askAgent(t, d, content)
		if round.question == "" {
			assert.Equal(t, "Lisbon, nights: 2", string(reply.Body))
			assert.Equal(t, "Offer. Nights?Sign in.Booked.Lisbon, nights: 2", listRunParts(t, d).Text())
			return
		}
		require.Len(t, reply.Waits(), 1)
		assert.Equal(t, round.question, string(reply.Waits()[0].Question.Body))
		content, id = acp.Text(round.answer).Settling(reply.Waits()[0]), d.ID()
		require.NoError(t, started.Server.Close())
	}
}

func TestExecutorReceivesAndReturnsEveryPartType(t *testing.T) {
	d := startExecutor(t, newExecutor(func(_ context.Context, execCtx *a2asrv.ExecutorContext, emit func(a2a.Event)) {
		assert.Equal(t, string(acptest.Principal), execCtx.User.Name)
		emit(newStatus(execCtx, a2a.TaskStateWorking, "Copying"))
		event := a2a.NewArtifactEvent(execCtx, execCtx.Message.Parts...)
		event.Artifact.Name, event.Artifact.Metadata = "copy", map[string]any{"version": 2}
		emit(event)
		emit(a2a.NewStatusUpdateEvent(execCtx, a2a.TaskStateCompleted, nil))
	}))
	asset := must(d.Attach(t.Context(), strings.NewReader("PDF"), acp.Asset{ContentType: "application/pdf", Name: "a.pdf"}))
	data, image := chat.Data{Value: jsontext.Value(`{"n":1}`)}, chat.File{ContentType: "image/png", Name: "a.png", Data: []byte{0, 255}}
	link := chat.File{ContentType: "text/html", URL: "https://example.org/page"}
	call := chat.ToolCall{ID: "c", Name: "find", Input: jsontext.Value("{}")}
	askAgent(t, d, chat.Join(chat.Text{Text: "text"}, data, image, link, call).With(asset))
	assert.Equal(t, chat.Parts{
		chat.Reasoning{Text: "Copying\n"}, data, image, link,
		chat.Data{Value: jsontext.Value(`{"id":"c","input":{},"name":"find","type":"tool-call"}`)},
		chat.File{ContentType: "application/pdf", Name: "a.pdf", Data: []byte("PDF")},
		chat.Data{Name: "a2a.metadata", Value: jsontext.Value(`{"metadata":{"version":2},"name":"copy"}`)},
		chat.Text{Text: "text"},
	}, listRunParts(t, d))
}

func TestExecutorArtifactsAreReplacedAndExceedTheStreamLimit(t *testing.T) {
	d := startExecutor(t, newExecutor(func(_ context.Context, execCtx *a2asrv.ExecutorContext, emit func(a2a.Event)) {
		for i := range 10 {
			draft := a2a.NewArtifactEvent(execCtx, a2a.NewTextPart("draft"))
			emit(draft)
			replacement := a2a.NewArtifactUpdateEvent(execCtx, draft.Artifact.ID, a2a.NewTextPart(fmt.Sprint(i)))
			replacement.Append = false
			emit(replacement)
		}
		emit(a2a.NewStatusUpdateEvent(execCtx, a2a.TaskStateCompleted, nil))
	}))
	askAgent(t, d, acp.Text("count"))
	assert.ElementsMatch(t, []byte("0123456789"), []byte(listRunParts(t, d).Text()))
}

// A foreignEvent is an a2a.Event of a type that A2A does not have.
type foreignEvent struct{ *a2a.Message }

func TestExecutorFailuresNameTheirCause(t *testing.T) {
	type newEvent = func(*a2asrv.ExecutorContext) a2a.Event
	for expected, create := range map[string]newEvent{
		"acpa2a_test.foreignEvent is refused": func(*a2asrv.ExecutorContext) a2a.Event { return foreignEvent{} },
		"*a2a.Task is refused: it is nil":     func(*a2asrv.ExecutorContext) a2a.Event { return (*a2a.Task)(nil) },
		"unsupported type <nil>":              func(c *a2asrv.ExecutorContext) a2a.Event { return a2a.NewArtifactEvent(c, &a2a.Part{}) },
		"the type chan int": func(c *a2asrv.ExecutorContext) a2a.Event {
			return a2a.NewArtifactEvent(c, a2a.NewDataPart(make(chan int)))
		},
		"no artifact found": func(c *a2asrv.ExecutorContext) a2a.Event {
			return a2a.NewArtifactUpdateEvent(c, "x", a2a.NewTextPart("x"))
		},
		"the task has failed: No rooms.":  func(c *a2asrv.ExecutorContext) a2a.Event { return newStatus(c, a2a.TaskStateFailed, "No rooms.") },
		"in the state TASK_STATE_WORKING": func(c *a2asrv.ExecutorContext) a2a.Event { return newStatus(c, a2a.TaskStateWorking, "Busy") },
	} {
		d := startExecutor(t, newExecutor(func(_ context.Context, execCtx *a2asrv.ExecutorContext, emit func(a2a.Event)) { emit(create(execCtx)) }))
		_, err := d.Ask(t.Context(), acp.Text("go"))
		assert.ErrorContains(t, err, expected)
	}
}

func TestExecutorErrorIsPrivateAndCanBeRetried(t *testing.T) {
	var messageIDs []string
	d := startExecutor(t, a2asrv.AgentExecutorFunc(func(_ context.Context, execCtx *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
		return func(yield func(a2a.Event, error) bool) {
			if messageIDs = append(messageIDs, execCtx.Message.ID); len(messageIDs) == 1 {
				yield(nil, errors.New("secret"))
			} else {
				yield(a2a.NewMessage(a2a.MessageRoleAgent, a2a.NewTextPart("Hello")), nil)
			}
		}
	}))
	abort, err := d.Ask(t.Context(), acp.Text("go"))
	require.Error(t, err)
	assert.NotContains(t, err.Error(), "secret")
	assert.Equal(t, "Hello", string(askAgent(t, d, acp.RetryRun(abort)).Body))
	assert.Equal(t, messageIDs[0], messageIDs[1])
}

// A blockingExecutor ignores its context: only Cancel ends an execution.
type blockingExecutor struct {
	cancelled chan *a2a.Task
	cleanedUp chan error
}

func (e blockingExecutor) Execute(ctx context.Context, execCtx *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
	return newExecutor(func(_ context.Context, _ *a2asrv.ExecutorContext, emit func(a2a.Event)) {
		emit(a2a.NewArtifactEvent(execCtx, a2a.NewTextPart("partial")))
		task := <-e.cancelled
		emit(a2a.NewArtifactEvent(task, a2a.NewTextPart("late")))
	})(ctx, execCtx)
}

func (e blockingExecutor) Cancel(ctx context.Context, execCtx *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
	e.cancelled <- execCtx.StoredTask
	return a2asrv.AgentExecutorFunc(nil).Cancel(ctx, execCtx)
}

func (e blockingExecutor) Cleanup(_ context.Context, execCtx *a2asrv.ExecutorContext, _ a2a.SendMessageResult, err error) {
	if execCtx.Message != nil {
		e.cleanedUp <- err
	}
}

func TestCancelReachesARunningExecutor(t *testing.T) {
	executor := blockingExecutor{make(chan *a2a.Task), make(chan error, 1)}
	_, addresses := startServer(t, acpa2a.NewAgent(executor), nil, acp.ServerOptions{})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		client := addresses.connect(t, protocol, "ada")
		stream := client.streamText("go", a2a.TaskInfo{})
		stream.readUntilText("partial")
		task := must(client.CancelTask(client.ctx, &a2a.CancelTaskRequest{ID: stream.task.ID}))
		assert.Equal(t, a2a.TaskStateCanceled, task.Status.State)
		assert.Equal(t, a2a.TaskStateCanceled, stream.readToEnd().Status.State)
		assert.ErrorIs(t, receive(t, executor.cleanedUp), acp.ErrCancelled)
		assert.Equal(t, "partial", getArtifactText(stream.task))
	})
}

// A waitingExecutor asks a question, and reports the task that it is told to cancel.
type waitingExecutor struct {
	a2asrv.AgentExecutorFunc
	cancelled chan *a2a.Task
}

func (e waitingExecutor) Cancel(ctx context.Context, execCtx *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
	e.cancelled <- execCtx.StoredTask
	return e.AgentExecutorFunc.Cancel(ctx, execCtx)
}

func TestCancelReachesTheExecutorOfAWaitingTask(t *testing.T) {
	executor := waitingExecutor{newHotel(nil), make(chan *a2a.Task, 1)}
	webhook, received := startWebhook(t, nil)
	_, addresses := startServer(t, acpa2a.NewAgent(executor), must(acpa2a.NewPusher(webhook)), acp.ServerOptions{})
	client := addresses.connect(t, protocols[0], "ada")
	task := client.send(newPushRequest("Lisbon", &a2a.PushConfig{URL: webhook}))
	task = must(client.CancelTask(client.ctx, &a2a.CancelTaskRequest{ID: task.ID}))
	assert.Equal(t, a2a.TaskStateCanceled, task.Status.State)
	assert.Equal(t, []string{"Lisbon", "Nights?"}, listHistoryTexts(task))
	assert.Equal(t, task.Artifacts, receive(t, executor.cancelled).Artifacts)
	assert.Equal(t, a2a.TaskStateInputRequired, receive(t, received).task.Status.State)
	assert.Equal(t, a2a.TaskStateCanceled, receive(t, received).task.Status.State)
	assert.Equal(t, task, client.getTask(task.ID))
}

func TestAuthRequiredEndsAnExecutionThatBlocks(t *testing.T) {
	d := startExecutor(t, a2asrv.AgentExecutorFunc(func(ctx context.Context, execCtx *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
		return func(yield func(a2a.Event, error) bool) {
			if yield(a2a.NewStatusUpdateEvent(execCtx, a2a.TaskStateAuthRequired, nil), nil) {
				<-ctx.Done()
			}
		}
	}))
	reply := askAgent(t, d, acp.Text("go"))
	require.Len(t, reply.Waits(), 1)
	assert.Equal(t, "auth/a2a-executor/1-1", reply.Waits()[0].Name)
}
