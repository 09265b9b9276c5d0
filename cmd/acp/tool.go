package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// formatChatPart returns a part of package chat for a person, and false for any other part.
func formatChatPart(p acp.Part) (string, bool) {
	if !strings.Contains(strings.ToLower(p.ContentType), "application/acp-") {
		return "", false
	}
	parts, _ := chat.Parse(acp.Content{ContentType: p.ContentType, Body: p.Body}) // a malformed part is shown as it is
	if len(parts) != 1 {
		return "", false
	}
	switch part := parts[0].(type) {
	case chat.ToolCall:
		return fmt.Sprintf("[tool call %s]", formatToolCall(part)), true
	case chat.ToolResult:
		return fmt.Sprintf("[tool result %s]", part.FormatText()), true
	case chat.ApprovalRequest:
		return strings.TrimSpace(fmt.Sprintf("%s\n[yes or no: %s]", part.Prompt, formatToolCall(part.Call))), true
	case chat.ApprovalResponse:
		return strings.TrimSpace(map[bool]string{true: "[approved] ", false: "[denied] "}[part.Approved] + part.Reason), true
	case chat.Source:
		return fmt.Sprintf("[source %s]", strings.TrimSpace(part.Title+" "+cmp.Or(part.URL, part.ID))), true
	case chat.Usage:
		return fmt.Sprintf("[usage: %d input tokens, %d output tokens]", part.InputTokens, part.OutputTokens), true
	}
	return "", false
}

func formatToolCall(call chat.ToolCall) string {
	input := call.Input.Clone()
	_ = input.Compact() // it is valid or empty
	return fmt.Sprintf("%s %s", call.Name, input)
}

// maxToolSummary bounds a tool call or result outside "acp log", in characters.
const maxToolSummary = 300

// formatToolSummary returns an entry as one short line, if it is the agent's tool call or result.
func formatToolSummary(e acp.Entry) (string, bool) {
	if e.Type != acp.Output || e.Target != 0 || !hasMediaType(e.ContentType, chat.ToolCallType) && !hasMediaType(e.ContentType, chat.ToolResultType) {
		return "", false
	}
	line := strings.NewReplacer("\r", " ", "\n", " ").Replace(formatEntryBody(e))
	if short := fmt.Sprintf("%.*s", maxToolSummary, line); short != line {
		return short + "…]", true
	}
	return line, true
}

func hasMediaType(contentType, mediaType string) bool {
	name, _, _ := strings.Cut(contentType, ";")
	return strings.EqualFold(strings.TrimSpace(name), mediaType)
}

// reportToolCalls prints tool calls and their results on standard error, until an input's turn closes or ctx ends.
func reportToolCalls(ctx context.Context, d *acp.Dialog, out *acp.Outgoing) {
	input, err := out.Wait(ctx)
	if err != nil {
		return // whoever waits for the answer is told too
	}
	for ev, err := range d.EventsAfter(ctx, input.Position()) {
		switch ev := ev.(type) {
		case acp.Gap, acp.Rollback:
			return
		case acp.Entry:
			if err != nil || ev.Target >= input.Seq {
				return
			} else if line, ok := formatToolSummary(ev); ok {
				printNotice("%s", line)
			}
		}
	}
}
