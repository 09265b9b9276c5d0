package chat

import (
	"context"
	"fmt"
	"slices"

	"github.com/acp/acp"
)

// A Role says who a message is from.
type Role string

// The roles.
const (
	RoleUser      Role = "user"      // the principal
	RoleAssistant Role = "assistant" // the agent
	RoleTool      Role = "tool"      // only [ToolResult] parts
	RoleSystem    Role = "system"    // an input that the server started, such as a timer
)

// A Message is one message of a model's context.
type Message struct {
	Role  Role  `json:"role"`
	Parts Parts `json:"parts"`
}

// NewInputMessage returns the message for an input, such as one from [acp.Turn.TakeInputs].
// It has only [Text], [File] and [Data]: any other part becomes Data, so a principal cannot forge a tool result.
func NewInputMessage(input acp.Entry) Message {
	if input.Link().Kind == acp.LinkStarted {
		return Message{RoleSystem, parseInput(input)}
	}
	return Message{RoleUser, parseInput(input)}
}

const (
	defaultBudget = 256 << 10
	// LoadMessages reads minWindow entries, and extends that until the budget is used or a limit is reached.
	minWindow       = 32
	maxWindowGrowth = 32
	maxWindow       = 16_384
	maxWindowBytes  = 64 << 20
)

// A LoadOption configures [LoadMessages].
type LoadOption func(*budget)

type budget struct {
	limit   int
	getCost func(Message) int
}

// WithBudget limits the total cost of the messages before the input. getCost may count tokens; if nil,
// the cost is the size in bytes, without that of assets. The default limit is 256 KiB.
func WithBudget(limit int, getCost func(Message) int) LoadOption {
	return func(b *budget) {
		b.limit = limit
		if getCost != nil {
			b.getCost = getCost
		}
	}
}

func countBytes(m Message) (size int) {
	for _, part := range m.Parts {
		if text, isText := part.(Text); isText { // that saves a copy
			size += len(text.Text)
		} else {
			size += len(part.Content().Body)
		}
	}
	return size
}

// LoadMessages returns the context for a model: the latest earlier runs that fit the budget, and then the run's input.
//
// Each run is whole and follows its own input, however they were interleaved in the log. Each [ToolCall] is followed
// by a result, which is an error if the log has none yet. Every attempt and turn of a run gets the same messages,
// unless entries were discarded meanwhile; they never include the run's own output.
// It reads back at most 16,384 entries or 64 MiB.
func LoadMessages(ctx context.Context, t *acp.Turn, opts ...LoadOption) ([]Message, error) {
	b := budget{defaultBudget, countBytes}
	for _, apply := range opts {
		apply(&b)
	}
	if b.limit < 0 {
		return nil, fmt.Errorf("chat: the limit of WithBudget must be >= 0, got %d", b.limit)
	}
	run := t.Input.Seq
	var window []acp.Entry // newest first
	size, nextLength := 0, minWindow
	for e, err := range t.History(ctx, acp.Range{Reverse: true}) {
		if err != nil {
			return nil, err
		}
		// Turns run in order, so the run's first turn began after its input and after the last closing entry of an earlier one.
		if isRunStart := e.Seq <= run || e.Target != 0 && e.Target < run; len(window) == 0 && !isRunStart {
			continue
		}
		window, size = append(window, e), size+len(e.Body)
		if len(window) == maxWindow || size > maxWindowBytes {
			break
		}
		if len(window) == nextLength {
			messages, cost := b.selectMessages(window, run)
			if cost > b.limit {
				return append(messages, NewInputMessage(t.Input)), nil
			}
			// Each selection starts over, so the next window is a quarter more than this one predicts.
			nextLength = int(float64(nextLength) * min(max(1.25*float64(b.limit)/float64(max(cost, 1)), 2), maxWindowGrowth))
		}
	}
	messages, _ := b.selectMessages(window, run)
	return append(messages, NewInputMessage(t.Input)), nil
}

// selectMessages returns the messages of the latest runs before run that are wholly in window and within the budget.
// If cost exceeds the limit, a larger window would add nothing.
func (b budget) selectMessages(window []acp.Entry, run uint64) (messages []Message, cost int) {
	if len(window) == 0 {
		return nil, 0
	}
	entries := slices.Clone(window)
	slices.Reverse(entries)
	all := NewConversation(entries).messages
	// These hold the newest message first. A run's messages are adjacent, and are added to messages together.
	var group []Message
	for i, m := range slices.Backward(all) {
		if m.Run >= run || m.Run != 0 && m.Run < entries[0].Seq {
			continue
		}
		for _, message := range slices.Backward(m.convertForModel()) {
			group, cost = append(group, message), cost+b.getCost(message)
		}
		if cost > b.limit {
			break
		}
		if i == 0 || m.Run == 0 || all[i-1].Run != m.Run {
			messages, group = append(messages, group...), nil
		}
	}
	slices.Reverse(messages)
	return messages, cost
}

// convertForModel splits a message into the rounds of its tool loop.
func (m *messageState) convertForModel() (messages []Message) {
	var output, results, answers Parts
	flushRound := func() {
		for _, message := range []Message{{m.Role, output}, {RoleTool, results}, {RoleUser, answers}} {
			if len(message.Parts) > 0 {
				messages = append(messages, message)
			}
		}
		output, results, answers = nil, nil, nil
	}
	round := 0
	for _, part := range m.Parts {
		if m.roundByPart[part.ID] != round {
			flushRound()
			round = m.roundByPart[part.ID]
		}
		switch typed := part.Part.(type) {
		case Usage, ToolResult: // model APIs reject a result without its call
			continue
		case ToolCall:
			result := ToolResult{CallID: typed.ID, Error: "the call has no result: its run is " + string(m.Status)}
			if part.Result != nil {
				result = *part.Result
			}
			results = append(results, result)
		}
		output, answers = append(output, part.Part), append(answers, part.Answer...)
	}
	flushRound()
	return messages
}
