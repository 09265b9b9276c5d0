// Package eino serves an agent of the Eino framework as a durable [acp.Agent].
//
// [NewAgent] maps the agent's events to the parts of package chat, and its interrupts to waits. [NewChatModelAgent],
// or [WrapModel] and [NewToolMiddleware], make each model and tool call a step, so that no replay repeats it.
package eino

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/cloudwego/eino/adk"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

type agent struct {
	root        adk.Agent
	runOptions  []adk.AgentRunOption
	loadOptions []chat.LoadOption
	// interruptTypes is indexed by the result of formatType for an interrupt's info.
	interruptTypes map[string]interruptType
}

// An Option configures [NewAgent].
type Option func(*agent)

// WithRunOptions passes opts to each run and resumption of the Eino agent.
func WithRunOptions(opts ...adk.AgentRunOption) Option {
	return func(a *agent) { a.runOptions = append(a.runOptions, opts...) }
}

// WithLoadOptions passes opts to [chat.LoadMessages], which builds the agent's input from the dialog.
func WithLoadOptions(opts ...chat.LoadOption) Option {
	return func(a *agent) { a.loadOptions = append(a.loadOptions, opts...) }
}

// NewAgent returns an agent that runs root for each input, with the dialog's earlier messages.
// A run is aborted if root starts a model or tool call that is not a step: see [NewChatModelAgent].
func NewAgent(root adk.Agent, opts ...Option) acp.Agent {
	a := &agent{root: root, interruptTypes: map[string]interruptType{}}
	WithInterrupt[chat.ApprovalRequest, chat.ApprovalResponse](nil)(a)
	for _, apply := range opts {
		apply(a)
	}
	return a
}

// NewChatModelAgent is [adk.NewChatModelAgent] for an agent whose model and tool calls are steps.
// It does not change config. Outside [NewAgent], the result behaves as Eino's own does.
func NewChatModelAgent(ctx context.Context, config *adk.ChatModelAgentConfig) (*adk.ChatModelAgent, error) {
	for i, handler := range config.Handlers {
		// It would run inside the tool's step, so a replay would lose the tool's action.
		if reflect.TypeOf(handler) == reflect.TypeOf(adk.NewEventSenderToolWrapper()) {
			return nil, fmt.Errorf("eino: Handlers[%d] is adk.NewEventSenderToolWrapper, which is not supported", i)
		}
	}
	c := *config
	c.Handlers = append(slices.Clip(c.Handlers), modelHandler{new(adk.BaseChatModelAgentMiddleware)})
	c.ToolsConfig.ToolCallMiddlewares = slices.Insert(slices.Clone(c.ToolsConfig.ToolCallMiddlewares), 0, NewToolMiddleware())
	return adk.NewChatModelAgent(ctx, &c)
}

// Respond runs one segment after another. A replay skips those that have ended, and so gets the same interrupts.
func (a *agent) Respond(ctx context.Context, t *acp.Turn) error {
	if a.root == nil {
		return errors.New("eino: NewAgent was called with a nil root")
	}
	var previous segmentResult
	var answers map[string]any
	for index := 0; ; index++ {
		s := &segment{agent: a, turn: t, index: index, callNames: previous.CallNames}
		result, err := acp.Step(ctx, t, fmt.Sprint("eino/segment/", index), func(ctx context.Context, key string) (segmentResult, error) {
			if index == 0 {
				s.callNames = newCallNames(key)
			}
			return s.run(ctx, answers)
		})
		if err != nil {
			return err
		}
		if len(result.Interrupts) == 0 {
			if !s.hasReply && len(result.Reply) > 0 {
				return t.ReplyWith(acp.Text(string(result.Reply)))
			}
			return nil
		}
		if answers, err = a.awaitAnswers(ctx, t, index, result.Interrupts); err != nil {
			return err
		}
		previous = result
	}
}
