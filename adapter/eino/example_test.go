package eino_test

import (
	"context"
	"log"
	"time"

	"github.com/cloudwego/eino/adk"

	"github.com/acp/acp"
	"github.com/acp/acp/adapter/eino"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

// The application provides these.
var (
	ctx       = context.Background()
	config    *adk.ChatModelAgentConfig
	agent     adk.Agent
	principal acp.Identity
	bank      interface {
		Pay(ctx context.Context, key string, euros int) (string, error)
	}
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func Example() {
	agent := must(eino.NewChatModelAgent(ctx, config)) // was adk.NewChatModelAgent
	store := must(sqlite.Open("agent.db"))
	srv := must(acp.NewServer(eino.NewAgent(agent), &acp.ServerOptions{Store: store, Authorize: auth.Allow(principal)}))
	key := must(auth.LoadOrCreate("agent.key"))
	log.Fatal(srv.Serve(must(webtransport.Listen("127.0.0.1:4433", key.TLS()))))
}

func ExampleAskApproval() {
	pay := func(ctx context.Context) (string, error) {
		response, err := eino.AskApproval(ctx, "Pay 180 €?")
		if err != nil || !response.Approved {
			return "The payment was denied.", err // err is the interrupt, until there is an answer
		}
		return bank.Pay(ctx, eino.GetIdempotencyKey(ctx), 180)
	}
	_ = pay
}

func ExampleWithInterrupt() {
	type SeatInfo struct{ Flight string }
	type SeatChoice struct{ Row int }
	served := eino.NewAgent(agent, eino.WithInterrupt[*SeatInfo, *SeatChoice](func(info *SeatInfo) acp.WaitOptions {
		return acp.WaitOptions{Question: acp.Text("Which seat on " + info.Flight + "?"), Timeout: time.Hour}
	}))
	_ = served
}
