package acphttp

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp/chat"
)

// An aguiRenderer writes the events of one AG-UI run. Each part of an assistant's message is a message there.
type aguiRenderer struct {
	thread          *thread
	threadID, runID string
	stream          *responseStream
	openTexts       map[string]aguiText // by the ID of the part
	isShown         map[string]bool     // by the ID of an AG-UI message
}

// An aguiText is a text or a reasoning that has started and not ended.
type aguiText struct {
	messageID   string
	isReasoning bool
	deltaPrefix []byte
}

func newAGUIRenderer(t *thread, threadID, runID string, stream *responseStream) *aguiRenderer {
	stream.addData(object{"type": "RUN_STARTED", "threadId": threadID, "runId": runID})
	return &aguiRenderer{t, threadID, runID, stream, map[string]aguiText{}, map[string]bool{}}
}

// renderSnapshot sends the stored history, since a client can remove or correct a message only by a snapshot of all.
func (r *aguiRenderer) renderSnapshot(current chat.UIMessage) error {
	for partID := range r.openTexts {
		r.endText(partID)
	}
	log, err := r.thread.x.loadRun(r.thread.dialog, allRuns)
	if err != nil {
		return err
	}
	history := log.Messages()
	if i := slices.IndexFunc(history, func(m chat.UIMessage) bool { return m.ID == current.ID }); i >= 0 {
		history[i] = current // the log may be ahead of the stream
	}
	messages := []aguiMessage{}
	for _, message := range history {
		messages = append(messages, r.convertMessage(message)...)
	}
	r.stream.addData(object{"type": "MESSAGES_SNAPSHOT", "messages": messages})
	clear(r.isShown)
	for _, message := range r.convertMessage(current) {
		r.isShown[message.ID] = true
	}
	for _, part := range current.Parts {
		if text, isReasoning, _ := getText(part.Part); part.IsStreaming {
			r.renderText(chat.TextDelta{MessageID: current.ID, PartID: part.ID, Text: text, IsReasoning: isReasoning})
		} else if part.State != "" && part.Result == nil { // a client runs its own tools when it gets their events
			r.addToolCall(formatPartID(current.ID, part.ID), part.Part.(chat.ToolCall))
		}
	}
	return nil
}

// convertMessage returns the committed parts of a message.
func (r *aguiRenderer) convertMessage(message chat.UIMessage) (messages []aguiMessage) {
	var parts chat.Parts
	for _, part := range message.Parts {
		if parts = append(parts, part.Part); message.Role == chat.RoleAssistant && !part.IsStreaming {
			messages = append(messages, r.convertPart(message.ID, part)...)
		}
	}
	switch message.Role {
	case chat.RoleUser:
		return []aguiMessage{r.newUserMessage(message.ID, parts)}
	case chat.RoleSystem:
		return []aguiMessage{{ID: message.ID, Role: string(chat.RoleSystem), Content: appendQuoted(nil, parts.Text())}}
	}
	return messages
}

func (r *aguiRenderer) newUserMessage(id string, parts chat.Parts) aguiMessage {
	var content []aguiPart
	for _, part := range parts {
		converted := aguiPart{Type: "text"}
		switch part := part.(type) {
		case chat.Text:
			converted.Text = &part.Text
		case chat.Data:
			converted.Text = new(string(part.Value))
		case chat.File:
			if converted.Type, _, _ = strings.Cut(part.ContentType, "/"); !slices.Contains(aguiMediaKinds, converted.Type) {
				converted.Type = "document"
			}
			converted.Source.Type, converted.Source.MimeType = "url", part.ContentType
			converted.Source.Value = r.thread.x.formatFileURL(r.thread.dialog, part)
		default:
			continue
		}
		content = append(content, converted)
	}
	message := aguiMessage{ID: id, Role: string(chat.RoleUser)}
	if len(content) == 1 && content[0].Text != nil {
		message.Content = appendQuoted(nil, *content[0].Text)
	} else {
		message.Content, _ = json.Marshal(content, lenientUTF8) // it has only strings
	}
	return message
}

// convertPart returns the messages for a committed part of an assistant's message.
func (r *aguiRenderer) convertPart(messageID string, part chat.UIPart) (messages []aguiMessage) {
	message := aguiMessage{ID: formatPartID(messageID, part.ID), Role: string(chat.RoleAssistant)}
	switch p := part.Part.(type) {
	case chat.Usage:
		return nil // it is in RUN_FINISHED
	case chat.Text:
		message.Content = appendQuoted(nil, p.Text)
	case chat.Reasoning:
		message.Role, message.Content = "reasoning", appendQuoted(nil, p.Text)
	case chat.ToolCall:
		message.ToolCalls = []object{{"id": message.ID, "type": "function", "function": object{"name": p.Name, "arguments": string(normalizeJSON(p.Input))}}}
	default:
		if file, isFile := p.(chat.File); isFile {
			p = chat.File{ContentType: file.ContentType, Name: file.Name, URL: r.thread.x.formatFileURL(r.thread.dialog, file)}
		}
		var tagged struct {
			Type string `json:"type"`
		}
		message.Content, _ = chat.MarshalPart(p) // it fails only for nil
		_ = decodeJSON(message.Content, &tagged)
		message.Role, message.ActivityType = "activity", tagged.Type
	}
	messages = append(messages, message)
	if result := part.Result; result != nil {
		failure := result.Error
		if result.Denied {
			failure = cmp.Or(failure, "The call was denied.")
		}
		content := appendQuoted(nil, cmp.Or(failure, string(result.Output)))
		messages = append(messages, aguiMessage{ID: message.ID + ":result", Role: string(chat.RoleTool), ToolCallID: message.ID, Content: content, Error: failure})
	}
	if len(part.Answer) > 0 {
		messages = append(messages, r.newUserMessage(message.ID+":answer", part.Answer))
	}
	return messages
}

