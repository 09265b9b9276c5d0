// An Eino agent that answers one input.
package main

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/schema"

	"github.com/acp/acp"
	"github.com/acp/acp/adapter/eino"
)

type upperCaseModel struct{}

func (upperCaseModel) Generate(_ context.Context, input []*schema.Message, _ ...model.Option) (*schema.Message, error) {
	return schema.AssistantMessage(strings.ToUpper(input[len(input)-1].Content), nil), nil
}

func (m upperCaseModel) Stream(ctx context.Context, input []*schema.Message, _ ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	message, err := m.Generate(ctx, input)
	return schema.StreamReaderFromArray([]*schema.Message{message}), err
}

func main() {
	ctx := context.Background()
	agent := must(eino.NewChatModelAgent(ctx, &adk.ChatModelAgentConfig{Name: "shout", Description: "Shouts.", Model: upperCaseModel{}}))
	srv := must(acp.NewServer(eino.NewAgent(agent), &acp.ServerOptions{
		Store: acp.NewMemoryStore(), Authorize: func(context.Context, acp.Request) error { return nil },
	}))
	caller := acp.Caller{Address: acp.Address{URI: "https://example.com/", Agent: "spiffe://example.org/agent"}, Account: acp.Account{Subject: "user"}}
	dialog := srv.DialogForCaller(caller, acp.NewADID())
	if err := dialog.Create(ctx, 0); err != nil {
		log.Fatal(err)
	}
	input := must(dialog.Append(ctx, acp.Text("hello")))
	for event, err := range dialog.EventsAfter(ctx, input.Position()) {
		if entry, ok := must(event, err).(acp.Entry); ok && entry.Target == input.Seq {
			fmt.Printf("%s\n", entry.Body)
			return
		}
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
