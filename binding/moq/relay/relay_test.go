package relay

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	"github.com/acp/acp/binding/moq/internal/tracks"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// A fixture is a relay and an agent behind it. The agent opens no port, so its host need not exist.
type fixture struct {
	t                      testing.TB
	ctx                    context.Context
	relayKey, agent, alice *auth.Key
	address                acp.Address
	options                Options
	serverOptions          acp.ServerOptions

	relay  *Relay
	server *acp.Server
	store  acp.Store
	meter  *moqtest.Meter
}

func allowAll(context.Context, acp.Request) error { return nil }

func newUnstartedFixture(t testing.TB) *fixture {
	r := &fixture{t: t, ctx: bt.Context(t), relayKey: auth.Generate(), agent: auth.Generate(), alice: auth.Generate()}
	r.address = acp.Address{URI: "https://agent.invalid/travel", Agent: r.agent.Identity()}
	r.options = Options{Agents: []acp.Address{r.address}, Authorize: allowAll}
	return r
}

func newFixture(t testing.TB, changes ...func(*fixture)) *fixture {
	r := newUnstartedFixture(t)
	for _, change := range changes {
		change(r)
	}
	r.startRelay("127.0.0.1:0")
	r.startServer(acp.NewMemoryStore())
	return r
}

func (r *fixture) startRelay(addr string) {
	relay, err := Listen(addr, r.relayKey.TLS(), &r.options)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { relay.Close() })
	r.relay = relay
}

func (r *fixture) startServer(store acp.Store) {
	ln, err := moq.ListenAtRelay(r.relay.Address(), r.address, r.agent.TLS())
	require.NoError(r.t, err)
	before := r.term()
	r.store, r.serverOptions.Store, r.meter = store, store, &moqtest.Meter{Listener: ln}
	r.server = moqtest.Serve(r.t, r.serverOptions, r.address, r.meter)
	r.waitUntil(func() bool { return r.term() != nil && r.term() != before })
}

func (r *fixture) term() *term { return r.relay.terms.Get(tracks.Authority(r.address.URI)) }

func (r *fixture) waitUntil(condition func() bool) {
	r.t.Helper()
	bt.WaitUntil(r.t, condition)
}

func (r *fixture) client(store acp.Store) *acp.Client {
	return bt.Client(r.t, moq.New(r.alice.TLS(), moq.ThroughRelay(r.relay.Address())), acp.ClientOptions{Store: store, Prover: r.alice.Prover()})
}

func (r *fixture) initiate(c *acp.Client) *acp.Dialog { return bt.Initiate(r.t, c, r.address) }

func (r *fixture) resume(c *acp.Client, id acp.ADID) *acp.Dialog {
	d, err := c.Resume(r.ctx, r.address.String(), id)
	require.NoError(r.t, err)
	return d
}

// leave closes a client, and waits until the relay has let go of the log.
func (r *fixture) leave(c *acp.Client) {
	require.NoError(r.t, c.Close())
	r.waitUntil(func() bool { return r.meter.Following.Load() == 0 })
}

// createUncachedDialog returns a dialog with entries that the relay has never had.
func (r *fixture) createUncachedDialog(prefix string, entries int) acp.ADID {
	c := r.client(nil)
	id := r.initiate(c).ID()
	r.waitUntil(func() bool { return r.meter.Following.Load() == 1 })
	r.leave(c)
	moqtest.AppendEntries(r.t, r.server, id, prefix, entries)
	return id
}

func (r *fixture) dialog(id acp.ADID) tracks.Dialog {
	return tracks.Dialog{Authority: tracks.Authority(r.address.URI), ID: id}
}

func TestAHundredReadersCostOneSubscription(t *testing.T) {
	r := newFixture(t)
	id := r.createUncachedDialog("past ", 50)
	before := r.meter.Follows.Load()
	readers := make([]*acp.Dialog, 100)
	for batch := range slices.Chunk(readers, 10) {
		var all sync.WaitGroup
		for i := range batch {
			all.Go(func() { batch[i] = r.resume(r.client(nil), id) })
		}
		all.Wait()
	}
	bt.RequireEcho(t, readers[0], "to all")
	moqtest.AppendEntries(t, r.server, id, "live ", 10)
	for _, d := range readers {
		moqtest.RequireSameLog(t, d, r.store)
	}
	assert.EqualValues(t, 1, r.meter.Follows.Load()-before, "subscriptions to the log")
	assert.EqualValues(t, 50, r.meter.Fetched.Load(), "the cold cache was filled once")
}

