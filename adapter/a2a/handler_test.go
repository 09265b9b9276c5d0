package acpa2a_test

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"iter"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	acpa2a "github.com/acp/acp/adapter/a2a"
	"github.com/acp/acp/chat"
)

// scriptedAgent is an ACP agent whose input says what it does.
var scriptedAgent = acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
	if question, isAnswer, err := t.Question(ctx); isAnswer || err != nil {
		return errors.Join(err, t.ReplyWith(acp.Text(string(question.Body)+" "+string(t.Input.Body))))
	}
	call := chat.ToolCall{ID: "c1", Name: "pay", Input: jsontext.Value("{}")}
	switch text := string(t.Input.Body); text {
	case "block":
		_ = t.ReplyWith(acp.Text("partial"))
		<-ctx.Done()
		return ctx.Err()
	case "fail":
		return errors.New("secret")
	case "ask":
		return t.AskPrincipal(acp.Text("Name?"))
	case "signal":
		signal, err := acp.Await[string](ctx, t, "shipped", acp.WaitOptions{})
		return errors.Join(err, replyUnlessFailed(t, err, signal))
	case "two questions":
		count, countErr := acp.Await[int](ctx, t, "count", acp.WaitOptions{Question: acp.Text("Count?")})
		approval, err := chat.AskApproval(ctx, t, call, "Pay?", 0)
		err = errors.Join(countErr, err)
		return errors.Join(err, replyUnlessFailed(t, err, fmt.Sprint(count, approval.Approved)))
	case "parts":
		asset := must(t.Attach(ctx, strings.NewReader("PDF"), acp.Asset{ContentType: "application/pdf", Name: "a.pdf"}))
		discarded := t.Stream(chat.TextType)
		_, _ = io.WriteString(discarded, "discarded")
		_, malformedErr := t.Append(ctx, acp.Content{ContentType: chat.SourceType, Body: []byte("{")})
		return errors.Join(malformedErr, discarded.Discard(), chat.Append(ctx, t, chat.Reasoning{Text: "hm"}, call, chat.File{Asset: &asset},
			chat.Data{Name: "map", Value: jsontext.Value("1")}), t.ReplyWith(acp.Text("done")))
	default:
		return t.ReplyWith(acp.Text(strings.ToUpper(text)))
	}
})

func replyUnlessFailed(t *acp.Turn, err error, text string) error {
	if err != nil {
		return nil
	}
	return t.ReplyWith(acp.Text(text))
}

func TestTaskLifecycle(t *testing.T) {
	_, addresses := startServer(t, scriptedAgent, nil, acp.ServerOptions{Modalities: []string{"text/plain"}})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		client := addresses.connect(t, protocol, "ada")
		request := newRequest("hello", a2a.TaskInfo{ContextID: "chat " + string(protocol)})
		request.Message.Metadata = map[string]any{"trace": "1"}
		task := client.send(request)
		assert.Equal(t, a2a.TaskStateCompleted, task.Status.State)
		assert.Equal(t, "HELLO", getArtifactText(task))
		assert.Equal(t, request.Message.ContextID, task.ContextID)
		assert.Equal(t, request.Message.ID, task.History[0].ID)
		assert.Equal(t, request.Message.Metadata, task.History[0].Metadata)
		assert.Equal(t, task, client.getTask(task.ID))
		assert.Equal(t, task, client.send(request), "a repeated message has the same task")
		assert.Empty(t, must(client.GetTask(client.ctx, &a2a.GetTaskRequest{ID: task.ID, HistoryLength: new(0)})).History)

		_, err := client.SendMessage(client.ctx, newRequest("more", task.TaskInfo()))
		assert.ErrorIs(t, err, a2a.ErrUnsupportedOperation)
		_, err = client.CancelTask(client.ctx, &a2a.CancelTaskRequest{ID: task.ID})
		assert.ErrorIs(t, err, a2a.ErrTaskNotCancelable)
		_, err = client.SendMessage(client.ctx, &a2a.SendMessageRequest{Message: a2a.NewMessage(a2a.MessageRoleUser, a2a.NewDataPart(1))})
		assert.ErrorIs(t, err, a2a.ErrUnsupportedContentType)
		_, err = client.SendMessage(client.ctx, &a2a.SendMessageRequest{Message: a2a.NewMessage(a2a.MessageRoleAgent, a2a.NewTextPart("x"))})
		assert.ErrorIs(t, err, a2a.ErrInvalidParams)
		for _, id := range []a2a.TaskID{"unknown", task.ID + "0", task.ID[:len(task.ID)-1] + "3"} {
			_, err = client.GetTask(client.ctx, &a2a.GetTaskRequest{ID: id})
			assert.ErrorIs(t, err, a2a.ErrTaskNotFound, id)
		}

		failed := client.sendText("fail", a2a.TaskInfo{ContextID: task.ContextID})
		assert.Equal(t, a2a.TaskStateFailed, failed.Status.State)
		assert.NotContains(t, joinText(failed.Status.Message.Parts), "secret")
		assert.Equal(t, "extended", must(client.GetExtendedAgentCard(client.ctx, &a2a.GetExtendedAgentCardRequest{})).Name)
	})
}

