// Package codec is the binary encoding of stored values. One function describes a layout for both directions.
//
// A value is its fields, then a CRC-32C. Numbers are varints, and strings have their length first.
// Fields past the end read as zero, so a later release may add fields at the end of a layout.
package codec

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
)

// A Value has a layout.
type Value interface{ Code(*Codec) }

// A Codec reads one value, or writes any number of them into one buffer. The zero value writes.
type Codec struct {
	buffer  []byte // written so far, or still to read
	reading bool
	damaged bool
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Encode returns the encoding of v, which is valid until Reset.
// salt ties it to its location, so that a misplaced value counts as damaged.
func (c *Codec) Encode(salt uint64, v Value) []byte {
	start := c.Begin()
	v.Code(c)
	return c.Seal(salt, start)
}

// Begin starts a value whose fields the caller codes, and returns the offset for Seal.
func (c *Codec) Begin() int { return len(c.buffer) }

// Seal ends the value that began at start, and returns its encoding.
func (c *Codec) Seal(salt uint64, start int) []byte {
	c.buffer = binary.BigEndian.AppendUint32(c.buffer, crc32.Update(uint32(salt), castagnoli, c.buffer[start:]))
	return slices.Clip(c.buffer[start:])
}

// Reset empties the buffer, and keeps it only if its capacity is at most maxCapacity.
func (c *Codec) Reset(maxCapacity int) {
	c.buffer = c.buffer[:0]
	if cap(c.buffer) > maxCapacity {
		c.buffer = nil
	}
}

// NewDecoder returns a Codec that reads an encoded value.
func NewDecoder(data []byte, salt uint64) Codec {
	end := len(data) - crc32.Size
	if end < 0 || crc32.Update(uint32(salt), castagnoli, data[:end]) != binary.BigEndian.Uint32(data[end:]) {
		return Codec{reading: true, damaged: true}
	}
	return Codec{buffer: data[:end], reading: true}
}

// Decode reads data into v, and reports whether it is intact.
func Decode(data []byte, salt uint64, v Value) bool {
	c := NewDecoder(data, salt)
	v.Code(&c)
	return !c.damaged
}

// IsReading reports whether c decodes.
func (c *Codec) IsReading() bool { return c.reading }

// IsDamaged reports whether the checksum or a field that was read is wrong.
func (c *Codec) IsDamaged() bool { return c.damaged }

// HasMore reports whether a decoder has unread fields.
func (c *Codec) HasMore() bool { return c.reading && len(c.buffer) > 0 }

// Number codes an integer.
func (c *Codec) Number[N ~uint64 | ~int64 | ~int | ~int32 | ~uint8](v *N) {
	switch {
	case c.reading:
		*v = N(c.readNumber())
	case uint64(*v) < 0x80: // most fields are zero
		c.buffer = append(c.buffer, byte(*v))
	default:
		c.buffer = binary.AppendUvarint(c.buffer, uint64(*v))
	}
}

func (c *Codec) readNumber() (n uint64) {
	if len(c.buffer) > 0 && c.buffer[0] < 0x80 {
		n, c.buffer = uint64(c.buffer[0]), c.buffer[1:]
		return n
	}
	n, size := binary.Uvarint(c.buffer)
	c.damaged = c.damaged || size <= 0 && len(c.buffer) > 0
	c.buffer = c.buffer[max(size, 0):]
	return n
}

// Bool codes a flag.
func (c *Codec) Bool(v *bool) {
	switch {
	case c.reading:
		*v = c.readNumber() != 0
	case *v:
		c.buffer = append(c.buffer, 1)
	default:
		c.buffer = append(c.buffer, 0)
	}
}

// codeLength codes the number of bytes or elements that follow.
func (c *Codec) codeLength(n int) int {
	c.Number(&n)
	if c.reading && (n < 0 || n > len(c.buffer)) {
		c.damaged = true
		return 0
	}
	return n
}

// Fixed codes bytes whose count is part of the layout.
func (c *Codec) Fixed(v []byte) {
	if !c.reading {
		c.buffer = append(c.buffer, v...)
		return
	}
	n := copy(v, c.buffer)
	clear(v[n:])
	c.buffer = c.buffer[n:]
}

// Bytes codes a byte slice. A decoded one shares the memory of the encoding.
func (c *Codec) Bytes(v *[]byte) {
	switch n := c.codeLength(len(*v)); {
	case !c.reading:
		c.buffer = append(slices.Grow(c.buffer, n+1024), *v...) // with capacity for the next fields, which would copy it again
	case n == 0:
		*v = nil
	default:
		*v, c.buffer = c.buffer[:n:n], c.buffer[n:]
	}
}

// Text codes a string.
func (c *Codec) Text[S ~string](v *S) {
	if !c.reading && len(*v) == 0 {
		c.buffer = append(c.buffer, 0)
		return
	} else if !c.reading {
		c.buffer = append(binary.AppendUvarint(c.buffer, uint64(len(*v))), *v...)
		return
	}
	n := c.codeLength(0)
	if string(*v) != string(c.buffer[:n]) { // consecutive entries repeat most strings, which saves the allocation
		*v = S(c.buffer[:n])
	}
	c.buffer = c.buffer[n:]
}

// List codes the length of a list, allocates it when reading, and returns it. The caller codes the elements.
func (c *Codec) List[L ~[]T, T any](list *L) L {
	if n := c.codeLength(len(*list)); c.reading && n > 0 {
		*list = make(L, n)
	}
	return *list
}
