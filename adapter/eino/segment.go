package eino

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/gob"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/callbacks"
	"github.com/cloudwego/eino/components"
	"github.com/cloudwego/eino/compose"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// A segment is one execution of the Eino runner: from the input or a checkpoint, to an interrupt or the end.
// It is a step that contains the steps of its calls. After a crash it starts again, and those return their stored results.
type segment struct {
	agent *agent
	turn  *acp.Turn
	index int
	// hasReply is true once this attempt has written the turn's reply.
	hasReply bool

	mu        sync.Mutex
	callNames callNames
	// successCounts is the number of completed model calls for each caller, and of logged messages for each source.
	successCounts map[string]int
}

type segmentResult struct {
	Interrupts []interrupt
	CallNames  callNames
	Reply      []byte
}

// run starts the agent, or resumes it with answers by interrupt ID.
func (s *segment) run(ctx context.Context, answers map[string]any) (result segmentResult, err error) {
	registerJSONTypes()
	s.successCounts = map[string]int{}
	runCtx, cancel := context.WithCancelCause(context.WithValue(ctx, scopeKey{}, scope{segment: s}))
	defer cancel(nil)

	checkpointKey := fmt.Sprint("eino/checkpoint/", s.turn.Input.Seq)
	runner := adk.NewRunner(runCtx, adk.RunnerConfig{Agent: s.agent.root, EnableStreaming: true, CheckPointStore: checkpointStore{s.turn}})
	opts := append(slices.Clip(s.agent.runOptions), adk.WithCheckPointID(checkpointKey), adk.WithCallbacks(newStepGuard(cancel)))
	writer := eventWriter{segment: s, loggedCallIDs: map[string]string{}}
	if s.index == 0 {
		messages, err := loadMessages(ctx, s.turn, s.agent.loadOptions)
		if err != nil {
			return result, err
		}
		writer.events = runner.Run(runCtx, messages, opts...)
	} else if writer.events, err = runner.ResumeWithParams(runCtx, checkpointKey, &adk.ResumeParams{Targets: answers}, opts...); err != nil {
		return result, err
	}
	if cancel(writer.writeEvents(runCtx)); !writer.isComplete {
		writer.discardEvents()
		return result, context.Cause(runCtx)
	}
	if len(writer.interrupts) > 0 {
		return segmentResult{Interrupts: writer.interrupts, CallNames: s.callNames}, nil
	}
	if s.index > 0 {
		err = s.turn.SetState(ctx, checkpointKey, nil)
	}
	return segmentResult{Reply: []byte(writer.reply)}, err
}

// formatStepName returns the name of the next step of a source. A failure does not advance it, since a replay does not repeat the failure.
func (s *segment) formatStepName(kind, source string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return fmt.Sprintf("eino/%d/%s/%s/%d", s.index, kind, source, s.successCounts[source])
}

func (s *segment) countSuccess(source string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.successCounts[source]++
}

// A checkpointStore keeps checkpoints in private state. A write is stored with its segment's step.
type checkpointStore struct{ turn *acp.Turn }

// Get implements [adk.CheckPointStore].
func (c checkpointStore) Get(ctx context.Context, key string) ([]byte, bool, error) {
	checkpoint, err := c.turn.GetState[[]byte](ctx, key)
	return checkpoint, checkpoint != nil, err
}

// Set implements [adk.CheckPointStore].
func (c checkpointStore) Set(ctx context.Context, key string, checkpoint []byte) error {
	return c.turn.SetState(ctx, key, checkpoint)
}

// newStepGuard returns a handler that cancels the run when a model or tool call starts outside a step.
func newStepGuard(cancel context.CancelCauseFunc) callbacks.Handler {
	return callbacks.NewHandlerBuilder().OnStartFn(func(ctx context.Context, info *callbacks.RunInfo, _ callbacks.CallbackInput) context.Context {
		isCall := info != nil && (info.Component == components.ComponentOfChatModel || info.Component == components.ComponentOfTool)
		if isCall && info.Type != stepModelType && getScope(ctx).name == "" {
			cancel(newAbort("the %s call %q is not a step: use eino.NewChatModelAgent, or eino.WrapModel and eino.NewToolMiddleware", info.Component, info.Name))
		}
		return ctx
	}).Build()
}

// A scope is the innermost call that a context belongs to. Outside any call it has only the segment.
type scope struct {
	segment   *segment
	name, key string
	// outermostCall is the enclosing tool call that the principal sees: a sub-agent's own calls may be hidden.
	outermostCall *chat.ToolCall
}

type scopeKey struct{}

func getScope(ctx context.Context) scope {
	current, _ := ctx.Value(scopeKey{}).(scope)
	return current
}

// GetIdempotencyKey returns the key of the model or tool call that ctx belongs to, or "" if there is none.
// A call that is repeated after a crash has the same key, and so has a tool call that is resumed after an interrupt.
func GetIdempotencyKey(ctx context.Context) string { return getScope(ctx).key }

// GetTurn returns the turn that ctx belongs to, or nil outside [NewAgent].
func GetTurn(ctx context.Context) *acp.Turn {
	if s := getScope(ctx).segment; s != nil {
		return s.turn
	}
	return nil
}

// computeCallerID identifies the position of ctx in the tree of agents, graph nodes and calls. It omits the model's call IDs.
func computeCallerID(ctx context.Context) string {
	path := []string{getScope(ctx).name}
	for _, element := range compose.GetCurrentAddress(ctx) {
		path = append(path, string(element.Type), element.ID)
	}
	return computeDigest(path...)
}

func computeDigest(fields ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", fields))
	return fmt.Sprintf("%x", sum[:16])
}

// registerJSONTypes lets gob encode the decoded JSON that providers put in Message.Extra.
// It runs after all init functions, because gob panics at the second of two names for one type.
var registerJSONTypes = sync.OnceFunc(func() {
	for _, value := range []any{map[string]any{}, []any{}} {
		if gob.NewEncoder(io.Discard).Encode(&value) != nil {
			gob.Register(value)
		}
	}
})

// encodeResult uses gob, as Eino's checkpoints do, so that values in interfaces keep their types.
func encodeResult(result any) ([]byte, error) {
	var buffer bytes.Buffer
	if err := gob.NewEncoder(&buffer).Encode(result); err != nil {
		return nil, newAbort("the result of a call cannot be stored (see schema.RegisterName): %v", err)
	}
	return buffer.Bytes(), nil
}

func decodeResult[T any](encoded []byte) (result T, err error) {
	if err := gob.NewDecoder(bytes.NewReader(encoded)).Decode(&result); err != nil {
		return result, fmt.Errorf("eino: decoding the stored result of a call: %w", err)
	}
	return result, nil
}

// newAbort returns an error whose text the principal sees.
func newAbort(format string, args ...any) error {
	return &acp.AbortError{Reason: "eino: " + fmt.Sprintf(format, args...)}
}
