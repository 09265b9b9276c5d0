package integration

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	bt "github.com/acp/acp/internal/bindingtest"
)

func TestKeyedRetryAfterATimeoutEntersTheLog(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, store := f.newStallingDialog()
		content := acp.Text("once")
		content.Key = "order-1"
		store.isStalled.Store(true)
		_ = f.expectTimeout(func(ctx context.Context) error { _, err := d.Send(ctx, content); return err })
		store.isStalled.Store(false)

		_, err := d.Ask(f.ctx, content)
		assert.NoError(f, err)
		assert.Equal(f, []string{"once"}, f.getInputTexts(d.ID()))
	})
}

// A nthFailingStore fails one commit, after successCount more have succeeded.
type nthFailingStore struct {
	acp.Store
	successCount atomic.Int32
}

func (s *nthFailingStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if s.successCount.Add(-1) == -1 {
		return slices.Repeat([]error{errDiskFull}, len(writes))
	}
	return s.Store.Commit(ctx, writes)
}

func TestEventThatTimesOutStaysWithdrawnIfTheNextCommitFails(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		inner := &nthFailingStore{Store: acp.NewMemoryStore()}
		inner.successCount.Store(-1)
		store := &stallingStore{Store: inner}
		d := f.initiate(f.newClient(acp.ClientOptions{Store: store}))
		synctest.Wait()
		inner.successCount.Store(1)
		store.isStalled.Store(true)
		err := f.expectTimeout(func(ctx context.Context) error { _, err := d.Send(ctx, acp.Text("timed out")); return err })
		require.NotErrorIs(f, err, acp.ErrQueued)
		store.isStalled.Store(false)

		f.ask(d, "next")
		assert.Equal(f, []string{"next"}, f.getInputTexts(d.ID()))
	})
}

func TestRequestThatTimesOutDuringAStallMatchesErrQueued(t *testing.T) {
	for name, call := range map[string]func(context.Context, *acp.Dialog) error{
		"Cancel":    func(ctx context.Context, d *acp.Dialog) error { _, err := d.Cancel(ctx, 1); return err },
		"Terminate": func(ctx context.Context, d *acp.Dialog) error { return d.Terminate(ctx, "done") },
		"Delete":    func(ctx context.Context, d *acp.Dialog) error { return d.Delete(ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			causes := make(chan error, 1)
			runWithFixture(t, newHalfReplyAgent(causes), acp.ServerOptions{}, func(f *fixture) {
				d, store := f.newStallingDialog()
				f.send(d, "go")
				time.Sleep(time.Second)
				store.isStalled.Store(true)
				assert.ErrorIs(f, f.expectTimeout(func(ctx context.Context) error { return call(ctx, d) }), acp.ErrQueued)
				store.isStalled.Store(false)
				time.Sleep(2 * stallDuration)
				assert.Len(f, causes, 1, "the turn has ended")
			})
		})
	}
}

// openInLaggingProcess returns a dialog in two clients on one store. The second gets each entry a second late.
func (f *fixture) openInLaggingProcess() (first, lagging *acp.Dialog) {
	options := acp.ClientOptions{Store: acp.NewMemoryStore()}
	first = f.initiate(f.newClient(options))
	lagging, err := bt.Client(f, slowLogBinding{dialer{f, principal}, time.Second}, options).Resume(f.ctx, address, first.ID())
	require.NoError(f, err)
	return first, lagging
}

func TestEventsAfterAnEntryThatAnotherProcessHasJustStored(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		first, lagging := f.openInLaggingProcess()
		reply, err := first.Ask(f.ctx, acp.Text("hello"))
		require.NoError(f, err)
		page, _ := f.readPage(lagging.EventsAfter(f.ctx, reply.Position()), 10)
		assert.Empty(f, page)
		time.Sleep(acp.T1)
	})
}

func TestCancelOfAnInputThatAnotherProcessHasJustStored(t *testing.T) {
	runWithFixture(t, newHalfReplyAgent(make(chan error, 1)), acp.ServerOptions{}, func(f *fixture) {
		first, lagging := f.openInLaggingProcess()
		input, err := first.Append(f.ctx, acp.Text("go"))
		require.NoError(f, err)
		closing, err := lagging.Cancel(f.ctx, input.Seq)
		assert.NoError(f, err)
		assert.Equal(f, acp.Abort, closing.Type)
		time.Sleep(acp.T1)
	})
}

func TestReaderThatOpensTheDialogForEachPagePassesARollback(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		first, _ := f.forkDialog(client)
		var after uint64
		for round := 0; round < 20 && after < 5; round++ {
			d, err := client.Open(f.ctx, first.ID())
			require.NoError(f, err)
			_, after = f.readPage(d.Events(f.ctx, after), 1)
			d.Close()
		}
		assert.EqualValues(f, 5, after)
	})
}

// A lateReturnStore applies a write with items at once, but returns only when release is closed.
type lateReturnStore struct {
	acp.Store
	release chan struct{}
}

func (s lateReturnStore) Commit(ctx context.Context, writes []acp.Write) []error {
	errs := s.Store.Commit(ctx, writes)
	if slices.ContainsFunc(writes, func(w acp.Write) bool { return len(w.Items) > 0 }) {
		<-s.release
	}
	return errs
}

func TestAbandonedSendKeepsAKeyedEventThatAnotherProcessHasSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := lateReturnStore{acp.NewMemoryStore(), make(chan struct{})}
		var isOffline atomic.Bool
		isOffline.Store(true)
		newClient := func(store acp.Store) *acp.Client {
			client, err := acp.NewClient(gatedBinding{isClosed: &isOffline}, &acp.ClientOptions{Store: store})
			require.NoError(t, err)
			t.Cleanup(func() { client.Close() })
			return client
		}
		first, err := newClient(store).Compose(t.Context(), address, nil)
		require.NoError(t, err)
		second, err := newClient(store.Store).Open(t.Context(), first.ID())
		require.NoError(t, err)
		content := acp.Text("pay")
		content.Key = "order-1"

		ctx, cancel := context.WithCancel(t.Context())
		go func() { synctest.Wait(); cancel() }()
		_, err = first.Send(ctx, content)
		require.ErrorIs(t, err, context.Canceled)
		require.NotErrorIs(t, err, acp.ErrQueued)
		_, err = second.Send(t.Context(), content)
		require.NoError(t, err)
		close(store.release)
		synctest.Wait()

		pending, err := first.Pending(t.Context())
		require.NoError(t, err)
		assert.Len(t, pending, 1)
	})
}

func TestAbandonedRepetitionKeepsTheEventOfTheFirstSend(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		f.setOffline(true)
		store := newUnreliableStore()
		d, err := f.newClient(acp.ClientOptions{Store: store}).Compose(f.ctx, address, nil)
		require.NoError(f, err)
		content := acp.Text("pay")
		content.Key = "order-1"
		first, err := d.Send(f.ctx, content)
		require.NoError(f, err)

		store.commitDelay.Store(int64(stallDuration))
		store.commitFailures.Store(1)
		_ = f.expectTimeout(func(ctx context.Context) error { _, err := d.Send(ctx, content); return err })
		store.commitDelay.Store(0)
		time.Sleep(stallDuration)
		f.setOffline(false)
		_, err = first.Answer(f.ctx)
		assert.NoError(f, err)
	})
}