func TestAReplayComesFromTheCache(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	first := r.client(nil)
	d := r.initiate(first)
	moqtest.AppendEntries(t, r.server, d.ID(), "entry ", 300)
	moqtest.RequireSameLog(t, d, r.store)
	before := r.meter.Fetched.Load()

	second := r.client(nil)
	moqtest.RequireSameLog(t, r.resume(second, d.ID()), r.store)
	assert.Equal(t, before, r.meter.Fetched.Load())

	require.NoError(t, first.Close())
	r.leave(second)
	moqtest.RequireSameLog(t, r.resume(r.client(nil), d.ID()), r.store)
	assert.Equal(t, before+1, r.meter.Fetched.Load(), "after a pause, one entry shows that the cache is still right")
}

func TestProgressReachesEveryReader(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	first := r.initiate(r.client(nil))
	readers := []*acp.Dialog{first, r.resume(r.client(nil), first.ID()), r.resume(r.client(nil), first.ID())}
	track, err := r.server.Dialog(first.ID()).StartTrack(r.ctx, "voice", "audio/opus")
	require.NoError(t, err)
	go func() {
		for i, tick := 0, time.Tick(5*time.Millisecond); r.ctx.Err() == nil; i++ {
			_ = track.Send(fmt.Append(nil, i))
			<-tick
		}
	}()
	// The server's datagrams go out through the newest link, so that is the one to take away.
	for ; len(readers) > 0; readers = readers[:len(readers)-1] {
		for _, d := range readers {
			seen := map[string]bool{}
			for frame, err := range d.Frames(r.ctx) {
				require.NoError(t, err)
				require.False(t, seen[string(frame.Data)], "a frame came once for each link")
				if seen[string(frame.Data)] = true; len(seen) == 10 {
					break
				}
			}
		}
		require.NoError(t, readers[len(readers)-1].Close())
	}
}

func TestALogLargerThanTheCache(t *testing.T) {
	t.Parallel()
	const size = 100 << 10
	r := newFixture(t, func(r *fixture) { r.options.CacheSize = size })
	id := r.createUncachedDialog("entry ", fillEntries+100)
	moqtest.AppendEntries(t, r.server, id, strings.Repeat("x", fillSize/2), 3)
	moqtest.RequireSameLog(t, r.resume(r.client(nil), id), r.store)

	c := r.relay.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	assert.LessOrEqual(t, c.size, int64(size))
	assert.Greater(t, c.size, int64(size/2))
}

func TestAReaderThatFallsBehindTakesItsOwnTrack(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	id := r.createUncachedDialog("past ", 1)
	readers := []*acp.Dialog{r.resume(r.client(nil), id), r.resume(r.client(nil), id)}
	track := r.term().share(tracks.Name{Link: tracks.Link{Dialog: r.dialog(id)}, Kind: tracks.Log}, r.relay.cache)
	track.mu.Lock()
	for slow := range track.readers {
		slow.peer.queued.Add(maxQueued + 1)
		break
	}
	track.mu.Unlock()
	track.leave()

	moqtest.AppendEntries(t, r.server, id, "live ", 20)
	for _, d := range readers {
		moqtest.RequireSameLog(t, d, r.store)
	}
	assert.EqualValues(t, 2, r.meter.Following.Load(), "the shared track, and the slow reader's")
}

func TestAnEntryTooLargeToShareStillArrives(t *testing.T) {
	t.Parallel()
	r := newFixture(t, func(r *fixture) { r.serverOptions.Limits.Body = 2 * maxEntry })
	binding := moq.New(r.alice.TLS(), moq.ThroughRelay(r.relay.Address()))
	d := r.initiate(bt.Client(t, binding, acp.ClientOptions{Prover: r.alice.Prover(), MaxBody: 2 * maxEntry}))
	moqtest.AppendEntries(t, r.server, d.ID(), strings.Repeat("x", maxEntry), 1)
	moqtest.RequireSameLog(t, d, r.store)
	assert.Nil(t, r.relay.cache.last(r.dialog(d.ID())))
}

func TestTheRelayIsRestarted(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	d := r.initiate(r.client(nil))
	bt.RequireEcho(t, d, "before")
	require.NoError(t, r.relay.Close())
	moqtest.AppendEntries(t, r.server, d.ID(), "meanwhile ", 20)
	sent, err := d.Send(r.ctx, acp.Text("during"))
	require.NoError(t, err)

	r.startRelay(r.relay.Addr().String())
	answer, err := sent.Answer(r.ctx)
	require.NoError(t, err)
	assert.Equal(t, "during", string(answer.Body))
	assert.EqualValues(t, 24, answer.Seq)
	moqtest.RequireSameLog(t, d, r.store)
}

func TestTheNewestServerServes(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	d := r.initiate(r.client(nil))
	bt.RequireEcho(t, d, "first")
	r.startServer(r.store)
	bt.RequireEcho(t, d, "second")
	r.waitUntil(func() bool { return r.meter.Following.Load() == 1 })
	require.NoError(t, r.server.Close())
	bt.RequireEcho(t, d, "the first again")
	moqtest.RequireSameLog(t, d, r.store)
}

