package acphttp

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// The streams under /dialogs.

// maxCursorDrafts is above the number of events that two attempts at a turn can be writing.
const maxCursorDrafts = 32

// An eventCursor is all that a client has received: its last entry, and a prefix of each unfinished event.
// It is the ID of each event, so any replica can continue a stream:
//
//	seq [":" hash *(":" input ":" length ":" cursor)]
type eventCursor struct {
	last     acp.Position
	lastText []byte // caches the text of last
	drafts   []draftPrefix
}

type draftPrefix struct {
	input  uint64
	length int
	cursor string
	// isResumed is true while only the client knows of the event. A later attempt at the turn may have replaced it.
	isResumed bool
	// dataPrefix caches the start of its progress events.
	dataPrefix []byte
}

func (c *eventCursor) appendText(b []byte) []byte {
	if c.lastText == nil {
		c.lastText = fmt.Appendf(nil, "%d:%s", c.last.Seq, c.last.Hash)
	}
	b = append(b, c.lastText...)
	for _, draft := range c.drafts {
		b = strconv.AppendUint(append(b, ':'), draft.input, 10)
		b = strconv.AppendInt(append(b, ':'), int64(draft.length), 10)
		b = append(append(b, ':'), draft.cursor...)
	}
	return b
}

func parseEventCursor(text string) (c eventCursor, err error) {
	fields := strings.SplitN(text, ":", 3+3*maxCursorDrafts)
	c.last.Seq, err = strconv.ParseUint(fields[0], 10, 63)
	if len(fields) > 1 && err == nil {
		c.last.Hash, err = acp.ParseDigest(fields[1])
	}
	rest := fields[min(2, len(fields)):]
	for ; len(rest) >= 3 && err == nil; rest = rest[3:] {
		input, inputErr := strconv.ParseUint(rest[0], 10, 63)
		length, lengthErr := strconv.ParseUint(rest[1], 10, 31)
		c.drafts, err = append(c.drafts, draftPrefix{input: input, length: int(length), cursor: rest[2], isResumed: true}), cmp.Or(inputErr, lengthErr)
	}
	if err != nil || len(rest) > 0 || strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return c, newError(http.StatusBadRequest, "Last-Event-ID or after must be the ID of an event or the seq of an entry, got %.200q", text)
	}
	return c, nil
}

func (x *exchange) streamEvents(d *acp.CallerDialog) error {
	cursor, err := parseEventCursor(cmp.Or(x.r.Header.Get("Last-Event-ID"), x.r.URL.Query().Get("after"), "0"))
	if err != nil {
		return err
	}
	return x.writeEvents(d, cursor, 0)
}

// writeEvents responds with the events after a cursor: until the turn of an input is closed or, for 0, as long as the dialog lasts.
func (x *exchange) writeEvents(d *acp.CallerDialog, cursor eventCursor, input uint64) error {
	info, err := d.Info(x.ctx)
	if err != nil {
		return err
	} else if info.Terminated && cursor.last.Seq == info.Tail.Seq && (cursor.last == info.Tail || cursor.last.Hash == acp.Digest{}) {
		return x.writeNoContent(nil) // which stops an EventSource from reconnecting
	}
	w := eventWriter{x.startStream(eventStreamType), cursor}
	defer w.close()
	if !w.flush() {
		return nil
	}
	for event, err := range d.EventsAfter(x.ctx, cursor.last) {
		if err != nil {
			w.addEvent("failure", newProblem(err))
			break
		}
		w.add(event)
		e, isEntry := event.(acp.Entry)
		if isReplay := isEntry && e.Seq < info.Tail.Seq && len(w.buffer) < writeChunkSize; input != 0 && e.Target == input || !isReplay && !w.flush() {
			break
		}
	}
	return nil
}

type eventWriter struct {
	*responseStream
	eventCursor
}

func (w *eventWriter) startEvent(name string) {
	w.buffer = append(append(append(w.buffer, "event: "...), name...), "\nid: "...)
	w.buffer = append(w.appendText(w.buffer), '\n')
}

func (w *eventWriter) addEvent(name string, data any) {
	w.startEvent(name)
	w.addData(data)
}

