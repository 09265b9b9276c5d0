package bridge

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json/v2"
	"fmt"
	"mime"
	"mime/multipart"
	"net/textproto"
	"net/url"
	"strings"
	"unicode/utf8"

	"github.com/acp/acp"
	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/identity"
)

const (
	// chunkSize bytes fit in a frame even if JSON spends six on each.
	chunkSize = 160 << 10
	// maxData is the size of the largest JSON that is sent as a data part.
	maxData = 900 << 10
	maxKey  = 124
)

// contentOf returns a message as an input. Its key is the message's ID, so it is stored once.
func contentOf(m *peer.Message) acp.Content {
	c := acp.Content{Key: url.QueryEscape(m.ID)}
	if len(c.Key) > maxKey {
		c.Key = fmt.Sprintf("%x", sha256.Sum256([]byte(m.ID)))
	}
	if len(m.Parts) == 1 {
		c.ContentType, c.Body = bodyOf(m.Parts[0])
		return c
	}
	var body bytes.Buffer
	w := multipart.NewWriter(&body)
	for _, p := range m.Parts {
		contentType, data := bodyOf(p)
		part, _ := w.CreatePart(textproto.MIMEHeader{"Content-Type": {contentType}}) // a bytes.Buffer takes all
		_, _ = part.Write(data)
	}
	w.Close()
	c.ContentType, c.Body = "multipart/mixed; boundary="+w.Boundary(), body.Bytes()
	return c
}

func messageID(key string) string {
	id, _ := url.QueryUnescape(key)
	return id
}

// fileType is the type of a file part, which is kept as its JSON.
const fileType = "application/acp-peer-file+json"

func bodyOf(p peer.Part) (contentType string, body []byte) {
	switch p.Type {
	case "text":
		return "text/plain", []byte(p.Text())
	case "data":
		return "application/json", p.Content
	}
	body, _ = json.Marshal(p) // it came from JSON
	return fileType, body
}

// mimeParts returns the parts of e or, if they cannot be read, e as one part.
func mimeParts(e acp.Entry) []acp.Part {
	parts, err := e.Parts()
	if err != nil {
		return []acp.Part{{ContentType: e.ContentType, Body: e.Body}}
	}
	return parts
}

// partsOf undoes contentOf.
func partsOf(e acp.Entry) (parts []peer.Part) {
	for _, p := range mimeParts(e) {
		whole, _ := partOf(p)
		parts = append(parts, whole)
	}
	return parts
}

// partOf converts a part, and reports whether it is sure to fit in a frame.
func partOf(p acp.Part) (_ peer.Part, fits bool) {
	kind, _, _ := mime.ParseMediaType(p.ContentType)
	if a := p.Asset; a != nil {
		// Peers have no way to fetch an asset, so they get its digest as a name.
		return peer.File("urn:acp-asset:"+a.Ref.String(), kind, strings.ToValidUTF8(a.Name, "")), true
	}
	var file peer.Part
	if kind == fileType && json.Unmarshal(p.Body, &file) == nil {
		return file, true
	}
	if kind == "application/json" || strings.HasSuffix(kind, "+json") {
		if canonical, err := identity.Canonical(p.Body); err == nil {
			return peer.Data(p.Body), max(len(canonical), len(p.Body)) <= maxData
		}
	}
	return plainPart(kind, p.Body, isText(kind, p.Body)), len(p.Body) <= chunkSize
}

func isText(kind string, body []byte) bool {
	return (strings.HasPrefix(kind, "text/") || strings.HasSuffix(kind, "json")) && utf8.Valid(body)
}

func plainPart(kind string, body []byte, text bool) peer.Part {
	if !text {
		return peer.File("data:"+kind+";base64,"+base64.StdEncoding.EncodeToString(body), kind, "")
	}
	p := peer.Text(string(body))
	if kind != "text/plain" {
		p.MediaType = kind
	}
	return p
}

// artifactsOf returns an artifact for each part of an output, and several for
// one that is too large for a frame. All but the last of those have "more".
func artifactsOf(e acp.Entry) (artifacts []peer.Artifact) {
	if e.Type != acp.Output || len(e.Body) == 0 {
		return nil
	}
	name := "reply"
	if e.IsQuestion() {
		name = "question"
	} else if e.Target == 0 {
		name = "event"
	}
	add := func(p peer.Part, more bool) {
		extra := `{"name":"` + name + `"}`
		if more {
			extra = `{"name":"` + name + `","more":true}`
		}
		artifacts = append(artifacts, peer.Artifact{Parts: []peer.Part{p}, Extra: []byte(extra)})
	}
	for _, p := range mimeParts(e) {
		if whole, fits := partOf(p); fits {
			add(whole, false)
			continue
		}
		kind, _, _ := mime.ParseMediaType(p.ContentType)
		for rest, text := p.Body, isText(kind, p.Body); len(rest) > 0; {
			n := min(len(rest), chunkSize)
			for text && n < len(rest) && !utf8.RuneStart(rest[n]) {
				n--
			}
			add(plainPart(kind, rest[:n], text), n < len(rest))
			rest = rest[n:]
		}
	}
	return artifacts
}
