package eino

import (
	"cmp"
	"encoding/base64"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"strings"

	"github.com/cloudwego/eino/schema"

	"github.com/acp/acp/chat"
)

// newData returns value as custom data, or an error with its type.
func newData(name string, value any) (chat.Data, error) {
	encoded, err := json.Marshal(value, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
	if err != nil {
		return chat.Data{}, newAbort("the %s value of type %T cannot be encoded as JSON: %v", name, value, err)
	}
	return chat.Data{Name: name, Value: encoded}, nil
}

// getText returns the text and the reasoning of a message or chunk. Some providers repeat both in the multimodal parts.
func getText(message *schema.Message) (text, reasoning string) {
	for _, part := range message.AssistantGenMultiContent {
		if part.Type == schema.ChatMessagePartTypeText {
			text += part.Text
		} else if part.Reasoning != nil {
			reasoning += part.Reasoning.Text
		}
	}
	return cmp.Or(message.Content, text), cmp.Or(message.ReasoningContent, reasoning)
}

func newToolCall(id, name, arguments string) chat.ToolCall {
	call := new(chat.CallCounter).Assign(chat.ToolCall{Name: name, Input: jsontext.Value(arguments)}) // makes Input valid JSON
	call.ID = id
	return call
}

func convertToolCalls(calls []schema.ToolCall) (converted []chat.ToolCall) {
	for _, call := range calls {
		converted = append(converted, newToolCall(call.ID, call.Function.Name, call.Function.Arguments))
	}
	return converted
}

// isInText reports whether getText includes a part of message.
func isInText(message *schema.Message, part schema.MessageOutputPart) bool {
	if part.Type == schema.ChatMessagePartTypeText {
		return message.Content == "" || strings.Contains(message.Content, part.Text)
	}
	return part.Reasoning != nil && (message.ReasoningContent == "" || strings.Contains(message.ReasoningContent, part.Reasoning.Text))
}

// convertWholeParts returns the parts of an assistant message that getText does not.
func convertWholeParts(message *schema.Message) (parts chat.Parts, err error) {
	addData := func(value any) {
		data, dataErr := newData("eino.part", value)
		parts, err = append(parts, data), cmp.Or(err, dataErr)
	}
	for _, part := range message.AssistantGenMultiContent {
		if file, ok := convertMedia(part); ok {
			parts = append(parts, file)
		} else if !isInText(message, part) {
			addData(part)
		}
	}
	for _, part := range message.MultiContent {
		addData(part)
	}
	for _, part := range message.UserInputMultiContent {
		addData(part)
	}
	for _, call := range convertToolCalls(message.ToolCalls) {
		parts = append(parts, call)
	}
	if meta := message.ResponseMeta; meta != nil && meta.Usage != nil {
		parts = append(parts, chat.Usage{
			InputTokens: meta.Usage.PromptTokens, CachedInputTokens: meta.Usage.PromptTokenDetails.CachedTokens,
			OutputTokens: meta.Usage.CompletionTokens, ReasoningTokens: meta.Usage.CompletionTokensDetails.ReasoningTokens,
		})
	}
	return parts, err
}

// convertMedia reports false unless part has a media type, and valid base64 data or a URL.
func convertMedia(part schema.MessageOutputPart) (file chat.File, ok bool) {
	var media schema.MessagePartCommon
	switch {
	case part.Image != nil:
		media = part.Image.MessagePartCommon
	case part.Audio != nil:
		media = part.Audio.MessagePartCommon
	case part.Video != nil:
		media = part.Video.MessagePartCommon
	}
	data, err := base64.StdEncoding.DecodeString(*cmp.Or(media.Base64Data, new("")))
	file = chat.File{ContentType: media.MIMEType, URL: *cmp.Or(media.URL, new("")), Data: data}
	return file, err == nil && file.ContentType != "" && (len(data) > 0 || file.URL != "")
}

// convertToolResult keeps a JSON object or array as JSON, and makes any other text a JSON string.
func convertToolResult(callID string, message *schema.Message) (chat.ToolResult, error) {
	var output any = message.Content
	if value := jsontext.Value(message.Content); len(message.UserInputMultiContent) > 0 {
		output = message.UserInputMultiContent
	} else if value.IsValid() && (value.Kind() == jsontext.KindBeginObject || value.Kind() == jsontext.KindBeginArray) {
		output = value
	}
	data, err := newData("tool result", output)
	return chat.ToolResult{CallID: callID, Output: data.Value}, err
}
