package acpa2a

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strconv"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"

	"github.com/acp/acp"
)

// SendMessage implements [a2asrv.RequestHandler].
func (h *handler) SendMessage(ctx context.Context, request *a2a.SendMessageRequest) (_ a2a.SendMessageResult, err error) {
	defer convertError(&err)
	config := cmp.Or(request.Config, &a2a.SendMessageConfig{})
	t, err := h.submit(ctx, request)
	if err == nil && !config.ReturnImmediately {
		err = t.follow(ctx, func(a2a.Event, error) bool { return true })
	}
	if err != nil {
		return nil, err
	}
	if t.directMessage != nil && t.task.Status.State == a2a.TaskStateCompleted {
		t.directMessage.ContextID = t.task.ContextID
		return t.directMessage, nil
	}
	return t.getTask(config.HistoryLength), nil
}

// SendStreamingMessage implements [a2asrv.RequestHandler].
func (h *handler) SendStreamingMessage(ctx context.Context, request *a2a.SendMessageRequest) iter.Seq2[a2a.Event, error] {
	return streamTask(ctx, cmp.Or(request.Config, &a2a.SendMessageConfig{}).HistoryLength, func() (*openedTask, error) { return h.submit(ctx, request) })
}

// SubscribeToTask implements [a2asrv.RequestHandler].
func (h *handler) SubscribeToTask(ctx context.Context, request *a2a.SubscribeToTaskRequest) iter.Seq2[a2a.Event, error] {
	return streamTask(ctx, nil, func() (*openedTask, error) {
		t, err := h.openTask(ctx, request.ID)
		if err == nil && t.task.Status.State.Terminal() {
			err = fmt.Errorf("the task is in the terminal state %s: %w", t.task.Status.State, a2a.ErrUnsupportedOperation)
		}
		return t, err
	})
}

// streamTask yields a task, and then its updates.
func streamTask(ctx context.Context, historyLength *int, open func() (*openedTask, error)) iter.Seq2[a2a.Event, error] {
	return func(yield func(a2a.Event, error) bool) {
		t, err := open()
		if err == nil && yield(t.getTask(historyLength), nil) {
			err = t.follow(ctx, yield)
		}
		if err != nil {
			yield(nil, toA2AError(err))
		}
	}
}

// follow yields the task's updates, until one stops it or yield returns false.
func (t *openedTask) follow(ctx context.Context, yield func(a2a.Event, error) bool) error {
	yieldAll := func(updates []a2a.Event) bool {
		for _, update := range updates {
			if status, isStatus := update.(*a2a.TaskStatusUpdateEvent); !yield(update, nil) || isStatus && isStopped(status.Status.State) {
				return false
			}
		}
		return true
	}
	for event, err := range t.dialog.EventsAfter(ctx, t.index.last) {
		if err != nil {
			return err
		}
		if updates, err := t.apply(ctx, event); err != nil || !yieldAll(updates) {
			return err
		}
	}
	yieldAll(t.endTask())
	return nil
}

// submit commits a message, and returns its task as of that entry.
func (h *handler) submit(ctx context.Context, request *a2a.SendMessageRequest) (*openedTask, error) {
	message, config := request.Message, cmp.Or(request.Config, &a2a.SendMessageConfig{})
	caller, err := h.authenticate(ctx)
	if err = cmp.Or(err, checkMessage(message), checkHistoryLength(config.HistoryLength)); err != nil {
		return nil, err
	}
	if config.PushConfig != nil {
		if err := h.opts.Pusher.checkConfig(config.PushConfig); err != nil {
			return nil, err
		}
	}
	call, _ := a2asrv.CallContextFrom(ctx)
	encoded, err := encodeRequest(storedRequest{message, request.Metadata, request.Tenant, call.Extensions().RequestedURIs()})
	if err != nil {
		return nil, fmt.Errorf("%w: %w", err, a2a.ErrInvalidParams)
	}
	if message.TaskID == "" {
		return h.startTask(ctx, caller, message.ContextID, encoded, config.PushConfig)
	}
	dialogID, seq, err := parseTaskID(message.TaskID)
	if err != nil {
		return nil, err
	}
	t, err := readTask(ctx, h.server.DialogForCaller(caller, dialogID), seq)
	if err != nil {
		return nil, err
	}
	if message.ContextID != "" && message.ContextID != t.task.ContextID {
		return nil, fmt.Errorf("contextId %q is not that of the task: %w", message.ContextID, a2a.ErrInvalidParams)
	}
	input, isRepeated := t.inputByKey[encoded.input.Key]
	if !isRepeated {
		if encoded.input, err = bindAnswer(encoded.input, t.getRecord(), message); err != nil {
			return nil, err
		}
		if input, err = h.send(ctx, t.dialog, t.getRecord().inputKey, encoded, config.PushConfig); err != nil {
			return nil, err
		}
	}
	return loadTask(ctx, t.dialog, t.info, seq, input)
}