func TestEveryChatPartReachesTheClient(t *testing.T) {
	_, addresses := startServer(t, scriptedAgent, nil, acp.ServerOptions{})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		client := addresses.connect(t, protocol, "ada")
		streamed := client.streamText("parts", a2a.TaskInfo{}).readToEnd()
		assert.Equal(t, "done", getArtifactText(streamed))
		task := client.getTask(streamed.ID)
		assert.Equal(t, streamed.History, task.History)
		var parts a2a.ContentParts
		for _, message := range task.History[1:] {
			parts = append(parts, message.Parts...)
		}
		for _, artifact := range task.Artifacts {
			parts = append(parts, artifact.Parts...)
		}
		assert.Equal(t, a2a.ContentParts{
			a2a.NewDataPart(map[string]any{"type": "reasoning", "text": "hm"}),
			a2a.NewDataPart(map[string]any{"type": "tool-call", "id": "c1", "name": "pay", "input": map[string]any{}}),
			{Content: a2a.Raw("{"), MediaType: chat.SourceType},
			{Content: a2a.Raw("PDF"), MediaType: "application/pdf", Filename: "a.pdf"},
			a2a.NewDataPart(map[string]any{"type": "data", "name": "map", "value": 1.0}),
			a2a.NewTextPart("done"),
		}, parts)
	})
}

func TestExecutorEventsReachTheClientUnchanged(t *testing.T) {
	executor := newExecutor(func(_ context.Context, execCtx *a2asrv.ExecutorContext, emit func(a2a.Event)) {
		emit(newStatus(execCtx, a2a.TaskStateWorking, execCtx.User.Name+" "+execCtx.Message.ID))
		emit(&a2a.Task{
			ID: execCtx.TaskID, ContextID: execCtx.ContextID, Metadata: execCtx.Metadata, Status: a2a.TaskStatus{State: a2a.TaskStateWorking},
			Artifacts: []*a2a.Artifact{{ID: "copy", Name: "Copy", Parts: execCtx.Message.Parts}},
		})
		emit(newStatus(execCtx, a2a.TaskStateRejected, "No."))
	})
	_, addresses := startServer(t, acpa2a.NewAgent(executor), nil, acp.ServerOptions{})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		client := addresses.connect(t, protocol, "ada")
		parts := a2a.ContentParts{
			{Content: a2a.Text("a,b"), MediaType: "text/csv", Metadata: map[string]any{"header": true}}, {Content: a2a.Raw{0, 255}, Filename: "b.bin"},
			a2a.NewFileURLPart("https://example.org/c", "image/png"), a2a.NewDataPart(map[string]any{"n": 1.0}), a2a.NewTextPart("text"),
		}
		request := &a2a.SendMessageRequest{Message: a2a.NewMessage(a2a.MessageRoleUser, parts...), Metadata: map[string]any{"tier": "gold"}}
		streamed := client.openStream(client.SendStreamingMessage(client.ctx, request)).readToEnd()
		assert.Equal(t, a2a.TaskStateRejected, streamed.Status.State)
		assert.Equal(t, "No.", joinText(streamed.Status.Message.Parts))
		assert.Equal(t, []*a2a.Artifact{{ID: "copy", Name: "Copy", Parts: parts}}, streamed.Artifacts)
		assert.Equal(t, request.Metadata, streamed.Metadata)
		assert.Equal(t, []string{"a,btext", "ada " + request.Message.ID}, listHistoryTexts(streamed))
		assert.Equal(t, streamed, client.getTask(streamed.ID))
	})
}

func TestExecutorMessageIsTheResultOfSendMessage(t *testing.T) {
	_, addresses := startServer(t, acpa2a.NewAgent(a2asrv.AgentExecutorFunc(func(context.Context, *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
		return func(yield func(a2a.Event, error) bool) {
			yield(a2a.NewMessage(a2a.MessageRoleAgent, a2a.NewTextPart("Hello")), nil)
		}
	})), nil, acp.ServerOptions{})
	client := addresses.connect(t, protocols[0], "ada")
	message, ok := must(client.SendMessage(client.ctx, newRequest("hi", a2a.TaskInfo{}))).(*a2a.Message)
	require.True(t, ok)
	assert.Equal(t, "Hello", joinText(message.Parts))
	assert.Equal(t, "Hello", joinText(client.streamText("hi", a2a.TaskInfo{}).readToEnd().Status.Message.Parts))
}

