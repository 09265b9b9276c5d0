package wire

import (
	"errors"
	"fmt"
)

// The types of unidirectional stream, besides [TypeSetup] and those of subgroups (§3.4).
const (
	StreamFetch   = 0x05
	StreamPadding = 0x132B3E28
)

// An Object is all of an object but its payload.
type Object struct {
	Location
	Subgroup   uint64
	Priority   uint8
	Status     Status
	Properties Properties
	Size       uint64 // of the payload
}

// A Status other than Normal says that no object exists from here on (§11.2.1.1).
type Status uint64

// The statuses of an object.
const (
	Normal     Status = 0x0
	EndOfGroup Status = 0x3
	EndOfTrack Status = 0x4
)

func (d *decoder) status(o *Object) {
	o.Status = Status(d.varint())
	d.require(o.Status == Normal || o.Status == EndOfGroup || o.Status == EndOfTrack, "no such object status")
	d.require(o.Status == Normal || o.Properties == nil, "an end marker has properties")
}

// A Framing is the state of one stream of objects, in one direction. Payloads pass it by.
type Framing interface {
	// AppendObject appends what precedes the payload of the next object.
	AppendObject(b []byte, o Object) []byte
	// ReadObject reads it. The error is as for [Read].
	ReadObject(src Source) (Object, error)
}

// A Subgroup is the header of a subgroup stream (§11.4.2), and its [Framing].
type Subgroup struct {
	Alias, Group, ID uint64
	Priority         uint8

	DefaultPriority bool // Priority is the track's, and is not on the wire
	IDOfFirstObject bool // ID is the first object's, and is not on the wire
	HasProperties   bool
	EndsGroup       bool
	FirstObject     bool // the stream starts where the subgroup does

	started bool
	last    uint64
}

const (
	subgroupProperties      = 0x01
	subgroupIDOfFirstObject = 0x02
	subgroupIDPresent       = 0x04
	subgroupEndsGroup       = 0x08
	subgroupAlways          = 0x10
	subgroupDefaultPriority = 0x20
	subgroupFirstObject     = 0x40
)

// AppendHeader appends the stream's type and header.
func (s *Subgroup) AppendHeader(b []byte) []byte {
	idPresent := s.ID != 0 && !s.IDOfFirstObject
	b = append(b, subgroupAlways|flag(s.HasProperties, subgroupProperties)|flag(s.EndsGroup, subgroupEndsGroup)|
		flag(s.IDOfFirstObject, subgroupIDOfFirstObject)|flag(idPresent, subgroupIDPresent)|
		flag(s.DefaultPriority, subgroupDefaultPriority)|flag(s.FirstObject, subgroupFirstObject))
	b = AppendVarint(AppendVarint(b, s.Alias), s.Group)
	if idPresent {
		b = AppendVarint(b, s.ID)
	}
	if !s.DefaultPriority {
		b = append(b, s.Priority)
	}
	return b
}

// ReadSubgroup reads the header of a stream whose type has been read.
func ReadSubgroup(src Source, t uint64) (Subgroup, error) {
	const bothIDs = subgroupIDOfFirstObject | subgroupIDPresent
	if t >= 0x80 || t&subgroupAlways == 0 || t&bothIDs == bothIDs {
		return Subgroup{}, Violation(fmt.Sprintf("unknown stream type %#x", t))
	}
	d := decoder{src: src}
	s := Subgroup{
		Alias: d.varint(), Group: d.varint(),
		DefaultPriority: t&subgroupDefaultPriority != 0, IDOfFirstObject: t&subgroupIDOfFirstObject != 0,
		HasProperties: t&subgroupProperties != 0, EndsGroup: t&subgroupEndsGroup != 0, FirstObject: t&subgroupFirstObject != 0,
	}
	if t&subgroupIDPresent != 0 {
		s.ID = d.varint()
	}
	if !s.DefaultPriority {
		s.Priority = d.readByte()
	}
	return s, d.err
}