// bindAnswer returns content as the answer to the question that a message names, or else to the first.
func bindAnswer(content acp.Content, record *taskRecord, message *a2a.Message) (acp.Content, error) {
	if record.question != nil {
		return content.Answering(*record.question), nil
	}
	questions := record.listQuestions()
	if len(questions) == 0 {
		return content, fmt.Errorf("the task is in the state %s, and has no open question: %w", record.state, a2a.ErrUnsupportedOperation)
	}
	name, isNamed := message.Metadata[waitKey]
	index := slices.IndexFunc(questions, func(wait acp.Wait) bool { return !isNamed || name == wait.Name })
	if index < 0 {
		return content, fmt.Errorf("%s names no open question of the task, got %.130v: %w", waitKey, name, a2a.ErrInvalidParams)
	}
	return content.Settling(questions[index]), nil
}

// startTask starts a task in a context, or in a new one if contextID is empty.
func (h *handler) startTask(ctx context.Context, caller acp.Caller, contextID string, request encodedRequest, push *a2a.PushConfig) (_ *openedTask, err error) {
	d, info := h.server.DialogForCaller(caller, acp.NewADID()), acp.DialogInfo{}
	if contextID != "" {
		if d, info, err = h.findContext(ctx, caller, contextID); err != nil {
			return nil, err
		}
	}
	if info.ID.IsZero() {
		if err := d.Create(ctx, h.opts.TTL); isHidden(err) { // the Authorizer has refused the caller
			return nil, a2a.ErrUnauthorized
		} else if err != nil {
			return nil, err
		}
		info.ID = d.ID()
	}
	if contextID != "" && contextID != d.ID().String() && contextID != getContextID(info) {
		info.Metadata.Values = map[string]string{contextKey: contextID}
		if err := d.UpdateMetadata(ctx, acp.MetadataUpdate{Values: info.Metadata.Values}); err != nil {
			return nil, err
		}
	}
	input, err := h.send(ctx, d, request.input.Key, request, push)
	if err != nil {
		if contextID == "" && !acp.IsRetryable(err) {
			_ = d.Delete(ctx) // nobody knows its ID; if this fails, it expires
		}
		return nil, err
	}
	return loadTask(ctx, d, info, input, input)
}

// send commits a request, and returns the Sequence of its input. The push configuration comes first, so that it misses no update.
func (h *handler) send(ctx context.Context, d *acp.CallerDialog, taskKey string, request encodedRequest, push *a2a.PushConfig) (uint64, error) {
	if push != nil {
		if _, err := savePushConfig(ctx, h.server.Dialog(d.ID()), taskKey, *push); err != nil {
			return 0, err
		}
	}
	if request.meta.Body != nil {
		meta, err := d.Append(ctx, request.meta)
		if err != nil {
			return 0, err
		}
		request.input.ContentType = addParam(request.input.ContentType, paramRequest, strconv.FormatUint(meta.Seq, 10))
	}
	input, err := d.Append(ctx, request.input)
	return input.Seq, err
}
