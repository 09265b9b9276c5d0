package moq_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// A fixture is a server that offers WebTransport and MoQ on one port.
type fixture struct {
	*acp.Server
	t       testing.TB
	ctx     context.Context
	store   acp.Store
	meter   *moqtest.Meter
	address acp.Address
	alice   *auth.Key
}

func newFixture(t testing.TB, opts acp.ServerOptions) *fixture {
	port, err := webtransport.Listen("127.0.0.1:0", auth.Generate().TLS())
	require.NoError(t, err)
	opts.Store = acp.NewMemoryStore()
	r := &fixture{t: t, ctx: bt.Context(t), store: opts.Store, meter: &moqtest.Meter{Listener: moq.Share(port)}, address: port.Address("/agent"), alice: auth.Generate()}
	r.Server = moqtest.Serve(t, opts, r.address, port, r.meter)
	return r
}

func (r *fixture) client(store acp.Store, opts ...moq.Option) *acp.Client {
	return bt.Client(r.t, moq.New(r.alice.TLS(), opts...), acp.ClientOptions{Store: store})
}

func (r *fixture) initiate(c *acp.Client) *acp.Dialog { return bt.Initiate(r.t, c, r.address) }

func (r *fixture) resume(c *acp.Client, id acp.ADID) *acp.Dialog {
	d, err := c.Resume(r.ctx, r.address.String(), id)
	require.NoError(r.t, err)
	return d
}

func TestBinding(t *testing.T) {
	for name, opts := range map[string][]moq.Option{"QUIC": nil, "WebTransport": {moq.OverWebTransport()}} {
		t.Run(name, func(t *testing.T) {
			acptest.TestBinding(t, func(t *testing.T) (acp.Binding, acp.Listener, acp.Address) {
				ln, err := moq.Listen("127.0.0.1:0", auth.Generate().TLS())
				require.NoError(t, err)
				return moq.New(auth.Generate().TLS(), opts...), ln, ln.Address("/agent")
			})
		})
	}
}

func TestADialogMovesBetweenBindings(t *testing.T) {
	t.Parallel()
	r, replica := newFixture(t, acp.ServerOptions{}), acp.NewMemoryStore()
	var id acp.ADID
	conf := r.alice.TLS()
	for i, b := range []acp.Binding{webtransport.New(conf), moq.New(conf), moq.New(conf, moq.OverWebTransport()), webtransport.New(conf)} {
		client := bt.Client(t, b, acp.ClientOptions{Store: replica})
		if i == 0 {
			id = r.initiate(client).ID()
		}
		d := r.resume(client, id)
		bt.RequireEcho(t, d, fmt.Sprint("over binding ", i))
		moqtest.RequireSameLog(t, d, r.store)
		require.NoError(t, client.Close())
		moqtest.AppendEntries(t, r.Server, id, "while away ", 5)
	}
	assert.EqualValues(t, 10, r.meter.Fetched.Load(), "each MoQ client fetches what it missed, and no more")
	assert.EqualValues(t, 2, r.meter.Follows.Load(), "and needs no track of its own")
}

func TestReplayMeetsABusyLog(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{})
	first := r.client(nil)
	id := r.initiate(first).ID()
	require.NoError(t, first.Close())
	moqtest.AppendEntries(t, r.Server, id, "past ", 1500)
	var writing sync.WaitGroup
	writing.Go(func() { moqtest.AppendEntries(t, r.Server, id, "live ", 1500) })
	d := r.resume(r.client(nil), id)
	writing.Wait()
	moqtest.RequireSameLog(t, d, r.store)
}

func TestReplayStartsAtTheCheckpoint(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{CheckpointEvery: 8, Discard: true})
	d := r.initiate(r.client(nil))
	moqtest.AppendEntries(t, r.Server, d.ID(), "entry ", 10)
	bt.WaitUntil(t, func() bool {
		info, _ := acp.Inspect(r.ctx, r.store, d.ID())
		return info.MinSeq > 1
	})
	moqtest.RequireSameLog(t, d, r.store)
	before := r.meter.Fetched.Load()
	moqtest.RequireSameLog(t, r.resume(r.client(nil), d.ID()), r.store)
	assert.Less(t, r.meter.Fetched.Load()-before, int64(8))
	assert.EqualValues(t, 2, r.meter.Follows.Load(), "the fetch was enough")
}

func TestMoreDialogsThanOneSessionHolds(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{})
	client := r.client(nil)
	dialogs := make([]*acp.Dialog, tracks.MaxLinks+20)
	var all sync.WaitGroup
	for i := range dialogs {
		all.Go(func() {
			dialogs[i] = r.initiate(client)
			bt.RequireEcho(t, dialogs[i], fmt.Sprint(i))
		})
	}
	all.Wait()
	found := 0
	for _, err := range client.Discover(r.ctx, r.address.String()) {
		require.NoError(t, err)
		found++
	}
	assert.GreaterOrEqual(t, found, len(dialogs))

	for _, d := range dialogs {
		require.NoError(t, d.Close())
	}
	bt.WaitUntil(t, func() bool { return r.meter.Following.Load() == 0 }) // a closed dialog keeps no track
}

