package moqtest

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/moq/internal/tracks"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// A RawClient is a client's link, driven by hand.
type RawClient struct {
	*moqt.Session
	tracks.Link
	t        testing.TB
	ctx      context.Context
	key      *auth.Key
	agent    acp.Address
	requests chan []byte
	answers  chan *acp.Message
	lost     chan time.Time
	cseq     uint64
	group    atomic.Uint64 // of the next request
	// Entries yields the server's subscription to the track of that name.
	Entries chan *moqt.Publication
	// Withdraw ends the announcement.
	Withdraw context.CancelFunc
}

// NewRawClient announces a link for a dialog to a peer, which is the agent or a relay.
func NewRawClient(t testing.TB, key *auth.Key, peer, agent acp.Address, id acp.ADID) *RawClient {
	b := &RawClient{Session: Dial(t, key, peer), Link: tracks.NewLink(tracks.Dialog{Authority: tracks.Authority(agent.URI), ID: id}),
		t: t, ctx: bt.Context(t), key: key, agent: agent, requests: make(chan []byte, 16), answers: make(chan *acp.Message, 16), lost: make(chan time.Time, 1),
		Entries: make(chan *moqt.Publication, 1)}
	var announced context.Context
	announced, b.Withdraw = context.WithCancel(b.ctx)
	go func() { _ = b.Serve(moqt.Handler{Subscribe: b.publish}) }()
	go func() { _ = b.Announce(announced, b.Namespace(), nil) }()
	go func() {
		_ = b.Subscribe(b.ctx, b.Track(tracks.Control), wire.Params{}, moqt.Sink{Subgroup: func(_ context.Context, r *moqt.Reader) error {
			for {
				if _, err := r.Next(); err != nil {
					return err
				}
				payload, _ := io.ReadAll(r)
				m := new(acp.Message)
				if err := m.UnmarshalBinary(payload); err != nil {
					return err
				}
				b.answers <- m
			}
		}})
		b.lost <- time.Now()
	}()
	return b
}

// AwaitLoss returns when the server's control track ended.
func (b *RawClient) AwaitLoss() time.Time { return bt.Next(b.t, b.lost) }

// publish sends each request in a group of its own, which our client never does.
func (b *RawClient) publish(p *moqt.Publication) error {
	if err := p.Accept(nil, nil); err != nil {
		return err
	}
	requests := b.requests
	if p.Track.Name != string(tracks.Control) {
		requests = nil
	}
	if p.Track.Name == string(tracks.Entries) {
		select {
		case b.Entries <- p:
		default:
		}
	}
	for {
		select {
		case payload := <-requests:
			w, err := p.OpenSubgroup(tracks.Subgroup(tracks.Control, b.group.Add(1)-1))
			if err != nil {
				return err
			}
			w.Begin(wire.Object{Size: uint64(len(payload))})
			_, _ = w.Write(payload)
			if err := w.Close(); err != nil {
				return err
			}
		case <-p.Context().Done():
			return nil
		}
	}
}

// Track returns one of the server's tracks for this link.
func (b *RawClient) Track(kind tracks.Kind) wire.Track {
	return tracks.Name{Link: b.Link, Kind: kind}.Track()
}

// Exchange sends an object on the control track, and returns the next message that comes back.
func (b *RawClient) Exchange(payload []byte) *acp.Message {
	b.requests <- payload
	select {
	case m := <-b.answers:
		return m
	case <-b.ctx.Done():
		require.FailNow(b.t, "no answer")
		return nil
	}
}

// Rewind sends an object in the control track's first group once more.
func (b *RawClient) Rewind(payload []byte) {
	b.group.Store(0)
	b.requests <- payload
}

