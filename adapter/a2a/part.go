package acpa2a

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"mime"
	"strings"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// Conversion between A2A's parts and those of the package chat.

const (
	jsonType     = "application/json"
	markdownType = "text/markdown"
	binaryType   = "application/octet-stream"
)

// The parameters of Content-Type that this package writes.
const (
	paramMessage = "a2a-message" // on an input: the ID of the A2A message
	paramRequest = "a2a-request" // on an input: the Sequence of the meta entry that has the whole request
	paramCancel  = "a2a-cancel"  // on a meta entry or an answer: the task that it cancels
	paramEvents  = "a2a-events"  // on an output: it has an executor's events
	paramCopy    = "a2a-copy"    // on an output: it repeats some of those events as chat parts
	paramStream  = "a2a-stream"  // distinguishes the text streams of one execution
)

func getParam(contentType, name string) string {
	if !strings.Contains(contentType, name) {
		return ""
	}
	_, params, _ := mime.ParseMediaType(contentType)
	return params[name]
}

func addParam(contentType, name, value string) string {
	return contentType + strings.TrimPrefix(mime.FormatMediaType("a/b", map[string]string{name: value}), "a/b")
}

func getMediaType(contentType string) string {
	name, _, _ := strings.Cut(contentType, ";")
	return strings.ToLower(strings.TrimSpace(name))
}

func isTextType(contentType string) bool {
	mediaType := getMediaType(contentType)
	return mediaType == "" || mediaType == chat.TextType || mediaType == markdownType
}

func isPlainText(part *a2a.Part) bool {
	if part == nil {
		return false
	}
	_, isText := part.Content.(a2a.Text)
	return isText && part.Filename == "" && isTextType(part.MediaType)
}

func encodeJSON(value any) ([]byte, error) {
	return json.Marshal(value, json.Deterministic(true), jsontext.AllowInvalidUTF8(true))
}

// toChatParts returns one part for each A2A part, or an error that names the type of the first that has no mapping.
func toChatParts(parts a2a.ContentParts) (converted chat.Parts, err error) {
	for i, part := range parts {
		if part == nil {
			return nil, fmt.Errorf("part %d is nil", i)
		}
		file := chat.File{ContentType: cmp.Or(part.MediaType, binaryType), Name: part.Filename}
		switch content := part.Content.(type) {
		case a2a.Text:
			if isPlainText(part) {
				converted = append(converted, chat.Text{Text: string(content)})
				continue
			}
			file.ContentType, file.Data = cmp.Or(part.MediaType, chat.TextType), []byte(content)
		case a2a.Raw:
			file.Data = content
		case a2a.URL:
			file.URL = string(content)
		case a2a.Data:
			value, err := encodeJSON(content.Value)
			if err != nil {
				return nil, fmt.Errorf("part %d has data of the type %T, which is not JSON: %w", i, content.Value, err)
			}
			converted = append(converted, chat.Data{Value: value})
			continue
		default:
			return nil, fmt.Errorf("part %d has content of the unsupported type %T", i, content)
		}
		converted = append(converted, file)
	}
	return converted, nil
}

// joinParts is [chat.Join], except that a single data part is plain JSON, which [acp.Await] decodes.
func joinParts(parts chat.Parts) acp.Content {
	if len(parts) == 1 {
		if data, ok := parts[0].(chat.Data); ok {
			return acp.Content{ContentType: jsonType, Body: data.Value}
		}
	}
	return chat.Join(parts...)
}

// parseContent returns the parts of content. If it is malformed, it is one file.
func parseContent(content acp.Content) chat.Parts {
	parts, err := chat.Parse(content)
	if err != nil {
		return chat.Parts{chat.File{ContentType: content.ContentType, Data: content.Body}}
	}
	return parts
}

func getContent(e acp.Entry) acp.Content {
	return acp.Content{ContentType: e.ContentType, Body: e.Body}
}

// An assetLoader reads the assets of a dialog, up to a total size.
type assetLoader struct {
	open           func(acp.Asset) (io.ReadCloser, error)
	remainingBytes int64
}

// load returns file with the bytes of its asset, unless they exceed the limit or have not been uploaded.
func (l *assetLoader) load(file chat.File) (chat.File, error) {
	if file.Asset == nil || file.Asset.Size > l.remainingBytes {
		return file, nil
	}
	reader, err := l.open(*file.Asset)
	if errors.Is(err, acp.ErrNotFound) {
		return file, nil
	} else if err != nil {
		return file, err
	}
	defer reader.Close()
	data, err := io.ReadAll(io.LimitReader(reader, l.remainingBytes+1))
	if err == nil && int64(len(data)) <= l.remainingBytes {
		l.remainingBytes -= int64(len(data))
		file.Data, file.Asset, file.URL = data, nil, ""
	}
	return file, err
}

// toA2AParts returns one A2A part for each part.
func (l *assetLoader) toA2AParts(parts chat.Parts) (converted a2a.ContentParts, err error) {
	for _, part := range parts {
		if file, ok := part.(chat.File); ok {
			if part, err = l.load(file); err != nil {
				return nil, err
			}
		}
		converted = append(converted, toA2APart(part))
	}
	return converted, nil
}

// toA2APart converts text, a file or data. Any other part becomes data, in its tagged JSON form.
func toA2APart(part chat.Part) *a2a.Part {
	var value any
	switch part := part.(type) {
	case chat.Text:
		return a2a.NewTextPart(part.Text)
	case chat.File:
		if part.URL != "" && len(part.Data) == 0 {
			return &a2a.Part{Content: a2a.URL(part.URL), MediaType: part.ContentType, Filename: part.Name}
		} else if part.Asset == nil {
			return &a2a.Part{Content: a2a.Raw(part.Data), MediaType: part.ContentType, Filename: part.Name}
		}
	case chat.Data:
		if part.Name == "" && part.ID == "" && json.Unmarshal(part.Value, &value) == nil {
			return a2a.NewDataPart(value)
		}
	}
	tagged, _ := chat.MarshalPart(part)        // it fails only for nil
	if json.Unmarshal(tagged, &value) != nil { // a number is beyond the range of float64
		return &a2a.Part{Content: a2a.Raw(tagged), MediaType: jsonType}
	}
	return a2a.NewDataPart(value)
}
