package integration

// Needs dependency_fixture_test.go and server_store_failure_test.go (on main).

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"iter"
	"log/slog"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// A lostAcknowledgementStore applies commits, reports them as failed, and then fails a number of loads.
type lostAcknowledgementStore struct {
	*unreliableStore
	lostAcknowledgements failureCount
	outageLength         int64
}

func (s *lostAcknowledgementStore) Commit(ctx context.Context, writes []acp.Write) []error {
	errs := s.unreliableStore.Commit(ctx, writes)
	if s.lostAcknowledgements.consume() {
		s.loadFailures.Store(s.outageLength)
		return slices.Repeat([]error{errTransient}, len(writes))
	}
	return errs
}

func TestAttachKeepsItsBlobAfterACommitWithAnUnknownOutcome(t *testing.T) {
	store := &lostAcknowledgementStore{unreliableStore: newUnreliableStore(), outageLength: 1000}
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		id := f.newDialog().ID()
		store.lostAcknowledgements.Store(1)
		go func(d *acp.ServerDialog) { _, _ = d.Attach(f.ctx, newRandomReader(1, 1000), acp.Asset{}) }(f.server.Dialog(id))
		synctest.Wait()
		f.server.Close()
		time.Sleep(time.Second)
		store.loadFailures.Store(0)
		f.startServer()

		asset, err := f.server.Dialog(id).Attach(f.ctx, newRandomReader(1, 1000), acp.Asset{})
		require.NoError(f, err)
		assert.NoError(f, readAsset(f.ctx, f.server.Dialog(id), asset))
	})
}

func TestDialogQuotaCountsACommitWithAnUnknownOutcome(t *testing.T) {
	store := &lostAcknowledgementStore{unreliableStore: newUnreliableStore()}
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store, Limits: acp.Limits{IdentityDialogs: 1}}, func(f *fixture) {
		c := f.newRawClient(principal)
		store.lostAcknowledgements.Store(1)
		c.expectStatus(503, c.sendRequest("INITIATE", acp.Message{To: agentIdentity}))
		c.id = acp.NewADID()
		c.expectStatus(429, c.sendRequest("INITIATE", acp.Message{To: agentIdentity}))
	})
}

// A blobHookStore calls a function before each WriteBlob.
type blobHookStore struct {
	*unreliableStore
	beforeWrite func() error
}

func (s *blobHookStore) WriteBlob(ctx context.Context, id acp.ADID, name string, offset int64, src io.Reader) (int64, error) {
	if err := s.beforeWrite(); err != nil {
		return 0, err
	}
	return s.BlobStore.WriteBlob(ctx, id, name, offset, src)
}

func (f *fixture) sendAsset(d *acp.Dialog) *acp.Outgoing {
	asset, err := d.Attach(f.ctx, newRandomReader(1, 1000), acp.Asset{})
	require.NoError(f, err)
	out, err := d.Send(f.ctx, acp.Text("hello").With(asset))
	require.NoError(f, err)
	return out
}

func TestShutdownMeetsItsDeadlineWhileAnUploadStalls(t *testing.T) {
	store := &blobHookStore{newUnreliableStore(), func() error { time.Sleep(time.Minute); return nil }}
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		f.sendAsset(f.newDialog())
		synctest.Wait()
		ctx, cancel := context.WithTimeout(f.ctx, 100*time.Millisecond)
		defer cancel()
		start := time.Now()
		_ = f.server.Shutdown(ctx)
		assert.Less(f, time.Since(start), 3*time.Second)
	})
}

func TestTTLRunsIfTheConnectionEndsDuringInitiate(t *testing.T) {
	store := newUnreliableStore()
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store, Limits: acp.Limits{TTL: 80 * time.Second}}, func(f *fixture) {
		c := f.newRawClient(principal)
		store.commitDelay.Store(int64(10 * time.Millisecond))
		_, err := io.WriteString(c.conn.streams[acp.ControlChannel], c.formatRequest("INITIATE", 1, "To: "+string(agentIdentity)))
		require.NoError(f, err)
		synctest.Wait()
		c.conn.Close()
		time.Sleep(79 * time.Second)
		_, err = acp.Inspect(f.ctx, store, c.id)
		require.NoError(f, err)
		time.Sleep(3 * time.Second)
		_, err = acp.Inspect(f.ctx, store, c.id)
		assert.ErrorIs(f, err, acp.ErrNotFound)
	})
}

func TestSuspendFollowsTheResponseThatAttaches(t *testing.T) {
	store := newUnreliableStore()
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		clientConn, serverConn := newPipeConns(principal)
		serverConn.endpoints.Expires = time.Now().Add(time.Second)
		f.acceptedConns <- serverConn
		store.commitDelay.Store(int64(2 * time.Second))
		c := &rawClient{fixture: f, conn: clientConn, identity: principal, id: acp.NewADID(), responses: acp.NewReader(clientConn.streams[acp.ControlChannel])}
		first := c.sendRequest("INITIATE", acp.Message{To: agentIdentity})
		require.Equal(f, 200, first.Status, "got %s first", first.Method)
		second, err := c.responses.ReadMessage()
		require.NoError(f, err)
		assert.Equal(f, "SUSPEND", second.Method)
	})
}

type cancellableListStore struct{ *unreliableStore }

func (s cancellableListStore) List(ctx context.Context, filter acp.Filter) iter.Seq2[acp.Head, error] {
	if filter.Owner == "" {
		return s.Store.List(ctx, filter)
	}
	return func(yield func(acp.Head, error) bool) {
		select {
		case <-ctx.Done():
			yield(acp.Head{}, ctx.Err())
		case <-time.After(time.Second):
		}
	}
}

func TestAbandonedListIsNoServerError(t *testing.T) {
	var output bytes.Buffer
	options := acp.ServerOptions{Store: cancellableListStore{newUnreliableStore()}, Logger: slog.New(slog.NewTextHandler(&output, nil))}
	runWithFixture(t, echoAgent, options, func(f *fixture) {
		c := f.newRawClient(principal)
		_, err := io.WriteString(c.conn.streams[acp.ControlChannel], c.formatRequest("LIST", 1))
		require.NoError(f, err)
		synctest.Wait()
		c.conn.Close()
		time.Sleep(2 * time.Second)
		assert.Empty(f, output.String())
	})
}

func TestSlowTokenVerifierRevokesNoDialog(t *testing.T) {
	var resumeCount atomic.Int32
	options := acp.ServerOptions{VerifyToken: func(context.Context, string) (acp.Grant, error) {
		time.Sleep(50 * time.Millisecond)
		return acp.Grant{Workload: principal}, nil
	}}
	runWithFixture(t, echoAgent, options, func(f *fixture) {
		c := f.newRawClient(principal)
		for i := range 300 {
			c.id = acp.NewADID()
			c.expectStatus(200, c.sendRequest("INITIATE", acp.Message{To: agentIdentity}, "Authorization", fmt.Sprint("Bearer user", i)))
		}
		go func() {
			for _, err := c.responses.ReadMessage(); err == nil; _, err = c.responses.ReadMessage() {
				resumeCount.Add(1)
			}
		}()
		time.Sleep(time.Minute)
		assert.Zero(f, resumeCount.Load(), "SUSPEND requests")
	})
}
