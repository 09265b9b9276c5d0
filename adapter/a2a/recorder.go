package acpa2a

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

const (
	// maxTextStreams leaves two of a turn's eight streams for the status messages and the events.
	maxTextStreams = 6

	// An execution's events are a chat.Data whose value is an array, with one element on each line.
	eventsType   = chat.DataType + "; " + paramEvents + "=1"
	eventsPrefix = `{"name":"a2a.events","value":[`
	eventsSuffix = "]}"

	// metadataName is that of the chat.Data with the fields of an event that no chat part has.
	metadataName = "a2a.metadata"
)

// A recorder writes the events of one execution to a step, as chat parts.
// For a task of an A2A client it also writes the events themselves, which the handler passes on unchanged.
type recorder struct {
	task          atomic.Pointer[a2a.Task]
	updater       taskUpdater
	isFinal       bool
	isAnnounced   bool         // the executor has a task
	directMessage *a2a.Message // its answer without one

	out         *acp.StepOutput
	events      *acp.Stream // nil unless the task is an A2A client's
	eventCount  int
	artifacts   []*artifactOutput
	streamCount int        // opened so far
	metadata    chat.Parts // of the status updates
	statusParts chat.Parts // of the status messages, except text
}

// An artifactOutput is what an execution has written to an artifact.
type artifactOutput struct {
	id     a2a.ArtifactID
	stream *acp.Stream // its leading text, or nil
	parts  chat.Parts  // the rest
	fields map[string]any
}

func newRecorder(execCtx *a2asrv.ExecutorContext, out *acp.StepOutput, isForA2AClient bool) *recorder {
	r := &recorder{out: out, isAnnounced: execCtx.StoredTask != nil}
	task := *cmp.Or(execCtx.StoredTask, a2a.NewSubmittedTask(execCtx, execCtx.Message))
	task.Status = a2a.TaskStatus{State: a2a.TaskStateWorking}
	r.task.Store(&task)
	if isForA2AClient {
		r.events = out.Stream(eventsType)
	}
	return r
}

func (r *recorder) getResult() a2a.SendMessageResult {
	if r.directMessage != nil {
		return r.directMessage
	}
	return r.task.Load()
}

// isStopped reports whether a task in a state does nothing without a further message.
func isStopped(state a2a.TaskState) bool {
	return state.Terminal() || state == a2a.TaskStateInputRequired || state == a2a.TaskStateAuthRequired
}

// recordEvent records an event, or returns an abort that names its type.
func (r *recorder) recordEvent(event a2a.Event) error {
	updates, err := r.splitEvent(event)
	for _, update := range updates {
		if err == nil {
			err = r.recordUpdate(update)
		}
	}
	if err != nil {
		return fmt.Errorf("%w: %w", &acp.AbortError{Reason: fmt.Sprintf("the executor's event of the type %T is refused: %v", event, err)}, err)
	}
	r.isAnnounced = true
	return nil
}

// splitEvent returns the status and artifact updates that have the effect of an event.
func (r *recorder) splitEvent(event a2a.Event) (updates []a2a.Event, err error) {
	if value := reflect.ValueOf(event); !value.IsValid() || value.Kind() == reflect.Pointer && value.IsNil() {
		return nil, errors.New("it is nil")
	}
	task := r.task.Load()
	switch event := event.(type) {
	case *a2a.Message:
		if !r.isAnnounced {
			r.directMessage = event
		}
		return []a2a.Event{a2a.NewStatusUpdateEvent(task, a2a.TaskStateCompleted, event)}, nil
	case *a2a.Task:
		for _, message := range event.History {
			if message != nil && message.Role == a2a.MessageRoleAgent && !hasMessage(task, message.ID) {
				updates = append(updates, a2a.NewStatusUpdateEvent(event, a2a.TaskStateWorking, message))
			}
		}
		for _, artifact := range event.Artifacts {
			if !slices.ContainsFunc(task.Artifacts, func(other *a2a.Artifact) bool { return reflect.DeepEqual(artifact, other) }) {
				updates = append(updates, &a2a.TaskArtifactUpdateEvent{TaskID: event.ID, ContextID: event.ContextID, Artifact: artifact})
			}
		}
		return append(updates, &a2a.TaskStatusUpdateEvent{TaskID: event.ID, ContextID: event.ContextID, Status: event.Status, Metadata: event.Metadata}), nil
	case *a2a.TaskStatusUpdateEvent, *a2a.TaskArtifactUpdateEvent:
		return []a2a.Event{event}, nil
	}
	return nil, errors.New("the type is not supported")
}

