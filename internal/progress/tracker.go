package progress

import (
	"bytes"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// MarkAttempt returns the cursor of an event that an attempt at a turn writes. That of the first attempt is unchanged.
func MarkAttempt(cursor string, attempt int) string {
	if attempt <= 1 {
		return cursor
	}
	return cursor + "." + strconv.Itoa(attempt)
}

func getAttempt(cursor string) (attempt int) {
	if _, suffix, isMarked := strings.Cut(cursor, "."); isMarked { // a failed Atoi would allocate for each token
		attempt, _ = strconv.Atoi(suffix)
	}
	return attempt
}

// A Tracker records what one reader has been given of the unfinished events.
// That outlasts the drafts, which may be dropped and fetched again. The zero value has been given nothing.
type Tracker struct {
	shown map[string]shownPrefix // by Event-Cursor
}

type shownPrefix struct {
	input  uint64
	length int
	isVoid bool // a later attempt has begun to write
}

// An Update is the next part of an event, or, without a Draft, the notice that the event will not be finished.
type Update struct {
	Cursor string
	Input  uint64
	Draft  *Draft
	Offset int
	Data   []byte
}

// voidShown returns a notice for each event that the reader has been given, and that matches.
func (t *Tracker) voidShown(matches func(cursor string, input uint64) bool) (updates []Update) {
	for cursor, prefix := range t.shown {
		if !prefix.isVoid && matches(cursor, prefix.input) {
			t.shown[cursor] = shownPrefix{input: prefix.input, isVoid: true}
			updates = append(updates, Update{Cursor: cursor, Input: prefix.input})
		}
	}
	slices.SortFunc(updates, func(a, b Update) int { return strings.Compare(a.Cursor, b.Cursor) })
	return updates
}

// HandleEntry takes an entry that the reader is about to get, and returns the notices that come before it.
// An abort voids nothing, since it keeps what was shown.
func (t *Tracker) HandleEntry(cursor string, target uint64, isDiscard, isAbort bool) (updates []Update) {
	if len(t.shown) == 0 {
		return nil
	}
	updates = t.voidShown(func(other string, input uint64) bool {
		return other == cursor && isDiscard || other != cursor && input == target && !isAbort
	})
	maps.DeleteFunc(t.shown, func(other string, prefix shownPrefix) bool { return other == cursor || prefix.input == target })
	return updates
}

// Advance returns what the reader lacks of those drafts whose input isOpen.
func (t *Tracker) Advance(drafts Set, isOpen func(input uint64) bool) (updates []Update) {
	for _, d := range drafts {
		prefix, data, attempt := t.shown[d.Cursor], d.GetDisplayable(), getAttempt(d.Cursor)
		isReplaced := func(other *Draft) bool {
			return other.Input == d.Input && len(other.Data) > 0 && getAttempt(other.Cursor) > attempt
		}
		if prefix.isVoid || prefix.length >= len(data) || !isOpen(d.Input) || slices.ContainsFunc(drafts, isReplaced) {
			continue
		}
		if t.shown == nil {
			t.shown = map[string]shownPrefix{}
		}
		if prefix.length == 0 {
			updates = append(updates, t.voidShown(func(cursor string, input uint64) bool { return input == d.Input && getAttempt(cursor) < attempt })...)
		}
		t.shown[d.Cursor] = shownPrefix{input: d.Input, length: len(data)}
		updates = append(updates, Update{d.Cursor, d.Input, d, prefix.length, bytes.Clone(data[prefix.length:])})
	}
	return updates
}
