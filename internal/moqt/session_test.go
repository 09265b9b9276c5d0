package moqt_test

import (
	"bufio"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/webtransport-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/auth"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
	"github.com/acp/acp/internal/quicnet"
)

var track = wire.Track{Namespace: wire.Namespace{"a"}, Name: "t"}

// A server publishes every track with groups 1 to 9 in the past, and group 10 live.
type server struct {
	t        *testing.T
	ctx      context.Context
	port     *quicnet.Listener
	sessions chan *moqt.Session
}

func newServer(t *testing.T, timeout time.Duration) *server {
	port, err := quicnet.Listen("127.0.0.1:0", auth.Generate().TLS(), nil)
	require.NoError(t, err)
	t.Cleanup(func() { port.Close() })
	s := &server{t, bt.Context(t), port, make(chan *moqt.Session, 100)}
	largest := &wire.Location{Group: 9}
	hold := func(r *moqt.Request) error {
		err := r.Accept()
		<-r.Context().Done()
		return err
	}
	serve := func(q *quicnet.Session) {
		transport := moqt.QUIC(q.QUIC)
		if q.Web != nil {
			transport = moqt.WebTransport(q.Web, q.QUIC)
		}
		session, err := moqt.Start(s.ctx, transport, moqt.Config{StallTimeout: timeout, Streams: 100})
		if err != nil {
			return
		}
		s.sessions <- session
		_ = session.Serve(moqt.Handler{Announce: hold, Watch: hold, Subscribe: func(p *moqt.Publication) error {
			if err := p.Accept(largest, nil); err != nil {
				return err
			}
			for group := uint64(10); p.Track.Name == "endless"; group++ {
				if _, err := p.OpenSubgroup(wire.Subgroup{Group: group}); err != nil {
					return err
				}
			}
			w, err := p.OpenSubgroup(wire.Subgroup{Group: 10})
			if err != nil {
				return err
			}
			write(w, 10)
			if err := w.Close(); err != nil || p.Track.Name == "short" {
				return err
			}
			<-p.Context().Done()
			return p.Context().Err()
		}, Fetch: func(f *moqt.Fetch) error {
			w, err := f.Accept(largest, 0, nil)
			if err != nil {
				return err
			}
			for group := f.First.Group; group <= f.Last.Group; group++ {
				write(w, group)
			}
			return w.Close()
		}})
	}
	port.Handle(quicnet.RawMOQT, serve)
	port.Handle(quicnet.MOQT, serve)
	return s
}

func write(w *moqt.Writer, group uint64) {
	payload := fmt.Sprint(group)
	w.Begin(wire.Object{Location: wire.Location{Group: group}, Size: uint64(len(payload))})
	_, _ = io.WriteString(w, payload)
}

func readAll(r *moqt.Reader) (payloads []string, err error) {
	for {
		if _, err := r.Next(); errors.Is(err, io.EOF) {
			return payloads, nil
		} else if err != nil {
			return payloads, err
		}
		b, err := io.ReadAll(r)
		if err != nil {
			return payloads, err
		}
		payloads = append(payloads, string(b))
	}
}

func (s *server) dial(p quicnet.Protocol) *quicnet.Session {
	q, err := quicnet.Dial(s.ctx, nil, s.port.Address("/"), p)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { q.Close() })
	return q
}

func (s *server) client() *moqt.Session {
	config := moqt.Config{Client: true, Authority: "host", StallTimeout: bt.Timeout, Streams: 100}
	session, err := moqt.Start(s.ctx, moqt.QUIC(s.dial(quicnet.RawMOQT).QUIC), config)
	require.NoError(s.t, err)
	require.Equal(s.t, "host", bt.Next(s.t, s.sessions).Authority())
	return session
}

// subscribe returns the request ID of a subscription that lasts.
func subscribe(ctx context.Context, t *testing.T, c *moqt.Session) uint64 {
	accepted := make(chan uint64, 1)
	go func() {
		_ = c.Subscribe(ctx, track, wire.Params{}, moqt.Sink{Accepted: func(id uint64, _ *wire.SubscribeOK) error {
			accepted <- id
			return nil
		}})
	}()
	return bt.Next(t, accepted)
}