func hasMessage(task *a2a.Task, id string) bool {
	isMatch := func(message *a2a.Message) bool { return message != nil && message.ID == id }
	return isMatch(task.Status.Message) || slices.ContainsFunc(task.History, isMatch)
}

func (r *recorder) recordUpdate(update a2a.Event) (err error) {
	if artifactUpdate, ok := update.(*a2a.TaskArtifactUpdateEvent); ok && artifactUpdate.Artifact == nil {
		return errors.New("its Artifact is nil")
	}
	task, err := r.updater.applyUpdate(r.task.Load(), update)
	if err != nil {
		return err
	}
	r.task.Store(task)
	switch update := update.(type) {
	case *a2a.TaskStatusUpdateEvent:
		err = r.recordStatus(update)
	case *a2a.TaskArtifactUpdateEvent:
		err = r.recordArtifact(update)
	}
	if err != nil || r.events == nil {
		return err
	}
	if r.directMessage != nil {
		update = r.directMessage
	}
	line, err := encodeJSON(a2a.StreamResponse{Event: update})
	if err != nil {
		return err
	}
	separator := ","
	if r.eventCount++; r.eventCount == 1 {
		separator = eventsPrefix + "\n"
	}
	_, err = fmt.Fprintf(r.events, "%s%s\n", separator, line)
	return err
}

// markCopy returns the content type for chat parts.
func (r *recorder) markCopy(contentType string) string {
	if r.events == nil {
		return contentType
	}
	return addParam(contentType, paramCopy, "1")
}

// recordStatus streams the text of an intermediate status as reasoning. A final status stays in the task.
func (r *recorder) recordStatus(update *a2a.TaskStatusUpdateEvent) error {
	r.isFinal = isStopped(update.Status.State)
	message := cmp.Or(update.Status.Message, &a2a.Message{})
	parts, err := toChatParts(message.Parts)
	if err != nil {
		return err
	}
	fields := map[string]any{"eventMetadata": update.Metadata, "metadata": message.Metadata, "extensions": message.Extensions, "referenceTaskIds": message.ReferenceTasks}
	addPartMetadata(fields, message.Parts)
	if r.metadata, err = appendMetadata(r.metadata, fields); err != nil || r.isFinal {
		return err
	}
	for _, part := range parts {
		if text, ok := part.(chat.Text); !ok {
			r.statusParts = append(r.statusParts, part)
		} else if _, err := fmt.Fprintln(r.out.Stream(r.markCopy(chat.ReasoningType)), text.Text); err != nil {
			return err
		}
	}
	return nil
}

func (r *recorder) recordArtifact(update *a2a.TaskArtifactUpdateEvent) error {
	artifact := update.Artifact
	parts, err := toChatParts(artifact.Parts)
	if err != nil {
		return err
	}
	index := slices.IndexFunc(r.artifacts, func(output *artifactOutput) bool { return output.id == artifact.ID })
	if index < 0 {
		index, r.artifacts = len(r.artifacts), append(r.artifacts, &artifactOutput{id: artifact.ID, fields: map[string]any{}})
	}
	output := r.artifacts[index]
	if !update.Append {
		if output.stream != nil {
			err = output.stream.Discard()
		}
		output.stream, output.parts = nil, nil
	}
	fields := map[string]any{"name": artifact.Name, "description": artifact.Description, "extensions": artifact.Extensions}
	maps.DeleteFunc(fields, isEmptyField)
	maps.Copy(output.fields, fields)
	mergeField(output.fields, "metadata", artifact.Metadata)
	mergeField(output.fields, "eventMetadata", update.Metadata)
	addPartMetadata(output.fields, artifact.Parts)
	for i, part := range parts {
		text, isText := part.(chat.Text)
		if isText && len(output.parts) == 0 && output.stream == nil {
			output.stream = r.openTextStream(artifact.Parts[i].MediaType)
		}
		if !isText || len(output.parts) > 0 || output.stream == nil {
			output.parts = append(output.parts, part)
		} else if err == nil {
			_, err = io.WriteString(output.stream, text.Text)
		}
	}
	return err
}

