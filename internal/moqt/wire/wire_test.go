package wire

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func unhex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	require.NoError(t, err)
	return b
}

func source(t testing.TB, s string) *bytes.Reader { return bytes.NewReader(unhex(t, s)) }

func requireCode(t *testing.T, expected SessionCode, err error) {
	t.Helper()
	var fault *SessionError
	require.ErrorAs(t, err, &fault)
	require.Equal(t, expected, fault.Code, fault.Reason)
}

func TestVarint(t *testing.T) {
	for text, v := range map[string]uint64{
		// The examples of §1.4.1.
		"25": 37, "bbbd": 15293, "ed7f3e7d": 226442877, "faa1a0e403d8": 2893212287960,
		"fc8998abc66bc0": 151288809941952, "fefa318fa8e3ca11": 70423237261249041, "ffffffffffffffffff": math.MaxUint64,
		// The edges between lengths.
		"00": 0, "7f": 127, "8080": 128, "bfff": 16383, "c04000": 16384, "f010000000": 1 << 28,
		"feffffffffffffff": 1<<56 - 1, "ff0100000000000000": 1 << 56,
	} {
		assert.Equal(t, text, hex.EncodeToString(AppendVarint(nil, v)))
		got, err := ReadVarint(source(t, text))
		require.NoError(t, err)
		assert.Equal(t, v, got)
	}
	got, err := ReadVarint(source(t, "8025"))
	require.NoError(t, err)
	assert.EqualValues(t, 37, got, "a longer form than needed is legal")
}

var ab = Namespace{"a", "b"}

var messages = map[string]Message{
	"af00 0004 01 022f61":            &Setup{Path: new("/a")},
	"af00 0008 01 00 04 0168 020178": &Setup{Path: new(""), Authority: new("h"), Implementation: "x"},
	"10 0004 0175 05 02":             &GoAway{"u", 5, new(uint64(2))},
	"03 000e 00 02 0161 0162 036c6f67 01 21 0102": &Request{Kind: TypeSubscribe, Track: Track{ab, "log"},
		Params: Params{Filter: Filter{Type: LargestObject}}},
	"03 000e 02 00 00 03 1000 11 0404050102 0102": &Request{Kind: TypeSubscribe, ID: 2,
		Params: Params{Paused: true, Descending: true, Filter: Filter{AbsoluteRange, Location{5, 1}, 2}}},
	"04 0006 01 01 09 80c8 00": &SubscribeOK{Alias: 1, Params: Params{Largest: &Location{200, 0}}},
	"16 0006 02 03 00 80c7 00": &Request{Kind: TypeFetch, ID: 2, Range: Range{Type: AbsoluteJoining, JoiningStart: 199}},
	"16 000e 04 01 0201610162 016c 0100 0900 00": &Request{Kind: TypeFetch, ID: 4, Track: Track{ab, "l"},
		Range: Range{Type: Standalone, Start: Location{1, 0}, End: Location{9, 0}}},
	"18 0005 00 80c8 01 00":         &FetchOK{End: Location{200, 1}},
	"06 0007 01 0201610162 00":      &Request{Kind: TypePublishNamespace, ID: 1, Track: Track{Namespace: ab}},
	"50 0007 01 0201610162 00":      &Request{Kind: TypeSubscribeNamespace, ID: 1, Track: Track{Namespace: ab}},
	"1d 0008 00 00 016c 07 00 040a": &Request{Kind: TypePublish, Track: Track{Name: "l"}, Alias: 7, Properties: CacheFor(10 * time.Millisecond)},
	"02 0002 06 00":                 &RequestUpdate{ID: 6},
	"07 0001 00":                    &RequestOK{},
	"05 0005 10 00 026e6f":          &RequestError{Code: DoesNotExist, Reason: "no"},
	"0b 0003 02 03 00":              &PublishDone{Code: DoneTrackEnded, Streams: 3},
	"08 0005 0201610162":            &NamespaceChange{Suffix: ab},
	"0e 0005 0201610162":            &NamespaceChange{Suffix: ab, Done: true},
}

func TestMessages(t *testing.T) {
	for text, m := range messages {
		b, err := Append(nil, m)
		require.NoError(t, err)
		assert.Equal(t, unhex(t, text), b, text)
		got, err := Read(source(t, text))
		require.NoError(t, err, text)
		assert.Equal(t, m, got, text)
		for cut := 1; cut < len(b); cut++ {
			_, err := Read(bytes.NewReader(b[:cut]))
			requireCode(t, ProtocolViolation, err)
		}
	}
}

func TestWhatWeDoNotUseIsSkipped(t *testing.T) {
	for text, expected := range map[string]Message{
		// Both timeouts, two tokens, a rendezvous timeout, priority 128 and a new group request.
		"03 0017 00 00 00 07 0205 01 03030078 00 020300 0105 0205 1a80 1201": &Request{Kind: TypeSubscribe},
		"af00 000b 03 03010000 3d 05 00 05 0100":                             &Setup{},
		"05 0007 34 00 00 0175 00 00":                                        &RequestError{Code: DoesNotExist},
	} {
		got, err := Read(source(t, text))
		require.NoError(t, err, text)
		assert.Equal(t, expected, got)
	}
}

