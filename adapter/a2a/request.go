package acpa2a

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json/v2"
	"fmt"
	"iter"
	"strconv"
	"strings"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// How an A2A request is stored. Its parts are an ordinary input, which any agent can read.
// If the request has more than those hold, a meta entry before the input has all of it.

// contextKey is the key in a dialog's metadata for a context ID that the client has chosen.
const contextKey = "a2a.context"

func getContextID(info acp.DialogInfo) string {
	if name := info.Metadata.Values[contextKey]; name != "" {
		return name
	}
	return info.ID.String()
}

// formatTaskID names the task that begins with the input at seq.
func formatTaskID(dialog acp.ADID, seq uint64) a2a.TaskID {
	return a2a.TaskID(dialog.String() + "_" + strconv.FormatUint(seq, 10))
}

func parseTaskID(id a2a.TaskID) (dialog acp.ADID, seq uint64, err error) {
	if id == "" {
		return dialog, 0, fmt.Errorf("the task ID is missing: %w", a2a.ErrInvalidParams)
	}
	name, number, _ := strings.Cut(string(id), "_")
	dialog, _ = acp.ParseADID(name)
	seq, _ = strconv.ParseUint(number, 10, 53)
	if dialog.IsZero() || seq == 0 || formatTaskID(dialog, seq) != id {
		return dialog, 0, a2a.ErrTaskNotFound
	}
	return dialog, seq, nil
}

// A storedRequest is what the log keeps of a request. It has no credentials: the principal's devices can read it.
type storedRequest struct {
	Message    *a2a.Message   `json:"message"`
	Metadata   map[string]any `json:"metadata,omitempty"`
	Tenant     string         `json:"tenant,omitempty"`
	Extensions []string       `json:"extensions,omitempty"` // that the client has requested
}

// An encodedRequest is a request as it goes into a log.
type encodedRequest struct {
	input acp.Content
	meta  acp.Content // has no Body if input is sufficient
}

// encodeRequest returns the entries for a request. Their keys depend on all of it, so only a repetition has the same.
func encodeRequest(request storedRequest) (encoded encodedRequest, err error) {
	message := *request.Message
	isAnswer := message.TaskID != ""
	message.ContextID, request.Message = "", &message
	parts, err := toChatParts(message.Parts)
	if err != nil {
		return encoded, err
	}
	body, err := encodeJSON(request)
	if err != nil {
		return encoded, err
	}
	encoded.input = joinParts(parts)
	if isAnswer && encoded.input.ContentType == jsonType {
		switch part, _ := chat.UnmarshalPart(encoded.input.Body); part.(type) {
		case chat.ApprovalResponse, chat.ToolResult:
			encoded.input = part.Content()
		}
	}
	key := fmt.Sprintf("a2a/%.16x", sha256.Sum256(body))
	encoded.input.ContentType, encoded.input.Key = addParam(encoded.input.ContentType, paramMessage, message.ID), key

	decoded, err := decodeInput(encoded.input, &assetLoader{remainingBytes: -1})
	if err != nil {
		return encoded, err
	}
	decoded.TaskID = message.TaskID
	if decodedBody, _ := encodeJSON(storedRequest{Message: decoded}); !bytes.Equal(decodedBody, body) {
		// It is text, so that an agent whose only modality is text can be sent metadata.
		encoded.meta = acp.Content{ContentType: chat.TextType, Body: body, Meta: true, Key: key + "/request"}
	}
	return encoded, nil
}

// decodeInput returns the message for an input. Its ID is empty unless the input came from an A2A client.
func decodeInput(input acp.Content, assets *assetLoader) (*a2a.Message, error) {
	parts, err := assets.toA2AParts(parseContent(input))
	if len(parts) == 0 {
		parts = a2a.ContentParts{a2a.NewTextPart("")}
	}
	return &a2a.Message{ID: getParam(input.ContentType, paramMessage), Role: a2a.MessageRoleUser, Parts: parts}, err
}

// A logReader is a dialog, from the agent's side or from a caller's.
type logReader interface {
	History(context.Context, acp.Range) iter.Seq2[acp.Entry, error]
}

// readRequest returns the request that an input stands for. defaultID names a message that has no ID.
func readRequest(ctx context.Context, log logReader, input acp.Content, assets *assetLoader, task a2a.TaskInfo, defaultID string) (request storedRequest, err error) {
	if seq, _ := strconv.ParseUint(getParam(input.ContentType, paramRequest), 10, 53); seq != 0 {
		for e, err := range log.History(ctx, acp.Range{From: seq, To: seq}) {
			if err != nil {
				return request, err
			}
			if e.Type != acp.Meta || json.Unmarshal(e.Body, &request) != nil || checkMessage(request.Message) != nil {
				request = storedRequest{} // a principal has written it
			}
		}
	}
	if request.Message == nil {
		if request.Message, err = decodeInput(input, assets); err != nil {
			return request, err
		}
	}
	if request.Message.ID == "" {
		request.Message.ID = defaultID
	}
	request.Message.TaskID, request.Message.ContextID = task.TaskID, task.ContextID
	return request, nil
}

// maxIDBytes bounds the IDs that a client chooses.
const maxIDBytes = 128

func checkMessage(message *a2a.Message) error {
	switch {
	case message == nil:
		return fmt.Errorf("the message is missing: %w", a2a.ErrInvalidParams)
	case message.ID == "" || len(message.ID) > maxIDBytes:
		return fmt.Errorf("messageId must have 1 to %d bytes, got %d: %w", maxIDBytes, len(message.ID), a2a.ErrInvalidParams)
	case len(message.ContextID) > maxIDBytes:
		return fmt.Errorf("contextId may have %d bytes, got %d: %w", maxIDBytes, len(message.ContextID), a2a.ErrInvalidParams)
	case message.Role != a2a.MessageRoleUser:
		return fmt.Errorf("role must be %s, got %.40q: %w", a2a.MessageRoleUser, message.Role, a2a.ErrInvalidParams)
	case len(message.Parts) == 0 || len(message.Parts) > maxParts:
		return fmt.Errorf("a message must have 1 to %d parts, got %d: %w", maxParts, len(message.Parts), a2a.ErrInvalidParams)
	}
	for i, part := range message.Parts {
		if part == nil || part.Content == nil {
			return fmt.Errorf("part %d has no content: %w", i, a2a.ErrInvalidParams)
		}
	}
	return nil
}

// maxParts is the limit of an entry.
const maxParts = 1000
