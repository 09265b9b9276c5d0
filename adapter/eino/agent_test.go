package eino

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/chat"
)

func openDialog(t *testing.T, root adk.Agent, opts ...Option) *acp.Dialog {
	return acptest.Start(t, NewAgent(root, opts...), nil).Dialog()
}

func requireReply(t *testing.T, dialog *acp.Dialog, input acp.Content) acp.Entry {
	t.Helper()
	reply, err := dialog.Ask(t.Context(), input)
	require.NoError(t, err)
	return reply
}

func TestReplyStreamsBeforeTheModelEnds(t *testing.T) {
	isShown := make(chan struct{})
	dialog := openDialog(t, newChatAgent("root", streamingModel{writeChunks: func(ctx context.Context, writer *schema.StreamWriter[*schema.Message]) {
		writer.Send(&schema.Message{Role: schema.Assistant, ReasoningContent: "Greet.", Content: "Hello, "}, nil)
		select {
		case <-isShown:
		case <-ctx.Done():
		}
		usage := &schema.TokenUsage{PromptTokens: 3, CompletionTokens: 2}
		writer.Send(&schema.Message{Content: "world", ResponseMeta: &schema.ResponseMeta{Usage: usage}, Extra: map[string]any{"raw": map[string]any{"a": []any{1.5}}}}, nil)
	}}))
	sent := requireValue(dialog.Send(t.Context(), acp.Text("Hi")))
	for event, err := range dialog.Events(t.Context(), 0) {
		require.NoError(t, err)
		if progress, ok := event.(acp.Progress); ok && string(progress.Data) == "Hello, " {
			break
		}
	}
	close(isShown)
	reply := requireValue(sent.Answer(t.Context()))
	assert.Equal(t, "Hello, world", string(reply.Body))
	assert.Equal(t, []string{"Hi", "Greet.", `{"inputTokens":3,"outputTokens":2}`, "Hello, world"}, readTranscript(t, dialog, reply))
}

func TestCancelStopsTheModel(t *testing.T) {
	isStarted, isStopped := make(chan struct{}), make(chan struct{})
	dialog := openDialog(t, newChatAgent("root", streamingModel{writeChunks: func(ctx context.Context, writer *schema.StreamWriter[*schema.Message]) {
		writer.Send(schema.AssistantMessage("partial", nil), nil)
		close(isStarted)
		<-ctx.Done()
		close(isStopped)
	}}))
	sent := requireValue(dialog.Send(t.Context(), acp.Text("Hi")))
	<-isStarted
	require.NoError(t, sent.Cancel(t.Context()))
	_, err := sent.Answer(t.Context())
	require.ErrorIs(t, err, acp.ErrCancelled)
	<-isStopped
}

func TestInputHasHistoryAndFiles(t *testing.T) {
	inputs := make(chan []*schema.Message, 4)
	dialog := openDialog(t, newChatAgent("root", scriptedModel(func(ctx context.Context, input []*schema.Message) (*schema.Message, error) {
		inputs <- input
		return newCallingModel("find")(ctx, input)
	}), functionTool{"find", func(context.Context) (string, error) { return `{"id":1}`, nil }}))
	requireReply(t, dialog, acp.Text("first"))
	asset := requireValue(dialog.Attach(t.Context(), strings.NewReader("png"), acp.Asset{ContentType: "image/png"}))
	requireReply(t, dialog, acp.Text("second").With(asset))
	<-inputs
	<-inputs
	input := <-inputs
	var lines []string
	for _, message := range input {
		lines = append(lines, fmt.Sprint(message.Role, "/", message.Content, "/", len(message.ToolCalls), "/", message.ToolName))
	}
	assert.Equal(t, []string{"system/SECRET-PROMPT/0/", "user/first/0/", "assistant//1/", `tool/{"id":1}/0/find`, `assistant/{"id":1}/0/`, "user//0/"}, lines)
	parts := input[len(input)-1].UserInputMultiContent
	require.Len(t, parts, 2)
	assert.Equal(t, "second", parts[0].Text)
	assert.Equal(t, "cG5n", *parts[1].Image.Base64Data)
}

type amountQuestion struct{ Currency string }

type amountAnswer struct{ Amount int }

func init() { schema.Register[amountQuestion]() }

func newInterruptingTool[Answer any](name toolName, info any) functionTool {
	return functionTool{name, func(ctx context.Context) (string, error) {
		if _, hasAnswer, answer := tool.GetResumeContext[Answer](ctx); hasAnswer {
			return fmt.Sprint(answer), nil
		}
		return "", tool.Interrupt(ctx, info)
	}}
}