var badMessages = map[string]struct {
	text string
	code SessionCode
}{
	"unknown type":           {"3f 0000", ProtocolViolation},
	"payload too long":       {"07 0002 00 00", ProtocolViolation},
	"payload too short":      {"0b 0001 02", ProtocolViolation},
	"empty namespace field":  {"08 0002 01 00", ProtocolViolation},
	"33 fields":              {"08 0043 21" + strings.Repeat("0161", 33), ProtocolViolation},
	"full name of 4097":      {"03 1007 00 01 9000" + strings.Repeat("61", 4096) + "0161 00", ProtocolViolation},
	"reason of 1025":         {"05 0405 00 00 8401" + strings.Repeat("61", 1025), ProtocolViolation},
	"unknown parameter":      {"03 0006 00 00 00 01 3f00", ProtocolViolation},
	"misplaced parameter":    {"03 0007 00 00 00 01 090000", ProtocolViolation},
	"repeated parameter":     {"03 0008 00 00 00 02 2001 0001", ProtocolViolation},
	"FORWARD 2":              {"03 0006 00 00 00 01 1002", ProtocolViolation},
	"group order 0":          {"03 0006 00 00 00 01 2200", ProtocolViolation},
	"filter 5":               {"03 0007 00 00 00 01 210105", ProtocolViolation},
	"fetch type 4":           {"16 0005 00 04 00 00 00", ProtocolViolation},
	"repeated option":        {"af00 0004 0100 0000", ProtocolViolation},
	"key past 2^64-1":        {"af00 000c ffffffffffffffffff00 0100", ProtocolViolation},
	"bad property":           {"04 0004 00 00 2203", ProtocolViolation},
	"token of no known form": {"03 0008 00 00 00 01 03020400", KeyValueFormatting},
	"token to register":      {"03 0009 00 00 00 01 0303010000", AuthTokenCacheOverflow},
	"token by alias":         {"03 0008 00 00 00 01 03020200", UnknownAuthTokenAlias},
}

func TestBadMessages(t *testing.T) {
	for name, c := range badMessages {
		t.Run(name, func(t *testing.T) {
			_, err := Read(source(t, c.text))
			requireCode(t, c.code, err)
		})
	}
}

func TestAppendKeepsToTheLimits(t *testing.T) {
	b, err := Append(nil, &RequestError{Reason: strings.Repeat("€", 400)})
	require.NoError(t, err)
	m, err := Read(bytes.NewReader(b))
	require.NoError(t, err)
	assert.Equal(t, strings.Repeat("€", 341), m.(*RequestError).Reason)

	_, err = Append(nil, &Setup{Path: new(strings.Repeat("a", 1<<16))})
	assert.ErrorContains(t, err, "limit")
}

func TestProperties(t *testing.T) {
	assert.Equal(t, time.Second, CacheFor(time.Second).CacheDuration(time.Minute))
	assert.Equal(t, time.Minute, CacheFor(time.Hour).CacheDuration(time.Minute))
	assert.Equal(t, time.Minute, Properties(nil).CacheDuration(time.Minute))
	assert.EqualValues(t, 128, Properties(nil).Priority())
	assert.EqualValues(t, 7, Properties{0x0e, 7}.Priority())
	assert.False(t, CacheFor(time.Second).Mandatory())
	assert.True(t, Properties(unhex(t, "c04000 01")).Mandatory())
}

// readStream reads a whole data stream, and writes what it understood.
func readStream(b []byte) (objects []Object, rewritten []byte, err error) {
	src := bytes.NewReader(b)
	kind, err := ReadVarint(src)
	if err != nil {
		return nil, nil, err
	}
	var in, out Framing = new(Fetched), new(Fetched)
	if kind == StreamFetch {
		request, err := ReadVarint(src)
		if err != nil {
			return nil, nil, err
		}
		rewritten = AppendFetchHeader(nil, request)
	} else {
		header, err := ReadSubgroup(src, kind)
		if err != nil {
			return nil, nil, err
		}
		in, out, rewritten = &header, new(header), header.AppendHeader(nil)
	}
	for {
		o, err := in.ReadObject(src)
		if errors.Is(err, io.EOF) {
			return objects, rewritten, nil
		} else if err != nil {
			return nil, nil, err
		}
		if o.Size > uint64(src.Len()) {
			return nil, nil, io.ErrUnexpectedEOF
		}
		payload, _ := io.ReadAll(io.LimitReader(src, int64(o.Size)))
		objects, rewritten = append(objects, o), append(out.AppendObject(rewritten, o), payload...)
	}
}