func (r *aguiRenderer) renderText(delta chat.TextDelta) {
	text, isOpen := r.openTexts[delta.PartID]
	if !isOpen {
		kind, role := "TEXT_MESSAGE", string(chat.RoleAssistant)
		text = aguiText{messageID: formatPartID(delta.MessageID, delta.PartID), isReasoning: delta.IsReasoning}
		if delta.IsReasoning {
			kind, role = "REASONING_MESSAGE", "reasoning"
			r.stream.addData(object{"type": "REASONING_START", "messageId": text.messageID})
		}
		r.stream.addData(object{"type": kind + "_START", "messageId": text.messageID, "role": role})
		text.deltaPrefix = fmt.Appendf(nil, `{"type":"%s_CONTENT","messageId":%s,"delta":`, kind, appendQuoted(nil, text.messageID))
		r.openTexts[delta.PartID], r.isShown[text.messageID] = text, true
	}
	r.stream.addText(text.deltaPrefix, delta.Text)
}

func (r *aguiRenderer) endText(partID string) {
	switch text, isOpen := r.openTexts[partID]; {
	case isOpen && text.isReasoning:
		r.stream.addData(object{"type": "REASONING_MESSAGE_END", "messageId": text.messageID})
		r.stream.addData(object{"type": "REASONING_END", "messageId": text.messageID})
	case isOpen:
		r.stream.addData(object{"type": "TEXT_MESSAGE_END", "messageId": text.messageID})
	}
	delete(r.openTexts, partID)
}

func (r *aguiRenderer) renderPart(update chat.PartUpdate) {
	r.endText(update.Part.ID)
	for _, message := range r.convertPart(update.MessageID, update.Part) {
		switch {
		case r.isShown[message.ID]:
		case message.ToolCalls != nil:
			r.addToolCall(message.ID, update.Part.Part.(chat.ToolCall))
		case message.ToolCallID != "":
			r.stream.addData(object{"type": "TOOL_CALL_RESULT", "messageId": message.ID, "toolCallId": message.ToolCallID, "content": message.Content, "role": message.Role})
		case message.ActivityType != "":
			r.stream.addData(object{"type": "ACTIVITY_SNAPSHOT", "messageId": message.ID, "activityType": message.ActivityType, "content": message.Content})
		}
		r.isShown[message.ID] = true
	}
}

func (r *aguiRenderer) addToolCall(id string, call chat.ToolCall) {
	r.stream.addData(object{"type": "TOOL_CALL_START", "toolCallId": id, "toolCallName": call.Name, "parentMessageId": id})
	r.stream.addData(object{"type": "TOOL_CALL_ARGS", "toolCallId": id, "delta": string(normalizeJSON(call.Input))})
	r.stream.addData(object{"type": "TOOL_CALL_END", "toolCallId": id})
}

func (r *aguiRenderer) renderEnd(message chat.UIMessage, isShown bool) error {
	if !isShown {
		if err := r.renderSnapshot(message); err != nil {
			return err
		}
	}
	if message.Status == chat.StatusFailed {
		r.stream.addData(object{"type": "RUN_ERROR", "message": message.Error, "code": "aborted"})
		return nil
	}
	event := object{"type": "RUN_FINISHED", "threadId": r.threadID, "runId": r.runID, "outcome": r.getOutcome(message)}
	if usage := sumUsage(message); usage != nil {
		event["usage"] = []*chat.Usage{usage}
	}
	r.stream.addData(event)
	return nil
}

var approvalSchema = jsontext.Value(`{"type":"object","properties":{"approved":{"type":"boolean"},"reason":{"type":"string"}},"required":["approved"]}`)

// getOutcome returns the open waits as interrupts or, if they are only tools on this device, as pending tool calls.
func (r *aguiRenderer) getOutcome(message chat.UIMessage) object {
	var interrupts []object
	var pendingCalls []string
	for _, part := range message.Parts {
		if part.Wait == nil || !r.thread.x.mayAnswer(part.Wait) {
			continue
		}
		id := formatWaitID(message.ID, part)
		interrupt := object{"id": id, "reason": "input_required"}
		switch {
		case isAwaitingApproval(part):
			interrupt = object{"id": id, "reason": "tool_call", "toolCallId": formatPartID(message.ID, part.ID), "responseSchema": approvalSchema}
		case part.State != "":
			pendingCalls = append(pendingCalls, id)
			continue
		}
		if !part.Wait.Deadline.IsZero() {
			interrupt["expiresAt"] = part.Wait.Deadline.UTC().Format(time.RFC3339)
		}
		if part.Wait.Problem != "" {
			interrupt["metadata"] = object{"problem": part.Wait.Problem}
		}
		interrupts = append(interrupts, interrupt.withText("message", cmp.Or(part.Prompt, chat.Parts{part.Part}.Text())))
	}
	switch {
	case message.Status == chat.StatusCancelled:
		return object{"type": "cancelled"}
	case interrupts != nil:
		return object{"type": "interrupt", "interrupts": interrupts}
	case pendingCalls != nil:
		return object{"type": "success", "pendingToolCallIds": pendingCalls}
	}
	return object{"type": "success"}
}

func (r *aguiRenderer) renderError(p problem) {
	r.stream.addData(object{"type": "RUN_ERROR", "message": p.Detail, "code": strconv.Itoa(p.Status)})
}
