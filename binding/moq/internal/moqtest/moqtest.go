// Package moqtest has what the tests of the MoQ binding and of its relay share.
package moqtest

import (
	"context"
	"fmt"
	"iter"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/binding/moq/internal/tracks"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/quicnet"
)

// Serve runs an echoing server for the agent at address, which lets clients authenticate in band.
func Serve(t testing.TB, opts acp.ServerOptions, address acp.Address, listeners ...acp.Listener) *acp.Server {
	if opts.VerifyProof == nil {
		opts.VerifyProof = jwt.ProofVerifier(nil, address.URI)
	}
	for _, ln := range listeners {
		t.Cleanup(func() { ln.Close() })
	}
	return bt.Serve(t, bt.Echo, opts, listeners...)
}

// AppendEntries has the agent append entries whose text starts with prefix.
func AppendEntries(t testing.TB, s *acp.Server, id acp.ADID, prefix string, count int) {
	for i := range count {
		_, err := s.Dialog(id).Append(t.Context(), acp.Text(fmt.Sprint(prefix, i)))
		require.NoError(t, err)
	}
}

// RequireSameLog waits until a client's dialog has the server's tail, and checks that it has the same log.
func RequireSameLog(t testing.TB, d *acp.Dialog, server acp.Store) {
	t.Helper()
	ctx := bt.Context(t)
	var theirs acp.DialogInfo
	bt.WaitUntil(t, func() bool {
		ours, _ := d.Info(ctx)
		theirs, _ = acp.Inspect(ctx, server, d.ID())
		return ours.Tail == theirs.Tail && d.State() == acp.Active
	})
	all := acp.Range{From: theirs.MinSeq, To: theirs.Tail.Seq}
	require.Equal(t, collect(t, acp.History(ctx, server, d.ID(), all)), collect(t, d.History(ctx, all)))
}

func collect[T any](t testing.TB, seq iter.Seq2[T, error]) (all []T) {
	for v, err := range seq {
		require.NoError(t, err)
		all = append(all, v)
	}
	return all
}

// Backup returns a copy of a store that holds one dialog.
func Backup(t testing.TB, store acp.Store, id acp.ADID) acp.Store {
	head, err := store.Load(t.Context(), id)
	require.NoError(t, err)
	backup := acp.NewMemoryStore()
	require.NoError(t, backup.Commit(t.Context(), []acp.Write{{
		Head:    head,
		Records: collect(t, store.Records(t.Context(), id, acp.Range{From: 1, To: 1 << 50})),
		Items:   collect(t, store.Items(t.Context(), id, "")),
	}})[0])
	return backup
}

// A Meter is a listener that counts what its binding reads from the server's logs.
type Meter struct {
	acp.Listener
	acp.LogSource
	// Follows counts the subscriptions to a log, shared or not, and Following those that are open.
	Follows, Following atomic.Int64
	// Fetched counts the entries that were fetched.
	Fetched atomic.Int64
}

// Bind implements [acp.LogPublisher].
func (m *Meter) Bind(source acp.LogSource) {
	m.LogSource = source
	m.Listener.(acp.LogPublisher).Bind(m)
}

// Follow implements [acp.LogSource].
func (m *Meter) Follow(ctx context.Context, id acp.ADID, after uint64) iter.Seq2[*acp.Message, error] {
	return func(yield func(*acp.Message, error) bool) {
		m.Follows.Add(1)
		m.Following.Add(1)
		defer m.Following.Add(-1)
		m.LogSource.Follow(ctx, id, after)(yield)
	}
}

// Entries implements [acp.LogSource].
func (m *Meter) Entries(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[*acp.Message, error] {
	return func(yield func(*acp.Message, error) bool) {
		m.LogSource.Entries(ctx, id, r)(func(e *acp.Message, err error) bool {
			m.Fetched.Add(1)
			return yield(e, err)
		})
	}
}

// Dial opens a bare MOQT session. The caller must serve it for the peer's requests to be answered.
func Dial(t testing.TB, key *auth.Key, address acp.Address) *moqt.Session {
	q, err := quicnet.Dial(bt.Context(t), key.TLS(), address, quicnet.RawMOQT)
	require.NoError(t, err)
	s, err := tracks.Start(bt.Context(t), q, moqt.Config{Client: true, Authority: tracks.Authority(address.URI), StallTimeout: bt.Timeout, Streams: tracks.ClientStreams})
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return s
}