var streams = []struct {
	text      string
	canonical bool
	objects   []Object
}{
	{"58 01 80c9 40  00 0163", true, []Object{{Location: Location{201, 0}, Priority: 64, Size: 1}}},
	{"35 01 02 07  03 020205 0161  01 00 00 03", true, []Object{
		{Location: Location{2, 3}, Subgroup: 7, Properties: Properties{2, 5}, Size: 1},
		{Location: Location{2, 5}, Subgroup: 7, Status: EndOfGroup}}},
	{"12 01 02 09  04 0161", true, []Object{{Location: Location{2, 4}, Subgroup: 4, Priority: 9, Size: 1}}},
	{"05 02  1c 80c7 00 40 0161  0c 00 00 0162", true, []Object{
		{Location: Location{199, 0}, Priority: 64, Size: 1}, {Location: Location{200, 0}, Priority: 64, Size: 1}}},
	// Without an object delta the ID continues counting, even in a new group.
	{"05 02  1f 01 06 02 40 00  0a 01 00  05 03 00  43 00", false, []Object{
		{Location: Location{1, 2}, Subgroup: 6, Priority: 64}, {Location: Location{3, 3}, Subgroup: 7, Priority: 64},
		{Location: Location{3, 6}, Subgroup: 7, Priority: 64}, {Location: Location{3, 7}, Priority: 64}}},
}

func TestStreams(t *testing.T) {
	for _, c := range streams {
		objects, rewritten, err := readStream(unhex(t, c.text))
		require.NoError(t, err, c.text)
		assert.Equal(t, c.objects, objects, c.text)
		if c.canonical {
			assert.Equal(t, unhex(t, c.text), rewritten)
		}
	}
	for _, text := range []string{
		"16 01 02 00", "20 01 02", "8090 01 02", // types
		"30 01 02 00 00 01",                         // status
		"31 01 02 00 020205 00 03",                  // properties on an end marker
		"30 01 02 ffffffffffffffffff 0161 00 0161",  // object ID past 2^64-1
		"30 01 02 00",                               // FIN inside an object
		"05 00 0c 00 00 00", "05 00 1d 00 00 00 00", // the first object leans on another
		"05 00 809c 00 00 00 00",
	} {
		_, _, err := readStream(unhex(t, text))
		requireCode(t, ProtocolViolation, err)
	}
	_, _, err := readStream(unhex(t, "05 00 810c 00 00"))
	assert.ErrorIs(t, err, ErrIncomplete)
}

var datagrams = map[string]*Datagram{
	"00 01 02 03 80 6869": {Alias: 1, Object: Object{Location: Location{2, 3}, Priority: 128, Size: 2}, Payload: []byte("hi")},
	"0f 01 02 020205":     {Alias: 1, Object: Object{Location: Location{2, 0}, Properties: Properties{2, 5}}, DefaultPriority: true, EndsGroup: true},
	"28 01 02 03 04":      {Alias: 1, Object: Object{Location: Location{2, 3}, Status: EndOfTrack}, DefaultPriority: true},
	"f0132b3e29 0000":     nil,
}

func TestDatagrams(t *testing.T) {
	for text, expected := range datagrams {
		got, err := ParseDatagram(unhex(t, text))
		require.NoError(t, err, text)
		assert.Equal(t, expected, got, text)
	}
	for _, text := range []string{"", "10 01 02 03 80", "2a 01 02 03 04", "0d 01 02 00", "28 01 02 03 04 00"} {
		_, err := ParseDatagram(unhex(t, text))
		requireCode(t, ProtocolViolation, err)
	}
}

func FuzzMessage(f *testing.F) {
	for text := range messages {
		f.Add(unhex(f, text))
	}
	for _, c := range badMessages {
		f.Add(unhex(f, c.text))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := Read(bytes.NewReader(b))
		if err != nil {
			require.True(t, len(b) == 0 || errors.As(err, new(*SessionError)), "%v has no code", err)
			return
		}
		if update, ok := m.(*RequestUpdate); ok {
			update.Params.NewPrefix = false
		}
		b, err = Append(nil, m)
		require.NoError(t, err)
		again, err := Read(bytes.NewReader(b))
		require.NoError(t, err)
		require.Equal(t, m, again)
	})
}

func FuzzStream(f *testing.F) {
	for _, c := range streams {
		f.Add(unhex(f, c.text))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if objects, rewritten, err := readStream(b); err == nil {
			again, _, err := readStream(rewritten)
			require.NoError(t, err)
			require.Equal(t, objects, again)
		}
	})
}

func FuzzDatagram(f *testing.F) {
	for text := range datagrams {
		f.Add(unhex(f, text))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if g, err := ParseDatagram(b); err == nil && g != nil {
			again, err := ParseDatagram(g.Append(nil))
			require.NoError(t, err)
			require.Equal(t, g, again)
		}
	})
}
