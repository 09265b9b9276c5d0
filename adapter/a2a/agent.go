package acpa2a

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strings"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2aevent"
	"github.com/a2aproject/a2a-go/v2/a2asrv"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

const (
	// authWaitPrefix starts the name of a wait that A2A clients see as auth-required.
	authWaitPrefix = "auth/"
	// executorWaitPrefix starts the name of an executor's wait, after any authWaitPrefix.
	executorWaitPrefix = "a2a-executor/"
	// These start the Reason of an abort.
	reasonRejected = "the agent has rejected the task"
	reasonCanceled = "the agent has cancelled the task"

	maxInputAssetBytes = 16 << 20
	cancelTimeout      = 30 * time.Second
)

// NewAgent returns an agent that runs an executor. Each input starts a task, and each call of Execute is a step of its run.
//
// The states input-required and auth-required are waits: the execution ends, and the answer starts the next one with the
// stored task. After a crash only the interrupted execution is repeated, with the same message ID, and its output is replaced.
// The interceptors are called before Execute and Cancel.
func NewAgent(executor a2asrv.AgentExecutor, interceptors ...a2asrv.ExecutorContextInterceptor) acp.Agent {
	return &agent{executor, interceptors}
}

type agent struct {
	executor     a2asrv.AgentExecutor
	interceptors []a2asrv.ExecutorContextInterceptor
}

// Respond implements [acp.Agent].
func (a *agent) Respond(ctx context.Context, t *acp.Turn) error {
	var task *a2a.Task
	input := getContent(t.Input)
	for round := 1; ; round++ {
		stored, err := acp.StreamStep(ctx, t, fmt.Sprintf("a2a/%d", round), func(ctx context.Context, key string, out *acp.StepOutput) (string, error) {
			execCtx, err := newExecutorContext(ctx, t, task, input, key)
			if err != nil {
				return "", err
			}
			result, err := a.execute(ctx, execCtx, newRecorder(execCtx, out, getParam(t.Input.ContentType, paramMessage) != ""))
			if err != nil {
				return "", err
			}
			encoded, err := encodeJSON(result)
			return string(encoded), err
		})
		if err != nil {
			return err
		}
		task = new(a2a.Task)
		if err := json.Unmarshal([]byte(stored), task); err != nil {
			return err
		}
		var parts chat.Parts
		if task.Status.Message != nil {
			parts, _ = toChatParts(task.Status.Message.Parts) // the recorder has checked them
		}
		waitName, prompt := fmt.Sprintf("%s%d-%d", executorWaitPrefix, t.Input.Seq, round), "Input is required."
		switch task.Status.State {
		case a2a.TaskStateCompleted:
			return nil
		case a2a.TaskStateInputRequired:
		case a2a.TaskStateAuthRequired:
			waitName, prompt = authWaitPrefix+waitName, "Authentication is required."
		default:
			return newAbortError(task.Status.State, parts.Text())
		}
		if len(parts) == 0 {
			parts = chat.Parts{chat.Text{Text: prompt}}
		}
		if input, err = acp.Await[acp.Content](ctx, t, waitName, acp.WaitOptions{Question: chat.Join(parts...)}); err != nil {
			return err
		}
		if getParam(input.ContentType, paramCancel) != "" {
			a.cancel(ctx, &a2asrv.ExecutorContext{
				TaskID: task.ID, ContextID: task.ContextID, StoredTask: task, User: newUser(t), ServiceParams: a2asrv.NewServiceParams(nil),
			})
			return newAbortError(a2a.TaskStateCanceled, "")
		}
	}
}

// isExecutorWait reports whether an answer with paramCancel cancels the run of a wait. Unlike [acp.CancelRun], that calls the executor.
func isExecutorWait(name string) bool {
	return strings.HasPrefix(strings.TrimPrefix(name, authWaitPrefix), executorWaitPrefix)
}

func newAbortError(state a2a.TaskState, text string) error {
	reason := cmp.Or(
		map[a2a.TaskState]string{a2a.TaskStateFailed: "the task has failed", a2a.TaskStateRejected: reasonRejected, a2a.TaskStateCanceled: reasonCanceled}[state],
		"the executor has returned with the task in the state "+state.String())
	return &acp.AbortError{Reason: strings.TrimSuffix(reason+": "+text, ": ")}
}