func (w *eventWriter) add(event acp.Event) {
	switch event := event.(type) {
	case acp.Progress:
		w.addProgress(event)
	case acp.Discard:
		w.discard(func(draft draftPrefix) bool { return draft.cursor == event.Cursor })
	case acp.Entry:
		w.discard(func(draft draftPrefix) bool {
			return draft.cursor == event.Cursor && event.Link().Kind == acp.LinkDiscard || draft.cursor != event.Cursor && draft.input == event.Target
		})
		w.drafts = slices.DeleteFunc(w.drafts, func(draft draftPrefix) bool { return draft.cursor == event.Cursor })
		w.last, w.lastText = event.Position(), nil
		w.addEvent("entry", newEntryJSON(event))
	case acp.Rollback:
		w.discard(func(draftPrefix) bool { return true })
		w.last, w.lastText = acp.Position{Seq: event.First - 1}, nil
		w.addEvent("rollback", map[string]uint64{"first": event.First})
	case acp.Gap:
		w.last, w.lastText = acp.Position{Seq: event.Next - 1}, nil
		w.addEvent("gap", map[string]uint64{"next": event.Next})
	case acp.Metadata:
		w.addEvent("metadata", newMetadataJSON(event))
	}
}

// discard tells the client to remove the unfinished events that match.
func (w *eventWriter) discard(matches func(draftPrefix) bool) {
	for i := slices.IndexFunc(w.drafts, matches); i >= 0; i = slices.IndexFunc(w.drafts, matches) {
		data := map[string]any{"cursor": w.drafts[i].cursor, "input": w.drafts[i].input}
		w.drafts = slices.Delete(w.drafts, i, i+1)
		w.addEvent("discard", data)
	}
}

// addProgress sends the part of p that the client lacks.
func (w *eventWriter) addProgress(p acp.Progress) {
	i := slices.IndexFunc(w.drafts, func(draft draftPrefix) bool { return draft.cursor == p.Cursor })
	if i < 0 {
		// If one of these is in fact still being written, it comes again from its first byte.
		w.discard(func(draft draftPrefix) bool { return draft.isResumed })
		i, w.drafts = len(w.drafts), append(w.drafts, draftPrefix{input: p.Input, cursor: p.Cursor})
	}
	draft := &w.drafts[i]
	draft.isResumed = false
	offset := max(draft.length, p.Offset)
	if offset >= p.Offset+len(p.Data) {
		return
	}
	data := p.Data[offset-p.Offset:]
	draft.length = offset + len(data)
	if draft.dataPrefix == nil {
		draft.dataPrefix = fmt.Appendf(nil, `{"cursor":%s,"input":%d,"contentType":%s,"offset":`, appendQuoted(nil, p.Cursor), p.Input, appendQuoted(nil, p.ContentType))
	}
	w.startEvent("progress")
	var scratch [256]byte
	prefix := strconv.AppendInt(append(scratch[:0], draft.dataPrefix...), int64(offset), 10)
	if utf8.Valid(data) {
		w.addText(append(prefix, `,"text":`...), string(data))
	} else {
		w.addText(append(prefix, `,"data":`...), base64.StdEncoding.EncodeToString(data))
	}
}

// A textRenderer writes the text of a run for a terminal, which cannot take any back.
type textRenderer struct {
	stream  *responseStream
	written strings.Builder // since the text last started over
}

func (r *textRenderer) write(text string) {
	r.stream.buffer = append(r.stream.buffer, text...)
	r.written.WriteString(text)
}

func (r *textRenderer) renderSnapshot(message chat.UIMessage) error {
	var texts []string
	for _, part := range message.Parts {
		if text, ok := part.Part.(chat.Text); ok {
			texts = append(texts, text.Text)
		}
	}
	text, isContinued := strings.CutPrefix(strings.Join(texts, "\n"), r.written.String())
	if !isContinued {
		r.write("\n")
		r.written.Reset()
	}
	r.write(text)
	return nil
}

func (r *textRenderer) renderText(delta chat.TextDelta) {
	if !delta.IsReasoning {
		if delta.IsFirst && r.written.Len() > 0 {
			r.write("\n")
		}
		r.write(delta.Text)
	}
}

func (r *textRenderer) renderPart(chat.PartUpdate) {}

func (r *textRenderer) renderEnd(message chat.UIMessage, isShown bool) (err error) {
	if !isShown {
		err = r.renderSnapshot(message)
	}
	r.endLine()
	for _, wait := range message.Waits {
		r.write("[waiting for " + wait.Name + "]\n")
	}
	if message.Error != "" {
		r.write("[" + message.Error + "]\n")
	}
	return err
}

func (r *textRenderer) renderError(p problem) {
	r.endLine()
	r.write("[" + p.Detail + "]\n")
}

func (r *textRenderer) endLine() {
	if r.written.Len() > 0 && !strings.HasSuffix(r.written.String(), "\n") {
		r.write("\n")
	}
}