func TestParallelInterruptsAreWaitsWithTypedAnswers(t *testing.T) {
	dialog := openDialog(t, newChatAgent("root", newCallingModel("city", "amount"),
		newInterruptingTool[string]("city", "Which city?"), newInterruptingTool[amountAnswer]("amount", amountQuestion{"EUR"})),
		WithInterrupt[amountQuestion, amountAnswer](nil))
	reply := requireReply(t, dialog, acp.Text("Book"))
	waits := reply.Waits()
	require.Len(t, waits, 2)
	assert.Equal(t, "Which city?", string(waits[0].Question.Body))
	assert.JSONEq(t, `{"name":"eino.interrupt","value":{"Currency":"EUR"}}`, string(waits[1].Question.Body))

	reply = requireReply(t, dialog, acp.Text("not JSON").Settling(waits[1]))
	require.Len(t, reply.Waits(), 2)
	assert.NotEmpty(t, reply.Waits()[1].Problem)
	reply = requireReply(t, dialog, acp.Text(`{"amount":7}`).Settling(reply.Waits()[1]))
	require.Len(t, reply.Waits(), 1)
	reply = requireReply(t, dialog, acp.Text("Lisbon").Settling(reply.Waits()[0]))
	assert.Equal(t, "Lisbon,{7}", string(reply.Body))
}

func TestInterruptTimeout(t *testing.T) {
	toOptions := func(prompt string) acp.WaitOptions {
		return acp.WaitOptions{Question: acp.Text(prompt), Timeout: time.Millisecond}
	}
	root := newChatAgent("root", newCallingModel("pay"), newInterruptingTool[chat.ApprovalResponse]("pay", "Pay?"))
	dialog := openDialog(t, root, WithInterrupt[string, chat.ApprovalResponse](toOptions))
	question := requireReply(t, dialog, acp.Text("Pay"))
	reply := requireValue(dialog.AwaitResult(t.Context(), question.Waits()[0]))
	assert.Equal(t, "{false The approval request timed out.}", string(reply.Body))

	dialog = openDialog(t, root, WithInterrupt[string, bool](toOptions))
	question = requireReply(t, dialog, acp.Text("Pay"))
	_, err := dialog.AwaitResult(t.Context(), question.Waits()[0])
	assert.ErrorContains(t, err, "was not settled within 1ms")
}

func TestGraphInterruptHidesItsState(t *testing.T) {
	question, err := formatQuestion(&compose.InterruptInfo{State: systemPrompt, BeforeNodes: []string{"pay"}})
	require.NoError(t, err)
	assert.JSONEq(t, `{"name":"eino.interrupt","value":{"beforeNodes":["pay"],"afterNodes":[]}}`, string(question.Body))
}

func TestEqualCallsHaveDistinctKeysThatSurviveAnInterrupt(t *testing.T) {
	root := newChatAgent("root", newCallingModel("pay", "pay"), functionTool{"pay", func(ctx context.Context) (string, error) {
		if _, hasAnswer, _ := tool.GetResumeContext[string](ctx); hasAnswer {
			return GetIdempotencyKey(ctx), nil
		}
		return "", tool.Interrupt(ctx, GetIdempotencyKey(ctx))
	}})
	dialog := openDialog(t, root)
	reply := requireReply(t, dialog, acp.Text("Pay"))
	var keys []string
	for range 2 {
		keys = append(keys, string(reply.Waits()[0].Question.Body))
		reply = requireReply(t, dialog, acp.Text("yes").Settling(reply.Waits()[0]))
	}
	assert.NotEqual(t, keys[0], keys[1])
	assert.Equal(t, strings.Join(keys, ","), string(reply.Body))
}