// Request sends a request for a dialog, and authenticates in band if it must.
func (b *RawClient) Request(method string, id acp.ADID) *acp.Message {
	m := &acp.Message{Method: method, URI: b.agent.URI, ADID: id, From: b.key.Identity(), To: b.agent.Agent, HasTail: method == "RESUME"}
	m.Set("Extensions", "accounts")
	for {
		b.cseq++
		m.CSeq = acp.CSeq{Number: b.cseq, Method: method}
		payload, err := m.AppendBinary(nil)
		require.NoError(b.t, err)
		answer := b.Exchange(payload)
		if answer.Status != 401 || m.Get("Workload-Proof-Token") != "" {
			return answer
		}
		proof, err := b.key.Prover().Prove(b.ctx, acp.Challenge{From: m.From, Agent: m.To, URI: m.URI, Nonce: answer.Get("Challenge")})
		require.NoError(b.t, err)
		m.Set("Workload-Proof-Token", proof.ProofToken)
	}
}

var errServed = errors.New("the request was served")

// Read subscribes to a track or fetches it, and returns the refusal. It fails the test if there is none.
func (b *RawClient) Read(track wire.Track, fetch bool) (code wire.RequestCode) {
	var err error
	if fetch {
		all := wire.Range{Type: wire.Standalone, End: wire.Location{Group: 1000}}
		err = b.Fetch(b.ctx, track, all, func(*moqt.Reader) error { return errServed })
	} else {
		err = b.Subscribe(b.ctx, track, wire.Params{}, moqt.Sink{Accepted: func(uint64, *wire.SubscribeOK) error { return errServed }})
	}
	var refusal *wire.RequestError
	if assert.ErrorAs(b.t, err, &refusal, "%v", track) {
		code = refusal.Code
	}
	return code
}

// CheckUnauthorizedReads has someone who knows a dialog's ADID and its owner's nonce try every track of it.
// That peer is admitted by the server, and has a dialog of its own there.
func CheckUnauthorizedReads(t *testing.T, peer, agent acp.Address, owner *auth.Key, id acp.ADID) {
	ownerClient := NewRawClient(t, owner, peer, agent, id)
	require.Equal(t, 206, ownerClient.Request("RESUME", id).Status)

	key, ownID := auth.Generate(), acp.NewADID()
	own := NewRawClient(t, key, peer, agent, ownID)
	require.Equal(t, 200, own.Request("INITIATE", ownID).Status)
	unauthorizedPeer := NewRawClient(t, key, peer, agent, id)
	require.Equal(t, 403, unauthorizedPeer.Request("RESUME", id).Status)
	require.Equal(t, 400, unauthorizedPeer.Request("RESUME", ownID).Status, "attaching its own dialog must not open the namespace of another")

	var tries sync.WaitGroup
	try := func(b *RawClient, track wire.Track, fetch bool) {
		tries.Go(func() { assert.Equal(t, wire.DoesNotExist, b.Read(track, fetch), "%v", track) })
	}
	for _, b := range []*RawClient{own, unauthorizedPeer} {
		try(b, ownerClient.Track(tracks.Log), true)
		for _, kind := range []tracks.Kind{tracks.Log, tracks.Progress, tracks.Control, tracks.Replay, tracks.Asset} {
			try(b, ownerClient.Track(kind), false)
		}
		for _, kind := range []tracks.Kind{tracks.Control, tracks.Entries, tracks.Progress} {
			try(b, tracks.Name{Link: ownerClient.Link, Up: true, Kind: kind}.Track(), false)
		}
	}
	try(unauthorizedPeer, unauthorizedPeer.Track(tracks.Replay), false)
	tries.Wait()

	// The same request is served to the owner, until it leaves.
	ended := ownerClient.Subscribe(ownerClient.ctx, ownerClient.Track(tracks.Log), wire.Params{}, moqt.Sink{Accepted: func(uint64, *wire.SubscribeOK) error {
		ownerClient.Withdraw()
		return nil
	}})
	var done *wire.PublishDone
	require.ErrorAs(t, ended, &done)
	require.Equal(t, wire.DoneUnauthorized, done.Code)
}
