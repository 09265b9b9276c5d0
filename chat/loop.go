package chat

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/acp/acp"
)

// A Model makes one call to a language model. It passes [Text] and [Reasoning] to emit in fragments
// as they arrive, and other parts whole. It must not call emit concurrently, or after it has returned.
// It returns an error if the answer is incomplete.
type Model func(ctx context.Context, messages []Message, emit func(Part) error) error

// A Loop is the state of a tool loop. A run has one, which each of its turns creates
// again and restores by replaying the same calls. It is not safe for concurrent use.
type Loop struct {
	// Messages is what the next model call gets. The agent may change it between calls.
	Messages []Message

	turn    *acp.Turn
	round   int
	counter CallCounter
}

// NewLoop returns a loop that starts with messages, such as those from [LoadMessages].
func NewLoop(t *acp.Turn, messages []Message) *Loop {
	return &Loop{Messages: slices.Clone(messages), turn: t}
}

// CallModel runs model as the step "model/N", adds its answer to Messages, and returns the tool calls in it.
// The answer streams to the principal and is logged with the step's result; a failed attempt is discarded.
// If it has no tool calls, its text is the turn's reply, and the agent should return.
func (l *Loop) CallModel(ctx context.Context, model Model, opts ...acp.StepOption) ([]ToolCall, error) {
	parts, err := acp.StreamStep(ctx, l.turn, fmt.Sprint("model/", l.round), func(ctx context.Context, _ string, out *acp.StepOutput) (Parts, error) {
		output := modelOutput{step: out, counter: CallCounter{maps.Clone(l.counter.counts)}}
		if err := model(ctx, slices.Clip(l.Messages), output.emitPart); err != nil {
			return nil, err
		}
		return output.finish()
	}, opts...)
	if err != nil {
		return nil, err
	}
	l.round++
	calls := parts.ToolCalls()
	l.Messages = append(l.Messages, Message{RoleAssistant, slices.DeleteFunc(parts, isUsage)})
	for _, call := range calls {
		l.counter.Assign(call)
	}
	return calls, nil
}

// AddResult adds the result of a tool call to Messages. It logs nothing.
func (l *Loop) AddResult(result ToolResult) {
	if len(l.Messages) == 0 || l.Messages[len(l.Messages)-1].Role != RoleTool {
		l.Messages = append(l.Messages, Message{Role: RoleTool})
	}
	last := &l.Messages[len(l.Messages)-1]
	last.Parts = append(slices.Clip(last.Parts), result)
}

func isUsage(part Part) bool {
	_, ok := part.(Usage)
	return ok
}

// A modelOutput collects one attempt of a model call.
type modelOutput struct {
	step            *acp.StepOutput
	counter         CallCounter
	reasoning, text strings.Builder
	otherParts      Parts
}

func (o *modelOutput) emitPart(part Part) error {
	switch typed := part.(type) {
	case Text:
		return o.writeFragment(TextType, &o.text, typed.Text)
	case Reasoning:
		return o.writeFragment(ReasoningType, &o.reasoning, typed.Text)
	case ToolCall:
		if typed.Name == "" {
			return errors.New("chat: the model emitted a ToolCall with an empty Name")
		}
		part = o.counter.Assign(typed)
	case nil:
		return errors.New("chat: the model emitted a nil Part")
	}
	o.otherParts = append(o.otherParts, part)
	return o.step.Append(part.Content())
}

func (o *modelOutput) writeFragment(contentType string, buffer *strings.Builder, fragment string) error {
	if fragment == "" {
		return nil
	}
	if _, err := io.WriteString(o.step.Stream(contentType), fragment); err != nil {
		return err
	}
	buffer.WriteString(fragment)
	return nil
}

func (o *modelOutput) finish() (parts Parts, err error) {
	if o.reasoning.Len() > 0 {
		parts = append(parts, Reasoning{toValidUTF8(o.reasoning.String())})
	}
	if o.text.Len() > 0 {
		parts = append(parts, Text{toValidUTF8(o.text.String())})
		if len(o.otherParts.ToolCalls()) == 0 {
			err = o.step.Stream(TextType).MakeReply()
		}
	}
	return append(parts, o.otherParts...), err
}
