// Package chat is one vocabulary for what agents log: text, reasoning, tool calls and their results,
// approvals, sources, files, usage and custom data. Each is a [Part] with a media type.
//
// An agent reads its history with [LoadMessages], calls a model with a [Loop], and handles tool calls
// with [RunTool], [AskApproval] and [RunOnDevice]. A user interface passes a dialog's events to a [Conversation].
package chat

import (
	"cmp"
	"encoding/json/jsontext"
	"strings"

	"github.com/acp/acp"
)

// The media types of the parts.
const (
	TextType             = "text/plain"
	ReasoningType        = "text/acp-reasoning"
	ToolCallType         = "application/acp-tool-call+json"
	ToolResultType       = "application/acp-tool-result+json"
	ApprovalRequestType  = "application/acp-approval-request+json"
	ApprovalResponseType = "application/acp-approval-response+json"
	SourceType           = "application/acp-source+json"
	UsageType            = "application/acp-usage+json"
	DataType             = "application/acp-data+json"
	FileType             = "application/acp-file+json"
)

// A Part is a [Text], [Reasoning], [ToolCall], [ToolResult], [ApprovalRequest],
// [ApprovalResponse], [Source], [Usage], [Data] or [File], as a value.
type Part interface {
	// Content returns the part as an event for a log. [Parse] is its inverse.
	Content() acp.Content
	// getTag returns the member "type" of the part's tagged JSON form.
	getTag() string
}

// Text is what a person or a model says.
type Text struct {
	Text string `json:"text"`
}

// Reasoning is the text that a model writes before its answer.
type Reasoning struct {
	Text string `json:"text"`
}

// A ToolCall is a model's request to run a tool.
type ToolCall struct {
	// ID pairs the call with its [ToolResult].
	ID    string         `json:"id"`
	Name  string         `json:"name"`
	Input jsontext.Value `json:"input"`
	// Occurrence is how many earlier calls of the run had the same Name and Input. A [CallCounter] sets it.
	Occurrence int `json:"occurrence,omitzero"`
}

// A ToolResult is the outcome of a [ToolCall]: an Output, an Error or a denial.
type ToolResult struct {
	CallID string         `json:"callId"`
	Output jsontext.Value `json:"output,omitzero"`
	// Error says why the tool failed, or why the call was denied.
	Error  string `json:"error,omitzero"`
	Denied bool   `json:"denied,omitzero"`
}

// An ApprovalRequest is the question of a wait that asks the principal to allow a call.
type ApprovalRequest struct {
	Prompt string   `json:"prompt"`
	Call   ToolCall `json:"call"`
}

// An ApprovalResponse answers an [ApprovalRequest]. Bind its Content to the wait with [acp.Content.Settling].
type ApprovalResponse struct {
	Approved bool   `json:"approved"`
	Reason   string `json:"reason,omitzero"`
}

// A Source is a document that an answer is based on.
type Source struct {
	ID    string `json:"id,omitzero"`
	URL   string `json:"url,omitzero"`
	Title string `json:"title,omitzero"`
}

// Usage is the token count of one model call.
type Usage struct {
	Model             string `json:"model,omitzero"`
	InputTokens       int    `json:"inputTokens,omitzero"`
	OutputTokens      int    `json:"outputTokens,omitzero"`
	ReasoningTokens   int    `json:"reasoningTokens,omitzero"`   // included in OutputTokens
	CachedInputTokens int    `json:"cachedInputTokens,omitzero"` // included in InputTokens
}

// Data is any JSON value that the application defines.
type Data struct {
	Name  string         `json:"name,omitzero"`
	ID    string         `json:"id,omitzero"`
	Value jsontext.Value `json:"value"`
}

// A File has its bytes in Data, in an Asset of the dialog, or at a URL. This package never fetches the URL.
type File struct {
	ContentType, Name, URL string
	Data                   []byte
	Asset                  *acp.Asset
}

func (Text) getTag() string             { return "text" }
func (Reasoning) getTag() string        { return "reasoning" }
func (ToolCall) getTag() string         { return "tool-call" }
func (ToolResult) getTag() string       { return "tool-result" }
func (ApprovalRequest) getTag() string  { return "approval-request" }
func (ApprovalResponse) getTag() string { return "approval-response" }
func (Source) getTag() string           { return "source" }
func (Usage) getTag() string            { return "usage" }
func (Data) getTag() string             { return "data" }
func (File) getTag() string             { return "file" }

// Content implements [Part].
func (p Text) Content() acp.Content { return acp.Text(p.Text) }

// Content implements [Part].
func (p Reasoning) Content() acp.Content {
	return acp.Content{ContentType: ReasoningType, Body: []byte(p.Text)}
}

// Content implements [Part].
func (p ToolCall) Content() acp.Content { return encodeContent(ToolCallType, p) }

// Content implements [Part].
func (p ToolResult) Content() acp.Content { return encodeContent(ToolResultType, p) }

// Content implements [Part].
func (p ApprovalRequest) Content() acp.Content { return encodeContent(ApprovalRequestType, p) }

// Content implements [Part].
func (p ApprovalResponse) Content() acp.Content { return encodeContent(ApprovalResponseType, p) }

// Content implements [Part].
func (p Source) Content() acp.Content { return encodeContent(SourceType, p) }

// Content implements [Part].
func (p Usage) Content() acp.Content { return encodeContent(UsageType, p) }

// Content implements [Part].
func (p Data) Content() acp.Content { return encodeContent(DataType, p) }

// Content implements [Part].
func (p File) Content() acp.Content {
	if p.Asset != nil {
		asset := *p.Asset
		asset.ContentType, asset.Name = cmp.Or(p.ContentType, asset.ContentType), cmp.Or(p.Name, asset.Name)
		asset.Location = cmp.Or(p.URL, asset.Location)
		return acp.Content{}.With(asset)
	}
	if p.Name == "" && p.URL == "" && isFileType(p.ContentType) {
		return acp.Content{ContentType: p.ContentType, Body: p.Data}
	}
	return encodeContent(FileType, p)
}

// FormatText returns the result as text, for a model whose API takes no other form.
func (p ToolResult) FormatText() string {
	switch {
	case p.Denied:
		return strings.TrimSpace("The call was denied. " + p.Error)
	case p.Error != "":
		return "Error: " + p.Error
	case p.Output.Kind() == jsontext.KindString:
		if text, err := jsontext.AppendUnquote(nil, p.Output); err == nil {
			return string(text)
		}
	}
	return string(p.Output)
}

// Parts is a list of parts. In JSON it is an array of the forms that [MarshalPart] returns.
type Parts []Part

// Text returns the concatenation of the [Text] parts.
func (parts Parts) Text() string {
	var text strings.Builder
	for _, part := range selectParts[Text](parts) {
		text.WriteString(part.Text)
	}
	return text.String()
}

// ToolCalls returns the [ToolCall] parts.
func (parts Parts) ToolCalls() []ToolCall { return selectParts[ToolCall](parts) }

func selectParts[T Part](parts Parts) (selected []T) {
	for _, part := range parts {
		if typed, ok := part.(T); ok {
			selected = append(selected, typed)
		}
	}
	return selected
}
