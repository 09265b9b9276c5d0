package acphttp

import (
	"cmp"
	"encoding/base64"
	"encoding/json/jsontext"
	"net/http"
	"slices"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// The requests of AG-UI.

// An aguiRequest is a RunAgentInput. Of its messages, only the user's last one and the results of open tool calls are ever used.
type aguiRequest struct {
	ThreadID string        `json:"threadId"`
	RunID    string        `json:"runId"`
	Messages []aguiMessage `json:"messages"`
	Resume   []aguiResume  `json:"resume"`
}

type aguiMessage struct {
	ID           string         `json:"id"`
	Role         string         `json:"role"`
	Content      jsontext.Value `json:"content,omitzero"`
	ToolCalls    []object       `json:"toolCalls,omitzero"`
	ToolCallID   string         `json:"toolCallId,omitzero"`
	Error        string         `json:"error,omitzero"`
	ActivityType string         `json:"activityType,omitzero"`
}

type aguiResume struct {
	InterruptID string         `json:"interruptId"`
	Status      string         `json:"status"`
	Payload     jsontext.Value `json:"payload"`
}

// An aguiPart is a part of a user's message.
type aguiPart struct {
	Type   string  `json:"type"`
	Text   *string `json:"text,omitzero"`
	Source struct {
		Type     string `json:"type"`
		Value    string `json:"value"`
		MimeType string `json:"mimeType,omitzero"`
	} `json:"source,omitzero"`
}

var aguiMediaKinds = []string{"image", "audio", "video", "document"}

func (x *exchange) runAGUI() error {
	var request aguiRequest
	if err := x.readJSON(&request); err != nil {
		return err
	} else if request.RunID == "" || len(request.RunID) > maxNameLength {
		return newError(http.StatusBadRequest, "runId must have 1 to %d bytes, got %d", maxNameLength, len(request.RunID))
	}
	t, err := x.openThread(request.ThreadID)
	if err != nil {
		return err
	}
	input, err := request.apply(t)
	if err != nil {
		return err
	}
	threadID, runID := request.ThreadID, request.RunID // the request is not kept while the run lasts
	newRenderer := func(stream *responseStream) renderer { return newAGUIRenderer(t, threadID, runID, stream) }
	if input != 0 {
		return x.streamRun(t.dialog, input, eventStreamType, newRenderer)
	}
	stream := x.startStream(eventStreamType)
	defer stream.close()
	return newRenderer(stream).renderEnd(chat.UIMessage{}, true)
}

// apply stores what is new in the request, and returns the input whose turn responds to it.
// If nothing is new that is the last input, or 0 in an empty thread.
func (request *aguiRequest) apply(t *thread) (input uint64, err error) {
	runs, err := request.listAnsweredRuns()
	if err != nil {
		return 0, err
	}
	var s *submission
	if last := len(request.Messages) - 1; last >= 0 && request.Messages[last].Role == string(chat.RoleUser) && parseRun(request.Messages[last].ID) == 0 {
		s = &submission{id: request.Messages[last].ID}
		if last > 0 {
			s.previousID = request.Messages[last-1].ID
		}
		if s.parts, err = parseAGUIContent(request.Messages[last]); err != nil {
			return 0, err
		}
	}
	for _, run := range runs {
		if input, err = t.settleWaits(run, request.findAnswer); err != nil {
			return 0, err
		}
	}
	switch {
	case s != nil:
		return t.submit(*s)
	case input != 0 || !t.exists():
		return input, nil
	}
	recent, err := t.x.loadRun(t.dialog, lastRun)
	if err != nil {
		return 0, err
	}
	return recent.lastInput.Seq, nil
}

// maxAnsweredRuns bounds the runs whose waits one request answers.
const maxAnsweredRuns = 16

// listAnsweredRuns returns the runs that the request's resume entries, and its tool results after the user's last message, belong to.
func (request *aguiRequest) listAnsweredRuns() (runs []uint64, err error) {
	for _, resume := range request.Resume {
		run := parseRun(resume.InterruptID)
		if run == 0 || resume.Status != "resolved" && resume.Status != "cancelled" {
			return nil, newError(http.StatusBadRequest, "a resume entry must have an interruptId from this server, and the status resolved or cancelled, got %.100q and %.40q", resume.InterruptID, resume.Status)
		}
		runs = append(runs, run)
	}
	for _, message := range slices.Backward(request.Messages) {
		if message.Role == string(chat.RoleUser) {
			break
		} else if run := parseRun(message.ToolCallID); run != 0 && parseRun(message.ID) == 0 { // the server's own results have its IDs
			runs = append(runs, run)
		}
	}
	slices.Sort(runs)
	if runs = slices.Compact(runs); len(runs) > maxAnsweredRuns {
		return nil, newError(http.StatusBadRequest, "a request may answer the interrupts of %d runs, got %d", maxAnsweredRuns, len(runs))
	}
	return runs, nil
}

// findAnswer returns the request's answer to the wait of a part.
func (request *aguiRequest) findAnswer(message chat.UIMessage, asked chat.UIPart) (acp.Content, bool) {
	id, wait := formatWaitID(message.ID, asked), *asked.Wait
	if i := slices.IndexFunc(request.Resume, func(resume aguiResume) bool { return resume.InterruptID == id }); i >= 0 {
		var text string
		var approval struct {
			Approved *bool  `json:"approved"`
			Reason   string `json:"reason"`
		}
		switch resume, isApproval := request.Resume[i], isAwaitingApproval(asked); {
		case resume.Status == "cancelled" && isApproval:
			return chat.ApprovalResponse{}.Content().Settling(wait), true
		case resume.Status == "cancelled":
			return acp.CancelRun(wait), true
		case isApproval && decodeJSON(resume.Payload, &approval) == nil && approval.Approved != nil:
			return chat.ApprovalResponse{Approved: *approval.Approved, Reason: approval.Reason}.Content().Settling(wait), true
		case resume.Payload.Kind() == jsontext.KindString && decodeJSON(resume.Payload, &text) == nil:
			return acp.Text(text).Settling(wait), true
		default:
			return acp.Content{ContentType: jsonType, Body: normalizeJSON(resume.Payload)}.Settling(wait), true
		}
	}
	call, isCall := asked.Part.(chat.ToolCall)
	i := slices.IndexFunc(request.Messages, func(m aguiMessage) bool { return m.Role == string(chat.RoleTool) && m.ToolCallID == id })
	if !isCall || isAwaitingApproval(asked) || i < 0 {
		return acp.Content{}, false
	}
	result := chat.ToolResult{CallID: call.ID, Output: request.Messages[i].Content, Error: request.Messages[i].Error}
	if text := ""; decodeJSON(result.Output, &text) == nil && jsontext.Value(text).IsValid() { // clients send JSON in a string
		result.Output = jsontext.Value(text)
	}
	return result.Content().Settling(wait), true
}

// parseAGUIContent converts the content of a user's message.
func parseAGUIContent(message aguiMessage) (parts chat.Parts, err error) {
	var content []aguiPart
	switch {
	case message.ID == "" || len(message.Content) == 0:
		return nil, newError(http.StatusBadRequest, "a user's message must have an id and content")
	case message.Content.Kind() == jsontext.KindString:
		content = []aguiPart{{Type: "text"}}
		err = decodeJSON(message.Content, &content[0].Text)
	default:
		err = decodeJSON(message.Content, &content)
	}
	if err != nil {
		return nil, err
	}
	for _, p := range content {
		var part chat.Part
		switch source, isMedia := p.Source, slices.Contains(aguiMediaKinds, p.Type); {
		case p.Type == "text" && p.Text != nil:
			part = chat.Text{Text: *p.Text}
		case isMedia && source.Type == "url":
			part, err = parseFileURL(source.Value, source.MimeType, "")
		case isMedia && source.Type == "data":
			data, decodeErr := base64.StdEncoding.DecodeString(source.Value)
			if part = (chat.File{ContentType: cmp.Or(source.MimeType, binaryType), Data: data}); decodeErr != nil {
				err = newError(http.StatusBadRequest, "the data of a part is not base64: %v", decodeErr)
			}
		default:
			err = newError(http.StatusBadRequest, "a part of a user's message must be text, or one of %v with a data or url source, got %.40q", aguiMediaKinds, p.Type)
		}
		if err != nil {
			return nil, err
		}
		parts = append(parts, part)
	}
	return parts, nil
}