func TestWaitsAreInputRequired(t *testing.T) {
	_, addresses := startServer(t, scriptedAgent, nil, acp.ServerOptions{})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		client := addresses.connect(t, protocol, "ada")
		task := client.sendText("two questions", a2a.TaskInfo{})
		assert.Equal(t, a2a.TaskStateInputRequired, task.Status.State)
		assert.Equal(t, "Count?Pay?", joinText(task.Status.Message.Parts))
		assert.Equal(t, "OTHER", getArtifactText(client.sendText("other", a2a.TaskInfo{ContextID: task.ContextID})))

		approval := a2a.NewMessageForTask(a2a.MessageRoleUser, task, a2a.NewDataPart(map[string]any{"type": "approval-response", "approved": true}))
		approval.Metadata = task.Status.Message.Parts[1].Metadata
		for range 2 { // the repetition does not answer the other question
			assert.Equal(t, "Count?", joinText(client.send(&a2a.SendMessageRequest{Message: approval}).Status.Message.Parts))
		}
		assert.Contains(t, joinText(client.sendText("many", task.TaskInfo()).Status.Message.Parts), "could not be used")
		_, err := client.SendMessage(client.ctx, newRequest("3", a2a.TaskInfo{TaskID: task.ID, ContextID: "other"}))
		assert.ErrorIs(t, err, a2a.ErrInvalidParams)
		task = client.send(&a2a.SendMessageRequest{Message: a2a.NewMessageForTask(a2a.MessageRoleUser, task, a2a.NewDataPart(3))})
		assert.Equal(t, "3 true", getArtifactText(task))

		task = client.sendText("ask", a2a.TaskInfo{ContextID: task.ContextID})
		assert.Equal(t, a2a.TaskStateInputRequired, task.Status.State)
		task = client.sendText("Ada", task.TaskInfo())
		assert.Equal(t, "Name? Ada", getArtifactText(task))
		assert.Equal(t, []string{"ask", "Name?", "Ada"}, listHistoryTexts(task))
	})
}

func TestCancelInEachState(t *testing.T) {
	_, addresses := startServer(t, scriptedAgent, nil, acp.ServerOptions{})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		client := addresses.connect(t, protocol, "ada")
		waiting := client.sendText("two questions", a2a.TaskInfo{})
		inContext := a2a.TaskInfo{ContextID: waiting.ContextID}
		asking, running := client.sendText("ask", inContext), client.streamText("block", inContext)
		running.readUntilText("partial")
		queued, last := client.streamText("queued", inContext), client.streamText("last", inContext)
		assert.Equal(t, a2a.TaskStateSubmitted, queued.task.Status.State)
		for _, task := range []*a2a.Task{queued.task, waiting, asking, running.task, running.task} {
			assert.Equal(t, a2a.TaskStateCanceled, must(client.CancelTask(client.ctx, &a2a.CancelTaskRequest{ID: task.ID})).Status.State)
		}
		assert.Empty(t, queued.readToEnd().Artifacts)
		assert.Equal(t, "partial", getArtifactText(running.readToEnd()))
		assert.Equal(t, "partial", getArtifactText(client.getTask(running.task.ID)))
		assert.Equal(t, "LAST", getArtifactText(last.readToEnd()))
		assert.Equal(t, "LAST", getArtifactText(client.getTask(last.task.ID)))
	})
}

func TestSubscriptionFollowsSignalsAndTermination(t *testing.T) {
	server, addresses := startServer(t, scriptedAgent, nil, acp.ServerOptions{})
	client := addresses.connect(t, protocols[0], "ada")
	stream := client.streamText("signal", a2a.TaskInfo{})
	for stream.task.Status.Message == nil {
		require.True(t, stream.readEvent())
	}
	assert.Equal(t, a2a.TaskStateWorking, stream.task.Status.State)
	dialog := server.Dialog(must(acp.ParseADID(stream.task.ContextID)))
	require.NoError(t, dialog.Signal(t.Context(), "shipped", acp.Text("Parcel 7")))
	assert.Equal(t, "Parcel 7", getArtifactText(stream.readToEnd()))

	task := client.sendText("two questions", a2a.TaskInfo{ContextID: stream.task.ContextID})
	stream = client.openStream(client.SubscribeToTask(client.ctx, &a2a.SubscribeToTaskRequest{ID: task.ID}))
	require.NoError(t, dialog.Terminate(t.Context(), "closed"))
	assert.Equal(t, a2a.TaskStateCanceled, stream.readToEnd().Status.State)
	assert.Equal(t, a2a.TaskStateCanceled, client.getTask(task.ID).Status.State)
}

