package eino

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

func init() { schema.RegisterName[chat.ApprovalRequest]("_acp_chat_approval_request") }

// AskApproval asks the principal to allow the tool call that ctx belongs to. In an agent tool, the request shows the
// outermost call, so put the details in prompt. Until there is an answer it returns an interrupt, which the tool must return.
func AskApproval(ctx context.Context, prompt string) (chat.ApprovalResponse, error) {
	if _, hasResponse, response := tool.GetResumeContext[chat.ApprovalResponse](ctx); hasResponse {
		return response, nil
	}
	call := getScope(ctx).outermostCall
	if call == nil {
		return chat.ApprovalResponse{}, errors.New("eino: AskApproval needs the context of a tool call that is a step")
	}
	return chat.ApprovalResponse{}, tool.Interrupt(ctx, chat.ApprovalRequest{Prompt: prompt, Call: *call})
}

// WithInterrupt resumes the interrupts whose info has the concrete type Info with data of the type Answer, decoded as by [acp.Await].
// toOptions returns the wait's options; if it is nil, the wait has the default question, without a timeout.
// A timeout is a denial if Answer is [chat.ApprovalResponse], and otherwise aborts the run.
func WithInterrupt[Info, Answer any](toOptions func(Info) acp.WaitOptions) Option {
	registered := interruptType{await: func(ctx context.Context, t *acp.Turn, name string, opts acp.WaitOptions) (any, error) {
		return acp.Await[Answer](ctx, t, name, opts)
	}}
	if toOptions != nil {
		registered.toOptions = func(info any) acp.WaitOptions { return toOptions(info.(Info)) }
	}
	return func(a *agent) { a.interruptTypes[formatType(reflect.TypeFor[Info]())] = registered }
}

type interruptType struct {
	toOptions func(info any) acp.WaitOptions
	await     func(ctx context.Context, t *acp.Turn, name string, opts acp.WaitOptions) (any, error)
}

// formatType returns a name that, unlike that of %T, differs between packages with the same name.
func formatType(t reflect.Type) string {
	switch {
	case t == nil:
		return "nil"
	case t.Kind() == reflect.Pointer:
		return "*" + formatType(t.Elem())
	}
	return t.PkgPath() + " " + t.String()
}

// An interrupt is the stored form of a root cause of an Eino interrupt.
type interrupt struct {
	ID, InfoType string
	ContentType  string
	Body         []byte
	Timeout      time.Duration
	OnDevice     bool
}

// convertInterrupts reads only the root causes. Their parents and info.Data contain the agent's state, with its system prompt.
func (a *agent) convertInterrupts(info *adk.InterruptInfo) (interrupts []interrupt, err error) {
	for _, cause := range info.InterruptContexts {
		infoType := formatType(reflect.TypeOf(cause.Info))
		var opts acp.WaitOptions
		if toOptions := a.interruptTypes[infoType].toOptions; toOptions != nil {
			opts = toOptions(cause.Info)
		} else if opts.Question, err = formatQuestion(cause.Info); err != nil {
			return nil, err
		}
		interrupts = append(interrupts, interrupt{cause.ID, infoType, opts.Question.ContentType, opts.Question.Body, opts.Timeout, opts.OnDevice})
	}
	if len(interrupts) == 0 {
		return nil, newAbort("an interrupt with Data of type %T has no InterruptContexts: create it with adk.Interrupt", info.Data)
	}
	return interrupts, nil
}

func formatQuestion(info any) (acp.Content, error) {
	switch typed := info.(type) {
	case string:
		return acp.Text(typed), nil
	case chat.Part:
		return typed.Content(), nil
	case *compose.InterruptInfo: // its State is private
		info = map[string][]string{"beforeNodes": typed.BeforeNodes, "afterNodes": typed.AfterNodes}
	}
	data, err := newData("eino.interrupt", info)
	return data.Content(), err
}

// awaitAnswers returns the resume data by interrupt ID, once all are settled.
// Resuming earlier would run a tool that checks only whether it was interrupted, without its answer.
func (a *agent) awaitAnswers(ctx context.Context, t *acp.Turn, segmentIndex int, interrupts []interrupt) (map[string]any, error) {
	answers := map[string]any{}
	var suspended error
	for i, stored := range interrupts {
		await := a.interruptTypes[stored.InfoType].await
		if await == nil {
			await = awaitDefaultAnswer
		}
		name := fmt.Sprintf("eino/%d/%d", segmentIndex, i)
		content := acp.Content{ContentType: stored.ContentType, Body: stored.Body}
		answer, err := await(ctx, t, name, acp.WaitOptions{Question: content, Timeout: stored.Timeout, OnDevice: stored.OnDevice})
		_, isApproval := answer.(chat.ApprovalResponse)
		switch isTimeout := errors.Is(err, acp.ErrWaitTimeout); {
		case isTimeout && isApproval:
			answer = chat.ApprovalResponse{Reason: "The approval request timed out."}
		case isTimeout:
			return nil, newAbort("the wait %s was not settled within %v", name, stored.Timeout)
		case errors.Is(err, acp.ErrSuspended):
			suspended = err
		case err != nil:
			return nil, err
		}
		answers[stored.ID] = answer
	}
	return answers, suspended
}

func awaitDefaultAnswer(ctx context.Context, t *acp.Turn, name string, opts acp.WaitOptions) (any, error) {
	answer, err := acp.Await[defaultAnswer](ctx, t, name, opts)
	return answer.value, err
}

// A defaultAnswer is a string for text, and the generic form of JSON for data.
type defaultAnswer struct{ value any }

// UnmarshalContent is called by [acp.Await].
func (a *defaultAnswer) UnmarshalContent(c acp.Content) error {
	if parts, _ := chat.Parse(c); len(parts) == 1 {
		switch part := parts[0].(type) {
		case chat.Text:
			a.value = part.Text
			return nil
		case chat.Data:
			return json.Unmarshal(part.Value, &a.value)
		}
	}
	return fmt.Errorf("expected non-empty text or JSON, got %d bytes of %s", len(c.Body), c.ContentType)
}
