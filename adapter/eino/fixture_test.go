package eino

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

const systemPrompt = "SECRET-PROMPT"

func requireValue[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A scriptedModel streams the content of its result word by word, and then the rest.
type scriptedModel func(ctx context.Context, input []*schema.Message) (*schema.Message, error)

func (m scriptedModel) Generate(ctx context.Context, input []*schema.Message, _ ...model.Option) (*schema.Message, error) {
	return m(ctx, input)
}

func (m scriptedModel) Stream(ctx context.Context, input []*schema.Message, _ ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	message, err := m(ctx, input)
	if err != nil {
		return nil, err
	}
	var chunks []*schema.Message
	for word := range strings.SplitAfterSeq(message.Content, " ") {
		chunks = append(chunks, schema.AssistantMessage(word, nil))
	}
	message.Content = ""
	return schema.StreamReaderFromArray(append(chunks, message)), nil
}

// A streamingModel writes the chunks of each call to a pipe.
type streamingModel struct {
	scriptedModel
	writeChunks func(context.Context, *schema.StreamWriter[*schema.Message])
}

func (m streamingModel) Stream(ctx context.Context, _ []*schema.Message, _ ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	reader, writer := schema.Pipe[*schema.Message](0)
	go func() {
		defer writer.Close()
		m.writeChunks(ctx, writer)
	}()
	return reader, nil
}

// newCallMessage calls tools without arguments. Like some real models, it repeats its call IDs in each message.
func newCallMessage(text string, toolNames ...string) *schema.Message {
	message := schema.AssistantMessage(text, nil)
	for i, name := range toolNames {
		message.ToolCalls = append(message.ToolCalls, schema.ToolCall{ID: fmt.Sprint("call-", i), Function: schema.FunctionCall{Name: name, Arguments: `{"request":"x"}`}})
	}
	return message
}

// newCallingModel calls tools, and then answers with their results.
func newCallingModel(toolNames ...string) scriptedModel {
	return func(_ context.Context, input []*schema.Message) (*schema.Message, error) {
		if input[len(input)-1].Role != schema.Tool {
			return newCallMessage("", toolNames...), nil
		}
		var results []string
		for _, message := range input[len(input)-len(toolNames):] {
			results = append(results, message.Content)
		}
		return schema.AssistantMessage(strings.Join(results, ","), nil), nil
	}
}

type toolName string

func (n toolName) Info(context.Context) (*schema.ToolInfo, error) {
	return &schema.ToolInfo{Name: string(n)}, nil
}

type functionTool struct {
	toolName
	run func(context.Context) (string, error)
}

func (f functionTool) InvokableRun(ctx context.Context, _ string, _ ...tool.Option) (string, error) {
	return f.run(ctx)
}

func newConfig(name string, chatModel model.BaseChatModel, tools ...tool.BaseTool) *adk.ChatModelAgentConfig {
	return &adk.ChatModelAgentConfig{
		Name: name, Description: name, Instruction: systemPrompt, Model: chatModel,
		ToolsConfig: adk.ToolsConfig{ToolsNodeConfig: compose.ToolsNodeConfig{Tools: tools}},
	}
}

func newChatAgent(name string, chatModel model.BaseChatModel, tools ...tool.BaseTool) adk.Agent {
	return requireValue(NewChatModelAgent(context.Background(), newConfig(name, chatModel, tools...)))
}

// An eventAgent is a custom agent that emits fixed events.
type eventAgent []*adk.AgentEvent

func (eventAgent) Name(context.Context) string        { return "custom" }
func (eventAgent) Description(context.Context) string { return "custom" }

func (a eventAgent) Run(context.Context, *adk.AgentInput, ...adk.AgentRunOption) *adk.AsyncIterator[*adk.AgentEvent] {
	events, generator := adk.NewAsyncIteratorPair[*adk.AgentEvent]()
	for _, event := range a {
		generator.Send(event)
	}
	generator.Close()
	return events
}

// readTranscript returns a line for each part in the principal's replica up to last, and checks that it has no system prompt.
func readTranscript(t *testing.T, dialog *acp.Dialog, last acp.Entry) (lines []string) {
	var entries []acp.Entry
	for event, err := range dialog.Events(t.Context(), 0) {
		require.NoError(t, err)
		if e, isEntry := event.(acp.Entry); isEntry {
			require.NotContains(t, string(e.Body), systemPrompt)
			require.Less(t, len(e.Body), 1024, "an entry is large enough for an encoded checkpoint")
			if entries = append(entries, e); e.Seq == last.Seq {
				break
			}
		}
	}
	for _, message := range chat.NewConversation(entries).Messages() {
		for _, part := range message.Parts {
			if call, ok := part.Part.(chat.ToolCall); ok && part.Result != nil {
				lines = append(lines, call.Name+" = "+part.Result.FormatText())
			} else {
				lines = append(lines, string(part.Part.Content().Body))
			}
		}
	}
	return lines
}
