package eino

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"runtime/debug"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/schema"

	"github.com/acp/acp"
)

const (
	stepModelType = "ACPStep"
	// stepNameKey is the key in Message.Extra of the step that produced the message. It identifies the message's event in a replay.
	stepNameKey = "_acp_step"
)

// WrapModel returns a model whose calls are steps, for an agent, graph or middleware that [NewChatModelAgent] does not build.
// Calls are identified by their order, so one graph node or tool call must not make several at once.
// Outside [NewAgent] it calls inner directly.
func WrapModel(inner model.BaseChatModel) model.ToolCallingChatModel { return stepModel{inner} }

type modelHandler struct {
	*adk.BaseChatModelAgentMiddleware
}

// WrapModel implements [adk.ChatModelAgentMiddleware].
func (modelHandler) WrapModel(_ context.Context, inner model.BaseChatModel, _ *adk.ModelContext) (model.BaseChatModel, error) {
	return stepModel{inner}, nil
}

type stepModel struct{ inner model.BaseChatModel }

// IsCallbacksEnabled implements [components.Checker].
func (m stepModel) IsCallbacksEnabled() bool { return components.IsCallbacksEnabled(m.inner) }

// GetType implements [components.Typer]. If inner runs no callbacks, Eino runs them outside the step, and newStepGuard must accept that.
func (m stepModel) GetType() string {
	if name, ok := components.GetType(m.inner); ok && m.IsCallbacksEnabled() {
		return name
	}
	return stepModelType
}

// WithTools implements [model.ToolCallingChatModel].
func (m stepModel) WithTools(tools []*schema.ToolInfo) (model.ToolCallingChatModel, error) {
	inner, ok := m.inner.(model.ToolCallingChatModel)
	if !ok {
		return nil, fmt.Errorf("eino: the model %T has no method WithTools", m.inner)
	}
	inner, err := inner.WithTools(tools)
	if err != nil {
		return nil, err
	}
	return stepModel{inner}, nil
}

// Generate implements [model.BaseChatModel].
func (m stepModel) Generate(ctx context.Context, input []*schema.Message, opts ...model.Option) (*schema.Message, error) {
	if getScope(ctx).segment == nil {
		return m.inner.Generate(ctx, input, opts...)
	}
	return runModelStep(ctx, func(ctx context.Context) (*schema.Message, error) { return m.inner.Generate(ctx, input, opts...) })
}

// Stream forwards chunks as they arrive, and ends only after the step has committed. A stored result is one chunk.
func (m stepModel) Stream(ctx context.Context, input []*schema.Message, opts ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	s := getScope(ctx).segment
	if s == nil {
		return m.inner.Stream(ctx, input, opts...)
	}
	reader, writer := schema.Pipe[*schema.Message](1)
	reader.SetAutomaticClose() // ends the goroutine if the caller abandons the stream
	opened := make(chan error, 1)
	go func() {
		defer writer.Close()
		isOpen := false
		message, err := runModelStep(ctx, func(ctx context.Context) (_ *schema.Message, err error) {
			defer func() { // Eino cannot recover a panic of this goroutine
				if value := recover(); value != nil {
					err = fmt.Errorf("eino: the model panicked: %v\n%s", value, debug.Stack())
				}
			}()
			source, err := m.inner.Stream(ctx, input, opts...)
			if err != nil {
				return nil, err
			}
			isOpen = true
			opened <- nil
			return forwardChunks(ctx, source, writer)
		})
		if !isOpen {
			opened <- err
		}
		if !isOpen || err != nil {
			writer.Send(message, err)
		}
	}()
	if err := <-opened; err != nil {
		return nil, err
	}
	return reader, nil
}

// forwardChunks copies source to writer, and returns the whole message.
func forwardChunks(ctx context.Context, source *schema.StreamReader[*schema.Message], writer *schema.StreamWriter[*schema.Message]) (*schema.Message, error) {
	var chunks []*schema.Message
	for chunk, err := range iterateStream(source) {
		if err != nil {
			return nil, err
		}
		if chunks = append(chunks, chunk); chunk == nil {
			break // ConcatMessages reports it
		}
		copied := *chunk // Eino assigns to Extra
		if len(chunks) == 1 {
			setStepName(&copied, getScope(ctx).name)
		}
		writer.Send(&copied, nil)
	}
	if ctx.Err() != nil { // a model may end its stream without an error
		return nil, context.Cause(ctx)
	}
	return schema.ConcatMessages(chunks)
}

func runModelStep(ctx context.Context, call func(context.Context) (*schema.Message, error)) (*schema.Message, error) {
	s, caller := getScope(ctx).segment, computeCallerID(ctx)
	name := s.formatStepName("model", caller)
	encoded, err := acp.Step(ctx, s.turn, name, func(ctx context.Context, key string) ([]byte, error) {
		message, err := call(context.WithValue(ctx, scopeKey{}, scope{segment: s, name: name, key: key}))
		if err != nil {
			return nil, err
		} else if message == nil {
			return nil, errors.New("eino: the model returned a nil message")
		}
		return encodeResult(message)
	})
	if err != nil {
		return nil, err
	}
	s.countSuccess(caller)
	message, err := decodeResult[schema.Message](encoded)
	setStepName(&message, name)
	return &message, err
}

func setStepName(message *schema.Message, name string) {
	extra := map[string]any{}
	maps.Copy(extra, message.Extra)
	extra[stepNameKey], message.Extra = name, extra
}

// iterateStream yields the chunks of stream up to its end or its first error, and closes it.
func iterateStream[T any](stream *schema.StreamReader[T]) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		defer stream.Close()
		for {
			chunk, err := stream.Recv()
			if errors.Is(err, io.EOF) || !yield(chunk, err) || err != nil {
				return
			}
		}
	}
}
