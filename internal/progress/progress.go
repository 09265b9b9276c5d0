// Package progress holds the events that an agent is still writing, and reassembles them from fragments.
package progress

import (
	"bytes"
	"slices"
	"strings"
	"time"

	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/mediatype"
)

const (
	// IntermediatePrefix starts the Event-Cursor of a streamed event that is not the reply.
	IntermediatePrefix = "~"
	// MaxStreams is how many such events a turn may write at once.
	MaxStreams = 8
	// maxDrafts allows for the events of two attempts.
	maxDrafts = 2 * (MaxStreams + 1)
)

// A Draft is a prefix of an unfinished event.
type Draft struct {
	Cursor      string
	Input       uint64
	ContentType string
	Data        []byte // only ever appended to
	// KnownLength is the length that fragments have shown the event to have.
	KnownLength uint64

	// Read, unless nil, returns all that a local writer has written.
	Read func() []byte
	// HasUnread says that Read would return more than Data.
	HasUnread bool

	replaced               []byte // the reply of an earlier attempt
	sentLength             int
	lastSent, nextReminder time.Time
}

const (
	// packInterval is the least time between the fragments of a burst. A lone write is sent at once.
	packInterval = time.Millisecond
	// PauseTimeout is the pause in writing after which an empty fragment gives the length,
	// in case the last fragment was lost. That is repeated each reminderInterval.
	PauseTimeout     = 50 * time.Millisecond
	reminderInterval = time.Second
)

// Refresh brings Data up to date with a local writer.
func (d *Draft) Refresh() {
	if d.Read != nil {
		d.Data, d.HasUnread = d.Read(), false
	}
}

// GetSendTime returns when a sender should next call MarkSent.
func (d *Draft) GetSendTime() time.Time {
	if d.HasUnread || d.sentLength < len(d.Data) {
		return d.lastSent.Add(packInterval)
	}
	return d.nextReminder
}

// MarkSent records that all of Data is being sent at now, and returns the offset of what is new.
func (d *Draft) MarkSent(now time.Time) (start int) {
	d.Refresh()
	start, d.sentLength, d.nextReminder = d.sentLength, len(d.Data), now.Add(reminderInterval)
	if start < len(d.Data) {
		d.lastSent, d.nextReminder = now, now.Add(PauseTimeout)
	}
	return start
}

// NewLengthFragment returns an empty fragment that gives the length that has been sent.
func (d *Draft) NewLengthFragment(id [16]byte) datagram.Datagram {
	return d.NewFragment(id, d.sentLength, d.sentLength)
}

// IsReply reports whether the event closes its turn.
func (d *Draft) IsReply() bool { return !strings.HasPrefix(d.Cursor, IntermediatePrefix) }

// HasGap reports whether a fragment after Data was lost.
func (d *Draft) HasGap() bool { return d.KnownLength > uint64(len(d.Data)) }

// GetDisplayable returns Data, and of text only whole characters.
func (d *Draft) GetDisplayable() []byte { return mediatype.TrimPartialCharacter(d.ContentType, d.Data) }

// GetShown returns what a reader has seen of the event. That is an earlier attempt's reply for as long as this one repeats it.
func (d *Draft) GetShown() []byte {
	if data := d.GetDisplayable(); !bytes.HasPrefix(d.replaced, data) {
		return data
	}
	return d.replaced
}

// NewFragment returns a datagram with the bytes of Data from start to end.
func (d *Draft) NewFragment(id [16]byte, start, end int) datagram.Datagram {
	return datagram.Datagram{ID: id, Name: d.Cursor, Number: uint64(start), Input: d.Input, ContentType: d.ContentType, Data: d.Data[start:end]}
}

// Split passes Data from start on to send, in at least one fragment of at most size bytes.
// After maxCount of them, an empty fragment gives the length in place of the rest.
func (d *Draft) Split(id [16]byte, start, size, maxCount int, send func(datagram.Datagram)) {
	for count := 0; ; count++ {
		if count == maxCount {
			start = len(d.Data)
		}
		end := min(len(d.Data), start+size)
		send(d.NewFragment(id, start, end))
		if end == len(d.Data) {
			return
		}
		start = end
	}
}

// A Set is the drafts of a dialog, oldest first.
type Set []*Draft

// Find returns the draft with a cursor, or nil.
func (s Set) Find(cursor string) *Draft {
	for _, d := range s {
		if d.Cursor == cursor {
			return d
		}
	}
	return nil
}

// FindShown returns the draft of an input that an abort keeps: the reply, or else the newest that has data. It may be nil.
func (s Set) FindShown(input uint64) (shown *Draft) {
	for _, d := range s {
		if d.Input == input && len(d.Data) > 0 && (shown == nil || !shown.IsReply()) {
			shown = d
		}
	}
	return shown
}

// Remove removes the drafts that match.
func (s *Set) Remove(matches func(*Draft) bool) { *s = slices.DeleteFunc(*s, matches) }

// Finish removes the drafts that an entry with a cursor and a target completes or aborts.
func (s *Set) Finish(cursor string, target uint64) {
	if len(*s) > 0 {
		s.Remove(func(d *Draft) bool { return d.Cursor == cursor || d.Input == target })
	}
}

// AddFragment adds a fragment to its draft, which keeps only the unbroken prefix. It returns nil past a limit.
func (s *Set) AddFragment(f datagram.Datagram, maxLength int) *Draft {
	end := f.Number + uint64(len(f.Data))
	d := s.Find(f.Name)
	if end > uint64(maxLength) || d == nil && len(*s) >= maxDrafts || d != nil && d.Read != nil {
		return nil
	}
	if d == nil {
		d = &Draft{Cursor: f.Name, Input: f.Input, ContentType: f.ContentType}
		*s = append(*s, d)
	}
	d.KnownLength = max(d.KnownLength, end)
	if length := uint64(len(d.Data)); f.Number <= length && end > length {
		d.Data = append(d.Data, f.Data[length-f.Number:]...)
		if length == 0 && d.IsReply() { // the turn runs again, and this replaces the reply of its last attempt
			s.Remove(func(o *Draft) bool {
				isReplaced := o != d && o.Input == d.Input && o.IsReply() && len(o.Data) > 0
				if isReplaced {
					d.replaced = o.GetShown()
				}
				return isReplaced
			})
		}
	}
	return d
}

// CopyFrom makes s what a [Tracker] needs of other drafts, for another goroutine.
// It overwrites the drafts that s has. The data is shared, since it is only appended to.
func (s *Set) CopyFrom(source Set) {
	for len(*s) < len(source) {
		*s = append(*s, new(Draft))
	}
	*s = slices.Delete(*s, len(source), len(*s))
	for i, d := range source {
		copied := (*s)[i]
		copied.Cursor, copied.Input, copied.ContentType, copied.Data = d.Cursor, d.Input, d.ContentType, d.Data
	}
}
