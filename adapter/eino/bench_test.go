package eino

import (
	"context"
	"testing"

	"github.com/cloudwego/eino/schema"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/scaletest"
)

// newBenchmarkAgent returns an agent that makes callCount tool calls one after another, and then writes wordCount words.
func newBenchmarkAgent(callCount, wordCount int) acp.Agent {
	search := functionTool{"search", func(context.Context) (string, error) { return scaletest.GenerateText(80), nil }}
	config := newConfig("agent", scriptedModel(func(_ context.Context, input []*schema.Message) (*schema.Message, error) {
		if len(input) < 2+2*callCount { // after the instruction and the input
			return newCallMessage("", "search"), nil
		}
		return schema.AssistantMessage(scaletest.GenerateText(wordCount), nil), nil
	}), search)
	config.MaxIterations = callCount + 1
	return NewAgent(requireValue(NewChatModelAgent(context.Background(), config)))
}

func BenchmarkLongConversation(b *testing.B) {
	scaletest.RunSizes(b, "turns", 50, func(b *testing.B, turnCount int) {
		dialog := scaletest.Start(b, newBenchmarkAgent(0, 100)).CreateDialogs(b, 1, turnCount)[0]
		scaletest.RunOperation(b, "turn", func() error { return scaletest.Ask(b.Context(), dialog, "next") })
	})
}

func BenchmarkLongRun(b *testing.B) {
	runTurns := func(b *testing.B, agent acp.Agent) {
		f := scaletest.Start(b, agent)
		scaletest.RunOperation(b, "turn", func() error { return scaletest.Ask(b.Context(), f.CreateDialogs(b, 1, 0)[0], "first") })
	}
	scaletest.RunSizes(b, "calls", 20, func(b *testing.B, callCount int) { runTurns(b, newBenchmarkAgent(callCount, 100)) })
	scaletest.RunSizes(b, "words", 2000, func(b *testing.B, wordCount int) { runTurns(b, newBenchmarkAgent(0, wordCount)) })
}
