package peer

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"net/url"
)

// A Part is one piece of a message or an artifact. Make one with Text, File or Data.
type Part struct {
	Type      string         `json:"type"`             // "text", "file" or "data"
	Content   jsontext.Value `json:"content,omitzero"` // as JSON: a string for text, anything for data
	URL       string         `json:"url,omitzero"`     // of a file, which the node never fetches
	MediaType string         `json:"media_type,omitzero"`
	Filename  string         `json:"filename,omitzero"`
	Extra     jsontext.Value `json:",embed"` // any other members, as a JSON object
}

// Text returns a text part. Sending it fails if s is not UTF-8.
func Text(s string) Part {
	content, err := jsontext.AppendQuote(make([]byte, 0, len(s)+2), s)
	if err != nil {
		content = nil
	}
	return Part{Type: "text", Content: content}
}

// File returns a part that refers to a file.
func File(url, mediaType, filename string) Part {
	return Part{Type: "file", URL: url, MediaType: mediaType, Filename: filename}
}

// Data returns a part that holds a JSON text.
func Data(jsonText []byte) Part { return Part{Type: "data", Content: jsonText} }

// Text returns the text of a text part, and "" for any other.
func (p Part) Text() string {
	if p.Type != "text" {
		return ""
	}
	text, _ := jsontext.AppendUnquote(nil, p.Content)
	return string(text)
}

func (p Part) check() error {
	switch p.Type {
	case "text":
		if p.Content.Kind() != '"' {
			return invalid("a text part needs content, a string in UTF-8")
		}
	case "data":
		if len(p.Content) == 0 {
			return invalid("a data part needs content")
		}
	case "file":
		if u, err := url.Parse(p.URL); err != nil || !u.IsAbs() {
			return invalid("a file part needs an absolute url")
		}
	default:
		return invalid("a part's type is text, file or data, not %.40q", p.Type)
	}
	if isTooDeep(p.Content) || isTooDeep(p.Extra) {
		return invalid("JSON is nested more than %d deep", maxDepth)
	}
	return nil
}

// isTooDeep reports whether JSON is nested deeper than maxDepth, which a peer's parser may not handle.
func isTooDeep(v jsontext.Value) bool {
	if kind := v.Kind(); kind != '{' && kind != '[' || len(v) < maxDepth {
		return false
	}
	for dec := jsontext.NewDecoder(bytes.NewBuffer(v)); dec.StackDepth() <= maxDepth; {
		if _, err := dec.ReadToken(); err != nil {
			return false
		}
	}
	return true
}

func checkParts(parts []Part) error {
	if len(parts) > maxParts {
		return fmt.Errorf("%w: more than %d parts", ErrTooLarge, maxParts)
	}
	for i, p := range parts {
		if err := p.check(); err != nil {
			return fmt.Errorf("%w (part %d)", err, i+1)
		}
	}
	return nil
}

func partsSize(parts []Part) (size int) {
	for _, p := range parts {
		size += overhead + len(p.Content) + len(p.URL) + len(p.MediaType) + len(p.Filename) + len(p.Extra)
	}
	return size
}

// An Artifact is a result of a task.
type Artifact struct {
	Parts []Part         `json:"parts,omitzero"`
	Extra jsontext.Value `json:",embed"` // any other members, as a JSON object
}

// UnmarshalJSON reads any JSON: what does not have the shape of an artifact becomes a data part.
func (a *Artifact) UnmarshalJSON(text []byte) error {
	type plain Artifact
	if json.Unmarshal(text, (*plain)(a)) != nil || checkParts(a.Parts) != nil {
		*a = Artifact{Parts: []Part{Data(bytes.Clone(text))}}
	}
	return nil
}

func (a *Artifact) check() error {
	if a == nil {
		return nil
	}
	if isTooDeep(a.Extra) {
		return invalid("JSON is nested more than %d deep", maxDepth)
	}
	return checkParts(a.Parts)
}

func (a *Artifact) size() int {
	if a == nil {
		return 0
	}
	return overhead + partsSize(a.Parts) + len(a.Extra)
}
