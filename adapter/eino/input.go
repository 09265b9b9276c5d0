package eino

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/cloudwego/eino/schema"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// maxAssetBytes bounds the assets that one run reads into its messages.
const maxAssetBytes = 8 << 20

// loadMessages returns the dialog's earlier messages and the run's input.
func loadMessages(ctx context.Context, t *acp.Turn, opts []chat.LoadOption) (converted []*schema.Message, err error) {
	messages, err := chat.LoadMessages(ctx, t, opts...)
	if err == nil {
		err = inlineAssets(ctx, t, messages)
	}
	if err != nil {
		return nil, err
	}
	toolNames := map[string]string{}
	for _, message := range messages {
		switch message.Role {
		case chat.RoleAssistant:
			var calls []schema.ToolCall
			for _, call := range message.Parts.ToolCalls() {
				toolNames[call.ID] = call.Name
				calls = append(calls, schema.ToolCall{ID: call.ID, Type: "function", Function: schema.FunctionCall{Name: call.Name, Arguments: string(call.Input)}})
			}
			if text := message.Parts.Text(); text != "" || len(calls) > 0 {
				converted = append(converted, schema.AssistantMessage(text, calls))
			}
		case chat.RoleTool:
			for _, part := range message.Parts {
				if result, ok := part.(chat.ToolResult); ok {
					converted = append(converted, schema.ToolMessage(result.FormatText(), result.CallID, schema.WithToolName(toolNames[result.CallID])))
				}
			}
		default:
			converted = append(converted, convertInput(message))
		}
	}
	return converted, nil
}

// inlineAssets reads the assets of inputs, the newest first. One of an earlier input that cannot be read becomes a text that says so.
func inlineAssets(ctx context.Context, t *acp.Turn, messages []chat.Message) error {
	remainingBytes := int64(maxAssetBytes)
	for i, message := range slices.Backward(messages) {
		for j, part := range message.Parts {
			file, ok := part.(chat.File)
			if !ok || file.Asset == nil || file.URL != "" || message.Role == chat.RoleAssistant {
				continue
			}
			var err error
			if file.Data, err = readAsset(ctx, t, *file.Asset, remainingBytes); err == nil {
				message.Parts[j], remainingBytes = file, remainingBytes-int64(len(file.Data))
			} else if i == len(messages)-1 {
				return err
			} else {
				message.Parts[j] = chat.Text{Text: fmt.Sprintf("[The file %q is omitted.]", file.Name)}
			}
		}
	}
	return nil
}

func readAsset(ctx context.Context, t *acp.Turn, asset acp.Asset, maxBytes int64) ([]byte, error) {
	if asset.Size > maxBytes {
		return nil, newAbort("the assets of an input may have %d bytes in all, and %q has %d", maxAssetBytes, asset.Name, asset.Size)
	}
	reader, err := t.OpenAsset(ctx, asset)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	return io.ReadAll(io.LimitReader(reader, maxBytes))
}

// convertInput uses the multimodal form only for a message with a file, since not all models accept it.
func convertInput(message chat.Message) *schema.Message {
	var parts []schema.MessageInputPart
	var texts []string
	for _, part := range message.Parts {
		text := ""
		switch typed := part.(type) {
		case chat.File:
			parts = append(parts, convertFile(typed))
			continue
		case chat.Data:
			text = string(typed.Value)
		default:
			text = string(part.Content().Body)
		}
		parts, texts = append(parts, schema.MessageInputPart{Type: schema.ChatMessagePartTypeText, Text: text}), append(texts, text)
	}
	if len(texts) == len(parts) {
		return &schema.Message{Role: schema.RoleType(message.Role), Content: strings.Join(texts, "\n")}
	}
	return &schema.Message{Role: schema.RoleType(message.Role), UserInputMultiContent: parts}
}

func convertFile(file chat.File) schema.MessageInputPart {
	media := schema.MessagePartCommon{MIMEType: file.ContentType}
	if len(file.Data) == 0 && file.URL != "" {
		media.URL = &file.URL
	} else {
		media.Base64Data = new(base64.StdEncoding.EncodeToString(file.Data))
	}
	switch topLevelType, _, _ := strings.Cut(strings.ToLower(file.ContentType), "/"); topLevelType {
	case "image":
		return schema.MessageInputPart{Type: schema.ChatMessagePartTypeImageURL, Image: &schema.MessageInputImage{MessagePartCommon: media}}
	case "audio":
		return schema.MessageInputPart{Type: schema.ChatMessagePartTypeAudioURL, Audio: &schema.MessageInputAudio{MessagePartCommon: media}}
	case "video":
		return schema.MessageInputPart{Type: schema.ChatMessagePartTypeVideoURL, Video: &schema.MessageInputVideo{MessagePartCommon: media}}
	}
	return schema.MessageInputPart{Type: schema.ChatMessagePartTypeFileURL, File: &schema.MessageInputFile{MessagePartCommon: media, Name: file.Name}}
}