// AppendObject implements [Framing].
func (s *Subgroup) AppendObject(b []byte, o Object) []byte {
	delta := o.Object
	if s.started {
		delta -= s.last + 1
	}
	s.started, s.last = true, o.Object
	if b = AppendVarint(b, delta); s.HasProperties {
		b = appendBytes(b, o.Properties)
	}
	if b = AppendVarint(b, o.Size); o.Size == 0 {
		b = AppendVarint(b, uint64(o.Status))
	}
	return b
}

// ReadObject implements [Framing].
func (s *Subgroup) ReadObject(src Source) (Object, error) {
	id, err := ReadVarint(src)
	if err != nil {
		return Object{}, err
	}
	d := decoder{src: src}
	if s.started {
		id = d.add(s.last, id, 1)
	} else if s.IDOfFirstObject {
		s.ID = id
	}
	s.started, s.last = true, id
	o := Object{Location: Location{s.Group, id}, Subgroup: s.ID, Priority: s.Priority}
	if s.HasProperties {
		o.Properties = d.properties(d.bytes(maxPayload))
	}
	if o.Size = d.varint(); o.Size == 0 {
		d.status(&o)
	}
	return o, d.err
}

// Fetched is the [Framing] of a fetch stream in ascending order (§11.4.4).
type Fetched struct {
	started bool
	last    Object
}

const (
	fetchSubgroupMask    = 0x03
	fetchSameSubgroup    = 0x01
	fetchNextSubgroup    = 0x02
	fetchSubgroupPresent = 0x03
	fetchObject          = 0x04
	fetchGroup           = 0x08
	fetchPriority        = 0x10
	fetchProperties      = 0x20
	fetchDatagram        = 0x40

	fetchEndOfMissing = 0x8C
	fetchEndOfUnknown = 0x10C
)

// ErrIncomplete means that a fetch stream marks a range as missing or unknown.
var ErrIncomplete = errors.New("moqt: the publisher lacks part of the fetched range")

// AppendFetchHeader appends the start of the stream that answers a FETCH.
func AppendFetchHeader(b []byte, request uint64) []byte {
	return AppendVarint(append(b, StreamFetch), request)
}

// AppendObject implements [Framing].
func (f *Fetched) AppendObject(b []byte, o Object) []byte {
	newGroup, newPriority := !f.started || o.Group != f.last.Group, !f.started || o.Priority != f.last.Priority
	b = append(b, fetchObject|flag(newGroup, fetchGroup)|flag(newPriority, fetchPriority)|
		flag(o.Subgroup != 0, fetchSubgroupPresent)|flag(len(o.Properties) > 0, fetchProperties))
	id := o.Object
	switch {
	case !f.started:
		b = AppendVarint(b, o.Group)
	case newGroup:
		b = AppendVarint(b, o.Group-f.last.Group-1)
	default:
		id -= f.last.Object
	}
	if o.Subgroup != 0 {
		b = AppendVarint(b, o.Subgroup)
	}
	if b = AppendVarint(b, id); newPriority {
		b = append(b, o.Priority)
	}
	if len(o.Properties) > 0 {
		b = appendBytes(b, o.Properties)
	}
	f.started, f.last = true, o
	return AppendVarint(b, o.Size)
}

