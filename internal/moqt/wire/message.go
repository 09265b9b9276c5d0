package wire

import (
	"encoding/binary"
	"fmt"
	"strings"
)

// A Type says which message follows.
type Type uint64

// The types of message (§10).
const (
	TypeSetup              Type = 0x2F00
	TypeGoAway             Type = 0x10
	TypeSubscribe          Type = 0x03
	TypeSubscribeOK        Type = 0x04
	TypeRequestOK          Type = 0x07
	TypeRequestError       Type = 0x05
	TypeRequestUpdate      Type = 0x02
	TypePublishDone        Type = 0x0B
	TypeFetch              Type = 0x16
	TypeFetchOK            Type = 0x18
	TypePublishNamespace   Type = 0x06
	TypeSubscribeNamespace Type = 0x50
	TypeNamespace          Type = 0x08
	TypeNamespaceDone      Type = 0x0E
	TypePublish            Type = 0x1D
	TypeTrackStatus        Type = 0x0D
	TypeSubscribeTracks    Type = 0x51
)

// A Message is anything on the control stream or a request stream.
type Message interface {
	Type() Type
	appendPayload(b []byte) []byte
}

// Append appends m with its type and length.
func Append(b []byte, m Message) ([]byte, error) {
	b = append(AppendVarint(b, uint64(m.Type())), 0, 0)
	start := len(b)
	b = m.appendPayload(b)
	if len(b)-start > maxPayload {
		return nil, fmt.Errorf("moqt: message %#x has %d bytes, and the limit is %d", m.Type(), len(b)-start, maxPayload)
	}
	binary.BigEndian.PutUint16(b[start-2:], uint16(len(b)-start))
	return b, nil
}

// Read reads a message. The error is io.EOF between messages, the source's own, or a [*SessionError].
func Read(src Source) (Message, error) {
	t, err := ReadVarint(src)
	if err != nil {
		return nil, err
	}
	return ReadBody(src, Type(t))
}

// ReadBody reads a message whose type has been read.
func ReadBody(src Source, t Type) (Message, error) {
	frame := decoder{src: src}
	payload := frame.take(uint64(frame.readByte())<<8 | uint64(frame.readByte()))
	d := decoder{b: payload, err: frame.err}
	m := d.message(t)
	if err := d.end(); err != nil {
		return nil, err
	}
	return m, nil
}

func (d *decoder) message(t Type) Message {
	switch t {
	case TypeSetup:
		return d.setup()
	case TypeGoAway:
		m := &GoAway{URI: string(d.bytes(maxURI)), Timeout: d.varint()}
		if len(d.b) > 0 {
			m.NextRequest = new(d.varint())
		}
		return m
	case TypeSubscribe, TypeTrackStatus:
		return &Request{Kind: t, ID: d.varint(), Track: d.track(), Params: d.params(t)}
	case TypePublishNamespace, TypeSubscribeNamespace, TypeSubscribeTracks:
		return &Request{Kind: t, ID: d.varint(), Track: Track{Namespace: d.namespace()}, Params: d.params(t)}
	case TypePublish:
		return &Request{Kind: t, ID: d.varint(), Track: d.track(), Alias: d.varint(), Params: d.params(t), Properties: d.properties(d.rest())}
	case TypeFetch:
		return d.fetch()
	case TypeRequestUpdate:
		return &RequestUpdate{d.varint(), d.params(t)}
	case TypeSubscribeOK:
		return &SubscribeOK{d.varint(), d.params(t), d.properties(d.rest())}
	case TypeFetchOK:
		ended := d.readByte()
		d.require(ended <= 1, "End Of Track is neither 0 nor 1")
		m := &FetchOK{EndOfTrack: ended == 1, End: d.location()}
		d.params(t)
		m.Properties = d.properties(d.rest())
		return m
	case TypeRequestOK: // with properties it would answer TRACK_STATUS, which we never send
		return &RequestOK{d.params(t)}
	case TypeRequestError:
		m := &RequestError{RequestCode(d.varint()), d.varint(), string(d.bytes(maxReason))}
		if m.Code == redirect { // never followed: the user chose whom to trust
			d.bytes(maxURI)
			d.track()
			m.Code = DoesNotExist
		}
		return m
	case TypePublishDone:
		return &PublishDone{DoneCode(d.varint()), d.varint(), string(d.bytes(maxReason))}
	case TypeNamespace, TypeNamespaceDone:
		return &NamespaceChange{d.namespace(), t == TypeNamespaceDone}
	}
	d.fail(Violation(fmt.Sprintf("unknown message type %#x", uint64(t))))
	return nil
}

