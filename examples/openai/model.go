package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strconv"
	"time"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

const systemPrompt = "You are the support agent of a shop. Find an order before you refund it."

var tools = []openai.ChatCompletionToolUnionParam{
	newOrderTool("find_order", "Returns the item and the price of an order."),
	newOrderTool("refund_order", "Refunds an order, if the customer approves."),
}

func newOrderTool(name, description string) openai.ChatCompletionToolUnionParam {
	return openai.ChatCompletionFunctionTool(openai.FunctionDefinitionParam{Name: name, Description: openai.String(description),
		Parameters: openai.FunctionParameters{
			"type": "object", "required": []string{"orderId"}, "properties": map[string]any{"orderId": map[string]string{"type": "string"}},
		}})
}

// newModel returns a model that streams chat completions. A cancelled turn ends ctx, and with it the request.
func newModel(baseURL, name string) chat.Model {
	// The step retries instead of the client, which cannot repeat a stream that has begun.
	client := openai.NewClient(option.WithBaseURL(baseURL), option.WithMaxRetries(0))
	return func(ctx context.Context, messages []chat.Message, emit func(chat.Part) error) error {
		stream := client.Chat.Completions.NewStreaming(ctx, openai.ChatCompletionNewParams{
			Model: name, Messages: convertMessages(messages), Tools: tools,
			StreamOptions: openai.ChatCompletionStreamOptionsParam{IncludeUsage: openai.Bool(true)},
		})
		defer stream.Close()
		var answer openai.ChatCompletionAccumulator
		for stream.Next() {
			chunk := stream.Current()
			if !answer.AddChunk(chunk) {
				return errors.New("the model sent a chunk that does not belong to its answer")
			}
			for _, choice := range chunk.Choices {
				if err := emit(chat.Text{Text: choice.Delta.Content}); err != nil {
					return err
				}
			}
		}
		if err := stream.Err(); err != nil {
			return classifyError(err)
		}
		return finishAnswer(answer.ChatCompletion, emit)
	}
}

// finishAnswer checks that an answer is complete, and emits its tool calls and usage.
func finishAnswer(answer openai.ChatCompletion, emit func(chat.Part) error) (err error) {
	if len(answer.Choices) == 0 || answer.Choices[0].FinishReason == "" {
		return errors.New("the model's stream ended without a finish_reason")
	}
	choice := answer.Choices[0]
	switch {
	case choice.Message.Refusal != "":
		return &acp.AbortError{Reason: "the model refused: " + choice.Message.Refusal}
	case choice.FinishReason != "stop" && choice.FinishReason != "tool_calls":
		return &acp.AbortError{Reason: "the model's answer is incomplete: " + choice.FinishReason}
	}
	for _, call := range choice.Message.ToolCalls {
		err = errors.Join(err, emit(chat.ToolCall{ID: call.ID, Name: call.Function.Name, Input: []byte(call.Function.Arguments)}))
	}
	return errors.Join(err, emit(chat.Usage{
		Model: answer.Model, InputTokens: int(answer.Usage.PromptTokens), OutputTokens: int(answer.Usage.CompletionTokens),
	}))
}

// A temporaryError tells the step's retry policy how long to wait.
type temporaryError struct {
	error
	delay time.Duration
}

func (e temporaryError) RetryAfter() time.Duration { return e.delay }

// classifyError returns an [*acp.AbortError], which is not retried, if the same request would fail again.
func classifyError(err error) error {
	apiError, ok := errors.AsType[*openai.Error](err)
	if !ok {
		return err
	}
	if status := apiError.StatusCode; status != http.StatusTooManyRequests && status != http.StatusRequestTimeout && status < 500 {
		slog.Error("the model rejected a request", "error", err)
		return &acp.AbortError{Reason: fmt.Sprint("the model rejected the request with status ", status)}
	}
	seconds, _ := strconv.Atoi(apiError.Response.Header.Get("Retry-After"))
	return temporaryError{err, time.Duration(min(seconds, 60)) * time.Second}
}

func convertMessages(messages []chat.Message) []openai.ChatCompletionMessageParamUnion {
	converted := []openai.ChatCompletionMessageParamUnion{openai.SystemMessage(systemPrompt)}
	for _, m := range messages {
		switch m.Role {
		case chat.RoleSystem:
			converted = append(converted, openai.SystemMessage(m.Parts.Text()))
		case chat.RoleUser:
			converted = append(converted, openai.UserMessage(m.Parts.Text()))
		case chat.RoleAssistant:
			message := openai.AssistantMessage(m.Parts.Text())
			for _, call := range m.Parts.ToolCalls() {
				function := openai.ChatCompletionMessageFunctionToolCallFunctionParam{Name: call.Name, Arguments: string(call.Input)}
				message.OfAssistant.ToolCalls = append(message.OfAssistant.ToolCalls, openai.ChatCompletionMessageToolCallUnionParam{
					OfFunction: &openai.ChatCompletionMessageFunctionToolCallParam{ID: call.ID, Function: function},
				})
			}
			converted = append(converted, message)
		case chat.RoleTool:
			for _, part := range m.Parts {
				result := part.(chat.ToolResult)
				converted = append(converted, openai.ToolMessage(result.FormatText(), result.CallID))
			}
		}
	}
	return converted
}
