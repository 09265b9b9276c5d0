package main

import (
	"bytes"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/acp/acp"
)

const voidQuestionNotice = "that question is void: another input follows it, so it cannot be answered"

// A jsonEntry is a line of "acp log --format json" and of $ACP_HISTORY.
type jsonEntry struct {
	Sequence    uint64        `json:"sequence"`
	Type        acp.EntryType `json:"type"`
	Author      acp.Identity  `json:"author"`
	Timestamp   string        `json:"timestamp"`
	Hash        acp.Digest    `json:"hash"`
	PrevHash    acp.Digest    `json:"prev_hash"`
	Cursor      string        `json:"cursor,omitzero"`
	Target      uint64        `json:"target,omitzero"`
	Signature   string        `json:"signature,omitzero"`
	Unverified  bool          `json:"unverified,omitzero"`
	ContentType string        `json:"content_type"`
	Body        *string       `json:"body,omitzero"`
	BodyBase64  []byte        `json:"body_base64,omitzero"`
	Text        string        `json:"text,omitzero"` // for a person, if the body holds text that is not valid UTF-8
	Waits       []jsonWait    `json:"waits,omitempty"`
}

type jsonWait struct {
	ID          string       `json:"id"`
	ContentType string       `json:"content_type,omitzero"`
	Question    string       `json:"question,omitzero"`
	Deadline    time.Time    `json:"deadline,omitzero"`
	Device      acp.Identity `json:"device,omitzero"`
	Problem     string       `json:"problem,omitzero"`
}

func writeJSON(w io.Writer, v any) error {
	// U+2028 and U+2029 are escaped, since some readers split lines at them.
	line, err := json.Marshal(v, jsontext.EscapeForJS(true), jsontext.AllowInvalidUTF8(true))
	if err == nil {
		_, err = w.Write(append(line, '\n'))
	}
	return err
}

func writeEntryJSON(w io.Writer, e acp.Entry) error {
	j := jsonEntry{
		Sequence: e.Seq, Type: e.Type, Author: e.Author, Timestamp: e.Timestamp, Hash: e.Hash, PrevHash: e.Prev,
		Cursor: e.Cursor, Target: e.Target, Signature: e.Signature, Unverified: e.Unverified, ContentType: e.ContentType,
	}
	if isText(e.Body) {
		j.Body = new(string(e.Body))
	} else {
		j.BodyBase64 = e.Body
		content := acp.Content{ContentType: e.ContentType, Body: e.Body}
		if abort, ok := errors.AsType[*acp.AbortError](e.Err()); ok {
			content = abort.Shown
		}
		j.Text, _ = decodeText(content.ContentType, content.Body)
	}
	for _, wait := range e.Waits() {
		question, _ := decodeText(wait.Question.ContentType, wait.Question.Body)
		j.Waits = append(j.Waits, jsonWait{formatWaitID(wait), wait.Question.ContentType, question, wait.Deadline, wait.Device, wait.Problem})
	}
	return writeJSON(w, j)
}

func writeEntryText(w io.Writer, e acp.Entry) error {
	head := fmt.Sprintf("%d %s %s %s", e.Seq, e.Type, e.Timestamp, e.Author)
	if e.IsVoidQuestion() {
		head += " (void question)"
	}
	head += formatLink(e.Link())
	if e.Unverified {
		head += " (unverified)"
	}
	// The indent keeps a body from passing for another entry.
	_, err := fmt.Fprintf(w, "%s\n%s\n", head, indent("    ", formatEntryBody(e)))
	return err
}

// formatLink returns the part that an entry has in a run, after a space, or "".
func formatLink(link acp.Link) string {
	switch link.Kind {
	case acp.LinkWaiting:
		return fmt.Sprintf(" (run %d waits)", link.Run)
	case acp.LinkAnswer, acp.LinkResume:
		if link.Run != 0 {
			return fmt.Sprintf(" (settles %q)", formatWaitID(acp.Wait{Run: link.Run, Name: link.Wait}))
		}
	case acp.LinkStarted:
		return " (started by the server)"
	case acp.LinkCancel:
		return fmt.Sprintf(" (cancels run %d)", link.Run)
	case acp.LinkRetry:
		return fmt.Sprintf(" (retries after abort %d)", link.Seq)
	case acp.LinkDiscard:
		return " (a stream was discarded)"
	default:
	}
	return ""
}

func indent(prefix, text string) string {
	return prefix + strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", "\n"+prefix)
}

// formatEntryBody returns what an entry says to a person: its text, and a line for each other part.
func formatEntryBody(e acp.Entry) string {
	if abort, ok := errors.AsType[*acp.AbortError](e.Err()); ok {
		shown := formatEntryBody(acp.Entry{ContentType: abort.Shown.ContentType, Body: abort.Shown.Body})
		return strings.TrimPrefix(fmt.Sprintf("%s\n[stopped: %s]", shown, abort.Reason), "\n")
	}
	if waits := e.Waits(); len(waits) > 0 {
		return formatWaits(waits)
	}
	parts, err := e.Parts()
	if err != nil {
		parts = []acp.Part{{ContentType: e.ContentType, Body: e.Body}}
	}
	lines := make([]string, len(parts))
	for i, p := range parts {
		text, ok := formatChatPart(p)
		if !ok {
			text, ok = decodeText(p.ContentType, p.Body)
		}
		switch {
		case p.Asset != nil:
			lines[i] = fmt.Sprintf("[attachment %q, %s, %s]", p.Asset.Name, p.ContentType, size(p.Asset.Size))
		case ok:
			lines[i] = strings.TrimSuffix(text, "\n")
		default:
			lines[i] = fmt.Sprintf("[%s, %s]", p.ContentType, size(int64(len(p.Body))))
		}
	}
	return strings.Join(lines, "\n")
}

// decodeText returns a body as valid UTF-8, and false if it is binary. Text may end inside a character, which is
// dropped; with a text/* type, any other invalid bytes become U+FFFD.
func decodeText(contentType string, body []byte) (string, bool) {
	if isText(body) {
		return string(body), true
	}
	body = trimPartialRune(body)
	if len(body) > 0 && isText(body) || strings.HasPrefix(strings.ToLower(contentType), "text/") && bytes.IndexByte(body, 0) < 0 {
		return strings.ToValidUTF8(string(body), "\ufffd"), true
	}
	return "", false
}

func size(byteCount int64) string { return humanize.IBytes(uint64(byteCount)) }

func isText(body []byte) bool { return utf8.Valid(body) && bytes.IndexByte(body, 0) < 0 }

// detectContentType returns the media type for a body that came without one.
func detectContentType(body []byte) string {
	if isText(body) {
		return acp.Text("").ContentType
	}
	return "application/octet-stream"
}
