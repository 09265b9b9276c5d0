package acphttp_test

import (
	"context"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

const (
	firstHalf  = "Première moitié, "
	secondHalf = "and the rest."
)

// A scriptedAgent takes the first word of an input as a command, and echoes any other input. The second word
// names a gate: a file in its directory, which a test in any process creates to let the turn continue.
type scriptedAgent struct{ directory string }

func (a scriptedAgent) isOpen(gate string) bool {
	_, err := os.Stat(filepath.Join(a.directory, gate))
	return err == nil
}

func (a scriptedAgent) waitForGate(ctx context.Context, gate string) error {
	for !a.isOpen(gate) {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

func (a scriptedAgent) Respond(ctx context.Context, t *acp.Turn) error {
	parts, err := chat.ParseEntry(t.Input)
	if err != nil {
		return err
	}
	text := chat.Parts(parts).Text()
	replyWith := func(format string, args ...any) error { return t.ReplyWith(acp.Text(fmt.Sprintf(format, args...))) }
	switch command, gate, _ := strings.Cut(text, " "); command {
	case "stream":
		return errors.Join(replyWith(firstHalf), a.waitForGate(ctx, gate), replyWith(secondHalf))
	case "discard":
		draft := t.Stream(chat.TextType)
		_, err := io.WriteString(draft, "wrong")
		return errors.Join(chat.Append(ctx, t, chat.Text{Text: "kept"}), err, a.waitForGate(ctx, gate), draft.Discard(), replyWith("right"))
	case "fail":
		key, err := acp.Step(ctx, t, "pay", func(_ context.Context, key string) (string, error) { return key, a.recordEffect(gate) })
		if err != nil || !a.isOpen(gate) {
			return &acp.AbortError{Reason: "the model is down"}
		}
		return replyWith("paid with a key of %d bytes", len(key))
	case "parts":
		call := chat.ToolCall{ID: "c", Name: "search", Input: jsontext.Value(`{"q":1}`)}
		return errors.Join(chat.Append(ctx, t, chat.Reasoning{Text: "thinking"}, call, chat.ToolResult{CallID: "c", Output: jsontext.Value(`[2]`)},
			call, chat.ToolResult{CallID: "c", Error: "no index"}, chat.Source{URL: "https://example.com/", Title: "Example"},
			chat.Data{Name: "weather", Value: jsontext.Value(`{"sun":true}`)}, chat.File{ContentType: "image/png", Data: []byte{1, 2}},
			chat.Usage{InputTokens: 3, OutputTokens: 4}), replyWith("done"))
	case "approve":
		return a.refundWithApproval(ctx, t, gate)
	case "twice": // two approvals for one call, as for the calls of a sub-agent
		call := chat.ToolCall{ID: "c", Name: "delegate", Input: jsontext.Value(`{}`)}
		for _, name := range []string{"first", "second"} {
			if _, err := acp.Await[chat.ApprovalResponse](ctx, t, name, acp.WaitOptions{Question: chat.ApprovalRequest{Prompt: name, Call: call}.Content()}); err != nil {
				return err
			}
		}
		return replyWith("both are approved")
	case "device":
		call := chat.ToolCall{ID: "c", Name: "locate", Input: jsontext.Value(`{}`)}
		if err := chat.Append(ctx, t, call); err != nil {
			return err
		}
		result, err := chat.RunOnDevice(ctx, t, call, 0)
		if err != nil {
			return err
		}
		return replyWith("located %s", result.Output)
	case "question":
		city, err := acp.Await[string](ctx, t, "city", acp.WaitOptions{Question: acp.Text("Which city?")})
		if err != nil {
			return err
		}
		return replyWith("booked %s", city)
	case "ask":
		return t.AskPrincipal(acp.Text("Sure?"))
	case "history":
		messages, err := chat.LoadMessages(ctx, t)
		var texts []string
		for _, message := range messages {
			texts = append(texts, message.Parts.Text())
		}
		return errors.Join(err, replyWith("%s", strings.Join(texts, "|")))
	case "large":
		for range 24 {
			if _, err := t.Append(ctx, acp.Text(strings.Repeat("x", 512<<10))); err != nil {
				return err
			}
		}
		return replyWith("done")
	}
	if _, isAnswer, _ := t.Question(ctx); isAnswer {
		text = "answered " + text
	}
	for _, part := range parts {
		if file, ok := part.(chat.File); ok && file.Asset != nil {
			content, err := t.OpenAsset(ctx, *file.Asset)
			if err != nil {
				return err
			}
			data, _ := io.ReadAll(content)
			text += fmt.Sprintf(" [%s %s]", file.Name, data)
			content.Close()
		}
	}
	return replyWith("echo: %s", text)
}

// refundWithApproval logs two calls, and stops at the first until that is approved.
func (a scriptedAgent) refundWithApproval(ctx context.Context, t *acp.Turn, gate string) error {
	refund, notify := chat.ToolCall{ID: "1", Name: "refund", Input: jsontext.Value(`{"order":7}`)}, chat.ToolCall{ID: "2", Name: "notify"}
	if err := chat.Append(ctx, t, refund, notify); err != nil {
		return err
	}
	response, err := chat.AskApproval(ctx, t, refund, "Refund 7?", time.Hour)
	if err != nil {
		return err
	} else if !response.Approved {
		return t.ReplyWith(acp.Text("not refunded"))
	}
	for _, call := range []chat.ToolCall{refund, notify} {
		if _, err := chat.RunTool(ctx, t, call, func(context.Context, string, any) (string, error) {
			return "ok", a.recordEffect(gate + "." + call.Name)
		}); err != nil {
			return err
		}
	}
	return t.ReplyWith(acp.Text("refunded"))
}

// recordEffect appends a byte to a file, whose size so counts a side effect.
func (a scriptedAgent) recordEffect(name string) error {
	file, err := os.OpenFile(filepath.Join(a.directory, name+".count"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write([]byte{'.'})
	return errors.Join(err, file.Close())
}
