package chat

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"mime"
	"mime/multipart"
	"net/textproto"
	"strings"
	"unicode/utf8"

	"github.com/acp/acp"
)

const (
	markdownType = "text/markdown"
	jsonType     = "application/json"
)

// Parse returns the parts of c: several if it is multipart, and none if it is empty text.
// Markdown is [Text], application/json is [Data], and an asset or any other media type is a [File].
func Parse(c acp.Content) ([]Part, error) {
	parts, err := parseContent(c)
	if err != nil {
		return nil, err
	}
	return parts, nil
}

// ParseEntry is [Parse] for the content of an entry.
func ParseEntry(e acp.Entry) ([]Part, error) { return Parse(getContent(e)) }

func getContent(e acp.Entry) acp.Content {
	return acp.Content{ContentType: e.ContentType, Body: e.Body}
}

// parseContent returns all parts even with an error: one that is malformed becomes a File.
func parseContent(c acp.Content) (parts Parts, err error) {
	leaves, err := (&acp.Entry{ContentType: c.ContentType, Body: c.Body}).Parts()
	if err != nil {
		return Parts{File{ContentType: c.ContentType, Data: c.Body}}, err
	}
	for _, leaf := range leaves {
		part, leafErr := parseLeaf(leaf)
		if leafErr != nil {
			part, err = File{ContentType: leaf.ContentType, Data: leaf.Body}, errors.Join(err, leafErr)
		}
		if part != (Text{}) && part != (Reasoning{}) {
			parts = append(parts, part)
		}
	}
	return parts, err
}

func parseLeaf(leaf acp.Part) (Part, error) {
	if asset := leaf.Asset; asset != nil {
		return File{ContentType: asset.ContentType, Name: asset.Name, URL: asset.Location, Asset: asset}, nil
	}
	mediaType := getMediaType(leaf.ContentType)
	switch mediaType {
	case "", TextType, markdownType:
		return Text{toValidUTF8(string(leaf.Body))}, nil
	case ReasoningType:
		return Reasoning{toValidUTF8(string(leaf.Body))}, nil
	case jsonType:
		if !jsontext.Value(leaf.Body).IsValid() {
			return nil, fmt.Errorf("chat: the body of an %s part is not valid JSON", jsonType)
		}
		return Data{Value: leaf.Body}, nil
	}
	for _, format := range partFormats {
		if format.mediaType == mediaType {
			return format.decodeJSON(leaf.Body)
		}
	}
	return File{ContentType: leaf.ContentType, Data: leaf.Body}, nil
}

// toValidUTF8 replaces each invalid byte, so that the result does not depend on how a stream was split.
func toValidUTF8(text string) string {
	if utf8.ValidString(text) { // which is much faster
		return text
	}
	return strings.Map(func(r rune) rune { return r }, text)
}

// getMediaType returns a content type without its parameters, in lower case.
func getMediaType(contentType string) string {
	name, _, _ := strings.Cut(contentType, ";")
	return strings.ToLower(strings.TrimSpace(name))
}

// isFileType reports whether a body of contentType parses as a File and carries no protocol parameter.
func isFileType(contentType string) bool {
	mediaType, params, err := mime.ParseMediaType(contentType)
	return err == nil && len(params) == 0 && mediaType != TextType && mediaType != markdownType && mediaType != jsonType &&
		!strings.HasPrefix(mediaType, "multipart/") && !strings.Contains(mediaType, "/acp-") && !strings.ContainsAny(contentType, "\r\n")
}

// Join returns one event that has all parts: multipart/mixed if there are several.
// Equal parts give equal bytes, as [acp.Content.Key] requires.
func Join(parts ...Part) acp.Content {
	switch len(parts) {
	case 0:
		return acp.Text("")
	case 1:
		return parts[0].Content()
	}
	contents, hash := make([]acp.Content, len(parts)), sha256.New()
	for i, part := range parts {
		contents[i] = part.Content()
		hash.Write(contents[i].Body)
	}
	// None of these calls can fail: the boundary is hexadecimal, and the destination is a buffer.
	var body bytes.Buffer
	writer := multipart.NewWriter(&body)
	_ = writer.SetBoundary(hex.EncodeToString(hash.Sum(nil)[:16]))
	for _, content := range contents {
		part, _ := writer.CreatePart(textproto.MIMEHeader{"Content-Type": {content.ContentType}})
		_, _ = part.Write(content.Body)
	}
	writer.Close()
	return acp.Content{ContentType: "multipart/mixed; boundary=" + writer.Boundary(), Body: body.Bytes()}
}

// parseInput returns the parts of an input. Those that only an agent may
// write become Data, so that a principal cannot forge a tool result.
func parseInput(e acp.Entry) Parts {
	parts, _ := parseContent(getContent(e))
	for i, part := range parts {
		switch part.(type) {
		case Text, File, Data:
		default:
			parts[i] = Data{Name: part.getTag(), Value: encodeContent("", part).Body}
		}
	}
	return parts
}