func TestTasksArePrivateToTheirOwner(t *testing.T) {
	_, addresses := startServer(t, scriptedAgent, must(acpa2a.NewPusher("http://127.0.0.1:1")), acp.ServerOptions{})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		owner := addresses.connect(t, protocol, "ada")
		task := owner.sendText("two questions", a2a.TaskInfo{})
		for account, expected := range map[string]error{"bob": a2a.ErrTaskNotFound, "": a2a.ErrUnauthenticated} {
			c := addresses.connect(t, protocol, account)
			getError := func(_ any, err error) error { return err }
			errs := []error{
				getError(c.GetTask(c.ctx, &a2a.GetTaskRequest{ID: task.ID})),
				getError(c.CancelTask(c.ctx, &a2a.CancelTaskRequest{ID: task.ID})),
				getError(c.SendMessage(c.ctx, newRequest("1", task.TaskInfo()))),
				getError(c.CreateTaskPushConfig(c.ctx, &a2a.PushConfig{TaskID: task.ID, URL: "http://127.0.0.1:1"})),
				getError(c.GetTaskPushConfig(c.ctx, &a2a.GetTaskPushConfigRequest{TaskID: task.ID, ID: "1"})),
				getError(c.ListTaskPushConfigs(c.ctx, &a2a.ListTaskPushConfigRequest{TaskID: task.ID})),
				c.DeleteTaskPushConfig(c.ctx, &a2a.DeleteTaskPushConfigRequest{TaskID: task.ID, ID: "1"}),
			}
			for _, err := range c.SubscribeToTask(c.ctx, &a2a.SubscribeToTaskRequest{ID: task.ID}) {
				errs = append(errs, err)
			}
			require.Len(t, errs, 8)
			for i, err := range errs {
				assert.ErrorIs(t, err, expected, "call %d of %q", i, account)
			}
		}
		other := addresses.connect(t, protocol, "bob "+string(protocol))
		assert.Empty(t, must(other.ListTasks(other.ctx, &a2a.ListTasksRequest{})).Tasks)
		assert.Empty(t, must(other.ListTasks(other.ctx, &a2a.ListTasksRequest{ContextID: task.ContextID})).Tasks)
		other.sendText("intrusion", a2a.TaskInfo{ContextID: task.ContextID})
		assert.Len(t, must(owner.ListTasks(owner.ctx, &a2a.ListTasksRequest{ContextID: task.ContextID})).Tasks, 1)
		assert.Equal(t, task, owner.getTask(task.ID))
	})
}

type userInterceptor struct {
	a2asrv.PassthroughCallInterceptor
	user *a2asrv.User
}

func (i userInterceptor) Before(ctx context.Context, call *a2asrv.CallContext, _ *a2asrv.Request) (context.Context, any, error) {
	call.User = i.user
	return ctx, nil, nil
}

func TestDefaultAuthenticationNeedsAnAuthorizedUser(t *testing.T) {
	server := acptest.Start(t, scriptedAgent, &acp.ServerOptions{Authorize: func(_ context.Context, r acp.Request) error {
		if r.Account.Subject != "ada" {
			return acp.ErrNotFound
		}
		return nil
	}}).Server
	for user, expected := range map[*a2asrv.User]error{
		{Name: "ada"}: a2a.ErrUnauthenticated, {Authenticated: true}: a2a.ErrUnauthenticated,
		a2asrv.NewAuthenticatedUser("bob", nil): a2a.ErrUnauthorized, a2asrv.NewAuthenticatedUser("ada", nil): nil,
	} {
		handler := must(acpa2a.NewHandler(server, &acpa2a.Options{Address: agentAddress, Card: &a2a.AgentCard{}, Interceptors: []a2asrv.CallInterceptor{userInterceptor{user: user}}}))
		_, err := handler.SendMessage(t.Context(), newRequest("hello", a2a.TaskInfo{}))
		assert.ErrorIs(t, err, expected, user)
	}
}

