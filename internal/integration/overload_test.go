package integration

import (
	"context"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
)

func TestTurnTimeoutStopsTheDelegatedChild(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var isChildRunning atomic.Bool
		child := newFixture(t, acp.AgentFunc(func(ctx context.Context, _ *acp.Turn) error {
			isChildRunning.Store(true)
			defer isChildRunning.Store(false)
			<-ctx.Done()
			return nil
		}), acp.ServerOptions{})
		client := child.newClient(acp.ClientOptions{})
		f := newFixture(t, acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
			_, err := turn.Delegate(ctx, client, "search", address, acp.Text("hello"))
			return err
		}), acp.ServerOptions{TurnTimeout: 10 * time.Second})
		f.send(f.newDialog(), "hello")
		time.Sleep(time.Second)
		require.True(f, isChildRunning.Load())
		time.Sleep(time.Minute)
		assert.False(f, isChildRunning.Load())
	})
}

func TestCancelledTurnLeavesTheQueue(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		if len(turn.Input.Body) > 100 {
			<-ctx.Done()
		}
		return nil
	})
	runWithFixture(t, agent, acp.ServerOptions{Limits: acp.Limits{IdentityTurnBytes: 100_000}}, func(f *fixture) {
		large := string(make([]byte, 100_000))
		f.send(f.newDialog(), large)
		synctest.Wait()
		d := f.newDialog()
		f.send(d, large)
		synctest.Wait()
		require.NoError(f, d.Delete(f.ctx))
		f.ask(f.newDialog(), "hello")
	})
}

func TestClosedStreamReturnsTheOverdraft(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		large := make([]byte, 200_000)
		if string(turn.Input.Body) != "first" {
			return turn.ReplyWith(acp.Content{ContentType: "image/png", Body: large})
		}
		err := writeStream(turn, string(large))
		<-ctx.Done()
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{Limits: acp.Limits{IdentityTurnBytes: 100_000}}, func(f *fixture) {
		f.send(f.newDialog(), "first")
		synctest.Wait()
		f.ask(f.newDialog(), "second")
	})
}

// A fullStore commits only removals while isFull is set.
type fullStore struct {
	*unreliableStore
	isFull atomic.Bool
}

func (s *fullStore) Commit(ctx context.Context, writes []acp.Write) (errs []error) {
	for w := range slices.Chunk(writes, 1) {
		if s.isFull.Load() && !w[0].Purge {
			errs = append(errs, syscall.ENOSPC)
		} else {
			errs = append(errs, s.Store.Commit(ctx, w)[0])
		}
	}
	return errs
}

func TestClientDeletesOnAFullDiskAfterAReconnection(t *testing.T) {
	store := &fullStore{unreliableStore: newUnreliableStore()}
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		d := f.newDialog()
		f.ask(d, "hello")
		f.setOffline(true)
		store.isFull.Store(true)
		f.setOffline(false)
		time.Sleep(10 * time.Second)
		require.NoError(f, d.Delete(f.ctx))
		_, err := acp.Inspect(f.ctx, store, d.ID())
		assert.ErrorIs(f, err, acp.ErrNotFound)
	})
}

// A gatedLogConn sends no large entry until its gate is closed.
type gatedLogConn struct {
	acp.Conn
	gate         chan struct{}
	blockedCount *atomic.Int32
}

func (c gatedLogConn) Send(ch acp.Channel, messages ...*acp.Message) error {
	if ch == acp.LogChannel && len(messages[0].Body) > 1<<20 {
		c.blockedCount.Add(1)
		<-c.gate
	}
	return c.Conn.Send(ch, messages...)
}

type gatedLogListener struct {
	*fixture
	conn gatedLogConn
}

func (l gatedLogListener) Accept(ctx context.Context) (acp.Conn, error) {
	conn, err := l.fixture.Accept(ctx)
	return gatedLogConn{conn, l.conn.gate, l.conn.blockedCount}, err
}

func TestDeliveryToSlowClientsStaysWithinTheOwnersBudget(t *testing.T) {
	const deviceCount = 8
	options := acp.ServerOptions{Limits: acp.Limits{IdentityOutboundBytes: 5 << 20}}
	runWithFixture(t, echoAgent, options, func(f *fixture) {
		d := f.newDialog()
		f.ask(d, string(make([]byte, 2<<20)))
		d.Close()
		f.server.Close()

		server, err := acp.NewServer(echoAgent, &f.options)
		require.NoError(f, err)
		defer server.Close()
		listener := gatedLogListener{f, gatedLogConn{gate: make(chan struct{}), blockedCount: new(atomic.Int32)}}
		go func() { _ = server.Serve(listener) }()
		var devices errgroup.Group
		for range deviceCount {
			client := f.newClient(acp.ClientOptions{})
			devices.Go(func() error {
				_, err := client.Resume(f.ctx, address, d.ID())
				return err
			})
		}
		time.Sleep(time.Second)
		assert.EqualValues(f, 2, listener.conn.blockedCount.Load())
		assert.Equal(f, "hello", f.ask(f.newDialogOfOtherOwner(), "hello"))
		close(listener.conn.gate)
		require.NoError(f, devices.Wait())
	})
}

func TestPulledEntriesStayWithinTheOwnersBudget(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{Limits: acp.Limits{IdentityOutboundBytes: 5 << 20}}, func(f *fixture) {
		d, listener := f.newDialog(), make(logSourceListener, 1)
		f.ask(d, string(make([]byte, 2<<20)))
		go func() { _ = f.server.Serve(listener) }()
		source, gate := <-listener, make(chan struct{})
		var receivedCount atomic.Int32
		for range 8 {
			go func() {
				for _, err := range source.Entries(f.ctx, d.ID(), acp.Range{From: 1, To: 2}) {
					assert.NoError(f, err)
					receivedCount.Add(1)
					<-gate
				}
			}()
		}
		synctest.Wait()
		assert.EqualValues(f, 2, receivedCount.Load())
		close(gate)
		synctest.Wait()
		assert.EqualValues(f, 16, receivedCount.Load())
	})
}