func refusalOf(t *testing.T, err error) wire.RequestCode {
	t.Helper()
	var refusal *wire.RequestError
	require.ErrorAs(t, err, &refusal)
	return refusal.Code
}

func TestPublishDoneWaitsForItsStreams(t *testing.T) {
	t.Parallel()
	s := newServer(t, bt.Timeout)
	c := s.client()
	for range 200 {
		var got []string
		err := c.Subscribe(s.ctx, wire.Track{Name: "short"}, wire.Params{}, moqt.Sink{Subgroup: func(_ context.Context, r *moqt.Reader) (err error) {
			got, err = readAll(r)
			return err
		}})
		require.Equal(t, &wire.PublishDone{Code: wire.DoneTrackEnded, Streams: 1}, err)
		require.Equal(t, []string{"10"}, got)
	}
}

func TestASubscriberThatTakesNoStreamIsGivenUp(t *testing.T) {
	t.Parallel()
	s := newServer(t, 2*time.Second)
	// The control stream is the one that it serves.
	client, err := moqt.Start(s.ctx, moqt.QUIC(s.dial(quicnet.RawMOQT).QUIC), moqt.Config{Client: true, Authority: "h", StallTimeout: bt.Timeout, Streams: 1})
	require.NoError(t, err)
	var done *wire.PublishDone
	require.ErrorAs(t, client.Subscribe(s.ctx, wire.Track{Namespace: track.Namespace, Name: "endless"}, wire.Params{}, moqt.Sink{}), &done)
	assert.Equal(t, wire.DoneInternalError, done.Code)
}

func TestFetchRanges(t *testing.T) {
	t.Parallel()
	s := newServer(t, bt.Timeout)
	c := s.client()
	id := subscribe(s.ctx, t, c)
	standalone := func(first, last uint64) wire.Range {
		return wire.Range{Type: wire.Standalone, Start: wire.Location{Group: first}, End: wire.Location{Group: last}}
	}
	for requested, expected := range map[wire.Range]any{
		standalone(2, 3):   []string{"2", "3"},
		standalone(8, 99):  []string{"8", "9"},
		standalone(10, 11): wire.InvalidRange,
		standalone(3, 2):   wire.InvalidRange,
		{Type: wire.AbsoluteJoining, Joins: id, JoiningStart: 7}:  []string{"7", "8", "9"},
		{Type: wire.RelativeJoining, Joins: id, JoiningStart: 1}:  []string{"8", "9"},
		{Type: wire.AbsoluteJoining, Joins: id, JoiningStart: 10}: wire.InvalidRange,
		{Type: wire.AbsoluteJoining, Joins: 1000}:                 wire.InvalidJoiningRequestID,
	} {
		var got any
		if err := c.Fetch(s.ctx, track, requested, func(r *moqt.Reader) (err error) {
			got, err = readAll(r)
			return err
		}); err != nil {
			got = refusalOf(t, err)
		}
		assert.Equal(t, expected, got, "%+v", requested)
	}
}

func TestRefusalsLeaveTheSessionAlone(t *testing.T) {
	t.Parallel()
	s := newServer(t, bt.Timeout)
	c := s.client()
	for range 20 { // cancelling and subscribing again is no duplicate, whichever arrives first
		ctx, cancel := context.WithCancel(s.ctx)
		subscribe(ctx, t, c)
		cancel()
	}
	subscribe(s.ctx, t, c)
	assert.Equal(t, wire.DuplicateSubscription, refusalOf(t, c.Subscribe(s.ctx, track, wire.Params{}, moqt.Sink{})))

	for _, params := range []wire.Params{
		{Paused: true},
		{Filter: wire.Filter{Type: wire.AbsoluteRange}},
		{Filter: wire.Filter{Type: wire.AbsoluteStart, Start: wire.Location{Group: 11}}},
	} {
		assert.Equal(t, wire.NotSupported, refusalOf(t, c.Subscribe(s.ctx, wire.Track{Name: "other"}, params, moqt.Sink{})))
	}

	watching := make(chan struct{}, 1)
	go func() { _ = c.Watch(s.ctx, wire.Namespace{"a", "b"}, func() { watching <- struct{}{} }, nil) }()
	bt.Next(t, watching)
	assert.Equal(t, wire.PrefixOverlap, refusalOf(t, c.Watch(s.ctx, wire.Namespace{"a"}, nil, nil)))
	assert.NoError(t, c.Context().Err())
}

