package acpa2a

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

const (
	// maxTaskAssetBytes keeps a task below the 4 MiB that a gRPC client accepts by default.
	maxTaskAssetBytes = 3 << 20

	// The keys of A2A metadata that this package reads or writes.
	waitKey      = "acp.wait"
	discardedKey = "acp.discarded"
)

// A taskView turns a dialog's events into one A2A task, and into the updates of that task. Every reader of a log gets the same task.
type taskView struct {
	log    logReader
	assets assetLoader
	index  *taskIndex
	seq    uint64 // of the task's first input

	task          *a2a.Task // has only what is committed
	updater       taskUpdater
	inputByKey    map[string]uint64 // the task's inputs
	drafts        []*draft
	finalUpdate   *a2a.TaskStatusUpdateEvent // of an executor; it takes effect when the turn closes
	directMessage *a2a.Message               // an executor's answer without a task
	updates       []a2a.Event                // of the event that is being applied
}

// A draft is an output that is streaming.
type draft struct {
	cursor    string
	data      []byte
	sentBytes int              // of data
	artifacts []a2a.ArtifactID // that it has changed
}

func newTaskView(log logReader, openAsset func(acp.Asset) (io.ReadCloser, error), info acp.DialogInfo, seq uint64) *taskView {
	return &taskView{
		log: log, assets: assetLoader{openAsset, maxTaskAssetBytes}, index: newTaskIndex(), seq: seq, inputByKey: map[string]uint64{},
		task: &a2a.Task{ID: formatTaskID(info.ID, seq), ContextID: getContextID(info)},
	}
}

func (v *taskView) getRecord() *taskRecord { return v.index.tasks[v.seq] }

// load applies the entries up to a Sequence.
func (v *taskView) load(ctx context.Context, info acp.DialogInfo, through uint64) error {
	if v.seq > through {
		return a2a.ErrTaskNotFound
	}
	// When a turn has replied, all earlier ones are closed. So the inputs after it include all that can precede the task's output.
	from := uint64(1)
	for e, err := range v.log.History(ctx, acp.Range{To: v.seq, Reverse: true}) {
		if err != nil {
			return err
		}
		if e.Type == acp.Output && e.Target != 0 && e.Link().Kind != acp.LinkSharedReply {
			from = e.Target + 1
			break
		}
	}
	for e, err := range v.log.History(ctx, acp.Range{From: from, To: through}) {
		if err == nil {
			_, err = v.apply(ctx, e)
		}
		if err != nil {
			return err
		}
		if e.Seq >= v.seq && (v.getRecord() == nil || v.task.Status.State == a2a.TaskStateCompleted) {
			break
		}
	}
	if v.getRecord() == nil {
		return a2a.ErrTaskNotFound
	}
	if info.Terminated && through == info.Tail.Seq {
		v.endTask()
	}
	return nil
}

// endTask returns the updates for the termination of the dialog.
func (v *taskView) endTask() []a2a.Event {
	v.updates = nil
	v.index.endTasks()
	v.updateState(nil)
	return v.updates
}

// getTask returns the task with at most historyLength messages, or with all if that is nil.
func (v *taskView) getTask(historyLength *int) *a2a.Task {
	task := *v.task
	task.Status.Timestamp = new(v.getRecord().time)
	if historyLength != nil {
		task.History = task.History[len(task.History)-min(max(*historyLength, 0), len(task.History)):]
	}
	return &task
}

// apply returns the updates that an event of the dialog causes.
func (v *taskView) apply(ctx context.Context, event acp.Event) (updates []a2a.Event, err error) {
	v.updates = nil
	switch event := event.(type) {
	case acp.Entry:
		if record := v.index.addEntry(event); record != nil && record.seq == v.seq {
			err = v.applyEntry(ctx, event)
		}
		v.updateState(nil)
	case acp.Progress:
		if record := v.index.bySeq[event.Input]; record != nil && record.seq == v.seq {
			v.applyProgress(event)
		}
	case acp.Discard:
		v.discardDraft(event.Cursor)
	case acp.Rollback, acp.Gap:
		err = fmt.Errorf("the log of the task has lost entries (%T); get the task again: %w", event, a2a.ErrServerError)
	}
	return v.updates, err
}

