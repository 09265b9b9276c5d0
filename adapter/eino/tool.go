package eino

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// NewToolMiddleware returns a middleware that makes each tool call a step, for a tools node that [NewChatModelAgent] does not build.
// It must be the first of ToolCallMiddlewares. A streamed result is passed on whole. Outside [NewAgent] it does nothing.
func NewToolMiddleware() compose.ToolMiddleware {
	return compose.ToolMiddleware{
		Invokable: func(next compose.InvokableToolEndpoint) compose.InvokableToolEndpoint {
			return wrapEndpoint(next, func(output *compose.ToolOutput) (toolResult, error) {
				return toolResult{Text: output.Result}, nil
			}, func(result toolResult) *compose.ToolOutput { return &compose.ToolOutput{Result: result.Text} })
		},
		Streamable: func(next compose.StreamableToolEndpoint) compose.StreamableToolEndpoint {
			return wrapEndpoint(next, func(output *compose.StreamToolOutput) (toolResult, error) {
				chunks, err := collectStream(output.Result)
				return toolResult{Text: strings.Join(chunks, "")}, err
			}, func(result toolResult) *compose.StreamToolOutput {
				return &compose.StreamToolOutput{Result: schema.StreamReaderFromArray([]string{result.Text})}
			})
		},
		EnhancedInvokable: func(next compose.EnhancedInvokableToolEndpoint) compose.EnhancedInvokableToolEndpoint {
			return wrapEndpoint(next, func(output *compose.EnhancedInvokableToolOutput) (toolResult, error) {
				return toolResult{Enhanced: output.Result}, nil
			}, func(result toolResult) *compose.EnhancedInvokableToolOutput {
				return &compose.EnhancedInvokableToolOutput{Result: result.Enhanced}
			})
		},
		EnhancedStreamable: func(next compose.EnhancedStreamableToolEndpoint) compose.EnhancedStreamableToolEndpoint {
			return wrapEndpoint(next, func(output *compose.EnhancedStreamableToolOutput) (result toolResult, err error) {
				chunks, err := collectStream(output.Result)
				if err == nil {
					result.Enhanced, err = schema.ConcatToolResults(chunks)
				}
				return result, err
			}, func(result toolResult) *compose.EnhancedStreamableToolOutput {
				return &compose.EnhancedStreamableToolOutput{Result: schema.StreamReaderFromArray([]*schema.ToolResult{result.Enhanced})}
			})
		},
	}
}

func collectStream[T any](stream *schema.StreamReader[T]) (chunks []T, err error) {
	for chunk, err := range iterateStream(stream) {
		if err != nil {
			return nil, err
		}
		chunks = append(chunks, chunk)
	}
	return chunks, nil
}

// wrapEndpoint runs one of Eino's four kinds of tool endpoint as a step.
func wrapEndpoint[Output any](next func(context.Context, *compose.ToolInput) (*Output, error),
	toResult func(*Output) (toolResult, error), toOutput func(toolResult) *Output) func(context.Context, *compose.ToolInput) (*Output, error) {
	return func(ctx context.Context, input *compose.ToolInput) (*Output, error) {
		if getScope(ctx).segment == nil {
			return next(ctx, input)
		}
		result, err := runToolStep(ctx, newToolCall(input.CallID, input.Name, input.Arguments), func(ctx context.Context) (toolResult, error) {
			output, err := next(ctx, input)
			if err != nil {
				return toolResult{}, err
			}
			return toResult(output)
		})
		if err != nil {
			return nil, err
		}
		return toOutput(result), nil
	}
}

// A toolResult is the output of a tool call, and its effects on Eino's state, which a replay must restore.
type toolResult struct {
	Text     string
	Enhanced *schema.ToolResult

	Action                        *adk.AgentAction
	ReturnsDirectly               bool
	SessionValues, RunLocalValues map[string]any
	DeletedRunLocalKeys           []string
}

func runToolStep(ctx context.Context, call chat.ToolCall, invoke func(context.Context) (toolResult, error)) (toolResult, error) {
	parent := getScope(ctx)
	s := parent.segment
	name, release := s.assignCallName(ctx, call)
	current := scope{segment: s, name: name, key: computeDigest(s.callNames.RunKey, name), outermostCall: cmp.Or(parent.outermostCall, &call)}
	// An interrupt commits an empty result, which keeps the state and timers that nested steps have written.
	// A replay needs Eino's interrupt signal, so it calls the tool again in the next step.
	for attempt := 0; ; attempt++ {
		var interruptErr error
		isReplay := true
		encoded, err := acp.Step(ctx, s.turn, fmt.Sprintf("eino/%d/tool/%s/%d", s.index, name, attempt), func(ctx context.Context, _ string) ([]byte, error) {
			isReplay = false
			result, err := recordEffects(context.WithValue(ctx, scopeKey{}, current), call.ID, invoke)
			if _, isInterrupt := compose.IsInterruptRerunError(err); isInterrupt {
				interruptErr = err
				return nil, nil
			} else if err != nil {
				return nil, err
			}
			if parent.name == "" {
				flushEvents(ctx)
			}
			return encodeResult(result)
		})
		switch {
		case err != nil:
			return toolResult{}, err
		case interruptErr != nil:
			return toolResult{}, interruptErr
		case len(encoded) > 0:
			release()
			result, err := decodeResult[toolResult](encoded)
			if isReplay && err == nil {
				result.restoreEffects(ctx, call.ID)
			}
			return result, err
		}
	}
}

