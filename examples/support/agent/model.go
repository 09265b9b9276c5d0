package agent

import (
	"context"
	"encoding/json/v2"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/acp/acp/chat"
)

// NewScriptedModel returns a deterministic substitute for a language model, which waits wordDelay before each word.
// It finds the orders whose numbers are in a message, refunds them, and reports the outcome.
func NewScriptedModel(wordDelay time.Duration) chat.Model {
	return func(ctx context.Context, messages []chat.Message, emit func(chat.Part) error) error {
		text, calls := planAnswer(messages[len(messages)-1])
		for word := range strings.SplitAfterSeq(text, " ") {
			select {
			case <-time.After(wordDelay):
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			if err := emit(chat.Text{Text: word}); err != nil {
				return err
			}
		}
		for _, call := range calls {
			if err := emit(call); err != nil {
				return err
			}
		}
		return nil
	}
}

var orderIDPattern = regexp.MustCompile(`\b\d{4}\b`)

func planAnswer(last chat.Message) (text string, calls []chat.ToolCall) {
	addCall := func(name, orderID string) {
		calls = append(calls, chat.ToolCall{Name: name, Input: fmt.Appendf(nil, `{"orderId":%q}`, orderID)})
	}
	orderIDs := orderIDPattern.FindAllString(last.Parts.Text(), 8)
	switch {
	case last.Role == chat.RoleSystem && len(orderIDs) > 0:
		return "Has the refund for order " + orderIDs[0] + " arrived?", nil
	case last.Role != chat.RoleTool && len(orderIDs) == 0:
		return "Which order should I refund? Try 1042 or 1043.", nil
	case last.Role != chat.RoleTool:
		for _, orderID := range orderIDs {
			addCall("find_order", orderID)
		}
		return "Let me look that up.", calls
	}
	var sentences []string
	for _, part := range last.Parts {
		result, _ := part.(chat.ToolResult)
		var order Order
		var refund Refund
		switch {
		case result.Denied:
			sentences = append(sentences, "I made no refund.")
		case json.Unmarshal(result.Output, &refund) == nil && refund.Receipt != "":
			sentences = append(sentences, fmt.Sprintf("I refunded order %s, receipt %s.", refund.OrderID, refund.Receipt))
		case json.Unmarshal(result.Output, &order) == nil:
			sentences = append(sentences, fmt.Sprintf("The %s cost %d €.", order.Item, order.Euros))
			addCall("refund_order", order.ID)
		default:
			sentences = append(sentences, "Sorry, "+result.Error+".")
		}
	}
	return strings.Join(sentences, " "), calls
}