func TestUnmappedEventsAreDataOrRefused(t *testing.T) {
	image := &schema.MessageOutputImage{MessagePartCommon: schema.MessagePartCommon{MIMEType: "image/png", Base64Data: new("cG5n")}}
	dialog := openDialog(t, eventAgent{
		{Output: &adk.AgentOutput{CustomizedOutput: amountAnswer{1}}, Action: &adk.AgentAction{CustomizedAction: "ring"}},
		adk.EventFromMessage(schema.UserMessage("note"), nil, schema.User, ""),
		adk.EventFromMessage(&schema.Message{Content: "Done", AssistantGenMultiContent: []schema.MessageOutputPart{{Image: image}, {Type: "hologram"}}}, nil, schema.Assistant, ""),
	})
	assert.Equal(t, []string{
		"Hi", `{"name":"eino.output","value":{"Amount":1}}`, `{"name":"eino.action","value":"ring"}`,
		`{"name":"eino.message","value":{"role":"user","content":"note"}}`, "png", `{"name":"eino.part","value":{"type":"hologram"}}`, "Done",
	}, readTranscript(t, dialog, requireReply(t, dialog, acp.Text("Hi"))))

	for expected, event := range map[string]*adk.AgentEvent{
		"of type chan int":         {Output: &adk.AgentOutput{CustomizedOutput: make(chan int)}},
		`with the role "system"`:   adk.EventFromMessage(schema.SystemMessage(systemPrompt), nil, schema.System, ""),
		"with Data of type string": {Action: &adk.AgentAction{Interrupted: &adk.InterruptInfo{Data: systemPrompt}}},
		"a nil *schema.Message":    adk.EventFromMessage(nil, nil, schema.Assistant, ""),
	} {
		_, err := openDialog(t, eventAgent{event}).Ask(t.Context(), acp.Text("Hi"))
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), systemPrompt)
	}
}

func TestCallOutsideAStepIsRefused(t *testing.T) {
	askAgent := func(config *adk.ChatModelAgentConfig) (acp.Entry, error) {
		return openDialog(t, requireValue(adk.NewChatModelAgent(t.Context(), config))).Ask(t.Context(), acp.Text("Hi"))
	}
	config := newConfig("root", newCallingModel("find"), functionTool{"find", func(context.Context) (string, error) { return "found", nil }})
	_, err := askAgent(config)
	require.ErrorContains(t, err, "the ChatModel call")

	config.Model = WrapModel(config.Model)
	_, err = askAgent(config)
	require.ErrorContains(t, err, `the Tool call "find" is not a step`)

	config.ToolsConfig.ToolCallMiddlewares = []compose.ToolMiddleware{NewToolMiddleware()}
	assert.Equal(t, "found", string(requireValue(askAgent(config)).Body))

	config.Handlers = []adk.ChatModelAgentMiddleware{adk.NewEventSenderToolWrapper()}
	_, err = NewChatModelAgent(t.Context(), config)
	assert.ErrorContains(t, err, "Handlers[0]")
}

func TestAgentAlsoRunsWithoutAServer(t *testing.T) {
	root := newChatAgent("root", newCallingModel("find"), functionTool{"find", func(ctx context.Context) (string, error) {
		return fmt.Sprint(GetTurn(ctx) == nil, GetIdempotencyKey(ctx)), nil
	}})
	var content string
	events := adk.NewRunner(t.Context(), adk.RunnerConfig{Agent: root}).Query(t.Context(), "Hi")
	for event, ok := events.Next(); ok; event, ok = events.Next() {
		require.NoError(t, event.Err)
		content = event.Output.MessageOutput.Message.Content
	}
	assert.Equal(t, "true", content)
}

func TestRetriedModelOutputIsDiscarded(t *testing.T) {
	var callCount atomic.Int32
	config := newConfig("root", streamingModel{writeChunks: func(_ context.Context, writer *schema.StreamWriter[*schema.Message]) {
		count := callCount.Add(1)
		if writer.Send(schema.AssistantMessage(fmt.Sprint("attempt ", count), nil), nil); count == 1 {
			writer.Send(nil, errors.New("connection reset"))
		}
	}})
	config.ModelRetryConfig = &adk.ModelRetryConfig{MaxRetries: 1, BackoffFunc: func(context.Context, int) time.Duration { return 0 }}
	dialog := openDialog(t, requireValue(NewChatModelAgent(t.Context(), config)))
	assert.Equal(t, []string{"Hi", "attempt 2"}, readTranscript(t, dialog, requireReply(t, dialog, acp.Text("Hi"))))
}

func TestModelFailureIsNotSentToThePrincipal(t *testing.T) {
	for _, failingModel := range []scriptedModel{
		func(context.Context, []*schema.Message) (*schema.Message, error) {
			return nil, errors.New(systemPrompt)
		},
		func(context.Context, []*schema.Message) (*schema.Message, error) { panic(systemPrompt) },
	} {
		_, err := openDialog(t, newChatAgent("root", failingModel)).Ask(t.Context(), acp.Text("Hi"))
		require.ErrorAs(t, err, new(*acp.AbortError))
		assert.NotContains(t, err.Error(), systemPrompt)
	}
}

