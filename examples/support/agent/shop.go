package agent

import (
	"context"
	"fmt"

	"github.com/acp/acp/chat"
)

// A Shop is the service that has the orders. A [chat.ToolError] from it is shown to the model; other errors are retried.
type Shop interface {
	FindOrder(ctx context.Context, orderID string) (Order, error)
	// RefundOrder must treat calls with the same idempotencyKey as one refund.
	RefundOrder(ctx context.Context, idempotencyKey, orderID string) (Refund, error)
}

// An Order is a purchase.
type Order struct {
	ID    string `json:"orderId"`
	Item  string `json:"item"`
	Euros int    `json:"euros"`
}

// A Refund is the confirmation of a refunded order.
type Refund struct {
	OrderID string `json:"orderId"`
	Receipt string `json:"receipt"`
}

// DemoShop has the orders 1042 and 1043, and transfers no money.
type DemoShop struct{}

// FindOrder implements [Shop].
func (DemoShop) FindOrder(_ context.Context, orderID string) (Order, error) {
	switch orderID {
	case "1042":
		return Order{orderID, "kettle", 40}, nil
	case "1043":
		return Order{orderID, "toaster", 25}, nil
	}
	return Order{}, chat.ToolError(fmt.Sprintf("order %s does not exist", orderID))
}

// RefundOrder implements [Shop].
func (s DemoShop) RefundOrder(ctx context.Context, idempotencyKey, orderID string) (Refund, error) {
	if _, err := s.FindOrder(ctx, orderID); err != nil {
		return Refund{}, err
	}
	return Refund{orderID, fmt.Sprintf("R-%.8s", idempotencyKey)}, nil
}
