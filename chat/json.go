package chat

import (
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"

	"github.com/acp/acp"
)

// A partFormat says how one type of part is named and decoded.
type partFormat struct {
	tag, mediaType string
	decodeJSON     func([]byte) (Part, error)
}

var partFormats = []partFormat{
	newFormat[Text](TextType), newFormat[Reasoning](ReasoningType),
	newFormat[ToolCall](ToolCallType), newFormat[ToolResult](ToolResultType),
	newFormat[ApprovalRequest](ApprovalRequestType), newFormat[ApprovalResponse](ApprovalResponseType),
	newFormat[Source](SourceType), newFormat[Usage](UsageType), newFormat[Data](DataType), newFormat[File](FileType),
}

func newFormat[T Part](mediaType string) partFormat {
	var zero T
	return partFormat{zero.getTag(), mediaType, func(data []byte) (Part, error) {
		var part T
		err := json.Unmarshal(data, &part)
		if jsontext.Value(data).Kind() == jsontext.KindNull {
			err = errors.New("expected a JSON object, got null")
		}
		if err == nil {
			err = validatePart(part)
		}
		if err != nil {
			return nil, fmt.Errorf("chat: invalid %s part: %w", zero.getTag(), err)
		}
		return part, nil
	}}
}

func validatePart(part Part) error {
	switch part := part.(type) {
	case ApprovalRequest:
		return validatePart(part.Call)
	case ToolCall:
		if part.Name == "" {
			return errors.New(`the member "name" is missing`)
		}
	}
	return nil
}

// encodeOptions make the encoding of a part infallible, whatever a model wrote.
var encodeOptions = json.JoinOptions(jsontext.AllowInvalidUTF8(true), json.WithMarshalers(json.MarshalToFunc(
	func(encoder *jsontext.Encoder, value jsontext.Value) error {
		return encoder.WriteValue(normalizeJSON(value))
	})))

// normalizeJSON returns valid JSON: value itself, null if it is empty, and otherwise a string that contains it.
func normalizeJSON(value jsontext.Value) jsontext.Value {
	switch {
	case len(value) == 0:
		return jsontext.Value("null")
	case value.IsValid():
		return value
	}
	return quoteJSON(string(value))
}

func quoteJSON(text string) jsontext.Value {
	quoted, _ := jsontext.AppendQuote(nil, text) // it replaces invalid UTF-8, and reports only that
	return quoted
}

func encodeContent(mediaType string, part Part) acp.Content {
	body, _ := json.Marshal(part, encodeOptions)
	return acp.Content{ContentType: mediaType, Body: body}
}

// MarshalPart returns the tagged JSON form of a part: its members and "type", such as {"type":"text","text":"Hello"}.
func MarshalPart(part Part) ([]byte, error) {
	if part == nil {
		return nil, errors.New("chat: the part is nil")
	}
	members, err := json.Marshal(part, encodeOptions)
	if err != nil {
		return nil, err
	}
	return json.Marshal(struct {
		Type    string         `json:"type"`
		Members jsontext.Value `json:",embed"`
	}{part.getTag(), members})
}

// UnmarshalPart is the inverse of [MarshalPart]. It ignores unknown members, and rejects an unknown type.
func UnmarshalPart(data []byte) (Part, error) {
	var header struct {
		Type string `json:"type"`
	}
	if err := json.Unmarshal(data, &header); err != nil {
		return nil, fmt.Errorf("chat: invalid part: %w", err)
	}
	for _, format := range partFormats {
		if format.tag == header.Type {
			return format.decodeJSON(data)
		}
	}
	return nil, fmt.Errorf("chat: unknown part type %.64q", header.Type)
}

// MarshalJSON implements [json.Marshaler].
func (parts Parts) MarshalJSON() (data []byte, err error) {
	values := make([]jsontext.Value, len(parts))
	for i, part := range parts {
		if values[i], err = MarshalPart(part); err != nil {
			return nil, err
		}
	}
	return json.Marshal(values)
}

// UnmarshalJSON implements [json.Unmarshaler].
func (parts *Parts) UnmarshalJSON(data []byte) error {
	var values []jsontext.Value
	if err := json.Unmarshal(data, &values); err != nil {
		return err
	}
	*parts = nil
	for _, value := range values {
		part, err := UnmarshalPart(value)
		if err != nil {
			return err
		}
		*parts = append(*parts, part)
	}
	return nil
}

type fileJSON struct {
	ContentType string     `json:"contentType"`
	Name        string     `json:"name,omitzero"`
	URL         string     `json:"url,omitzero"`
	Data        []byte     `json:"data,omitempty"`
	Ref         acp.Digest `json:"ref,omitzero"`
	Size        int64      `json:"size,omitzero"`
}

// MarshalJSON implements [json.Marshaler].
func (p File) MarshalJSON() ([]byte, error) {
	form := fileJSON{ContentType: p.ContentType, Name: p.Name, URL: p.URL, Data: p.Data}
	if p.Asset != nil {
		form.Ref, form.Size = p.Asset.Ref, p.Asset.Size
	}
	return json.Marshal(form, encodeOptions)
}

// UnmarshalJSON implements [json.Unmarshaler].
func (p *File) UnmarshalJSON(data []byte) error {
	var form fileJSON
	if err := json.Unmarshal(data, &form); err != nil {
		return err
	}
	*p = File{ContentType: form.ContentType, Name: form.Name, URL: form.URL, Data: form.Data}
	if form.Ref != (acp.Digest{}) {
		p.Asset = &acp.Asset{Ref: form.Ref, Size: form.Size, ContentType: form.ContentType, Name: form.Name, Location: form.URL}
	}
	return nil
}
