// Package metadata holds the rules for a dialog's metadata and preview.
// Metadata and updates are kept and sent as JSON, in which "" stands for the empty object.
package metadata

import (
	"bytes"
	"cmp"
	"encoding/json/v2"
	"errors"
	"fmt"
	"maps"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/acp/acp/internal/syntax"
)

// The limits of metadata. MaxSize and MaxUpdateSize count the bytes of JSON.
const (
	MaxTitle      = 256
	MaxKey        = 64
	MaxKeyCount   = 32
	MaxSize       = 2048
	MaxUpdateSize = 4 * MaxSize
	MaxPreview    = 120
)

// ErrTooLarge matches the errors for an exceeded limit.
var ErrTooLarge = errors.New("the metadata is too large")

// A Value is the metadata of a dialog.
type Value struct {
	Title    string            `json:"title,omitempty"`
	Archived bool              `json:"archived,omitzero"`
	Values   map[string]string `json:"values,omitempty"`
}

// An Update changes the fields that it sets. An empty member of Values removes its key.
type Update struct {
	Title    *string           `json:"title,omitzero"`
	Archived *bool             `json:"archived,omitzero"`
	Values   map[string]string `json:"values,omitempty"`
}

// Decode returns the value in text that [Apply] or [Encode] has returned.
func Decode(text string) (v Value) {
	if text != "" {
		_ = json.Unmarshal([]byte(text), &v) // it was checked before it was stored
	}
	return v
}

// Encode checks v, and returns it as JSON.
func Encode(v Value) (string, error) {
	if len(v.Values) > MaxKeyCount {
		return "", fmt.Errorf("%w: Values has %d keys, and the limit is %d", ErrTooLarge, len(v.Values), MaxKeyCount)
	}
	return encode(v, v.Title, v.Values, MaxSize)
}

func encode(v any, title string, values map[string]string, maxSize int) (string, error) {
	if len(title) > MaxTitle {
		return "", fmt.Errorf("%w: Title has %d bytes, and the limit is %d", ErrTooLarge, len(title), MaxTitle)
	} else if !syntax.IsValue(title) {
		return "", errors.New("the Title has a control character or invalid UTF-8")
	}
	for key, value := range values {
		if len(key) > MaxKey || !syntax.IsVisible(key) {
			return "", fmt.Errorf("the key %s is not 1 to %d visible ASCII characters", syntax.Quote(key), MaxKey)
		} else if !utf8.ValidString(value) {
			return "", fmt.Errorf("the value of the key %s is invalid UTF-8", syntax.Quote(key))
		}
	}
	text, err := json.Marshal(v, json.Deterministic(true))
	switch {
	case err != nil || string(text) == "{}":
		return "", err
	case len(text) > maxSize:
		return "", fmt.Errorf("%w: it has %d bytes as JSON, and the limit is %d", ErrTooLarge, len(text), maxSize)
	}
	return string(text), nil
}

// ParseUpdate reads an update.
func ParseUpdate(text string) (u Update, err error) {
	if len(text) > MaxUpdateSize {
		return u, fmt.Errorf("%w: the update has %d bytes, and the limit is %d", ErrTooLarge, len(text), MaxUpdateSize)
	}
	if err := json.Unmarshal([]byte(cmp.Or(text, "{}")), &u); err != nil {
		return u, fmt.Errorf("the update is not valid JSON: %w", err)
	}
	return u, nil
}

// Merge returns the update that has the effect of an earlier one and then of next.
func Merge(earlier string, next Update) (string, error) {
	u, err := ParseUpdate(earlier)
	if err != nil {
		return "", err
	}
	u.Title, u.Archived, u.Values = cmp.Or(next.Title, u.Title), cmp.Or(next.Archived, u.Archived), mergeValues(u.Values, next.Values)
	return encode(u, *cmp.Or(u.Title, new("")), u.Values, MaxUpdateSize)
}

// Apply returns the metadata after an update.
func Apply(current string, u Update) (string, error) {
	v := Decode(current)
	v.Title, v.Archived, v.Values = *cmp.Or(u.Title, &v.Title), *cmp.Or(u.Archived, &v.Archived), mergeValues(v.Values, u.Values)
	maps.DeleteFunc(v.Values, func(_, value string) bool { return value == "" })
	return Encode(v)
}

// Overlay is Apply for an update that a server has yet to accept. It leaves out one that the server will refuse.
func Overlay(current, pending string) string {
	if u, err := ParseUpdate(pending); err == nil && pending != "" {
		if updated, err := Apply(current, u); err == nil {
			return updated
		}
	}
	return current
}

func mergeValues(values, next map[string]string) map[string]string {
	if values == nil {
		values = map[string]string{}
	}
	maps.Copy(values, next)
	return values
}

// CutPreview returns the part of a text that is stored for its preview. Formatting is left to the reader, as that is rarer than a write.
func CutPreview(text []byte) string {
	text = bytes.TrimSpace(text)
	return string(text[:min(len(text), MaxPreview)])
}

// FormatPreview returns the start of a text as one line of valid UTF-8.
func FormatPreview(text []byte) string {
	var buffer [MaxPreview]byte
	line, needsSpace := buffer[:0], false
	for _, r := range string(text[:min(len(text), 4*MaxPreview)]) {
		switch {
		case r <= ' ' || r > '~' && (unicode.IsSpace(r) || unicode.IsControl(r)):
			needsSpace = len(line) > 0
			continue
		case r > '~' && (r == utf8.RuneError || unicode.Is(unicode.Bidi_Control, r)):
			continue
		case needsSpace && len(line) < MaxPreview:
			line, needsSpace = append(line, ' '), false
		}
		if len(line)+utf8.RuneLen(r) > MaxPreview {
			break
		}
		line = utf8.AppendRune(line, r)
	}
	return strings.TrimSuffix(string(line), " ")
}
