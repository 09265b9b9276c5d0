// An a2a-go executor as an agent, which an A2A request reaches.
package main

import (
	"context"
	"fmt"
	"iter"
	"log"
	"strings"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"

	"github.com/acp/acp"
	acpa2a "github.com/acp/acp/adapter/a2a"
)

func main() {
	executor := a2asrv.AgentExecutorFunc(func(_ context.Context, c *a2asrv.ExecutorContext) iter.Seq2[a2a.Event, error] {
		return func(yield func(a2a.Event, error) bool) {
			yield(a2a.NewMessage(a2a.MessageRoleAgent, a2a.NewTextPart(strings.ToUpper(c.Message.Parts[0].Text()))), nil)
		}
	})
	srv := must(acp.NewServer(acpa2a.NewAgent(executor), &acp.ServerOptions{
		Store: acp.NewMemoryStore(), Authorize: func(context.Context, acp.Request) error { return nil },
	}))
	handler := must(acpa2a.NewHandler(srv, &acpa2a.Options{
		Address: acp.Address{URI: "https://example.com/", Agent: "spiffe://example.org/agent"},
		Card:    &a2a.AgentCard{Name: "Shout"},
		Authenticate: func(context.Context, *a2asrv.CallContext) (acp.Caller, error) {
			return acp.Caller{Account: acp.Account{Subject: "user"}}, nil
		},
	}))
	request := &a2a.SendMessageRequest{Message: a2a.NewMessage(a2a.MessageRoleUser, a2a.NewTextPart("hello"))}
	switch result := must(handler.SendMessage(context.Background(), request)).(type) {
	case *a2a.Message:
		fmt.Println(result.Parts[0].Text())
	default:
		log.Fatalf("expected a message, got %+v", result)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
