package acphttp

import (
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// The schemas of openapi.json.

type metadataJSON struct {
	Title    string            `json:"title"`
	Archived bool              `json:"archived"`
	Values   map[string]string `json:"values"`
}

func newMetadataJSON(m acp.Metadata) metadataJSON {
	values := maps.Clone(m.Values)
	maps.DeleteFunc(values, func(key, _ string) bool { return isReservedKey(key) })
	return metadataJSON{m.Title, m.Archived, values}
}

type dialogJSON struct {
	ID   acp.ADID `json:"id"`
	Name string   `json:"name,omitzero"`
	metadataJSON
	Preview      string    `json:"preview"`
	Created      time.Time `json:"created"`
	LastActivity time.Time `json:"lastActivity"`
	LastSeq      uint64    `json:"lastSeq"`
	LastEventID  string    `json:"lastEventId"`
	Open         []uint64  `json:"open"`
	Terminated   bool      `json:"terminated"`
	ForkOf       acp.ADID  `json:"forkOf,omitzero"`
}

func newDialogJSON(info acp.DialogInfo) dialogJSON {
	cursor := eventCursor{last: info.Tail}
	return dialogJSON{
		ID: info.ID, Name: getName(info), metadataJSON: newMetadataJSON(info.Metadata), Preview: info.Preview,
		Created: info.Created.UTC(), LastActivity: info.LastActivity.UTC(), LastSeq: info.Tail.Seq, LastEventID: string(cursor.appendText(nil)),
		Open: info.Open, Terminated: info.Terminated, ForkOf: info.ForkOf.Dialog,
	}
}

type entryJSON struct {
	Seq         uint64        `json:"seq"`
	Type        acp.EntryType `json:"type"`
	Author      acp.Identity  `json:"author"`
	Timestamp   string        `json:"timestamp"`
	ContentType string        `json:"contentType"`
	Text        *string       `json:"text,omitzero"`
	Data        []byte        `json:"data,omitzero"`
	Parts       chat.Parts    `json:"parts,omitzero"`
	Cursor      string        `json:"cursor"`
	Key         string        `json:"key,omitzero"`
	Target      uint64        `json:"target,omitzero"`
	IsQuestion  bool          `json:"isQuestion,omitzero"`
	Waits       []waitJSON    `json:"waits,omitzero"`
	Abort       *abortJSON    `json:"abort,omitzero"`
	Prev        acp.Digest    `json:"prev"`
	Hash        acp.Digest    `json:"hash"`
	Signature   string        `json:"signature,omitzero"`
}

type abortJSON struct {
	Reason    string     `json:"reason"`
	Cancelled bool       `json:"cancelled"`
	Shown     chat.Parts `json:"shown,omitzero"`
}

func newEntryJSON(e acp.Entry) entryJSON {
	form := entryJSON{
		Seq: e.Seq, Type: e.Type, Author: e.Author, Timestamp: e.Timestamp, ContentType: e.ContentType, Cursor: e.Cursor, Key: e.Key(),
		Target: e.Target, Waits: newWaitsJSON(e.Waits()), Prev: e.Prev, Hash: e.Hash, Signature: e.Signature,
	}
	if utf8.Valid(e.Body) {
		form.Text = new(string(e.Body))
	} else {
		form.Data = e.Body
	}
	form.IsQuestion = e.IsQuestion() && form.Waits == nil
	if abort, ok := errors.AsType[*acp.AbortError](e.Err()); ok {
		form.Abort = &abortJSON{abort.Reason, errors.Is(abort, acp.ErrCancelled), parseParts(abort.Shown)}
	} else if e.Type != acp.System && form.Waits == nil && form.Text != nil && !strings.HasPrefix(e.ContentType, textType) && e.Link().Kind != acp.LinkDiscard {
		form.Parts = parseParts(acp.Content{ContentType: e.ContentType, Body: e.Body})
	}
	return form
}

// parseParts returns nil for content that is malformed.
func parseParts(content acp.Content) chat.Parts {
	parts, _ := chat.Parse(content)
	return parts
}

type waitJSON struct {
	ID       waitID       `json:"id"`
	Run      uint64       `json:"run"`
	Name     string       `json:"name"`
	Question chat.Parts   `json:"question,omitzero"`
	Deadline time.Time    `json:"deadline,omitzero"`
	Device   acp.Identity `json:"device,omitzero"`
	Problem  string       `json:"problem,omitzero"`
}

func newWaitsJSON(waits []acp.Wait) (forms []waitJSON) {
	for _, w := range waits {
		forms = append(forms, waitJSON{waitID{w}, w.Run, w.Name, parseParts(w.Question), w.Deadline.UTC(), w.Device, w.Problem})
	}
	return forms
}

// A waitID is the part of a wait that an answer names, as one string.
type waitID struct{ acp.Wait }

// MarshalText implements encoding.TextMarshaler.
func (id waitID) MarshalText() ([]byte, error) {
	return fmt.Appendf(nil, "%d.%s.%s", id.Run, id.Entry.Hash, base64.RawURLEncoding.EncodeToString([]byte(id.Name))), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *waitID) UnmarshalText(text []byte) error {
	if fields := strings.Split(string(text), "."); len(fields) == 3 {
		run, runErr := strconv.ParseUint(fields[0], 10, 63)
		hash, hashErr := acp.ParseDigest(fields[1])
		name, nameErr := base64.RawURLEncoding.DecodeString(fields[2])
		if errors.Join(runErr, hashErr, nameErr) == nil && run != 0 {
			id.Wait = acp.Wait{Run: run, Name: string(name), Entry: acp.Position{Hash: hash}}
			return nil
		}
	}
	return errors.New("it is not the id of a wait")
}