// fork leaves entries in the cache, and in the store of a client that is closed, which the
// server then loses in a restore. Its log continues otherwise, to the given length.
func (r *fixture) fork(length int) (id acp.ADID, replica acp.Store) {
	replica = acp.NewMemoryStore()
	c := r.client(replica)
	d := r.initiate(c)
	moqtest.AppendEntries(r.t, r.server, d.ID(), "kept ", 3)
	backup := moqtest.Backup(r.t, r.store, d.ID())
	moqtest.AppendEntries(r.t, r.server, d.ID(), "lost ", 5)
	moqtest.RequireSameLog(r.t, d, r.store)
	r.leave(c)
	require.NoError(r.t, r.server.Close())
	r.startServer(backup)
	moqtest.AppendEntries(r.t, r.server, d.ID(), "new ", length-3)
	require.Contains(r.t, string(r.relay.cache.last(r.dialog(d.ID())).payload), "lost 4")
	return d.ID(), replica
}

func TestACacheIsCheckedAfterARestore(t *testing.T) {
	t.Parallel()
	for _, length := range []int{5, 8, 12} {
		r := newFixture(t)
		id, _ := r.fork(length)
		moqtest.RequireSameLog(t, r.resume(r.client(nil), id), r.store)
		assert.EqualValues(t, 1, r.meter.Follows.Load(), "a new reader never sees the stale entries")
	}
}

func TestAClientThatHasLostEntriesLeavesTheSharedLog(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	id, replica := r.fork(6)
	d := r.resume(r.client(replica), id)
	bt.RequireEcho(t, d, "after the restore")
	moqtest.RequireSameLog(t, d, r.store)

	late := r.resume(r.client(nil), id)
	bt.RequireEcho(t, d, "live")
	moqtest.RequireSameLog(t, late, r.store)
	assert.Zero(t, r.meter.Fetched.Load(), "the server no longer gives relays this log")
	assert.EqualValues(t, 2, r.meter.Following.Load(), "each reader has its own track")
	assert.Nil(t, r.relay.cache.last(r.dialog(id)))
}

// Another relay need not check its cache, so clients must cope by themselves.
func TestAClientSeesThroughAStaleCache(t *testing.T) {
	t.Parallel()
	for _, length := range []int{5, 8, 12} {
		r := newFixture(t)
		id, _ := r.fork(length)
		stale := r.relay.cache.run(r.dialog(id), 1, 8)
		require.Len(t, stale, 8)
		r.resume(r.client(nil), id) // holds the subscription, so that there is no further check
		r.relay.cache.purge(r.dialog(id))
		for _, e := range stale {
			r.relay.cache.put(r.dialog(id), e, time.Hour)
		}
		d := r.resume(r.client(nil), id)
		bt.RequireEcho(t, d, "after the restore")
		moqtest.RequireSameLog(t, d, r.store)
		assert.Greater(t, r.meter.Follows.Load(), int64(1), "it took its own track")
	}
}

func TestAnUnauthorizedPeerReadsNothing(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	d := r.initiate(r.client(nil))
	bt.RequireEcho(t, d, "secret")
	moqtest.CheckUnauthorizedReads(t, r.relay.Address(), r.address, r.alice, d.ID())
}

func TestOnlyTheAgentServesItsNamespace(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	for key, authority := range map[*auth.Key]string{r.alice: "agent.invalid", r.agent: "other.invalid"} {
		s := moqtest.Dial(t, key, r.relay.Address())
		for _, err := range []error{
			s.Announce(r.ctx, tracks.ServerPrefix(authority), nil),
			s.Announce(r.ctx, r.name(acp.NewADID()).Namespace, nil),
			s.Watch(r.ctx, tracks.ClientPrefix(authority), nil, nil),
			s.Watch(r.ctx, nil, nil, nil),
		} {
			var refusal *wire.RequestError
			require.ErrorAs(t, err, &refusal)
			assert.Equal(t, wire.Unauthorized, refusal.Code)
		}
	}
}

func (r *fixture) name(id acp.ADID) wire.Track {
	return tracks.Name{Link: tracks.Link{Dialog: r.dialog(id)}, Kind: tracks.Log}.Track()
}