// commit applies an update to the task. The log decides the order of states, so a retried run may leave a terminal one.
func (v *taskView) commit(update a2a.Event) {
	task := *v.task
	task.Status.State = a2a.TaskStateWorking
	if updated, err := v.updater.applyUpdate(&task, update); err == nil { // only forged events are invalid
		if _, isStatus := update.(*a2a.TaskStatusUpdateEvent); !isStatus {
			updated.Status.State = v.task.Status.State
		}
		v.task = updated
	}
}

func (v *taskView) publish(updates ...a2a.Event) {
	for _, update := range updates {
		v.commit(update)
	}
	v.updates = append(v.updates, updates...)
}

// updateState publishes the state in the index, if that is new or has details.
func (v *taskView) updateState(details *a2a.TaskStatusUpdateEvent) {
	if record := v.getRecord(); record != nil && (record.state != v.task.Status.State || details != nil) {
		update := *cmp.Or(details, v.newStatus("", nil))
		update.Status.State, update.Status.Timestamp = record.state, new(record.time)
		v.publish(&update)
	}
}

// newStatus returns an update in the state working, which has a message if there are parts.
func (v *taskView) newStatus(messageID string, parts a2a.ContentParts) *a2a.TaskStatusUpdateEvent {
	update := &a2a.TaskStatusUpdateEvent{TaskID: v.task.ID, ContextID: v.task.ContextID, Status: a2a.TaskStatus{State: a2a.TaskStateWorking}}
	if len(parts) > 0 {
		update.Status.Message = &a2a.Message{ID: messageID, TaskID: v.task.ID, ContextID: v.task.ContextID, Role: a2a.MessageRoleAgent, Parts: parts}
	}
	return update
}

func (v *taskView) newArtifact(id string, isLastChunk bool, parts ...*a2a.Part) *a2a.TaskArtifactUpdateEvent {
	return &a2a.TaskArtifactUpdateEvent{TaskID: v.task.ID, ContextID: v.task.ContextID, LastChunk: isLastChunk, Artifact: &a2a.Artifact{ID: a2a.ArtifactID(id), Parts: parts}}
}

func (v *taskView) applyEntry(ctx context.Context, e acp.Entry) error {
	switch link := e.Link(); {
	case e.Type == acp.Input && (link.Kind == acp.LinkResume || link.Kind == acp.LinkCancel || link.Kind == acp.LinkRetry), e.Type == acp.Meta:
		return nil
	case e.Seq == v.getRecord().cancelInput:
		return nil
	case e.Type == acp.Input:
		request, err := readRequest(ctx, v.log, getContent(e), &v.assets, v.task.TaskInfo(), e.Hash.String())
		if err == nil {
			v.inputByKey[e.Key()] = e.Seq
			v.commit(request.Message)
		}
		return err
	case e.Target == 0:
		return v.applyOutput(e.Cursor, getContent(e))
	}
	return v.applyClosing(e)
}

func (v *taskView) applyClosing(e acp.Entry) (err error) {
	var parts a2a.ContentParts // of the status message
	switch abort, isAbort := errors.AsType[*acp.AbortError](e.Err()); {
	case isAbort:
		parts = a2a.ContentParts{a2a.NewTextPart(abort.Reason)}
		// The text that was streamed stays. A follower already has it.
		if shown := abort.Shown; len(shown.Body) > 0 && isTextType(shown.ContentType) {
			update := v.newArtifact(e.Cursor, true, toA2APart(parseContent(shown)[0]))
			if v.commit(update); len(v.drafts) == 0 {
				v.updates = append(v.updates, update)
			}
		}
		v.drafts = nil
	case e.Link().Kind == acp.LinkWaiting:
		parts, err = v.describeWaits(e.Waits())
	case e.Link().Kind == acp.LinkSharedReply:
		parts = a2a.ContentParts{a2a.NewTextPart("The agent has answered this message in an earlier task of the context.")}
	case e.IsQuestion():
		parts, err = v.assets.toA2AParts(parseContent(getContent(e)))
	default:
		err = v.applyOutput(e.Cursor, getContent(e))
	}
	for len(v.drafts) > 0 {
		v.discardDraft(v.drafts[0].cursor)
	}
	update := v.newStatus(e.Hash.String(), parts)
	if v.finalUpdate != nil && v.finalUpdate.Status.State == v.getRecord().state {
		update = v.finalUpdate
	}
	v.finalUpdate = nil
	v.updateState(update)
	return err
}

