package eino

import (
	"testing"

	"github.com/cloudwego/eino/schema"
	"github.com/stretchr/testify/require"
)

func TestTextPartThatContentLacksIsKeptAsData(t *testing.T) {
	parts, err := convertWholeParts(&schema.Message{Content: "repeated", AssistantGenMultiContent: []schema.MessageOutputPart{
		{Type: schema.ChatMessagePartTypeText, Text: "repeated"},
		{Type: schema.ChatMessagePartTypeText, Text: "further"},
	}})
	require.NoError(t, err)
	require.Len(t, parts, 1)
	require.Contains(t, string(parts[0].Content().Body), "further")
}