// Setup opens a control stream. Only a client on native QUIC sends Path and Authority.
type Setup struct {
	Path, Authority *string
	Implementation  string
}

const (
	optionPath           = 0x01
	optionToken          = 0x03
	optionTokenCache     = 0x04
	optionAuthority      = 0x05
	optionImplementation = 0x07
)

// Type implements [Message].
func (*Setup) Type() Type { return TypeSetup }

func (m *Setup) appendPayload(b []byte) []byte {
	var previous uint64
	option := func(key uint64, value string) {
		b, previous = appendBytes(AppendVarint(b, key-previous), value), key
	}
	if m.Path != nil {
		option(optionPath, *m.Path)
	}
	if m.Authority != nil {
		option(optionAuthority, *m.Authority)
	}
	if m.Implementation != "" {
		option(optionImplementation, m.Implementation)
	}
	return b
}

func (d *decoder) setup() *Setup {
	m := new(Setup)
	var previous uint64
	d.pairs(func(key, _ uint64, value []byte) {
		single := key == optionPath || key == optionTokenCache || key == optionAuthority || key == optionImplementation
		d.require(!single || key != previous, "a setup option is repeated")
		previous = key
		switch key {
		case optionPath:
			m.Path = new(string(value))
		case optionToken:
			d.token(value, true)
		case optionAuthority:
			m.Authority = new(string(value))
		case optionImplementation:
			m.Implementation = string(value)
		}
	})
	return m
}

// GoAway asks the peer to move a session or a request.
type GoAway struct {
	URI         string
	Timeout     uint64  // in ms
	NextRequest *uint64 // on the control stream only
}

// Type implements [Message].
func (*GoAway) Type() Type { return TypeGoAway }

func (m *GoAway) appendPayload(b []byte) []byte {
	b = AppendVarint(appendBytes(b, m.URI), m.Timeout)
	if m.NextRequest != nil {
		b = AppendVarint(b, *m.NextRequest)
	}
	return b
}

// A Request is any message that opens a request stream.
type Request struct {
	Kind   Type
	ID     uint64
	Track  Track // without a Name if the request is about a namespace
	Params Params

	Range Range // of FETCH

	Alias      uint64     // of PUBLISH
	Properties Properties // of PUBLISH
}

// A Range is what a FETCH asks for (§10.12).
type Range struct {
	Type FetchType
	// Of Standalone. End is the last object plus one, and object 0 there means the whole group.
	Start, End Location
	// Of a joining fetch: the SUBSCRIBE's request ID, and a group or a number of groups.
	Joins, JoiningStart uint64
}

// A FetchType says how a FETCH names its range.
type FetchType uint64

// The types of FETCH.
const (
	Standalone FetchType = iota + 1
	RelativeJoining
	AbsoluteJoining
)

// Type implements [Message].
func (m *Request) Type() Type { return m.Kind }

func (m *Request) appendPayload(b []byte) []byte {
	b = AppendVarint(b, m.ID)
	switch r := m.Range; m.Kind {
	case TypeSubscribe, TypeTrackStatus:
		b = appendTrack(b, m.Track)
	case TypePublish:
		return append(appendParams(AppendVarint(appendTrack(b, m.Track), m.Alias), m.Params), m.Properties...)
	case TypeFetch:
		if b = AppendVarint(b, uint64(r.Type)); r.Type == Standalone {
			b = appendLocation(appendLocation(appendTrack(b, m.Track), r.Start), r.End)
		} else {
			b = AppendVarint(AppendVarint(b, r.Joins), r.JoiningStart)
		}
	default:
		b = appendNamespace(b, m.Track.Namespace)
	}
	return appendParams(b, m.Params)
}

