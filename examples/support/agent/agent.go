// Package agent is a customer support agent: a tool loop that asks for approval before
// a refund, and follows up two days later. The dialog is its only storage.
package agent

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

const (
	maxRounds       = 10
	approvalTimeout = 24 * time.Hour
)

// Support is an [acp.Agent].
type Support struct {
	Model chat.Model
	Shop  Shop
	// FollowUpDelay is the time from a refund to the follow-up. Default: two days.
	FollowUpDelay time.Duration
}

// Respond is called from the top after each answer and after a crash.
// Model calls, tool calls and approvals that have completed then return their stored results.
func (s *Support) Respond(ctx context.Context, t *acp.Turn) error {
	messages, err := chat.LoadMessages(ctx, t)
	if err != nil {
		return err
	}
	loop := chat.NewLoop(t, messages)
	for range maxRounds {
		calls, err := loop.CallModel(ctx, s.Model, acp.WithRetry(acp.RetryPolicy{}))
		if err != nil || len(calls) == 0 {
			return err // without tool calls, the model's text is the reply
		}
		var suspended error
		for _, call := range calls {
			result, err := s.runTool(ctx, t, call)
			if errors.Is(err, acp.ErrSuspended) {
				suspended = err // continue, so that all approvals are requested at once
			} else if err != nil {
				return err
			}
			loop.AddResult(result)
		}
		if suspended != nil {
			return suspended
		}
	}
	return &acp.AbortError{Reason: fmt.Sprintf("the model did not finish in %d rounds", maxRounds)}
}

// orderInput is the input of both tools.
type orderInput struct {
	OrderID string `json:"orderId"`
}

func (s *Support) runTool(ctx context.Context, t *acp.Turn, call chat.ToolCall) (chat.ToolResult, error) {
	var input orderInput
	if call.Name == "refund_order" && json.Unmarshal(call.Input, &input) == nil {
		return s.refundOrder(ctx, t, call, input.OrderID)
	}
	return chat.RunTool(ctx, t, call, func(ctx context.Context, _ string, input orderInput) (Order, error) {
		if call.Name != "find_order" {
			return Order{}, chat.ToolError("unknown tool " + call.Name)
		}
		return s.Shop.FindOrder(ctx, input.OrderID)
	}, acp.WithRetry(acp.RetryPolicy{}))
}

func (s *Support) refundOrder(ctx context.Context, t *acp.Turn, call chat.ToolCall, orderID string) (chat.ToolResult, error) {
	response, err := chat.AskApproval(ctx, t, call, "Refund order "+orderID+"?", approvalTimeout)
	if err != nil || !response.Approved {
		return response.ToResult(call), err
	}
	// If the server dies before the result is stored, this runs again with the same key.
	return chat.RunTool(ctx, t, call, func(ctx context.Context, key string, _ orderInput) (Refund, error) {
		refund, err := s.Shop.RefundOrder(ctx, key, orderID)
		if err != nil {
			return Refund{}, err
		}
		followUpTime := time.Now().Add(cmp.Or(s.FollowUpDelay, 48*time.Hour))
		return refund, t.Schedule(ctx, "follow-up/"+key, followUpTime, acp.Text("Follow up on the refund of order "+orderID+"."))
	}, acp.WithRetry(acp.RetryPolicy{}))
}