// newExecutorContext returns the context for an input to a task, which is nil at first.
func newExecutorContext(ctx context.Context, t *acp.Turn, task *a2a.Task, input acp.Content, defaultMessageID string) (*a2asrv.ExecutorContext, error) {
	var info a2a.TaskInfo
	if task != nil {
		info = task.TaskInfo()
	} else if dialog, err := t.Info(ctx); err != nil {
		return nil, err
	} else {
		info = a2a.TaskInfo{TaskID: formatTaskID(t.ID(), t.Input.Seq), ContextID: getContextID(dialog)}
	}
	assets := &assetLoader{func(asset acp.Asset) (io.ReadCloser, error) { return t.OpenAsset(ctx, asset) }, maxInputAssetBytes}
	request, err := readRequest(ctx, t, input, assets, info, defaultMessageID)
	if err == nil && task != nil {
		task, err = a2aevent.ApplyShallowUpdate(task, request.Message)
	}
	params := map[string][]string{}
	if len(request.Extensions) > 0 {
		params[a2a.SvcParamExtensions] = request.Extensions
	}
	return &a2asrv.ExecutorContext{
		Message: request.Message, TaskID: info.TaskID, ContextID: info.ContextID, StoredTask: task,
		Metadata: request.Metadata, Tenant: request.Tenant, ServiceParams: a2asrv.NewServiceParams(params),
		User: newUser(t),
	}, err
}

// newUser returns the principal. A subject is unique only within its issuer, so the name has both.
func newUser(t *acp.Turn) *a2asrv.User {
	user := t.Account
	if user.IsZero() {
		user = acp.Account{Issuer: t.Grant.Issuer, Subject: t.Grant.Subject}
	}
	name := user.Subject
	if name == "" {
		name = string(t.Input.Author)
	} else if user.Issuer != "" {
		name = user.Issuer + "#" + name
	}
	return a2asrv.NewAuthenticatedUser(name, map[string]any{"issuer": user.Issuer, "subject": user.Subject, "scope": t.Grant.Scope})
}

// prepareCall returns the context for a call of the executor.
func (a *agent) prepareCall(ctx context.Context, execCtx *a2asrv.ExecutorContext) (_ context.Context, err error) {
	ctx, call := a2asrv.NewCallContext(ctx, execCtx.ServiceParams)
	call.User = execCtx.User
	for _, interceptor := range a.interceptors {
		if ctx, err = interceptor.Intercept(ctx, execCtx); err != nil {
			return nil, err
		}
	}
	return ctx, nil
}

// execute records one execution, and returns the task as that leaves it.
func (a *agent) execute(turnCtx context.Context, execCtx *a2asrv.ExecutorContext, r *recorder) (task *a2a.Task, err error) {
	// Cancel runs beside Execute, which may not watch its context.
	cancelCtx := *execCtx
	stopWatching := context.AfterFunc(turnCtx, func() {
		if cause := context.Cause(turnCtx); errors.Is(cause, acp.ErrCancelled) || errors.Is(cause, acp.ErrTerminated) {
			cancelCtx.Message, cancelCtx.Metadata, cancelCtx.StoredTask = nil, nil, r.task.Load()
			a.cancel(context.WithoutCancel(turnCtx), &cancelCtx)
		}
	})
	ctx, endExecution := context.WithCancel(turnCtx)
	defer func() {
		if turnCtx.Err() == nil {
			stopWatching()
		}
		endExecution()
		a.cleanUp(context.WithoutCancel(turnCtx), execCtx, r.getResult(), err)
	}()
	if ctx, err = a.prepareCall(ctx, execCtx); err != nil {
		return nil, err
	}
	for event, err := range a.executor.Execute(ctx, execCtx) {
		if err = cmp.Or(context.Cause(turnCtx), err); err != nil {
			return nil, err
		}
		if err := r.recordEvent(event); err != nil {
			return nil, cmp.Or(context.Cause(turnCtx), err)
		}
		if r.isFinal {
			break
		}
	}
	if err := context.Cause(turnCtx); err != nil {
		return nil, err
	}
	return r.task.Load(), r.finish()
}

// cancel tells the executor of a cancellation. The cancellation is committed already, so its events change nothing.
func (a *agent) cancel(ctx context.Context, execCtx *a2asrv.ExecutorContext) {
	ctx, cancel := context.WithTimeout(ctx, cancelTimeout)
	defer cancel()
	defer func() {
		if p := recover(); p != nil {
			slog.ErrorContext(ctx, "AgentExecutor.Cancel has panicked", "task", execCtx.TaskID, "panic", p)
		}
	}()
	callCtx, err := a.prepareCall(ctx, execCtx)
	if err == nil {
		for _, err = range a.executor.Cancel(callCtx, execCtx) {
			if err != nil {
				break
			}
		}
	}
	task := *execCtx.StoredTask
	task.Status = a2a.TaskStatus{State: a2a.TaskStateCanceled}
	a.cleanUp(ctx, execCtx, &task, err)
}

func (a *agent) cleanUp(ctx context.Context, execCtx *a2asrv.ExecutorContext, result a2a.SendMessageResult, err error) {
	if cleaner, ok := a.executor.(a2asrv.AgentExecutionCleaner); ok {
		if err != nil {
			result = nil
		}
		cleaner.Cleanup(ctx, execCtx, result, err)
	}
}