// ReadObject implements [Framing]. It may also fail with [ErrIncomplete].
func (f *Fetched) ReadObject(src Source) (Object, error) {
	flags, err := ReadVarint(src)
	if err != nil {
		return Object{}, err
	}
	if flags == fetchEndOfMissing || flags == fetchEndOfUnknown {
		return Object{}, ErrIncomplete
	}
	if flags&fetchDatagram != 0 {
		flags &^= fetchSubgroupMask
	}
	const absolute = fetchGroup | fetchObject | fetchPriority
	subgroup := flags & fetchSubgroupMask
	d := decoder{src: src}
	d.require(flags < 0x80, "unknown flags on a fetched object")
	d.require(f.started || flags&absolute == absolute && subgroup != fetchSameSubgroup && subgroup != fetchNextSubgroup,
		"the first fetched object refers to one before it")

	o := Object{Location: f.last.Location, Priority: f.last.Priority}
	if flags&fetchGroup != 0 {
		o.Group = d.add(o.Group, d.varint(), uint64(flag(f.started, 1)))
	}
	switch subgroup {
	case fetchSameSubgroup, fetchNextSubgroup:
		o.Subgroup = d.add(f.last.Subgroup, subgroup-fetchSameSubgroup, 0)
	case fetchSubgroupPresent:
		o.Subgroup = d.varint()
	}
	switch {
	case flags&fetchObject == 0:
		o.Object = d.add(o.Object, 0, 1)
	case flags&fetchGroup == 0:
		o.Object = d.add(o.Object, d.varint(), 0)
	default:
		o.Object = d.varint()
	}
	if flags&fetchPriority != 0 {
		o.Priority = d.readByte()
	}
	if flags&fetchProperties != 0 {
		o.Properties = d.properties(d.bytes(maxPayload))
	}
	o.Size = d.varint()
	f.started, f.last = true, o
	return o, d.err
}

// A Datagram is an object that travels alone (§11.3.1).
type Datagram struct {
	Alias uint64
	Object
	DefaultPriority bool
	EndsGroup       bool
	Payload         []byte
}

const (
	datagramProperties      = 0x01
	datagramEndsGroup       = 0x02
	datagramNoObjectID      = 0x04
	datagramDefaultPriority = 0x08
	datagramStatus          = 0x20
	datagramPadding         = 0x132B3E29
)

// Append appends g as it is on the wire.
func (g *Datagram) Append(b []byte) []byte {
	b = append(b, flag(len(g.Properties) > 0, datagramProperties)|flag(g.EndsGroup, datagramEndsGroup)|
		flag(g.DefaultPriority, datagramDefaultPriority)|flag(g.Status != Normal, datagramStatus))
	if b = appendLocation(AppendVarint(b, g.Alias), g.Location); !g.DefaultPriority {
		b = append(b, g.Priority)
	}
	if len(g.Properties) > 0 {
		b = appendBytes(b, g.Properties)
	}
	if g.Status != Normal {
		return AppendVarint(b, uint64(g.Status))
	}
	return append(b, g.Payload...)
}

// NewPaddingDatagram returns a datagram that the receiver discards, with size bytes after its type.
func NewPaddingDatagram(size int) []byte {
	return append(AppendVarint(nil, datagramPadding), make([]byte, size)...)
}

// ParseDatagram parses b, and keeps parts of it. It returns nil for padding.
func ParseDatagram(b []byte) (*Datagram, error) {
	const known = datagramProperties | datagramEndsGroup | datagramNoObjectID | datagramDefaultPriority | datagramStatus
	d := decoder{b: b}
	t := d.varint()
	if t == datagramPadding {
		return nil, nil
	}
	d.require(t&^known == 0 && (t&datagramStatus == 0 || t&datagramEndsGroup == 0), "unknown datagram type")
	g := &Datagram{Alias: d.varint(), DefaultPriority: t&datagramDefaultPriority != 0, EndsGroup: t&datagramEndsGroup != 0}
	if g.Group = d.varint(); t&datagramNoObjectID == 0 {
		g.Location.Object = d.varint()
	}
	if !g.DefaultPriority {
		g.Priority = d.readByte()
	}
	if t&datagramProperties != 0 {
		g.Properties = d.properties(d.bytes(maxPayload))
		d.require(g.Properties != nil, "a datagram has an empty list of properties")
	}
	if t&datagramStatus != 0 {
		d.status(&g.Object)
	} else {
		g.Payload = d.rest()
	}
	g.Size = uint64(len(g.Payload))
	return g, d.end()
}
