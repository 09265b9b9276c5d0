// Package framing finds the lines, heads and bodies of messages in a stream of bytes. It knows no field.
package framing

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
)

// The limits of a head, which is all of a message before its body.
const (
	MaxHead   = 32 << 10
	MaxFields = 100
)

// The bounds of the size of a Buffer.
const (
	minSize = 2 << 10
	maxSize = 64 << 10
)

// A Buffer holds the bytes that have been read from a source and not consumed.
// Its memory use depends on the bytes that have arrived, never on a declared length.
type Buffer struct {
	src    io.Reader // nil if buf is all there is
	buf    []byte    // buf[start:] is unread
	start  int
	inBody bool
}

// FromBytes returns a Buffer that has data, and no source.
func FromBytes(data []byte) Buffer { return Buffer{buf: data} }

// Reset makes b read from src, and keeps its memory.
func (b *Buffer) Reset(src io.Reader) { *b = Buffer{src: src, buf: b.buf[:0]} }

// GetUnread returns the buffered bytes. They are valid until b next reads.
func (b *Buffer) GetUnread() []byte { return b.buf[b.start:] }

// Consume drops the first n buffered bytes.
func (b *Buffer) Consume(n int) { b.start += n }

// InMessage reports whether b has part of a message.
func (b *Buffer) InMessage() bool { return b.inBody || b.start < len(b.buf) }

// Read reads the buffered bytes, and then the source.
func (b *Buffer) Read(p []byte) (int, error) {
	if b.start == len(b.buf) {
		return b.src.Read(p)
	}
	n := copy(p, b.buf[b.start:])
	b.start += n
	return n, nil
}

// Skip drops the next n bytes, whether or not they are buffered.
func (b *Buffer) Skip(n uint64) error {
	_, err := io.CopyN(io.Discard, b, int64(n))
	return wrapUnexpectedEOF(err)
}

// ReadLine returns the next line without its ending. It returns "" once maxLength bytes have arrived without an ending.
func (b *Buffer) ReadLine(maxLength int) (string, error) {
	for {
		line, size := CutLine(b.GetUnread())
		if size > 0 || len(b.GetUnread()) >= maxLength {
			b.start += size
			return string(line), nil
		}
		if err := b.Fill(); err != nil {
			return "", err
		}
	}
}

// CutLine returns the first line of text without its ending, and its size with that. The size is 0 if the line is incomplete.
func CutLine(text []byte) (line []byte, size int) {
	size = bytes.IndexByte(text, '\n') + 1
	if size > 1 && text[size-2] == '\r' {
		return text[:size-2], size
	}
	return text[:max(size-1, 0)], size
}

// BufferHead skips empty lines, and reads until the buffer has a whole head, or the limits of a head are exceeded.
func (b *Buffer) BufferHead() error {
	line, searched := 0, 0 // offsets from b.start: of the current line, and of the end of the search for LF
	for lines := 0; searched < MaxHead && lines <= MaxFields+1; {
		unread := b.buf[b.start:]
		i := bytes.IndexByte(unread[searched:], '\n')
		if i < 0 {
			searched = len(unread)
			if searched < MaxHead {
				if err := b.Fill(); err != nil {
					return err
				}
			}
			continue
		}
		searched += i + 1
		switch {
		case searched-line > 2 || searched-line == 2 && unread[line] != '\r':
			line, lines = searched, lines+1
		case line == 0:
			b.start, searched = b.start+searched, 0
		default:
			return nil
		}
	}
	return nil
}

// ReadBody returns the next length bytes in a slice of their own, which grows as they arrive.
func (b *Buffer) ReadBody(length int) ([]byte, error) {
	if length == 0 {
		return nil, nil
	}
	buffered := min(length, len(b.buf)-b.start)
	body := make([]byte, buffered)
	b.start += copy(body, b.buf[b.start:])
	if buffered == length {
		return body, nil
	}
	b.inBody = true
	defer func() { b.inBody = false }()
	for len(body) < length {
		if b.src == nil {
			return nil, io.ErrUnexpectedEOF
		}
		received := len(body)
		end := min(length, max(4*received, minSize))
		body = slices.Grow(body, end-received)[:end]
		if _, err := io.ReadFull(b.src, body[received:]); err != nil {
			return nil, wrapUnexpectedEOF(err)
		}
	}
	return body, nil
}

// Fill reads at least one more byte. The buffer grows while the source keeps it full.
func (b *Buffer) Fill() error {
	if b.src == nil {
		return io.EOF
	}
	unread := b.buf[b.start:]
	if len(b.buf) == cap(b.buf) && cap(b.buf) < maxSize {
		b.buf = make([]byte, 0, max(2*cap(b.buf), minSize))
	}
	b.buf, b.start = append(b.buf[:0], unread...), 0
	n, err := io.ReadAtLeast(b.src, b.buf[len(b.buf):cap(b.buf)], 1)
	b.buf = b.buf[:len(b.buf)+n]
	if len(unread) > 0 {
		return wrapUnexpectedEOF(err)
	} else if errors.Is(err, os.ErrDeadlineExceeded) {
		b.buf = nil // an idle stream holds no buffer
	}
	return err
}

func wrapUnexpectedEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("acp: the stream ends inside a message: %w", io.ErrUnexpectedEOF)
	}
	return err
}