// describeWaits returns the parts of a status message. Each names its wait in its metadata.
func (v *taskView) describeWaits(waits []acp.Wait) (all a2a.ContentParts, err error) {
	for _, wait := range waits {
		question := parseContent(wait.Question)
		if wait.Question.ContentType == "" {
			question = chat.Parts{chat.Text{Text: "Waiting for " + wait.Name + "."}}
		} else if len(question) > 0 {
			if request, ok := question[0].(chat.ApprovalRequest); ok {
				question = slices.Insert(question, 0, chat.Part(chat.Text{Text: request.Prompt}))
			}
		}
		if wait.Problem != "" {
			question = slices.Insert(question, 0, chat.Part(chat.Text{Text: "The answer could not be used: " + wait.Problem + "."}))
		}
		parts, err := v.assets.toA2AParts(question)
		if err != nil {
			return nil, err
		}
		for _, part := range parts {
			part.SetMeta(waitKey, wait.Name)
		}
		all = append(all, parts...)
	}
	return all, nil
}

// removeDraft returns the draft with a cursor, which is empty if there was none.
func (v *taskView) removeDraft(cursor string) *draft {
	removed := &draft{cursor: cursor}
	if index := v.findDraft(cursor); index >= 0 {
		removed = v.drafts[index]
		v.drafts = slices.Delete(v.drafts, index, index+1)
	}
	return removed
}

func (v *taskView) findDraft(cursor string) int {
	return slices.IndexFunc(v.drafts, func(d *draft) bool { return d.cursor == cursor })
}

// discardDraft restores the artifacts that a draft has changed. A2A cannot remove an artifact, so a new one is emptied.
func (v *taskView) discardDraft(cursor string) {
	for _, id := range v.removeDraft(cursor).artifacts {
		update := v.newArtifact(string(id), true, a2a.NewTextPart(""))
		if index := slices.IndexFunc(v.task.Artifacts, func(artifact *a2a.Artifact) bool { return artifact.ID == id }); index >= 0 {
			update.Artifact, update.LastChunk = v.task.Artifacts[index], false
		}
		update.SetMeta(discardedKey, true)
		v.updates = append(v.updates, update)
	}
}

func (v *taskView) applyProgress(p acp.Progress) {
	hasEvents := getParam(p.ContentType, paramEvents) != ""
	if !hasEvents && (!isTextType(p.ContentType) || getParam(p.ContentType, paramCopy) != "" || getParam(p.ContentType, "acp-question") != "") {
		return
	}
	index := v.findDraft(p.Cursor)
	if index < 0 {
		index, v.drafts = len(v.drafts), append(v.drafts, &draft{cursor: p.Cursor})
	}
	d := v.drafts[index]
	if p.Offset != len(d.data) || len(p.Data) == 0 {
		return
	}
	d.data = append(d.data, p.Data...)
	if hasEvents {
		end := bytes.LastIndexByte(d.data, '\n') + 1
		v.updates, _ = v.decodeEvents(d.data[d.sentBytes:end])
		d.sentBytes = end
	} else {
		update := v.newArtifact(p.Cursor, false, a2a.NewTextPart(string(bytes.ToValidUTF8(p.Data, replacementCharacter))))
		update.Append, d.sentBytes = d.sentBytes > 0, len(d.data)
		v.updates = append(v.updates, update)
	}
	for _, update := range v.updates {
		if update, ok := update.(*a2a.TaskArtifactUpdateEvent); ok && !slices.Contains(d.artifacts, update.Artifact.ID) {
			d.artifacts = append(d.artifacts, update.Artifact.ID)
		}
	}
}