// A raw peer writes bytes by hand.
type raw struct {
	*server
	*quic.Conn
}

const (
	setup       = "af00 0003 05 0168 "
	subscribeAs = "03 0007 %02x 010161 0174 00 "
)

func (r raw) put(w io.Writer, text string) {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(r.t, err)
	_, _ = w.Write(b) // the session may have ended already
}

func (r raw) uni(text string) *quic.SendStream {
	stream, err := r.OpenUniStream()
	require.NoError(r.t, err)
	r.put(stream, text)
	return stream
}

func (r raw) bidi(text string) *quic.Stream {
	stream, err := r.OpenStream()
	require.NoError(r.t, err)
	r.put(stream, text)
	return stream
}

// answer has the server make a request, and answers it.
func (r raw) answer(request func(), text string) {
	go request()
	stream, err := r.AcceptStream(r.ctx)
	require.NoError(r.t, err)
	r.put(stream, text)
}

func TestAFaultEndsOnlyItsSession(t *testing.T) {
	t.Parallel()
	s := newServer(t, bt.Timeout)
	bystander := s.client()
	subscribing := func(session *moqt.Session, name string) func() {
		return func() {
			_ = session.Subscribe(s.ctx, wire.Track{Name: name}, wire.Params{}, moqt.Sink{Subgroup: func(_ context.Context, r *moqt.Reader) error {
				_, err := readAll(r)
				return err
			}})
		}
	}
	type session = *moqt.Session
	for name, c := range map[string]struct {
		code    wire.SessionCode
		control string
		then    func(raw, session)
	}{
		"no AUTHORITY":         {wire.InvalidAuthority, "af00 0000", nil},
		"a bad AUTHORITY":      {wire.MalformedAuthority, "af00 0005 05 03682f78", nil},
		"a bad PATH":           {wire.MalformedPath, "af00 0006 01 0178 04 0168", nil},
		"a bad token":          {wire.KeyValueFormatting, "af00 0003 03 0109", nil},
		"a request on control": {wire.ProtocolViolation, setup + fmt.Sprintf(subscribeAs, 0), nil},
		"GOAWAY":               {wire.NoError, setup + "10 0003 00 00 01", nil},
		"GOAWAY with a URI":    {wire.ProtocolViolation, setup + "10 0004 0175 00 01", nil},
		"GOAWAY's parity":      {wire.InvalidRequestID, setup + "10 0003 00 00 02", nil},
		"control ends":         {wire.ProtocolViolation, setup + ".", nil},
		"a second control":     {wire.ProtocolViolation, setup, func(r raw, _ session) { r.uni(setup) }},
		"an unknown stream":    {wire.ProtocolViolation, setup, func(r raw, _ session) { r.uni(hex.EncodeToString([]byte("ACP/1.0 log\r\n"))) }},
		"an unknown datagram":  {wire.ProtocolViolation, setup, func(r raw, _ session) { _ = r.SendDatagram([]byte{0x10, 0, 0}) }},
		"an unknown message":   {wire.ProtocolViolation, setup, func(r raw, _ session) { r.bidi("3f 0000") }},
		"no request":           {wire.ProtocolViolation, setup, func(r raw, _ session) { r.bidi("07 0001 00") }},
		"half a request":       {wire.ProtocolViolation, setup, func(r raw, _ session) { r.bidi("03 0007 00").Close() }},
		"the server's ID":      {wire.InvalidRequestID, setup, func(r raw, _ session) { r.bidi(fmt.Sprintf(subscribeAs, 1)) }},
		"a token alias":        {wire.AuthTokenCacheOverflow, setup, func(r raw, _ session) { r.bidi("03 0009 00 00 00 01 0303010000") }},
		"an ID again":          {wire.InvalidRequestID, setup, func(r raw, _ session) { r.bidi(fmt.Sprintf(subscribeAs, 4) + "02 0002 04 00") }},
		"two requests in one":  {wire.ProtocolViolation, setup, func(r raw, _ session) { r.bidi(fmt.Sprintf(subscribeAs+subscribeAs, 0, 2)) }},
		"the wrong answer":     {wire.ProtocolViolation, setup, func(r raw, s session) { r.answer(subscribing(s, "x"), "07 0001 00") }},
		"an alias again": {wire.DuplicateTrackAlias, setup, func(r raw, s session) {
			r.answer(subscribing(s, "x"), "04 0002 07 00")
			r.answer(subscribing(s, "y"), "04 0002 07 00")
		}},
		"half an object": {wire.ProtocolViolation, setup, func(r raw, s session) {
			r.answer(subscribing(s, "x"), "04 0002 07 00")
			r.uni("30 07 00 00 05 6162").Close()
		}},
		"NAMESPACE_DONE alone": {wire.ProtocolViolation, setup, func(r raw, s session) {
			r.answer(func() { _ = s.Watch(r.ctx, nil, func() {}, nil) }, "07 0001 00  0e 0003 010161")
		}},
	} {
		r := raw{s, s.dial(quicnet.RawMOQT).QUIC}
		text, ends := strings.CutSuffix(c.control, ".")
		if control := r.uni(text); ends {
			control.Close()
		}
		if c.then != nil {
			for session := bt.Next(t, s.sessions); ; session = bt.Next(t, s.sessions) {
				if session.Context().Err() == nil { // the others are left from earlier cases
					c.then(r, session)
					break
				}
			}
		}
		bt.Next(t, r.Context().Done())
		var closed *quic.ApplicationError
		require.ErrorAs(t, context.Cause(r.Context()), &closed, name)
		assert.EqualValues(t, c.code, closed.ErrorCode, "%s: %s", name, closed.ErrorMessage)
	}
	subscribe(s.ctx, t, bystander)
}

