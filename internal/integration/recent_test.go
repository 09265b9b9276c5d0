package integration

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"iter"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func (f *fixture) appendOutputs(id acp.ADID, count int) {
	for i := range count {
		_, err := f.server.Dialog(id).Append(f.ctx, acp.Text(fmt.Sprint("output ", i)))
		require.NoError(f, err)
	}
}

func (f *fixture) resumeRecent(id acp.ADID, count int) *acp.Dialog {
	f.Helper()
	d, err := f.newClient(acp.ClientOptions{}).ResumeRecent(f.ctx, address, id, count)
	require.NoError(f, err)
	return d
}

func (f *fixture) collectEntries(entries iter.Seq2[acp.Entry, error]) (all []acp.Entry) {
	f.Helper()
	for e, err := range entries {
		require.NoError(f, err)
		all = append(all, e)
	}
	return all
}

// readWholeLog pages back from the start of a replica.
func (f *fixture) readWholeLog(d *acp.Dialog, pageLength int) []acp.Entry {
	f.Helper()
	for all := f.collectEntries(d.History(f.ctx, acp.Range{})); ; {
		page, err := d.ReadBefore(f.ctx, all[0], pageLength)
		if require.NoError(f, err); len(page) == 0 {
			return all
		}
		require.Len(f, page, min(pageLength, int(all[0].Seq-1)))
		all = append(page, all...)
	}
}

// cloneDialog returns a store with a copy of one dialog, as a backup has it.
func (f *fixture) cloneDialog(id acp.ADID) acp.Store {
	synctest.Wait()
	head, err := f.options.Store.Load(f.ctx, id)
	require.NoError(f, err)
	w, backup := acp.Write{Head: head}, acp.NewMemoryStore()
	for record, err := range f.options.Store.Records(f.ctx, id, acp.Range{From: 1, To: 1 << 40}) {
		require.NoError(f, err)
		w.Records = append(w.Records, record)
	}
	for item, err := range f.options.Store.Items(f.ctx, id, "") {
		require.NoError(f, err)
		w.Items = append(w.Items, item)
	}
	require.NoError(f, backup.Commit(f.ctx, []acp.Write{w})[0])
	return backup
}

// newGatedAgent streams its input, and ends the reply when it receives from release.
func newGatedAgent(release <-chan struct{}) acp.Agent {
	return acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		if err := t.ReplyWith(acp.Text(string(t.Input.Body))); err != nil {
			return err
		}
		select {
		case <-release:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
}

func TestResumeRecentIsLiveAndPagesBack(t *testing.T) {
	for _, count := range []int{1, 7, 8, 9, 49, 50, 51} {
		runWithFixture(t, echoAgent, acp.ServerOptions{CheckpointEvery: 7}, func(f *fixture) {
			id := f.newDialog().ID()
			f.appendOutputs(id, 44) // and 6 checkpoints
			d := f.resumeRecent(id, count)
			info, first := f.getDialogInfo(d), uint64(max(51-count, 1))
			require.Equal(f, []any{first, uint64(50), count < 50}, []any{info.MinSeq, info.Tail.Seq, info.Partial})
			for event, err := range d.Events(f.ctx, 0) {
				require.NoError(f, err)
				if count < 50 {
					assert.Equal(f, acp.Gap{Next: first}, event)
					require.ErrorContains(f, acp.WriteTranscript(f.ctx, io.Discard, f.newPartialStore(id, count), id), "is partial")
				}
				break
			}
			for range 5 { // past the next checkpoint
				assert.Equal(f, "live", f.ask(d, "live"))
			}
			require.NoError(f, d.Terminate(f.ctx, "done"))
			expected := f.collectEntries(f.server.Dialog(id).History(f.ctx, acp.Range{}))
			assert.Equal(f, expected, f.readWholeLog(d, 10))
			page, err := d.ReadBefore(f.ctx, expected[len(expected)-1], 1000)
			require.NoError(f, err)
			assert.Equal(f, expected[:len(expected)-1], page, "a page comes from both the replica and the server")
		})
	}
}

// newPartialStore returns a new store with a partial replica.
func (f *fixture) newPartialStore(id acp.ADID, count int) acp.Store {
	store := acp.NewMemoryStore()
	_, err := f.newClient(acp.ClientOptions{Store: store}).ResumeRecent(f.ctx, address, id, count)
	require.NoError(f, err)
	return store
}

func TestReadBeforeFetchesLargeEntries(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		id := f.newDialog().ID()
		for _, size := range []int{10, 40_000, 40_000, 70_000, 10, 2 << 20, 10} {
			_, err := f.server.Dialog(id).Append(f.ctx, acp.Content{Body: bytes.Repeat([]byte("x"), size)})
			require.NoError(f, err)
		}
		expected, actual := f.collectEntries(f.server.Dialog(id).History(f.ctx, acp.Range{})), f.readWholeLog(f.resumeRecent(id, 1), 100)
		assert.True(f, slices.EqualFunc(expected, actual, func(a, b acp.Entry) bool { return a.Hash == b.Sum() }))
	})
}