// askWithReplay runs root to its end, aborts the run before the segment commits, and retries it.
func askWithReplay(t *testing.T, root adk.Agent) []string {
	var hasFailed atomic.Bool
	dialog := openDialog(t, failingAgent{root, &hasFailed})
	abort, err := dialog.Ask(t.Context(), acp.Text("Hi"))
	require.Error(t, err)
	require.True(t, hasFailed.Load())
	return readTranscript(t, dialog, requireReply(t, dialog, acp.RetryRun(abort)))
}

// A failingAgent adds an error to the events of its first run.
type failingAgent struct {
	adk.Agent
	hasFailed *atomic.Bool
}

func (a failingAgent) Run(ctx context.Context, input *adk.AgentInput, _ ...adk.AgentRunOption) *adk.AsyncIterator[*adk.AgentEvent] {
	source := adk.NewRunner(ctx, adk.RunnerConfig{Agent: a.Agent, EnableStreaming: true}).Run(ctx, input.Messages)
	events, generator := adk.NewAsyncIteratorPair[*adk.AgentEvent]()
	go func() {
		defer generator.Close()
		for event, ok := source.Next(); ok; event, ok = source.Next() {
			generator.Send(event)
		}
		if !a.hasFailed.Swap(true) {
			generator.Send(&adk.AgentEvent{Err: errors.New("injected failure")})
		}
	}()
	return events
}

type streamableTool struct {
	toolName
	callCount *atomic.Int32
}

func (s streamableTool) StreamableRun(context.Context, string, ...tool.Option) (*schema.StreamReader[string], error) {
	s.callCount.Add(1)
	return schema.StreamReaderFromArray([]string{"a", "b"}), nil
}

type enhancedTool streamableTool

func (e enhancedTool) InvokableRun(context.Context, *schema.ToolArgument, ...tool.Option) (*schema.ToolResult, error) {
	e.callCount.Add(1)
	return &schema.ToolResult{Parts: []schema.ToolOutputPart{{Type: schema.ToolPartTypeText, Text: "c"}}}, nil
}

type enhancedStreamableTool streamableTool

func (e enhancedStreamableTool) StreamableRun(ctx context.Context, _ *schema.ToolArgument, _ ...tool.Option) (*schema.StreamReader[*schema.ToolResult], error) {
	result, err := enhancedTool(e).InvokableRun(ctx, nil)
	return schema.StreamReaderFromArray([]*schema.ToolResult{result, result}), err
}

func TestReplayRestoresEachKindOfToolAndItsEffects(t *testing.T) {
	var callCount atomic.Int32
	direct := functionTool{"direct", func(ctx context.Context) (string, error) {
		callCount.Add(1)
		return "final", adk.SetToolReturnDirectly(ctx)
	}}
	root := newChatAgent("root", newCallingModel("stream", "enhanced", "enhanced-stream", "direct"), direct,
		streamableTool{"stream", &callCount}, enhancedTool{"enhanced", &callCount}, enhancedStreamableTool{"enhanced-stream", &callCount})
	assert.Equal(t, []string{
		"Hi", "stream = ab", `enhanced = [{"type":"text","text":"c"}]`, `enhanced-stream = [{"type":"text","text":"cc"}]`, "direct = final", "final",
	}, askWithReplay(t, root))
	assert.EqualValues(t, 4, callCount.Load())
}

func TestReplayRestoresALoopAndItsExit(t *testing.T) {
	var callCount atomic.Int32
	config := newConfig("writer", scriptedModel(func(context.Context, []*schema.Message) (*schema.Message, error) {
		if count := callCount.Add(1); count < 3 {
			return schema.AssistantMessage(fmt.Sprint("draft ", count), nil), nil
		}
		return schema.AssistantMessage("", []schema.ToolCall{{ID: "1", Function: schema.FunctionCall{Name: "exit", Arguments: `{"final_result":"done"}`}}}), nil
	}))
	config.Exit = adk.ExitTool{}
	writer := requireValue(NewChatModelAgent(t.Context(), config))
	root := requireValue(adk.NewLoopAgent(t.Context(), &adk.LoopAgentConfig{Name: "loop", SubAgents: []adk.Agent{writer}, MaxIterations: 5}))
	assert.Equal(t, []string{"Hi", "draft 1", "draft 2", "exit = done", `{"name":"eino.exit","value":{"agent":"writer"}}`, "done"}, askWithReplay(t, root))
	assert.EqualValues(t, 3, callCount.Load())
}