func TestListTasks(t *testing.T) {
	_, addresses := startServer(t, scriptedAgent, nil, acp.ServerOptions{})
	runOnEachProtocol(t, func(t *testing.T, protocol a2a.TransportProtocol) {
		client := addresses.connect(t, protocol, string(protocol))
		var expected, listed []a2a.TaskID
		for i, text := range []string{"a", "two questions", "b", "fail", "c"} {
			expected = append(expected, client.sendText(text, a2a.TaskInfo{ContextID: fmt.Sprint("context", i%2)}).ID)
		}
		previousTime := time.Now().Add(time.Hour)
		for request := (&a2a.ListTasksRequest{PageSize: 2}); ; {
			page := must(client.ListTasks(client.ctx, request))
			assert.Equal(t, 5, page.TotalSize)
			for _, task := range page.Tasks {
				assert.Empty(t, task.Artifacts)
				assert.False(t, task.Status.Timestamp.After(previousTime))
				listed, previousTime = append(listed, task.ID), *task.Status.Timestamp
			}
			if request.PageToken = page.NextPageToken; request.PageToken == "" {
				break
			}
		}
		assert.ElementsMatch(t, expected, listed)
		page := must(client.ListTasks(client.ctx, &a2a.ListTasksRequest{Status: a2a.TaskStateInputRequired}))
		require.Len(t, page.Tasks, 1)
		assert.Equal(t, expected[1], page.Tasks[0].ID)
		page = must(client.ListTasks(client.ctx, &a2a.ListTasksRequest{ContextID: "context0", IncludeArtifacts: true}))
		require.Len(t, page.Tasks, 3)
		assert.NotEmpty(t, page.Tasks[0].Artifacts)
		assert.Empty(t, must(client.ListTasks(client.ctx, &a2a.ListTasksRequest{StatusTimestampAfter: new(time.Now().Add(time.Hour))})).Tasks)
		invalid := []*a2a.ListTasksRequest{{PageSize: 101}, {PageToken: "wrong"}}
		if protocol != a2a.TransportProtocolGRPC { // a2a-go's gRPC handler removes a negative length
			invalid = append(invalid, &a2a.ListTasksRequest{HistoryLength: new(-1)})
		}
		for _, request := range invalid {
			_, err := client.ListTasks(client.ctx, request)
			assert.ErrorIs(t, err, a2a.ErrInvalidParams)
		}
	})
}

func TestListTasksReadsOnlyChangedLogsAndStillAuthorizes(t *testing.T) {
	var isRefused atomic.Bool
	store := &recordCountingStore{Store: acp.NewMemoryStore()}
	_, addresses := startServer(t, scriptedAgent, nil, acp.ServerOptions{Store: store, Authorize: func(_ context.Context, r acp.Request) error {
		if r.Method == acp.MethodResume && isRefused.Load() {
			return acp.ErrForbidden
		}
		return nil
	}})
	client := addresses.connect(t, protocols[0], "ada")
	countTasks := func(state a2a.TaskState) int {
		return must(client.ListTasks(client.ctx, &a2a.ListTasksRequest{Status: state})).TotalSize
	}
	waiting := client.sendText("two questions", a2a.TaskInfo{})
	assert.Equal(t, 1, countTasks(a2a.TaskStateInputRequired))
	readCount := store.readCount.Load()
	assert.Zero(t, countTasks(a2a.TaskStateCanceled))
	assert.Equal(t, readCount, store.readCount.Load())

	must(client.CancelTask(client.ctx, &a2a.CancelTaskRequest{ID: waiting.ID}))
	assert.Equal(t, 1, countTasks(a2a.TaskStateCanceled))
	isRefused.Store(true)
	assert.Zero(t, countTasks(a2a.TaskStateCanceled))
}

type recordCountingStore struct {
	acp.Store
	readCount atomic.Int64
}

func (s *recordCountingStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	if !id.IsZero() { // which has the server's own records
		s.readCount.Add(1)
	}
	return s.Store.Records(ctx, id, r)
}

func TestListTasksPagesBeyondTheCountedDialogs(t *testing.T) {
	_, addresses := startServer(t, scriptedAgent, nil, acp.ServerOptions{})
	client := addresses.connect(t, protocols[2], "ada")
	var expected, listed []a2a.TaskID
	for range 230 {
		expected = append(expected, client.sendText("a", a2a.TaskInfo{}).ID)
	}
	for request := (&a2a.ListTasksRequest{PageSize: 100}); ; {
		page := must(client.ListTasks(client.ctx, request))
		for _, task := range page.Tasks {
			listed = append(listed, task.ID)
		}
		if request.PageToken = page.NextPageToken; request.PageToken == "" {
			break
		}
	}
	assert.ElementsMatch(t, expected, listed)
}