// A recordCountingStore counts the records that are read.
type recordCountingStore struct {
	acp.Store
	acp.BlobStore
	recordCount atomic.Int64
}

func (s *recordCountingStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return func(yield func(acp.Record, error) bool) {
		for record, err := range s.Store.Records(ctx, id, r) {
			if s.recordCount.Add(1); !yield(record, err) {
				return
			}
		}
	}
}

func TestResumeRecentFollowsATurnThatBeganLongBefore(t *testing.T) {
	store := &recordCountingStore{Store: acp.NewMemoryStore()}
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		f := newFixture(t, newGatedAgent(release), acp.ServerOptions{Store: store})
		first, keyed := f.newDialog(), acp.Content{ContentType: "text/plain", Body: []byte("keyed"), Key: "k"}
		out, err := first.Send(f.ctx, keyed)
		require.NoError(f, err)
		_, err = f.send(first, "second").Wait(f.ctx)
		require.NoError(f, err)
		f.appendOutputs(first.ID(), 500)
		synctest.Wait()
		store.recordCount.Store(0)
		d := f.resumeRecent(first.ID(), 5)
		assert.Less(f, store.recordCount.Load(), int64(20))
		assert.Equal(f, []uint64{1, 2}, f.getDialogInfo(d).Open)

		for event, err := range d.Events(f.ctx, 502) {
			require.NoError(f, err)
			if progress, ok := event.(acp.Progress); ok {
				assert.Equal(f, "keyed", string(progress.Data))
				break
			}
		}
		abort, err := d.Cancel(f.ctx, 2)
		require.NoError(f, err)
		require.ErrorIs(f, abort.Err(), acp.ErrCancelled)

		time.AfterFunc(time.Second, func() { close(release) })
		answer, err := d.Ask(f.ctx, keyed)
		require.NoError(f, err)
		assert.Equal(f, f.waitForAnswer(out).Hash, answer.Hash, "the key names the open turn")

		f.appendOutputs(d.ID(), 1200)
		late := f.resumeRecent(d.ID(), 5)
		again, err := late.Ask(f.ctx, keyed)
		require.NoError(f, err)
		assert.Equal(f, answer.Position(), again.Position(), "the key names a turn that closed before the replica")
		keyed.Body = []byte("other")
		_, err = f.resumeRecent(d.ID(), 5).Append(f.ctx, keyed)
		require.ErrorIs(f, err, acp.ErrInvalid)
		assert.Empty(f, f.getDialogInfo(late).Open)
	})
}

func TestRollbackReopensATurnBeforeThePartialReplica(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		f := newFixture(t, newGatedAgent(release), acp.ServerOptions{})
		first := f.newDialog()
		out := f.send(first, "long")
		_, err := out.Wait(f.ctx)
		require.NoError(f, err)
		f.appendOutputs(first.ID(), 10)
		backup := f.cloneDialog(first.ID())
		release <- struct{}{}
		lost := f.waitForAnswer(out)
		d := f.resumeRecent(first.ID(), 3)
		require.Empty(f, f.getDialogInfo(d).Open)

		f.restoreServer(backup, d.ID(), "restored")
		assert.Equal(f, []uint64{1}, f.getDialogInfo(d).Open)
		_, err = d.ReadBefore(f.ctx, acp.Entry{Seq: lost.Seq + 1, Prev: lost.Hash}, 1)
		require.ErrorIs(f, err, acp.ErrRolledBack)
		release <- struct{}{}
		time.Sleep(time.Second)
		assert.Empty(f, f.getDialogInfo(d).Open)
		assert.Equal(f, f.collectEntries(f.server.Dialog(d.ID()).History(f.ctx, acp.Range{})), f.readWholeLog(d, 4))
	})
}

