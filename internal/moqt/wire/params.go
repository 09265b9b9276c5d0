package wire

import "slices"

// Params are the parameters of a message that we act on (§10.2). The others are checked and dropped.
type Params struct {
	Largest    *Location // LARGEST_OBJECT
	Paused     bool      // FORWARD is 0
	Filter     Filter
	Descending bool // GROUP_ORDER
	NewPrefix  bool // TRACK_NAMESPACE_PREFIX was there; never sent
}

// A Filter narrows a subscription (§5.1.2). The zero value passes everything new.
type Filter struct {
	Type   FilterType
	Start  Location // of AbsoluteStart and AbsoluteRange
	Groups uint64   // of AbsoluteRange: the last group minus the first
}

// A FilterType says where a subscription starts.
type FilterType uint64

// The types of filter.
const (
	NextGroupStart FilterType = iota + 1
	LargestObject
	AbsoluteStart
	AbsoluteRange
)

const (
	paramObjectTimeout   = 0x02
	paramToken           = 0x03
	paramRendezvous      = 0x04
	paramSubgroupTimeout = 0x06
	paramExpires         = 0x08
	paramLargest         = 0x09
	paramFillTimeout     = 0x0A
	paramForward         = 0x10
	paramPriority        = 0x20
	paramFilter          = 0x21
	paramGroupOrder      = 0x22
	paramNewGroup        = 0x32
	paramPrefix          = 0x34
)

// paramScope lists the messages that each parameter may be in. We never send PUBLISH,
// so what only its answer may carry is not valid in a REQUEST_OK.
var paramScope = map[uint64][]Type{
	paramObjectTimeout:   {TypeSubscribe, TypeRequestUpdate},
	paramSubgroupTimeout: {TypeSubscribe, TypeRequestUpdate},
	paramFilter:          {TypeSubscribe, TypeRequestUpdate},
	paramNewGroup:        {TypeSubscribe, TypeRequestUpdate},
	paramRendezvous:      {TypeSubscribe},
	paramFillTimeout:     {TypeFetch},
	paramPrefix:          {TypeRequestUpdate},
	paramGroupOrder:      {TypeSubscribe, TypeFetch},
	paramPriority:        {TypeSubscribe, TypeFetch, TypeRequestUpdate},
	paramExpires:         {TypeSubscribeOK, TypePublish, TypeRequestOK},
	paramLargest:         {TypeSubscribeOK, TypePublish, TypeRequestOK},
	paramForward:         {TypeSubscribe, TypeRequestUpdate, TypePublish, TypeSubscribeTracks},
	paramToken: {TypeSubscribe, TypeFetch, TypeRequestUpdate, TypePublish, TypeTrackStatus,
		TypePublishNamespace, TypeSubscribeNamespace, TypeSubscribeTracks},
}

func appendParams(b []byte, p Params) []byte {
	count, previous := len(b), uint64(0)
	b = append(b, 0)
	next := func(param uint64) []byte {
		b[count]++
		delta := param - previous
		previous = param
		return AppendVarint(b, delta)
	}
	if p.Largest != nil {
		b = appendLocation(next(paramLargest), *p.Largest)
	}
	if p.Paused {
		b = append(next(paramForward), 0)
	}
	if f := p.Filter; f.Type != 0 {
		value := AppendVarint(nil, uint64(f.Type))
		if f.Type >= AbsoluteStart {
			value = appendLocation(value, f.Start)
		}
		if f.Type == AbsoluteRange {
			value = AppendVarint(value, f.Groups)
		}
		b = appendBytes(next(paramFilter), value)
	}
	if p.Descending {
		b = append(next(paramGroupOrder), 2)
	}
	return b
}

// params reads the parameters of a message. None can be skipped: its type alone gives its form.
func (d *decoder) params(in Type) (p Params) {
	var param uint64
	for left := d.varint(); left > 0 && d.err == nil; left-- {
		delta := d.varint()
		param = d.add(param, delta, 0)
		d.require(slices.Contains(paramScope[param], in), "a parameter is unknown or not valid in this message")
		d.require(delta > 0 || param == paramToken, "a parameter is repeated")
		switch param {
		case paramToken:
			d.token(d.bytes(maxPayload), false)
		case paramLargest:
			p.Largest = new(d.location())
		case paramForward:
			forward := d.readByte()
			d.require(forward <= 1, "FORWARD is neither 0 nor 1")
			p.Paused = forward == 0
		case paramPriority:
			d.readByte()
		case paramFilter:
			p.Filter = d.filter(d.bytes(maxPayload))
		case paramGroupOrder:
			order := d.readByte()
			d.require(order == 1 || order == 2, "no such group order")
			p.Descending = order == 2
		case paramPrefix:
			d.namespace()
			p.NewPrefix = true
		default:
			d.varint()
		}
	}
	return p
}

func (d *decoder) filter(b []byte) (f Filter) {
	value := decoder{b: b}
	f.Type = FilterType(value.varint())
	value.require(f.Type >= NextGroupStart && f.Type <= AbsoluteRange, "no such filter")
	if f.Type >= AbsoluteStart {
		f.Start = value.location()
	}
	if f.Type == AbsoluteRange {
		f.Groups = value.varint()
		value.add(f.Start.Group, f.Groups, 0)
	}
	if err := value.end(); err != nil {
		d.fail(err)
	}
	return f
}

// token checks an authorization token (§10.2.2). We offer no cache for them, so no alias is valid.
func (d *decoder) token(b []byte, inSetup bool) {
	const deleteAlias, register, useAlias, useValue = 0, 1, 2, 3
	value := decoder{b: b}
	form := value.varint()
	value.varint() // an alias, or the token's type
	if form == register {
		value.varint()
	}
	switch {
	case value.err != nil || form > useValue:
		d.fail(&SessionError{KeyValueFormatting, "a token cannot be decoded"})
	case form == deleteAlias || form == useAlias:
		d.require(!inSetup, "SETUP refers to a token alias")
		d.fail(&SessionError{UnknownAuthTokenAlias, "no token alias is registered"})
	case form == register && !inSetup:
		d.fail(&SessionError{AuthTokenCacheOverflow, "the token cache has size 0"})
	}
}