func (d *decoder) fetch() *Request {
	m := &Request{Kind: TypeFetch, ID: d.varint()}
	r := &m.Range
	switch r.Type = FetchType(d.varint()); r.Type {
	case Standalone:
		m.Track, r.Start, r.End = d.track(), d.location(), d.location()
	case RelativeJoining, AbsoluteJoining:
		r.Joins, r.JoiningStart = d.varint(), d.varint()
	default:
		d.fail(Violation("no such type of FETCH"))
	}
	m.Params = d.params(TypeFetch)
	return m
}

// RequestUpdate changes the parameters of the request on whose stream it is.
type RequestUpdate struct {
	ID     uint64
	Params Params
}

// Type implements [Message].
func (*RequestUpdate) Type() Type { return TypeRequestUpdate }

func (m *RequestUpdate) appendPayload(b []byte) []byte {
	return appendParams(AppendVarint(b, m.ID), m.Params)
}

// SubscribeOK accepts a SUBSCRIBE.
type SubscribeOK struct {
	Alias      uint64
	Params     Params
	Properties Properties
}

// Type implements [Message].
func (*SubscribeOK) Type() Type { return TypeSubscribeOK }

func (m *SubscribeOK) appendPayload(b []byte) []byte {
	return append(appendParams(AppendVarint(b, m.Alias), m.Params), m.Properties...)
}

// FetchOK accepts a FETCH. End has the form of [Range.End].
type FetchOK struct {
	EndOfTrack bool
	End        Location
	Properties Properties
}

// Type implements [Message].
func (*FetchOK) Type() Type { return TypeFetchOK }

func (m *FetchOK) appendPayload(b []byte) []byte {
	b = appendLocation(append(b, flag(m.EndOfTrack, 1)), m.End)
	return append(appendParams(b, Params{}), m.Properties...)
}

// RequestOK accepts any other request.
type RequestOK struct{ Params Params }

// Type implements [Message].
func (*RequestOK) Type() Type { return TypeRequestOK }

func (m *RequestOK) appendPayload(b []byte) []byte { return appendParams(b, m.Params) }

// RequestError refuses a request.
type RequestError struct {
	Code   RequestCode
	Retry  uint64 // 0 for never, else one more than the ms to wait
	Reason string
}

// Type implements [Message].
func (*RequestError) Type() Type { return TypeRequestError }

func (m *RequestError) appendPayload(b []byte) []byte {
	return appendReason(AppendVarint(AppendVarint(b, uint64(m.Code)), m.Retry), m.Reason)
}

// Error returns the code and the reason.
func (m *RequestError) Error() string {
	return fmt.Sprintf("moqt: refused with code %#x: %q", uint64(m.Code), m.Reason)
}

// PublishDone ends a subscription.
type PublishDone struct {
	Code    DoneCode
	Streams uint64 // how many were opened for it
	Reason  string
}

// Type implements [Message].
func (*PublishDone) Type() Type { return TypePublishDone }

func (m *PublishDone) appendPayload(b []byte) []byte {
	return appendReason(AppendVarint(AppendVarint(b, uint64(m.Code)), m.Streams), m.Reason)
}

// Error returns the code and the reason.
func (m *PublishDone) Error() string {
	return fmt.Sprintf("moqt: the track ended with code %#x: %q", uint64(m.Code), m.Reason)
}

// NamespaceChange is NAMESPACE or, if Done, NAMESPACE_DONE.
type NamespaceChange struct {
	Suffix Namespace
	Done   bool
}

// Type implements [Message].
func (m *NamespaceChange) Type() Type {
	if m.Done {
		return TypeNamespaceDone
	}
	return TypeNamespace
}

func (m *NamespaceChange) appendPayload(b []byte) []byte { return appendNamespace(b, m.Suffix) }

func appendReason(b []byte, reason string) []byte {
	if len(reason) > maxReason {
		reason = strings.ToValidUTF8(reason[:maxReason], "")
	}
	return appendBytes(b, reason)
}

func flag(set bool, bit byte) byte {
	if set {
		return bit
	}
	return 0
}