func TestRollbackBelowThePartialReplica(t *testing.T) {
	for _, hasOwnEntry := range []bool{false, true} {
		runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
			id := f.newDialog().ID()
			f.appendOutputs(id, 20)
			backup := f.cloneDialog(id)
			f.appendOutputs(id, 20)
			d := f.resumeRecent(id, 3)
			if hasOwnEntry {
				f.ask(d, "sent again")
			}
			f.restoreServer(backup, id, "restored")
			expected, info := f.collectEntries(f.server.Dialog(id).History(f.ctx, acp.Range{})), f.getDialogInfo(d)
			assert.Equal(f, expected, f.readWholeLog(d, 7))
			assert.Equal(f, !hasOwnEntry, info.Partial, "only the whole log shows whether an event that was sent is in it")
			assert.Equal(f, map[bool]string{false: "restored", true: "sent again"}[hasOwnEntry], info.Preview)
		})
	}
}

func TestPartialReplicaLetsTheServerDiscardNothing(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{Discard: true, CheckpointEvery: 5}, func(f *fixture) {
		first := f.newDialog()
		first.Close()
		synctest.Wait()
		f.appendOutputs(first.ID(), 20)
		d := f.resumeRecent(first.ID(), 2)
		f.appendOutputs(d.ID(), 20)
		time.Sleep(time.Second)
		assert.EqualValues(f, 1, f.readWholeLog(d, 100)[0].Seq)

		f.resumeOnNewDevice(d.ID())
		time.Sleep(time.Second)
		page, err := d.ReadBefore(f.ctx, f.collectEntries(d.History(f.ctx, acp.Range{}))[0], 10)
		require.NoError(f, err)
		assert.Empty(f, page, "the server has discarded them for the device that has all")
	})
}

func TestQuestionOfAnInputBeforeThePartialReplica(t *testing.T) {
	asking := acp.AgentFunc(func(_ context.Context, t *acp.Turn) error { return t.AskPrincipal(acp.Text("sure?")) })
	runWithFixture(t, asking, acp.ServerOptions{}, func(f *fixture) {
		first := f.newDialog()
		f.ask(first, "pay")
		question, ok, err := f.resumeRecent(first.ID(), 1).Question(f.ctx)
		require.NoError(f, err)
		assert.True(f, ok)
		assert.Equal(f, "sure?", string(question.Body))
	})
}

// A rewritingDialer changes the bodies of the responses that its client receives.
type rewritingDialer struct {
	dialer
	old, replacement string
}

type rewritingConn struct {
	acp.Conn
	acp.Receiver
	dialer rewritingDialer
}

func (d rewritingDialer) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := d.dialer.Dial(ctx, address)
	return &rewritingConn{Conn: conn, dialer: d}, err
}

func (c *rewritingConn) Receive(r acp.Receiver) error {
	c.Receiver = r
	return c.Conn.Receive(c)
}

func (c *rewritingConn) Message(ch acp.Channel, m *acp.Message) {
	if m.Status != 0 {
		m.Body = bytes.ReplaceAll(m.Body, []byte(c.dialer.old), []byte(c.dialer.replacement))
	}
	c.Receiver.Message(ch, m)
}

func TestChangedPageOrStartIsRefused(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		id := f.newDialog().ID()
		f.appendOutputs(id, 10)
		log := f.collectEntries(f.server.Dialog(id).History(f.ctx, acp.Range{}))
		resume := func(old, replacement string) (*acp.Dialog, error) {
			client, err := acp.NewClient(rewritingDialer{dialer{f, principal}, old, replacement}, &acp.ClientOptions{Store: acp.NewMemoryStore()})
			require.NoError(f, err)
			f.Cleanup(func() { client.Close() })
			return client.ResumeRecent(f.newShortContext(), address, id, 2)
		}
		d, err := resume("output 3", "forged 3")
		require.NoError(f, err)
		_, err = d.ReadBefore(f.ctx, log[8], 10)
		require.ErrorIs(f, err, acp.ErrBrokenChain)
		require.ErrorContains(f, err, "entry 4")

		_, err = resume(`"open":[]`, `"open":[9]`)
		require.ErrorContains(f, err, "start is not the state of a log")

		// The start is wrong every time, so the dialog may fail or fetch the whole log, but never follow from it.
		if d, err = resume(log[7].Hash.String(), log[0].Hash.String()); err == nil {
			assert.Equal(f, log, f.readWholeLog(d, 10))
		}
	})
}