func TestAnAssetOfManyObjectsGoesBothWays(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{})
	data := make([]byte, 1<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	d := r.initiate(r.client(nil))
	asset, err := d.Attach(r.ctx, bytes.NewReader(data), acp.Asset{ContentType: "image/png"})
	require.NoError(t, err)
	_, err = d.Ask(r.ctx, acp.Text("look").With(asset))
	require.NoError(t, err)

	stream, err := r.resume(r.client(nil, moq.OverWebTransport()), d.ID()).OpenAsset(r.ctx, asset)
	require.NoError(t, err)
	defer stream.Close()
	got, err := io.ReadAll(stream)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, got))
}

func TestAnUnauthorizedPeerReadsNothing(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{})
	d := r.initiate(r.client(nil))
	bt.RequireEcho(t, d, "secret")
	moqtest.CheckUnauthorizedReads(t, r.address, r.address, r.alice, d.ID())
}

func TestAnObjectHoldsExactlyOneMessage(t *testing.T) {
	t.Parallel()
	r, id := newFixture(t, acp.ServerOptions{}), acp.NewADID()
	b := moqtest.NewRawClient(t, r.alice, r.address, r.address, id)
	list := "LIST " + r.address.URI + " ACP/1.0\r\nCSeq: 9 LIST\r\nFrom: " + string(r.alice.Identity()) + "\r\n\r\n"
	require.Equal(t, 200, b.Exchange([]byte(list)).Status)
	for payload, reason := range map[string]string{
		"":                                  "ends inside",
		list[:len(list)-2]:                  "ends inside",
		list + list:                         "holds more",
		list + "\r\n":                       "holds more",
		list + strings.Repeat("x", 100_000): "holds more",
	} {
		answer := b.Exchange([]byte(payload))
		assert.Equal(t, 400, answer.Status)
		assert.Contains(t, answer.Get("Reason"), reason)
	}
	assert.Equal(t, 200, b.Request("INITIATE", id).Status, "the link goes on")
}

// Otherwise a client could have any number of a track's streams read at once.
func TestARepeatedGroupEndsTheLink(t *testing.T) {
	t.Parallel()
	r, id := newFixture(t, acp.ServerOptions{}), acp.NewADID()
	b := moqtest.NewRawClient(t, r.alice, r.address, r.address, id)
	for _, method := range []string{"INITIATE", "RESUME", "RESUME"} {
		require.Equal(t, 200, b.Request(method, id).Status)
	}
	b.Rewind(nil)
	b.AwaitLoss()
}

func TestAnnouncementsAreCapped(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{})
	s := moqtest.Dial(t, auth.Generate(), r.address)
	go func() {
		_ = s.Serve(moqt.Handler{Subscribe: func(p *moqt.Publication) error {
			err := p.Accept(nil, nil)
			<-p.Context().Done()
			return err
		}})
	}()
	ended := make(chan error, 2*tracks.MaxLinks)
	for range cap(ended) {
		link := tracks.NewLink(tracks.Dialog{Authority: "agent", ID: acp.NewADID()})
		go func() { ended <- s.Announce(r.ctx, link.Namespace(), nil) }()
	}
	for range tracks.MaxLinks {
		var refusal *wire.RequestError
		require.ErrorAs(t, <-ended, &refusal)
		require.Equal(t, wire.ExcessiveLoad, refusal.Code)
	}
	bt.RequireEcho(t, r.initiate(r.client(nil)), "others are served")
}

func TestAWrongServerIsRefused(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{})
	_, err := moq.New(r.alice.TLS()).Dial(r.ctx, acp.Address{URI: r.address.URI, Agent: auth.Generate().Identity()})
	assert.ErrorIs(t, err, acp.ErrIdentity)
}

func TestAPortWithoutMoQSaysSo(t *testing.T) {
	t.Parallel()
	port, err := webtransport.Listen("127.0.0.1:0", auth.Generate().TLS())
	require.NoError(t, err)
	defer port.Close()
	_, err = moq.New(auth.Generate().TLS()).Dial(bt.Context(t), port.Address("/"))
	assert.ErrorContains(t, err, "began no MoQ session")
}

func BenchmarkTurn(b *testing.B) {
	for _, width := range []int{1, 64} {
		b.Run(fmt.Sprint(width), func(b *testing.B) {
			r := newFixture(b, acp.ServerOptions{})
			client, input := r.client(nil), acp.Text(strings.Repeat("x", 256))
			var all sync.WaitGroup
			for range width {
				d := r.initiate(client)
				all.Go(func() {
					for range b.N/width + 1 {
						if _, err := d.Ask(r.ctx, input); err != nil {
							b.Error(err)
						}
					}
				})
			}
			all.Wait()
		})
	}
}

func BenchmarkReplay(b *testing.B) {
	const entries = 100_000
	r := newFixture(b, acp.ServerOptions{})
	first := r.client(nil)
	id := r.initiate(first).ID()
	require.NoError(b, first.Close())
	moqtest.AppendEntries(b, r.Server, id, strings.Repeat("x", 250), entries)
	for b.Loop() {
		client := r.client(nil)
		r.resume(client, id)
		require.NoError(b, client.Close())
	}
	b.ReportMetric(float64(b.N*entries)/b.Elapsed().Seconds(), "entries/s")
}