// joinTexts returns parts with adjacent texts joined.
func joinTexts(parts chat.Parts) (joined chat.Parts) {
	for len(parts) > 0 {
		textCount := slices.IndexFunc(parts, func(part chat.Part) bool { _, isText := part.(chat.Text); return !isText })
		if textCount < 0 {
			textCount = len(parts)
		}
		if textCount == 0 {
			joined, parts = append(joined, parts[0]), parts[1:]
		} else {
			joined, parts = append(joined, chat.Text{Text: parts[:textCount].Text()}), parts[textCount:]
		}
	}
	return joined
}

// openTextStream returns a new stream, or nil if the turn may have no more.
func (r *recorder) openTextStream(mediaType string) *acp.Stream {
	openCount := 0
	for _, output := range r.artifacts {
		if output.stream != nil {
			openCount++
		}
	}
	if openCount == maxTextStreams {
		return nil
	}
	contentType := cmp.Or(getMediaType(mediaType), chat.TextType)
	if r.streamCount++; r.streamCount > 1 { // a step has one stream for each content type
		contentType = addParam(contentType, paramStream, strconv.Itoa(r.streamCount))
	}
	return r.out.Stream(r.markCopy(contentType))
}

func isEmptyField(_ string, value any) bool { return reflect.ValueOf(value).Len() == 0 }

func mergeField(fields map[string]any, name string, metadata map[string]any) {
	if merged, ok := fields[name].(map[string]any); ok {
		maps.Copy(merged, metadata)
	} else if len(metadata) > 0 {
		fields[name] = maps.Clone(metadata)
	}
}

func addPartMetadata(fields map[string]any, parts a2a.ContentParts) {
	for _, part := range parts {
		if len(part.Metadata) > 0 {
			earlier, _ := fields["partMetadata"].([]any)
			fields["partMetadata"] = append(earlier, part.Metadata)
		}
	}
}

// appendMetadata appends the fields that are not empty as custom data, if there are any.
func appendMetadata(parts chat.Parts, fields map[string]any) (chat.Parts, error) {
	if maps.DeleteFunc(fields, isEmptyField); len(fields) == 0 {
		return parts, nil
	}
	value, err := encodeJSON(fields)
	return append(parts, chat.Data{Name: metadataName, Value: value}), err
}

// finish writes what has not been streamed. The reply of a completed task is its
// last streamed text, or else its status message, or else its last artifact.
func (r *recorder) finish() (err error) {
	var replyStream *acp.Stream
	var metadata chat.Parts
	blocks := []chat.Parts{r.statusParts}
	for _, output := range r.artifacts {
		replyStream, blocks = cmp.Or(output.stream, replyStream), append(blocks, joinTexts(output.parts))
		if metadata, err = appendMetadata(metadata, output.fields); err != nil {
			return err
		}
	}
	status := r.task.Load().Status
	if status.State.Terminal() && status.Message != nil && len(status.Message.Parts) > 0 {
		parts, _ := toChatParts(status.Message.Parts) // recordStatus has checked them
		blocks = append(blocks, parts)
	}
	if status.State == a2a.TaskStateCompleted {
		if last := len(blocks) - 1; replyStream == nil && last > 0 {
			content := chat.Join(blocks[last]...)
			replyStream, blocks = r.out.Stream(r.markCopy(content.ContentType)), blocks[:last]
			_, err = replyStream.Write(content.Body)
		}
		if replyStream != nil && err == nil {
			err = replyStream.MakeReply()
		}
	}
	if r.events == nil { // or else the events have it
		blocks = append(blocks, append(metadata, r.metadata...))
	} else if r.eventCount > 0 && err == nil {
		_, err = io.WriteString(r.events, eventsSuffix)
	}
	for _, block := range blocks {
		for parts := range slices.Chunk(block, maxParts) {
			content := chat.Join(parts...)
			content.ContentType = r.markCopy(content.ContentType)
			err = cmp.Or(err, r.out.Append(content))
		}
	}
	return err
}