func TestWebTransportCarriesTheCode(t *testing.T) {
	t.Parallel()
	s := newServer(t, bt.Timeout)
	web := s.dial(quicnet.MOQT).Web
	control, err := web.OpenUniStream()
	require.NoError(t, err)
	raw{server: s}.put(control, setup) // AUTHORITY is for native QUIC
	for err == nil {
		_, err = web.AcceptStream(s.ctx)
	}
	var closed *webtransport.SessionError
	require.ErrorAs(t, err, &closed)
	assert.EqualValues(t, wire.InvalidAuthority, closed.ErrorCode)
}

func TestWhatIsNotAFault(t *testing.T) {
	t.Parallel()
	s := newServer(t, 200*time.Millisecond)
	r := raw{s, s.dial(quicnet.RawMOQT).QUIC}
	early := r.bidi(fmt.Sprintf(subscribeAs, 8)) // before SETUP, and with IDs skipped
	r.uni(setup)
	r.uni("f0132b3e28 0000").Close()  // padding
	r.uni("30 63 00 00 0161").Close() // an unknown alias
	r.uni("05 09").Close()            // an unknown fetch
	stalled := r.uni("30")
	bt.Next(t, stalled.Context().Done())

	next := func(in *bufio.Reader) wire.Message {
		m, err := wire.Read(in)
		require.NoError(t, err)
		return m
	}
	in := bufio.NewReader(early)
	assert.IsType(t, new(wire.SubscribeOK), next(in))
	r.put(early, "02 0004 02 01 2005") // a priority
	assert.IsType(t, new(wire.RequestOK), next(in))
	r.put(early, "02 0004 04 01 1000") // FORWARD 0
	assert.IsType(t, new(wire.RequestError), next(in))
	assert.Equal(t, wire.DoneUpdateFailed, next(in).(*wire.PublishDone).Code)

	for _, request := range []string{"0d 0007 0a 010161 0174 00", "51 0005 0c 010161 00", "1d 0008 0e 010161 0174 01 00"} {
		assert.Equal(t, wire.NotSupported, next(bufio.NewReader(r.bidi(request))).(*wire.RequestError).Code)
	}
	assert.NoError(t, r.Context().Err())
}
