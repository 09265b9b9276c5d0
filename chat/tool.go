package chat

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/acp/acp"
)

// StepName returns a name for the call's step or wait, derived from Name, Input and Occurrence.
// It does not depend on ID. So if a model is called again after a restore from a backup,
// the same call gets the same idempotency key, and a different call never does.
func (p ToolCall) StepName() string {
	input := normalizeJSON(p.Input).Clone()
	_ = input.Format(jsontext.ReorderRawObjects(true)) // it is valid; Canonicalize would round large integers
	sum := sha256.Sum256(append(quoteJSON(p.Name), input...))
	label := strings.Map(func(r rune) rune {
		if r <= ' ' || r > '~' {
			return '_'
		}
		return r
	}, p.Name)
	return fmt.Sprintf("%.48s/%x/%d", label, sum[:16], p.Occurrence)
}

// A CallCounter numbers the tool calls of one run. A [Loop] has its own. The zero value is ready to use.
type CallCounter struct{ counts map[string]int }

// Assign returns call with its Occurrence set, and with an ID if it had none.
// Input becomes {} if it is empty, and a JSON string if it is not valid JSON.
func (c *CallCounter) Assign(call ToolCall) ToolCall {
	if len(call.Input) == 0 {
		call.Input = jsontext.Value("{}")
	}
	call.Input, call.Occurrence = normalizeJSON(call.Input), 0
	if c.counts == nil {
		c.counts = map[string]int{}
	}
	name := call.StepName()
	call.Occurrence = c.counts[name]
	c.counts[name]++
	call.ID = cmp.Or(call.ID, call.StepName())
	return call
}

// Append commits one event for each part. A later attempt or turn of the run does not commit them again.
func Append(ctx context.Context, t *acp.Turn, parts ...Part) error {
	for _, part := range parts {
		if _, err := t.Append(ctx, part.Content()); err != nil {
			return err
		}
	}
	return nil
}

// A ToolError is a tool's failure that the model and the principal are told of. See [RunTool].
type ToolError string

// Error returns the message.
func (e ToolError) Error() string { return string(e) }

// RunTool runs a call as a step, and logs its result in the same commit. tool gets the step's idempotency key.
//
// A [ToolError], or an Input that does not decode as In, becomes the result's Error, so that the model can react.
// Any other error fails the step: it is retried as opts say, and then returned.
func RunTool[In, Out any](ctx context.Context, t *acp.Turn, call ToolCall,
	tool func(ctx context.Context, key string, input In) (Out, error), opts ...acp.StepOption) (ToolResult, error) {
	invokeTool := func(ctx context.Context, key string) (jsontext.Value, error) {
		var input In
		if err := json.Unmarshal(normalizeJSON(call.Input), &input); err != nil {
			return nil, ToolError("invalid input: " + err.Error())
		}
		output, err := tool(ctx, key, input)
		if err != nil {
			return nil, err
		}
		return json.Marshal(output, jsontext.AllowInvalidUTF8(true), json.Deterministic(true))
	}
	return acp.StreamStep(ctx, t, "tool/"+call.StepName(), func(ctx context.Context, key string, out *acp.StepOutput) (ToolResult, error) {
		output, err := invokeTool(ctx, key)
		result := ToolResult{CallID: call.ID, Output: output}
		if toolError, ok := errors.AsType[ToolError](err); ok {
			result.Error = cmp.Or(toValidUTF8(string(toolError)), "the tool failed")
		} else if err != nil {
			return ToolResult{}, err
		}
		return result, out.Append(result.Content())
	}, opts...)
}

// AskApproval asks the principal to allow a call. Until there is an answer it returns [acp.ErrSuspended], which
// the agent must return. No answer within timeout is a denial; 0 means no timeout.
// For a denial it logs the call's result, which [ApprovalResponse.ToResult] also returns.
func AskApproval(ctx context.Context, t *acp.Turn, call ToolCall, prompt string, timeout time.Duration) (ApprovalResponse, error) {
	waitOptions := acp.WaitOptions{Question: ApprovalRequest{prompt, call}.Content(), Timeout: timeout}
	response, err := acp.Await[ApprovalResponse](ctx, t, "approve/"+call.StepName(), waitOptions)
	if errors.Is(err, acp.ErrWaitTimeout) {
		response, err = ApprovalResponse{Reason: "The approval request timed out."}, nil
	}
	if err == nil && !response.Approved {
		err = Append(ctx, t, response.ToResult(call))
	}
	return response, err
}

// ToResult returns the result of a call that p denies.
func (p ApprovalResponse) ToResult(call ToolCall) ToolResult {
	return ToolResult{CallID: call.ID, Denied: true, Error: p.Reason}
}

// UnmarshalContent decodes an answer: an ApprovalResponse, a JSON boolean, or the text yes or no.
func (p *ApprovalResponse) UnmarshalContent(c acp.Content) error {
	var text string
	switch part := parseSinglePart(c).(type) {
	case ApprovalResponse:
		*p = part
		return nil
	case Text:
		text = part.Text
	case Data:
		text = string(part.Value)
	}
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "yes", "y", "true":
		*p = ApprovalResponse{Approved: true}
	case "no", "n", "false":
		*p = ApprovalResponse{}
	default:
		return errors.New("expected yes, no or " + ApprovalResponseType)
	}
	return nil
}

// parseSinglePart returns the only part of c, or nil.
func parseSinglePart(c acp.Content) Part {
	if parts, _ := Parse(c); len(parts) == 1 {
		return parts[0]
	}
	return nil
}

// RunOnDevice asks the device that sent the run's input to run a call, and logs the result.
// Until there is one it returns [acp.ErrSuspended], which the agent must return.
// No answer within timeout gives a result with an Error; 0 means no timeout.
//
// The wait's question is the [ToolCall]. The answer is a [ToolResult], or else JSON or text for its Output.
func RunOnDevice(ctx context.Context, t *acp.Turn, call ToolCall, timeout time.Duration) (ToolResult, error) {
	waitOptions := acp.WaitOptions{Question: call.Content(), Timeout: timeout, OnDevice: true}
	answer, err := acp.Await[deviceAnswer](ctx, t, "device/"+call.StepName(), waitOptions)
	if errors.Is(err, acp.ErrWaitTimeout) {
		answer.Error = fmt.Sprintf("the device did not answer within %v", timeout)
	} else if err != nil {
		return ToolResult{}, err
	}
	answer.CallID = call.ID
	return ToolResult(answer), Append(ctx, t, ToolResult(answer))
}

type deviceAnswer ToolResult

// UnmarshalContent is called by [acp.Await].
func (a *deviceAnswer) UnmarshalContent(c acp.Content) error {
	switch part := parseSinglePart(c).(type) {
	case ToolResult:
		*a = deviceAnswer(part)
	case Data:
		a.Output = part.Value
	case Text:
		a.Output = quoteJSON(part.Text)
	default:
		return errors.New("expected text, JSON or " + ToolResultType)
	}
	return nil
}
