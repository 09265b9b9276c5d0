// Package datagram has the unreliable messages of a dialog: fragments of unfinished events, and frames of live media.
//
//	ACP/1.0 progress SP adid SP event-cursor SP offset SP input-sequence SP content-type LF bytes
//	ACP/1.0 media SP adid SP track SP frame-number LF bytes
package datagram

import (
	"bytes"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp/internal/syntax"
)

// MaxSize is the size of the largest datagram.
const MaxSize = 1100

// frameLifetime is how long a frame may wait, on either side, before it is dropped.
const frameLifetime = 200 * time.Millisecond

// A Datagram is a fragment or a frame.
type Datagram struct {
	IsMedia     bool
	ID          [16]byte
	Name        string // the Event-Cursor, or the track
	Number      uint64 // the offset, or the frame's number
	Input       uint64
	ContentType string
	Data        []byte

	Time time.Time // when a frame was made or received
}

// IsLate reports whether d is a frame that has waited too long.
func (d *Datagram) IsLate() bool { return d.IsMedia && time.Since(d.Time) > frameLifetime }

// Encode returns d as it is on the wire.
func (d *Datagram) Encode() []byte {
	kind := syntax.Version + " progress "
	if d.IsMedia {
		kind = syntax.Version + " media "
	}
	b := append(make([]byte, 0, 128+len(d.Data)), kind...)
	b = append(append(append(syntax.AppendUUID(b, d.ID), ' '), d.Name...), ' ')
	b = strconv.AppendUint(b, d.Number, 10)
	if !d.IsMedia {
		b = strconv.AppendUint(append(b, ' '), d.Input, 10)
		b = append(append(b, ' '), d.ContentType...)
	}
	return append(append(b, '\n'), d.Data...)
}

// GetMaxHeaderSize returns a bound on the first line of a fragment with d's Name and ContentType.
func (d Datagram) GetMaxHeaderSize() int {
	const uuidSize, maxNumberSize = 36, 16
	return len(syntax.Version+" progress     \n") + uuidSize + len(d.Name) + 2*maxNumberSize + len(d.ContentType)
}

// Parse reads a datagram. Its Data shares the memory of b.
func Parse(b []byte) (d Datagram, ok bool) {
	line, data, found := bytes.Cut(b, []byte("\n"))
	words := strings.SplitN(string(line), " ", 7)
	if !found || len(words) < 5 || words[0] != syntax.Version || !syntax.IsCursor(words[3]) {
		return d, false
	}
	id, isID := syntax.ParseUUID(words[2])
	number, isNumber := syntax.ParseNumber(words[4])
	d = Datagram{ID: id, Name: words[3], Number: number, Data: data}
	switch {
	case !isID || !isNumber:
		return d, false
	case words[1] == "media" && len(words) == 5:
		d.IsMedia, d.Time = true, time.Now()
		return d, true
	case words[1] == "progress" && len(words) == 7:
		d.ContentType = words[6]
		d.Input, ok = syntax.ParseNumber(words[5])
		return d, ok && syntax.IsContentType(d.ContentType)
	}
	return d, false
}