func TestAReaderIsCutOffWhenItsCredentialExpires(t *testing.T) {
	t.Parallel()
	var brief atomic.Bool
	r := newFixture(t, func(r *fixture) {
		verify := jwt.ProofVerifier(nil, r.address.URI)
		r.serverOptions.VerifyProof = func(ctx context.Context, c acp.Challenge, p acp.Proof) (time.Time, error) {
			expires, err := verify(ctx, c, p)
			if brief.Load() {
				expires = time.Now().Add(2 * time.Second)
			}
			return expires, err
		}
	})
	d := r.initiate(r.client(nil)) // keeps the shared track open
	bt.RequireEcho(t, d, "secret")
	brief.Store(true)
	b := moqtest.NewRawClient(t, r.alice, r.relay.Address(), r.address, d.ID())
	require.Equal(t, 206, b.Request("RESUME", d.ID()).Status)
	renewing := r.resume(r.client(nil), d.ID())
	brief.Store(false)

	var done *wire.PublishDone
	require.ErrorAs(t, b.Subscribe(r.ctx, b.Track(tracks.Log), wire.Params{}, moqt.Sink{}), &done)
	assert.Equal(t, wire.DoneUnauthorized, done.Code)
	assert.Equal(t, wire.DoesNotExist, b.Read(b.Track(tracks.Log), true))
	bt.RequireEcho(t, renewing, "a client authenticates again")
}

func TestAClientThatIsNotAdmittedIsTold(t *testing.T) {
	t.Parallel()
	r := newFixture(t, func(r *fixture) { r.options.Authorize = auth.Allow() })
	_, err := r.client(nil).Initiate(r.ctx, r.address.String(), nil)
	assert.ErrorIs(t, err, acp.ErrIdentity)
	assert.ErrorContains(t, err, "the relay does not admit "+string(r.alice.Identity()))
}

func TestAClientIsToldThatTheAgentIsAway(t *testing.T) {
	t.Parallel()
	r := newUnstartedFixture(t)
	r.startRelay("127.0.0.1:0")
	_, err := moq.New(r.alice.TLS(), moq.ThroughRelay(r.relay.Address())).Dial(r.ctx, r.address)
	assert.ErrorContains(t, err, "the relay has no agent for agent.invalid")
	assert.NotErrorIs(t, err, acp.ErrIdentity, "the client keeps trying")
}

func TestTheNextOwnerOfAnADIDGetsNothingFromTheCache(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	d := r.initiate(r.client(nil))
	moqtest.AppendEntries(t, r.server, d.ID(), "secret ", 4)
	moqtest.RequireSameLog(t, d, r.store)
	require.NoError(t, d.Delete(r.ctx))

	b := moqtest.NewRawClient(t, auth.Generate(), r.relay.Address(), r.address, d.ID())
	require.Equal(t, 200, b.Request("INITIATE", d.ID()).Status)
	moqtest.AppendEntries(t, r.server, d.ID(), "its own ", 6)
	var got []byte
	require.NoError(t, b.Fetch(r.ctx, b.Track(tracks.Log), wire.Range{Type: wire.Standalone, End: wire.Location{Group: 6}}, func(objects *moqt.Reader) error {
		for _, err := objects.Next(); err == nil; _, err = objects.Next() {
			payload, _ := io.ReadAll(objects)
			got = append(got, payload...)
		}
		return nil
	}))
	assert.Equal(t, 6, strings.Count(string(got), "its own"))
	assert.NotContains(t, string(got), "secret")
}

func TestOptionsAreChecked(t *testing.T) {
	a, b := auth.Generate().Identity(), auth.Generate().Identity()
	for expected, opts := range map[string]*Options{
		"needs Options.Agents":    nil,
		"needs Options.Authorize": {Agents: []acp.Address{{Agent: a}}},
		"must be >= 0, got -1":    {Agents: []acp.Address{{Agent: a}}, Authorize: allowAll, CacheSize: -1},
		"not an https URI":        {Agents: []acp.Address{{}}, Authorize: allowAll},
		"the agent's identity":    {Agents: []acp.Address{{URI: "https://h/"}}, Authorize: allowAll},
		"each other's clients":    {Agents: []acp.Address{{URI: "https://h/", Agent: a}, {Agent: b}}, Authorize: allowAll},
		"a host or port":          {Agents: []acp.Address{{URI: "https://h/a", Agent: a}, {URI: "https://H:443/b", Agent: b}}, Authorize: allowAll},
	} {
		_, err := Listen("127.0.0.1:0", auth.Generate().TLS(), opts)
		assert.ErrorContains(t, err, expected)
	}
}

func BenchmarkReplayFromTheCache(b *testing.B) {
	const entries = 100_000
	r := newFixture(b)
	id := r.createUncachedDialog(strings.Repeat("x", 250), entries)
	r.resume(r.client(nil), id)
	for b.Loop() {
		client := r.client(nil)
		r.resume(client, id)
		require.NoError(b, client.Close())
	}
	b.ReportMetric(float64(b.N*entries)/b.Elapsed().Seconds(), "entries/s")
}
