package acphttp

import (
	"fmt"
	"slices"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// An object is a JSON object that is sent once.
type object map[string]any

// An sdkRenderer writes the AI SDK's UI message stream. It starts no step, so that "reset-step" empties the whole message.
type sdkRenderer struct {
	x         *exchange
	dialog    *acp.CallerDialog
	stream    *responseStream
	openTexts map[string][]byte // the start of a delta chunk, by the ID of each text that has not ended
}

func (x *exchange) streamChat(d *acp.CallerDialog, input uint64) error {
	x.w.Header().Set("X-Vercel-AI-UI-Message-Stream", "v1")
	return x.streamRun(d, input, eventStreamType, func(stream *responseStream) renderer { return &sdkRenderer{x: x, dialog: d, stream: stream} })
}

func (r *sdkRenderer) renderSnapshot(whole chat.UIMessage) error {
	messages := r.x.newSDKMessages(r.dialog, whole)
	message := messages[len(messages)-1]
	r.openTexts = map[string][]byte{}
	r.stream.addData(object{"type": "start", "messageId": message.ID, "messageMetadata": message.Metadata})
	r.stream.addData(object{"type": "reset-step"})
	for _, part := range message.Parts {
		r.addPart(part)
	}
	return nil
}

func (r *sdkRenderer) renderText(delta chat.TextDelta) {
	if r.openTexts[delta.PartID] == nil {
		kind := getSDKTextType(delta.IsReasoning)
		r.stream.addData(object{"type": kind + "-start", "id": delta.PartID})
		r.openTexts[delta.PartID] = fmt.Appendf(nil, `{"type":"%s-delta","id":%s,"delta":`, kind, appendQuoted(nil, delta.PartID))
	}
	r.stream.addText(r.openTexts[delta.PartID], delta.Text)
}

func (r *sdkRenderer) endText(kind, id string) {
	if r.openTexts[id] != nil {
		delete(r.openTexts, id)
		r.stream.addData(object{"type": kind + "-end", "id": id})
	}
}

func (r *sdkRenderer) renderPart(update chat.PartUpdate) {
	if _, isReasoning, isText := getText(update.Part.Part); isText {
		r.endText(getSDKTextType(isReasoning), update.Part.ID)
	} else if part, ok := r.x.newSDKPart(r.dialog, chat.UIMessage{ID: update.MessageID, Status: chat.StatusRunning}, update.Part); ok && update.Part.Wait == nil {
		r.addPart(part) // a wait comes with the last snapshot
	}
}

func (r *sdkRenderer) addPart(part sdkPart) {
	switch name, isTool := strings.CutPrefix(part.Type, toolPrefix); {
	case isTool:
		r.addToolPart(name, part)
	case part.Text != nil:
		r.renderText(chat.TextDelta{PartID: part.ID, Text: *part.Text, IsReasoning: part.Type == getSDKTextType(true)})
		if part.State == "done" {
			r.endText(part.Type, part.ID)
		}
	default:
		r.stream.addData(part) // its chunk has the same form
	}
}

// addToolPart sends the chunks that lead to the state of a tool call. Repeating them changes the same part.
func (r *sdkRenderer) addToolPart(name string, part sdkPart) {
	add := func(kind string, chunk object) {
		chunk["type"], chunk["toolCallId"] = kind, part.ToolCallID
		r.stream.addData(chunk)
	}
	add("tool-input-available", object{"toolName": name, "input": part.Input, "providerExecuted": part.ProviderExecuted})
	if approval := part.Approval; approval != nil {
		add("tool-approval-request", object{"approvalId": approval.ID}.withText("reason", approval.RequestReason))
		if approval.Approved != nil {
			r.stream.addData(object{"type": "tool-approval-response", "approvalId": approval.ID, "approved": approval.Approved}.withText("reason", approval.Reason))
		}
	}
	switch chat.ToolState(part.State) {
	case chat.ToolOutputAvailable:
		add("tool-output-available", object{"output": part.Output})
	case chat.ToolOutputError:
		add("tool-output-error", object{"errorText": part.ErrorText})
	case chat.ToolOutputDenied:
		add("tool-output-denied", object{})
	}
}

// withText adds a member, unless its text is empty.
func (o object) withText(name, text string) object {
	if text != "" {
		o[name] = text
	}
	return o
}

func (r *sdkRenderer) renderEnd(whole chat.UIMessage, isShown bool) (err error) {
	isPending := func(part chat.UIPart) bool { return part.State != "" && part.Result == nil || part.Wait != nil }
	if !isShown || slices.ContainsFunc(whole.Parts, isPending) {
		err = r.renderSnapshot(whole)
	}
	segments := splitAtAnswers(whole)
	metadata := sdkMetadata{whole.Status, whole.Error, sumUsage(segments[len(segments)-1])}
	finishReason := "stop"
	switch whole.Status {
	case chat.StatusFailed:
		r.stream.addData(object{"type": "message-metadata", "messageMetadata": metadata})
		r.renderError(problem{Detail: whole.Error})
		return err
	case chat.StatusCancelled:
		r.stream.addData(object{"type": "abort", "reason": whole.Error})
		finishReason = "other"
	case chat.StatusWaiting:
		finishReason = "tool-calls"
	}
	r.stream.addData(object{"type": "finish", "finishReason": finishReason, "messageMetadata": metadata})
	r.addTerminator()
	return err
}

func (r *sdkRenderer) renderError(p problem) {
	r.stream.addData(object{"type": "error", "errorText": p.Detail})
	r.addTerminator()
}

func (r *sdkRenderer) addTerminator() {
	r.stream.buffer = append(r.stream.buffer, "data: [DONE]\n\n"...)
}
