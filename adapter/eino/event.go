package eino

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"time"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/schema"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// An eventWriter logs the events of one segment. The principal gets only what Eino emits, after all middleware.
type eventWriter struct {
	segment *segment
	events  *adk.AsyncIterator[*adk.AgentEvent]
	peeked  *adk.AgentEvent
	// loggedCallIDs maps the ID of a tool call to the one in the log. Eino gives its own calls a random ID in each replay.
	loggedCallIDs map[string]string

	interrupts []interrupt
	reply      string
	isComplete bool
}

// peekEvent waits for the next event, and returns nil after the last.
func (w *eventWriter) peekEvent() *adk.AgentEvent {
	for isOpen := true; w.peeked == nil && isOpen; {
		w.peeked, isOpen = w.events.Next()
	}
	return w.peeked
}

func (w *eventWriter) takeEvent() *adk.AgentEvent {
	event := w.peekEvent()
	w.peeked = nil
	return event
}

func (w *eventWriter) writeEvents(ctx context.Context) error {
	for event := w.takeEvent(); event != nil; event = w.takeEvent() {
		err := w.writeEvent(ctx, event)
		if _, willRetry := errors.AsType[*adk.WillRetryError](err); err != nil && !willRetry {
			return err
		}
	}
	w.isComplete = ctx.Err() == nil
	return nil
}

// discardEvents waits until a cancelled runner has stopped.
func (w *eventWriter) discardEvents() {
	for event := w.takeEvent(); event != nil; event = w.takeEvent() {
		if output := event.Output; output != nil && output.MessageOutput != nil && output.MessageOutput.MessageStream != nil {
			output.MessageOutput.MessageStream.Close()
		}
	}
}

func (w *eventWriter) writeEvent(ctx context.Context, event *adk.AgentEvent) (err error) {
	if event.Err != nil {
		return event.Err
	}
	output, action := cmp.Or(event.Output, &adk.AgentOutput{}), cmp.Or(event.Action, &adk.AgentAction{})
	if barrier, ok := output.CustomizedOutput.(eventBarrier); ok {
		close(barrier)
		return nil
	}
	if output.MessageOutput != nil {
		err = w.writeMessage(ctx, event)
	}
	logData := func(isPresent bool, name string, value any) {
		if isPresent && err == nil {
			var data chat.Data
			if data, err = newData(name, value); err == nil {
				err = chat.Append(ctx, w.segment.turn, data)
			}
		}
	}
	logData(output.CustomizedOutput != nil, "eino.output", output.CustomizedOutput)
	logData(action.CustomizedAction != nil, "eino.action", action.CustomizedAction)
	if transfer := action.TransferToAgent; transfer != nil {
		logData(true, "eino.transfer", map[string]string{"agent": event.AgentName, "destination": transfer.DestAgentName})
	}
	logData(action.BreakLoop != nil, "eino.break-loop", map[string]string{"agent": event.AgentName})
	logData(action.Exit, "eino.exit", map[string]string{"agent": event.AgentName})
	if action.Interrupted != nil && err == nil {
		w.interrupts, err = w.segment.agent.convertInterrupts(action.Interrupted)
	}
	return err
}

func (w *eventWriter) writeMessage(ctx context.Context, event *adk.AgentEvent) error {
	variant := event.Output.MessageOutput
	stream := variant.MessageStream
	if stream == nil {
		stream = schema.StreamReaderFromArray([]*schema.Message{variant.Message})
	}
	next, stop := iter.Pull2(iterateStream(stream))
	defer stop()
	first, err, hasChunk := next()
	if !hasChunk || err != nil {
		return err
	} else if first == nil {
		return newAbort("an event of the agent %q has a nil *schema.Message", event.AgentName)
	}
	// readMessage passes each chunk to onChunk, and returns their concatenation.
	readMessage := func(onChunk func(*schema.Message) error) (*schema.Message, error) {
		var chunks []*schema.Message
		for chunk, err, ok := first, error(nil), true; ok; chunk, err, ok = next() {
			if err == nil && chunk != nil && onChunk != nil {
				err = onChunk(chunk)
			}
			if err != nil {
				return nil, err
			}
			chunks = append(chunks, chunk)
		}
		return schema.ConcatMessages(chunks)
	}
	role := cmp.Or(first.Role, variant.Role, schema.Assistant)
	if role == schema.Assistant {
		source, _ := first.Extra[stepNameKey].(string)
		return w.writeAssistantMessage(ctx, event, computeDigest(cmp.Or(source, fmt.Sprint(event.RunPath, first.Content))), readMessage)
	}
	message, err := readMessage(nil)
	if err != nil {
		return err
	}
	var part chat.Part
	switch role {
	case schema.Tool:
		w.reply = message.Content // if no other message follows, the tool returns directly
		part, err = convertToolResult(cmp.Or(w.loggedCallIDs[message.ToolCallID], message.ToolCallID), message)
	case schema.User:
		message.Extra = nil
		part, err = newData("eino.message", message)
	default:
		err = newAbort("the agent %q emitted a *schema.Message with the role %q, which is not sent to the principal", event.AgentName, role)
	}
	if err != nil {
		return err
	}
	return chat.Append(ctx, w.segment.turn, part)
}

