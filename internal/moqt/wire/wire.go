// Package wire encodes and decodes Media over QUIC Transport, draft-ietf-moq-transport-18.
// It keeps no session state and opens no stream. Section numbers are the draft's.
package wire

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"math/bits"
	"slices"
)

// Protocol names this version, as the ALPN of native QUIC and as the WebTransport protocol.
const Protocol = "moqt-18"

// The draft's limits.
const (
	maxPayload  = math.MaxUint16 // of a message, and of a key-value pair
	maxReason   = 1024
	maxURI      = 8192
	maxFields   = 32   // of a namespace
	maxFullName = 4096 // bytes of a namespace and a name together
)

// AppendVarint appends v in its shortest form (§1.4.1). This is not QUIC's varint:
// the leading 1 bits count the bytes that follow.
func AppendVarint(b []byte, v uint64) []byte {
	more := (bits.Len64(v|1) - 1) / 7
	if more >= 8 {
		return binary.BigEndian.AppendUint64(append(b, 0xff), v)
	}
	b = append(b, ^byte(0xff>>more)|byte(v>>(8*more)))
	for more--; more >= 0; more-- {
		b = append(b, byte(v>>(8*more)))
	}
	return b
}

// ReadVarint reads a varint. The error is [io.EOF] only before its first byte.
func ReadVarint(r io.ByteReader) (uint64, error) {
	first, err := r.ReadByte()
	if err != nil {
		return 0, err
	}
	more := bits.LeadingZeros8(^first)
	v := uint64(first & (0x7f >> more))
	for range more {
		next, err := r.ReadByte()
		if err != nil {
			return 0, cutShort(err)
		}
		v = v<<8 | uint64(next)
	}
	return v, nil
}

// cutShort turns a clean end, where more was due, into the violation that it is.
func cutShort(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return Violation("the data ends inside a field")
	}
	return err
}

// A Location is the position of an object in its track.
type Location struct{ Group, Object uint64 }

// Before reports whether l comes before o.
func (l Location) Before(o Location) bool {
	return l.Group < o.Group || l.Group == o.Group && l.Object < o.Object
}

// A Namespace is a list of fields, none of them empty.
type Namespace []string

// HasPrefix reports whether n starts with the whole fields of prefix.
func (n Namespace) HasPrefix(prefix Namespace) bool {
	return len(n) >= len(prefix) && slices.Equal(n[:len(prefix)], prefix)
}

// Key returns a string that is equal for equal namespaces, and for no others.
func (n Namespace) Key() string { return string(appendNamespace(nil, n)) }

func (n Namespace) size() (byteCount int) {
	for _, field := range n {
		byteCount += len(field)
	}
	return byteCount
}

// A Track is the full name of a track.
type Track struct {
	Namespace Namespace
	Name      string
}

// Key returns a string that is equal for equal tracks, and for no others.
func (t Track) Key() string { return string(appendTrack(nil, t)) }

func appendBytes[S string | []byte | Properties](b []byte, s S) []byte {
	return append(AppendVarint(b, uint64(len(s))), s...)
}

func appendLocation(b []byte, l Location) []byte {
	return AppendVarint(AppendVarint(b, l.Group), l.Object)
}

func appendNamespace(b []byte, n Namespace) []byte {
	b = AppendVarint(b, uint64(len(n)))
	for _, field := range n {
		b = appendBytes(b, field)
	}
	return b
}

func appendTrack(b []byte, t Track) []byte {
	return appendBytes(appendNamespace(b, t.Namespace), t.Name)
}

// A Source is a buffered stream.
type Source interface {
	io.Reader
	io.ByteReader
}

// A decoder reads fields from a stream or, if src is nil, from b. After an error it reads zeros.
type decoder struct {
	src Source
	b   []byte
	err error
}

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err, d.src, d.b = cutShort(err), nil, nil
	}
}

func (d *decoder) require(ok bool, violation string) {
	if !ok {
		d.fail(Violation(violation))
	}
}

// end returns the first error. Bytes that are left over are one.
func (d *decoder) end() error {
	d.require(len(d.b) == 0, "bytes follow the last field")
	return d.err
}

// ReadByte implements [io.ByteReader].
func (d *decoder) ReadByte() (byte, error) {
	if d.src != nil {
		return d.src.ReadByte()
	}
	if len(d.b) == 0 {
		return 0, io.EOF
	}
	c := d.b[0]
	d.b = d.b[1:]
	return c, nil
}

func (d *decoder) readByte() byte {
	c, err := d.ReadByte()
	if err != nil {
		d.fail(err)
	}
	return c
}

func (d *decoder) varint() uint64 {
	var r io.ByteReader = d.src
	if d.src == nil {
		r = d
	}
	v, err := ReadVarint(r)
	if err != nil {
		d.fail(err)
	}
	return v
}

// take returns the next n bytes, or nil if n is 0.
func (d *decoder) take(n uint64) (b []byte) {
	switch {
	case n == 0:
	case d.src != nil:
		// Memory follows what has arrived, not what was declared.
		b, err := io.ReadAll(io.LimitReader(d.src, int64(n)))
		if err == nil && uint64(len(b)) == n {
			return b
		} else if err == nil {
			err = io.EOF
		}
		d.fail(err)
	case n > uint64(len(d.b)):
		d.fail(io.EOF)
	default:
		b, d.b = d.b[:n:n], d.b[n:]
	}
	return b
}

func (d *decoder) rest() []byte { return d.take(uint64(len(d.b))) }

func (d *decoder) bytes(limit uint64) []byte {
	n := d.varint()
	d.require(n <= limit, "a field is longer than its limit")
	return d.take(n)
}

func (d *decoder) location() Location { return Location{d.varint(), d.varint()} }

func (d *decoder) namespace() (n Namespace) {
	count := d.varint()
	d.require(count <= maxFields, "a namespace has more than 32 fields")
	for i := uint64(0); i < count && d.err == nil; i++ {
		n = append(n, string(d.bytes(maxFullName)))
		d.require(n[i] != "", "a namespace has an empty field")
	}
	d.require(n.size() <= maxFullName, "a namespace is longer than 4096 bytes")
	return n
}

func (d *decoder) track() Track {
	n := d.namespace()
	return Track{n, string(d.bytes(uint64(max(0, maxFullName-n.size()))))}
}

// add returns the sum of a previous value and a delta, which must not overflow.
func (d *decoder) add(previous, delta, one uint64) uint64 {
	sum, carry := bits.Add64(previous, delta, one)
	d.require(carry == 0, "a delta leads past 2^64-1")
	return sum
}