type agentState = adk.State //nolint:staticcheck // Eino has no other way to read the action that a tool has sent

// accessState calls access with the state of the enclosing ChatModelAgent, if there is one.
func accessState(ctx context.Context, access func(*agentState)) {
	_ = compose.ProcessState(ctx, func(_ context.Context, state *agentState) error {
		access(state)
		return nil
	})
}

func recordEffects(ctx context.Context, callID string, invoke func(context.Context) (toolResult, error)) (toolResult, error) {
	sessionValues := adk.GetSessionValues(ctx)
	var runLocalValues map[string]any
	accessState(ctx, func(state *agentState) { runLocalValues = maps.Clone(state.Extra) })
	result, err := invoke(ctx)
	result.SessionValues = selectChangedValues(sessionValues, adk.GetSessionValues(ctx))
	accessState(ctx, func(state *agentState) {
		result.Action, result.ReturnsDirectly = state.ToolGenActions[callID], state.HasReturnDirectly && state.ReturnDirectlyToolCallID == callID
		result.RunLocalValues = selectChangedValues(runLocalValues, state.Extra)
		for key := range runLocalValues {
			if _, found := state.Extra[key]; !found {
				result.DeletedRunLocalKeys = append(result.DeletedRunLocalKeys, key)
			}
		}
	})
	return result, err
}

func selectChangedValues(before, after map[string]any) map[string]any {
	changed := maps.Clone(after)
	maps.DeleteFunc(changed, func(key string, value any) bool { return reflect.DeepEqual(before[key], value) })
	return changed
}

// restoreEffects ignores errors, which arise only outside a ChatModelAgent, where the tool had no such effect.
func (r *toolResult) restoreEffects(ctx context.Context, callID string) {
	adk.AddSessionValues(ctx, r.SessionValues)
	for key, value := range r.RunLocalValues {
		_ = adk.SetRunLocalValue(ctx, key, value)
	}
	for _, key := range r.DeletedRunLocalKeys {
		_ = adk.DeleteRunLocalValue(ctx, key)
	}
	if r.Action != nil {
		_ = adk.SendToolGenAction(ctx, callID, r.Action)
	}
	if r.ReturnsDirectly {
		_ = adk.SetToolReturnDirectly(ctx)
	}
}

// callNames names the tool calls of a run, across its segments. As with [chat.ToolCall.StepName], a
// name depends on the tool, the input and the number of equal calls before it, and not on the model's call ID.
type callNames struct {
	// RunKey is the idempotency key from which those of the tool calls are derived.
	RunKey string
	// Counts is the number of calls with each signature.
	Counts map[string]int
	// Pending has the occurrence of each call without a result, by the digest of its signature and ID.
	Pending map[string]int
}

func newCallNames(runKey string) callNames {
	return callNames{runKey, map[string]int{}, map[string]int{}}
}

// assignCallName returns the name of call, which stays the same until release is called.
func (s *segment) assignCallName(ctx context.Context, call chat.ToolCall) (name string, release func()) {
	signature, equalCallIDs := computeDigest(computeCallerID(ctx), call.StepName()), listEqualCallIDs(ctx, call.ID)
	pendingKey := computeDigest(signature, call.ID)
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, found := s.callNames.Pending[pendingKey]; !found {
		// Equal calls of one message start in any order, so the first to start numbers them all.
		for _, id := range equalCallIDs {
			s.callNames.Pending[computeDigest(signature, id)] = s.callNames.Counts[signature]
			s.callNames.Counts[signature]++
		}
	}
	return fmt.Sprint(signature, "/", s.callNames.Pending[pendingKey]), func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.callNames.Pending, pendingKey)
	}
}

// listEqualCallIDs returns the IDs of the calls in the model's last message that have the tool and input of callID, which is one of them.
func listEqualCallIDs(ctx context.Context, callID string) (ids []string) {
	var calls []chat.ToolCall
	accessState(ctx, func(state *agentState) {
		if count := len(state.Messages); count > 0 {
			calls = convertToolCalls(state.Messages[count-1].ToolCalls)
		}
	})
	index := slices.IndexFunc(calls, func(call chat.ToolCall) bool { return call.ID == callID })
	if index < 0 {
		return []string{callID}
	}
	for _, call := range calls {
		if call.Name == calls[index].Name && call.StepName() == calls[index].StepName() {
			ids = append(ids, call.ID)
		}
	}
	return ids
}