// A loggedMessage is the result of the step that logs an assistant message.
type loggedMessage struct {
	Reply   []byte
	CallIDs []string
}

// writeAssistantMessage streams a message in a step, which discards it after an error, and writes nothing in a replay.
func (w *eventWriter) writeAssistantMessage(ctx context.Context, event *adk.AgentEvent, source string,
	readMessage func(onChunk func(*schema.Message) error) (*schema.Message, error)) error {
	s := w.segment
	var message *schema.Message
	logged, err := acp.StreamStep(ctx, s.turn, s.formatStepName("message", source), func(_ context.Context, _ string, out *acp.StepOutput) (logged loggedMessage, err error) {
		if message, err = readMessage(func(chunk *schema.Message) error { return writeChunk(out, chunk) }); err != nil {
			return logged, err
		}
		parts, err := convertWholeParts(message)
		for _, part := range parts {
			err = cmp.Or(err, out.Append(part.Content()))
		}
		for _, call := range message.ToolCalls {
			logged.CallIDs = append(logged.CallIDs, call.ID)
		}
		// Only the end of the events shows that a message is the reply.
		if text, _ := getText(message); err == nil && text != "" && len(message.ToolCalls) == 0 &&
			(event.Action == nil || event.Action.Interrupted == nil) && w.peekEvent() == nil {
			logged.Reply, err = []byte(text), cmp.Or(context.Cause(ctx), out.Stream(chat.TextType).MakeReply())
		}
		return logged, err
	})
	if err == nil && message == nil {
		message, err = readMessage(nil)
	}
	if err != nil {
		return err
	}
	s.countSuccess(source)
	for i := range min(len(message.ToolCalls), len(logged.CallIDs)) {
		w.loggedCallIDs[message.ToolCalls[i].ID] = logged.CallIDs[i]
	}
	w.reply, s.hasReply = string(logged.Reply), s.hasReply || len(logged.Reply) > 0
	return nil
}

func writeChunk(out *acp.StepOutput, chunk *schema.Message) (err error) {
	text, reasoning := getText(chunk)
	if reasoning != "" {
		_, err = io.WriteString(out.Stream(chat.ReasoningType), reasoning)
	}
	if text != "" && err == nil {
		_, err = io.WriteString(out.Stream(chat.TextType), text)
	}
	return err
}

// An eventBarrier is an event that the eventWriter closes when it has logged all events before it.
type eventBarrier chan struct{}

// barrierTimeout bounds the wait for a barrier, which a custom agent may not forward.
const barrierTimeout = 10 * time.Second

// flushEvents waits until the events that a tool has sent are logged, since a replay of its step does not send them again.
func flushEvents(ctx context.Context) {
	barrier := make(eventBarrier)
	// Eino does not record an event with a foreign RunPath in its session.
	if adk.SendEvent(ctx, &adk.AgentEvent{RunPath: []adk.RunStep{{}}, Output: &adk.AgentOutput{CustomizedOutput: barrier}}) != nil {
		return // the tool is not in a ChatModelAgent, so it cannot send events either
	}
	select {
	case <-barrier:
	case <-ctx.Done():
	case <-time.After(barrierTimeout):
	}
}