var replacementCharacter = []byte("\uFFFD")

// applyOutput commits an output, and publishes what its draft has not.
func (v *taskView) applyOutput(cursor string, content acp.Content) error {
	if index := v.findDraft(cursor); index >= 0 && !bytes.HasPrefix(content.Body, v.drafts[index].data) {
		v.discardDraft(cursor) // progress is not verified
	}
	sentBytes := v.removeDraft(cursor).sentBytes
	switch {
	case getParam(content.ContentType, paramCopy) != "":
	case getParam(content.ContentType, paramEvents) != "":
		sent, sentFinal := v.decodeEvents(content.Body[:sentBytes])
		rest, final := v.decodeEvents(content.Body[sentBytes:])
		for _, update := range sent {
			v.commit(update)
		}
		v.publish(rest...)
		final = cmp.Or(final, sentFinal)
		v.finalUpdate, _ = final.(*a2a.TaskStatusUpdateEvent)
		if v.directMessage, _ = final.(*a2a.Message); v.directMessage != nil {
			v.finalUpdate = v.newStatus("", nil)
			v.finalUpdate.Status = a2a.TaskStatus{State: a2a.TaskStateCompleted, Message: v.directMessage}
		}
	case sentBytes > 0:
		v.commit(v.newArtifact(cursor, true, toA2APart(parseContent(content)[0])))
		rest := v.newArtifact(cursor, true, a2a.NewTextPart(string(bytes.ToValidUTF8(content.Body[sentBytes:], replacementCharacter))))
		rest.Append = true
		v.updates = append(v.updates, rest)
	default:
		return v.publishParts(cursor, parseContent(content))
	}
	return nil
}

// publishParts publishes text, files and data as an artifact, and all other parts as a status message.
func (v *taskView) publishParts(id string, parts chat.Parts) error {
	converted, err := v.assets.toA2AParts(parts)
	if err != nil {
		return err
	}
	var results, details a2a.ContentParts
	for i, part := range parts {
		switch part.(type) {
		case chat.Text, chat.File, chat.Data:
			results = append(results, converted[i])
		default:
			details = append(details, converted[i])
		}
	}
	// A key is scoped to a run or to the dialog, so two entries of a task may have one cursor.
	if hasMessage(v.task, id) || slices.ContainsFunc(v.task.Artifacts, func(artifact *a2a.Artifact) bool { return string(artifact.ID) == id }) {
		id = v.index.last.Hash.String()
	}
	if len(details) > 0 {
		v.publish(v.newStatus(id, details))
	}
	if len(results) > 0 {
		v.publish(v.newArtifact(id, true, results...))
	}
	return nil
}

// decodeEvents returns the updates in lines that a recorder has written, and the event that has ended the execution, or nil.
func (v *taskView) decodeEvents(lines []byte) (updates []a2a.Event, final a2a.Event) {
	for line := range bytes.Lines(lines) {
		var response a2a.StreamResponse
		if json.Unmarshal(bytes.TrimPrefix(line, []byte(",")), &response) != nil { // the prefix or the suffix
			continue
		}
		switch event := response.Event.(type) {
		case *a2a.Message:
			final = event
		case *a2a.TaskArtifactUpdateEvent:
			if event.Artifact != nil {
				event.TaskID, event.ContextID = v.task.ID, v.task.ContextID // they differ in a fork
				updates = append(updates, event)
			}
		case *a2a.TaskStatusUpdateEvent:
			event.TaskID, event.ContextID = v.task.ID, v.task.ContextID
			if isStopped(event.Status.State) {
				final = event
			} else if event.Status.Message != nil || len(event.Metadata) > 0 {
				event.Status.State = a2a.TaskStateWorking
				updates = append(updates, event)
			}
		}
	}
	return updates, final
}
