package acphttp

import (
	"cmp"
	"encoding/json/jsontext"
	"net/http"
	"slices"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// The requests of the Vercel AI SDK, and its messages.

// A chatRequest is what the SDK's default transport posts. Of its messages,
// only the user's last one and the answers to open waits are ever used.
type chatRequest struct {
	ID       string `json:"id"`
	Messages []struct {
		ID    string         `json:"id"`
		Role  chat.Role      `json:"role"`
		Parts jsontext.Value `json:"parts"`
	} `json:"messages"`
	Trigger   string `json:"trigger"`
	MessageID string `json:"messageId"`
}

const (
	submitTrigger     = "submit-message"
	regenerateTrigger = "regenerate-message"
)

// An sdkMessage is the SDK's UIMessage.
type sdkMessage struct {
	ID       string       `json:"id"`
	Role     chat.Role    `json:"role"`
	Metadata *sdkMetadata `json:"metadata,omitzero"`
	Parts    []sdkPart    `json:"parts"`
}

type sdkMetadata struct {
	Status chat.Status `json:"status"`
	Error  string      `json:"error,omitzero"`
	Usage  *chat.Usage `json:"usage,omitzero"`
}

// An sdkPart is any of the SDK's message parts.
type sdkPart struct {
	Type  string  `json:"type"`
	ID    string  `json:"id,omitzero"`
	Text  *string `json:"text,omitzero"`
	State string  `json:"state,omitzero"`

	ToolCallID       string         `json:"toolCallId,omitzero"`
	Input            jsontext.Value `json:"input,omitzero"`
	Output           jsontext.Value `json:"output,omitzero"`
	ErrorText        string         `json:"errorText,omitzero"`
	ProviderExecuted *bool          `json:"providerExecuted,omitzero"`
	Approval         *sdkApproval   `json:"approval,omitzero"`

	MediaType string         `json:"mediaType,omitzero"`
	Filename  string         `json:"filename,omitzero"`
	URL       string         `json:"url,omitzero"`
	SourceID  string         `json:"sourceId,omitzero"`
	Title     *string        `json:"title,omitzero"`
	Data      jsontext.Value `json:"data,omitzero"`
}

type sdkApproval struct {
	ID            string `json:"id"`
	RequestReason string `json:"requestReason,omitzero"`
	Approved      *bool  `json:"approved,omitzero"`
	Reason        string `json:"reason,omitzero"`
}

const (
	toolPrefix = "tool-"
	dataPrefix = "data-"
)

func (x *exchange) submitChat() error {
	var request chatRequest
	if err := x.readJSON(&request); err != nil {
		return err
	}
	if trigger := cmp.Or(request.Trigger, submitTrigger); trigger != submitTrigger && trigger != regenerateTrigger {
		return newError(http.StatusBadRequest, "trigger must be %s or %s, got %.40q", submitTrigger, regenerateTrigger, trigger)
	} else if len(request.Messages) == 0 {
		return newError(http.StatusBadRequest, "messages is empty")
	}
	t, err := x.openThread(request.ID)
	if err != nil {
		return err
	}
	input, err := request.apply(t)
	if err != nil {
		return err
	}
	return x.streamChat(t.dialog, input)
}

// apply stores what is new in the request, and returns the input whose turn responds to it.
func (request *chatRequest) apply(t *thread) (input uint64, err error) {
	index, isRegeneration := len(request.Messages)-1, request.Trigger == regenerateTrigger
	for i, message := range request.Messages {
		if message.ID == request.MessageID && message.Role == chat.RoleAssistant && !isRegeneration {
			index = i // an answer to a wait of an earlier message
		}
	}
	message := request.Messages[index]
	var parts []sdkPart
	if err := decodeJSON(message.Parts, &parts); err != nil {
		return 0, newError(http.StatusBadRequest, "the parts of message %.40q: %s", message.ID, newProblem(err).Detail)
	}
	if run := parseRun(message.ID); message.Role == chat.RoleAssistant && run != 0 && !isRegeneration {
		return t.settleWaits(run, func(stored chat.UIMessage, asked chat.UIPart) (acp.Content, bool) {
			return findSDKAnswer(parts, stored.ID, asked)
		})
	} else if message.Role != chat.RoleUser || message.ID == "" {
		return 0, newError(http.StatusBadRequest, "the last message must be a user's with an id, or an assistant's from this server, got the role %.40q and the id %.40q", message.Role, message.ID)
	}
	s := submission{id: message.ID, isEdit: request.MessageID == message.ID, isRegeneration: isRegeneration}
	if index > 0 {
		s.previousID = request.Messages[index-1].ID
	}
	for _, part := range parts {
		parsed, err := part.parse()
		if err != nil {
			return 0, err
		}
		s.parts = append(s.parts, parsed)
	}
	return t.submit(s)
}

// parse converts a part of a user's message.
func (p *sdkPart) parse() (chat.Part, error) {
	switch name, isData := strings.CutPrefix(p.Type, dataPrefix); {
	case p.Type == "text" && p.Text != nil:
		return chat.Text{Text: *p.Text}, nil
	case p.Type == "file":
		return parseFileURL(p.URL, p.MediaType, p.Filename)
	case isData:
		return chat.Data{Name: name, ID: p.ID, Value: p.Data}, nil
	}
	return nil, newError(http.StatusBadRequest, "a part of a user's message must be text with its text, file or data-*, got the type %.40q", p.Type)
}

// findSDKAnswer returns the client's answer to the wait of a tool call.
func findSDKAnswer(parts []sdkPart, messageID string, asked chat.UIPart) (acp.Content, bool) {
	call, isCall := asked.Part.(chat.ToolCall)
	i := slices.IndexFunc(parts, func(part sdkPart) bool { return part.ToolCallID == formatPartID(messageID, asked.ID) })
	if !isCall || i < 0 {
		return acp.Content{}, false
	}
	var answer chat.Part
	switch part, isApproval := parts[i], asked.State == chat.ToolApprovalRequested; {
	case isApproval && part.Approval != nil && part.Approval.ID == formatWaitID(messageID, asked) && part.Approval.Approved != nil:
		answer = chat.ApprovalResponse{Approved: *part.Approval.Approved, Reason: part.Approval.Reason}
	case !isApproval && part.State == string(chat.ToolOutputAvailable):
		answer = chat.ToolResult{CallID: call.ID, Output: part.Output}
	case !isApproval && part.State == string(chat.ToolOutputError):
		answer = chat.ToolResult{CallID: call.ID, Error: cmp.Or(part.ErrorText, "the tool failed")}
	default:
		return acp.Content{}, false
	}
	return answer.Content().Settling(*asked.Wait), true
}

// resumeChat replays the last answer, also a finished one. It may have finished after the
// client lost its connection or loaded the history, and the SDK replaces its own copy by the message's ID.
func (x *exchange) resumeChat(t *thread) error {
	if !t.exists() {
		return x.writeNoContent(nil)
	}
	recent, err := x.loadRun(t.dialog, lastRun)
	if err != nil || recent.lastInput.Seq == 0 {
		return x.writeNoContent(err)
	}
	return x.streamChat(t.dialog, recent.lastInput.Seq)
}

func (x *exchange) listChatMessages(t *thread) error {
	messages := []sdkMessage{}
	if t.exists() {
		log, err := x.loadRun(t.dialog, allRuns)
		if err != nil {
			return err
		}
		for _, message := range log.Messages() {
			messages = append(messages, x.newSDKMessages(t.dialog, message)...)
		}
	}
	return x.writeJSON(http.StatusOK, messages)
}

func (x *exchange) newSDKMessages(d *acp.CallerDialog, whole chat.UIMessage) (messages []sdkMessage) {
	for _, segment := range splitAtAnswers(whole) {
		message := sdkMessage{ID: segment.ID, Role: segment.Role}
		if segment.Role == chat.RoleAssistant {
			message.Metadata = &sdkMetadata{segment.Status, segment.Error, sumUsage(segment)}
		}
		segment.ID = whole.ID // which the IDs of its parts start with
		for _, part := range segment.Parts {
			if converted, ok := x.newSDKPart(d, segment, part); ok {
				message.Parts = append(message.Parts, converted)
			}
		}
		messages = append(messages, message)
	}
	return messages
}

// newSDKPart converts a part of a message, unless the SDK is not to show it.
func (x *exchange) newSDKPart(d *acp.CallerDialog, message chat.UIMessage, part chat.UIPart) (converted sdkPart, ok bool) {
	if text, isReasoning, isText := getText(part.Part); isText {
		converted = sdkPart{Type: getSDKTextType(isReasoning), ID: part.ID, Text: &text, State: "done"}
		if part.IsStreaming {
			converted.State = "streaming"
		}
		return converted, true
	}
	switch p := part.Part.(type) {
	case chat.ToolCall:
		return x.newSDKToolPart(message, part, p)
	case chat.Usage:
		return sdkPart{}, false // it is in the message's metadata
	case chat.File:
		return sdkPart{Type: "file", MediaType: cmp.Or(p.ContentType, binaryType), Filename: p.Name, URL: x.formatFileURL(d, p)}, true
	case chat.Source:
		converted = sdkPart{Type: "source-url", SourceID: cmp.Or(p.ID, part.ID), URL: p.URL, Title: &p.Title}
		if p.URL == "" {
			converted.Type, converted.MediaType = "source-document", textType
		}
		return converted, true
	case chat.Data:
		return sdkPart{Type: dataPrefix + cmp.Or(p.Name, "json"), ID: p.ID, Data: normalizeJSON(p.Value)}, true
	}
	data, err := chat.MarshalPart(part.Part) // such as a result without its call
	return sdkPart{Type: dataPrefix + "acp", Data: data}, err == nil
}

func getSDKTextType(isReasoning bool) string {
	if isReasoning {
		return "reasoning"
	}
	return "text"
}

// normalizeJSON returns null for an absent value.
func normalizeJSON(value jsontext.Value) jsontext.Value {
	if len(value) == 0 {
		return jsontext.Value("null")
	}
	return value
}

// newSDKToolPart converts a tool call. A page sends its answers once every call in the message has an answer or
// a result, and sends again for as long as one is "approval-responded". So the states depend on the run's open waits.
func (x *exchange) newSDKToolPart(message chat.UIMessage, part chat.UIPart, call chat.ToolCall) (converted sdkPart, ok bool) {
	id, state := formatPartID(message.ID, part.ID), part.State
	converted = sdkPart{Type: toolPrefix + call.Name, ToolCallID: id, Input: normalizeJSON(call.Input), ProviderExecuted: new(true)}
	approval := &sdkApproval{ID: formatWaitID(message.ID, part), RequestReason: part.Prompt}
	if part.Approval != nil {
		approval.Approved, approval.Reason = &part.Approval.Approved, part.Approval.Reason
	}
	switch isWaiting := message.Status == chat.StatusWaiting; {
	case state == chat.ToolOutputAvailable:
		converted.Output = normalizeJSON(part.Result.Output)
	case state == chat.ToolOutputError:
		converted.ErrorText = part.Result.Error
	case state == chat.ToolOutputDenied:
		approval.Approved, approval.Reason = new(false), part.Result.Error
	case state == chat.ToolApprovalRequested:
	case part.Wait != nil: // the page runs it, when it gets the message that waits
		state, converted.ProviderExecuted = chat.ToolInputAvailable, new(!isWaiting || !x.mayAnswer(part.Wait))
	case message.Status == chat.StatusRunning:
	case message.Error != "":
		state, converted.ErrorText = chat.ToolOutputError, message.Error
	case state == chat.ToolApprovalResponded && slices.ContainsFunc(message.Parts, isAwaitingApproval):
	case state == chat.ToolInputAvailable && slices.ContainsFunc(message.Parts, isAwaitingApproval):
		return sdkPart{}, false // it has not started
	default:
		state = chat.ToolInputAvailable
	}
	converted.State = string(state)
	switch isApproved := approval.Approved != nil && *approval.Approved; state {
	case chat.ToolApprovalRequested, chat.ToolApprovalResponded, chat.ToolOutputDenied:
		converted.Approval = approval
	case chat.ToolOutputAvailable, chat.ToolOutputError:
		if isApproved {
			converted.Approval = approval
		}
	}
	return converted, true
}

func isAwaitingApproval(part chat.UIPart) bool { return part.State == chat.ToolApprovalRequested }
