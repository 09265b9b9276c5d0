package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestAskAcrossLossAndRestart(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		store := acp.NewMemoryStore()
		d, err := f.newClient(acp.ClientOptions{Store: store}).Initiate(f.ctx, address, nil)
		require.NoError(f, err)
		assert.Equal(f, acp.Active, d.State())
		assert.Equal(f, "one", f.ask(d, "one"))

		f.setOffline(true)
		assert.Equal(f, acp.Suspended, d.State())
		_, err = f.server.Dialog(d.ID()).Append(f.ctx, acp.Text("meanwhile"))
		require.NoError(f, err)
		f.restartServer()
		f.setOffline(false)
		assert.Equal(f, "two", f.ask(d, "two"))

		expected := []string{"input one", "output one", "output meanwhile", "input two", "output two"}
		assert.Equal(f, expected, f.getLogTexts(store, d.ID()))
		assert.Equal(f, expected, f.getLogTexts(f.options.Store, d.ID()))
	})
}

func TestComposeOffline(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		f.setOffline(true)
		store := acp.NewMemoryStore()
		first := f.newClient(acp.ClientOptions{Store: store})
		d, err := first.Compose(f.ctx, address, nil)
		require.NoError(f, err)
		for _, text := range []string{"a", "regret", "b"} {
			_, err = d.Send(f.ctx, acp.Text(text))
			require.NoError(f, err)
		}
		pending, err := d.Pending(f.ctx)
		require.NoError(f, err)
		require.Len(f, pending, 3)
		require.NoError(f, pending[1].Cancel(f.ctx))
		_, err = pending[1].Answer(f.ctx)
		require.ErrorIs(f, err, acp.ErrWithdrawn)

		shortCtx, cancel := context.WithTimeout(f.ctx, time.Second)
		defer cancel()
		_, err = pending[0].Wait(shortCtx)
		require.ErrorIs(f, err, acp.ErrQueued)
		require.ErrorContains(f, err, "the network is down")
		first.Close()

		// Nobody opens the dialog again: the next client finishes what was queued.
		f.setOffline(false)
		f.newClient(acp.ClientOptions{Store: store})
		time.Sleep(2 * acp.T1)
		assert.ElementsMatch(f, []string{"input a", "output a", "input b", "output b"}, f.getLogTexts(f.options.Store, d.ID()))
	})
}

func TestKeyMakesOneEntry(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		other, err := f.newClient(acp.ClientOptions{}).Resume(f.ctx, address, d.ID())
		require.NoError(f, err)
		content := acp.Content{ContentType: "text/plain", Body: []byte("once"), Key: "order-1"}
		answers := make(chan acp.Entry, 3)
		for _, device := range []*acp.Dialog{d, d, other} {
			go func() {
				answer, err := device.Ask(f.ctx, content)
				assert.NoError(f, err)
				answers <- answer
			}()
		}
		for range 3 {
			assert.EqualValues(f, 2, (<-answers).Seq)
		}
		again, err := d.Ask(f.ctx, content)
		require.NoError(f, err)
		assert.EqualValues(f, 2, again.Seq)

		content.Body = []byte("other")
		_, err = other.Ask(f.ctx, content)
		require.ErrorIs(f, err, acp.ErrInvalid)
		assert.Len(f, f.getLogTexts(f.options.Store, d.ID()), 2)
	})
}

// newHalfReplyAgent writes half an answer, and waits for its context to end.
func newHalfReplyAgent(causes chan<- error) acp.Agent {
	return acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		fmt.Fprint(t.Reply("text/plain"), "I was about")
		<-ctx.Done()
		causes <- context.Cause(ctx)
		return ctx.Err()
	})
}

func TestCancelKeepsWhatWasShown(t *testing.T) {
	causes := make(chan error, 1)
	runWithFixture(t, newHalfReplyAgent(causes), acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		out, err := d.Send(f.ctx, acp.Text("go"))
		require.NoError(f, err)
		var shown bytes.Buffer
		done := make(chan error)
		go func() {
			_, err := out.Stream(f.ctx, &shown)
			done <- err
		}()
		synctest.Wait()
		assert.Equal(f, "I was about", shown.String())

		closingEntry, err := d.Cancel(f.ctx, 1)
		require.NoError(f, err)
		assert.Equal(f, "Target-Seq: 1\nReason: cancelled\nContent-Type: text/plain\n\nI was about", string(closingEntry.Body))
		var abort *acp.AbortError
		require.ErrorAs(f, <-done, &abort)
		require.ErrorIs(f, abort, acp.ErrCancelled)
		assert.Equal(f, "I was about", shown.String())
		synctest.Wait()
		require.ErrorIs(f, <-causes, acp.ErrCancelled)
		assert.Equal(f, acp.Active, d.State())
	})
}

func TestTerminate(t *testing.T) {
	causes := make(chan error, 1)
	runWithFixture(t, newHalfReplyAgent(causes), acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		_, err := d.Append(f.ctx, acp.Text("go"))
		require.NoError(f, err)
		synctest.Wait()
		require.NoError(f, d.Terminate(f.ctx, "done"))
		synctest.Wait()
		require.ErrorIs(f, <-causes, acp.ErrTerminated)
		assert.Equal(f, acp.Terminated, d.State())
		_, err = d.Send(f.ctx, acp.Text("late"))
		require.ErrorIs(f, err, acp.ErrTerminated)

		// A device that was away still gets all of it, and then its events end.
		isOffline, err := f.newClient(acp.ClientOptions{}).Resume(f.ctx, address, d.ID())
		require.NoError(f, err)
		var types []acp.EntryType
		for ev, err := range isOffline.Events(f.ctx, 0) {
			require.NoError(f, err)
			if e, ok := ev.(acp.Entry); ok {
				types = append(types, e.Type)
			}
		}
		assert.Equal(f, []acp.EntryType{acp.Input, acp.Abort, acp.System}, types)
	})
}

func TestExpiry(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		store := acp.NewMemoryStore()
		client := f.newClient(acp.ClientOptions{Store: store})
		d, err := client.Initiate(f.ctx, address, &acp.DialogOptions{TTL: 20 * time.Second})
		require.NoError(f, err)
		time.Sleep(time.Minute)
		assert.Equal(f, "attached dialogs do not expire", f.ask(d, "attached dialogs do not expire"))

		d.Close()
		time.Sleep(19 * time.Second)
		_, err = acp.Inspect(f.ctx, f.options.Store, d.ID())
		require.NoError(f, err)
		time.Sleep(2 * time.Second)
		_, err = acp.Inspect(f.ctx, f.options.Store, d.ID())
		require.ErrorIs(f, err, acp.ErrNotFound)

		_, err = client.Resume(f.ctx, address, d.ID())
		require.ErrorIs(f, err, acp.ErrNotFound)
		require.ErrorContains(f, err, "expired")
		assert.Len(f, f.getLogTexts(store, d.ID()), 2)
	})
}

func TestExpiryCountsFromRestart(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, err := f.newClient(acp.ClientOptions{}).Initiate(f.ctx, address, &acp.DialogOptions{TTL: 20 * time.Second})
		require.NoError(f, err)
		f.server.Close()
		f.setOffline(true)
		time.Sleep(time.Minute)
		f.startServer()
		time.Sleep(19 * time.Second)
		_, err = acp.Inspect(f.ctx, f.options.Store, d.ID())
		require.NoError(f, err)
		time.Sleep(2 * time.Second)
		_, err = acp.Inspect(f.ctx, f.options.Store, d.ID())
		require.ErrorIs(f, err, acp.ErrNotFound)
	})
}

func TestDiscardAndResync(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{CheckpointEvery: 4, Discard: true}, func(f *fixture) {
		d := f.newDialog()
		f.ask(d, "first")
		client := f.newClient(acp.ClientOptions{})
		behind, err := client.Resume(f.ctx, address, d.ID())
		require.NoError(f, err)
		behind.Close()
		for range 6 {
			f.ask(d, "more")
		}
		synctest.Wait()
		info, err := acp.Inspect(f.ctx, f.options.Store, d.ID())
		require.NoError(f, err)
		require.EqualValues(f, 15, info.MinSeq)

		behind, err = client.Resume(f.ctx, address, d.ID())
		require.NoError(f, err)
		var seen []string
		for ev, err := range behind.Events(f.ctx, 0) {
			require.NoError(f, err)
			if _, done := ev.(acp.StateChange); done {
				break
			} else if e, ok := ev.(acp.Entry); ok {
				seen = append(seen, fmt.Sprint(e.Seq, e.Unverified))
			} else {
				seen = append(seen, fmt.Sprintf("%+v", ev))
			}
		}
		assert.Equal(f, []string{"1 true", "2 true", "{After:2 Next:15}", "15 false", "16 false", "17 false"}, seen)
		assert.Equal(f, "on", f.ask(behind, "on"))
	})
}

// copyDialog is a backup of one dialog.
func copyDialog(f *fixture, id acp.ADID) acp.Store {
	head, err := f.options.Store.Load(f.ctx, id)
	require.NoError(f, err)
	w := acp.Write{Head: head}
	for record, err := range f.options.Store.Records(f.ctx, id, acp.Range{From: 1, To: 1 << 40}) {
		require.NoError(f, err)
		w.Records = append(w.Records, record)
	}
	backup := acp.NewMemoryStore()
	require.NoError(f, backup.Commit(f.ctx, []acp.Write{w})[0])
	return backup
}

func TestRestoreRollsBackAndResubmits(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		store := acp.NewMemoryStore()
		d, err := f.newClient(acp.ClientOptions{Store: store}).Initiate(f.ctx, address, nil)
		require.NoError(f, err)
		f.ask(d, "kept")
		backup := copyDialog(f, d.ID())
		f.ask(d, "lost")
		var rollbacks []acp.Event
		go func() {
			for ev, err := range d.Events(f.ctx, 4) {
				if err != nil {
					return
				}
				if _, ok := ev.(acp.Rollback); ok {
					rollbacks = append(rollbacks, ev)
				}
			}
		}()

		f.setOffline(true)
		f.options.Store = backup
		f.restartServer()
		_, err = f.server.Dialog(d.ID()).Append(f.ctx, acp.Text("fork"))
		require.NoError(f, err)
		f.setOffline(false)
		time.Sleep(acp.T1)
		synctest.Wait()

		expected := []string{"input kept", "output kept", "output fork", "input lost", "output lost"}
		assert.Equal(f, expected, f.getLogTexts(store, d.ID()))
		assert.Equal(f, expected, f.getLogTexts(backup, d.ID()))
		assert.Equal(f, []acp.Event{acp.Rollback{First: 3, Last: 4}}, rollbacks)
	})
}

// gatedBinding is a binding that dials only while it is open.
type gatedBinding struct {
	acp.Binding
	isClosed *atomic.Bool
}

func (g gatedBinding) Dial(ctx context.Context, a acp.Address) (acp.Conn, error) {
	if g.isClosed.Load() {
		return nil, errors.New("away")
	}
	return g.Binding.Dial(ctx, a)
}

func TestAnswerToAnotherInputIsNotTakenAfterARestore(t *testing.T) {
	for range 100 { // the danger is greatest when the checkpoint and the answer arrive together
		checkAnswerAfterRestore(t)
	}
}

func checkAnswerAfterRestore(t *testing.T) {
	runWithFixture(t, newHalfReplyAgent(make(chan error, 1)), acp.ServerOptions{CheckpointEvery: 1, Discard: true}, func(f *fixture) {
		var isOffline atomic.Bool
		client, err := acp.NewClient(gatedBinding{dialer{f, principal}, &isOffline}, &acp.ClientOptions{Store: acp.NewMemoryStore(), Hooks: acp.Hooks{
			Response: func(string, int, time.Duration) { time.Sleep(time.Millisecond) }, // lets deliveries accumulate
		}})
		require.NoError(f, err)
		defer client.Close()
		d, err := client.Initiate(f.ctx, address, nil)
		require.NoError(f, err)
		backup := copyDialog(f, d.ID())
		mine, err := d.Send(f.ctx, acp.Text("mine"))
		require.NoError(f, err)
		time.Sleep(time.Second)
		isOffline.Store(true)
		f.options.Store, f.agent = backup, echoAgent
		f.restartServer()

		// Another input gets the same Sequence, and the log is discarded between it and its answer.
		other := f.newRawClient(principal)
		other.id = d.ID()
		other.sendRequest("RESUME", newTailMessage(acp.Position{}))
		checkpoint := other.sendRequest("APPEND", newEntryMessage(acp.Position{}, func(e *acp.Entry) { e.Type = acp.Input })).Tail
		synctest.Wait()
		require.EqualValues(f, 2, other.sendRequest("CHECKPOINT", acp.Message{}, "CP-Seq", "2", "CP-Hash", checkpoint.Hash.String()).MinSeq)
		isOffline.Store(false)
		_, err = mine.Answer(f.ctx)
		require.ErrorIs(f, err, acp.ErrOutcomeUnknown)
	})
}

func TestModalities(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{Modalities: []string{"text/*", "image/png"}}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		_, err := client.Initiate(f.ctx, address, &acp.DialogOptions{Modalities: []string{"audio/opus"}})
		require.ErrorIs(f, err, acp.ErrModality)

		d, err := client.Initiate(f.ctx, address, &acp.DialogOptions{Modalities: []string{"text/plain", "image/*", "audio/opus"}})
		require.NoError(f, err)
		info, err := d.Info(f.ctx)
		require.NoError(f, err)
		assert.Equal(f, []string{"text/plain", "image/png"}, info.Modalities)
		_, err = d.Append(f.ctx, acp.Content{ContentType: "image/gif"})
		require.ErrorIs(f, err, acp.ErrModality)
		assert.Equal(f, "the next goes through", f.ask(d, "the next goes through"))
		pending, err := d.Pending(f.ctx)
		require.NoError(f, err)
		assert.Empty(f, pending)
	})
}

func TestDiscoverAndDelete(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		var ids []acp.ADID
		for range 250 {
			d, err := client.Initiate(f.ctx, address, nil)
			require.NoError(f, err)
			ids = append(ids, d.ID())
		}
		var found []acp.ADID
		for info, err := range f.newClient(acp.ClientOptions{}).Discover(f.ctx, address) {
			require.NoError(f, err)
			assert.Equal(f, address, info.Address.String())
			found = append(found, info.ID)
		}
		assert.ElementsMatch(f, ids, found)

		d, err := client.Open(f.ctx, ids[0])
		require.NoError(f, err)
		f.ask(d, "secret")
		f.setOffline(true)
		shortCtx, cancel := context.WithTimeout(f.ctx, time.Second)
		defer cancel()
		require.ErrorIs(f, d.Delete(shortCtx), acp.ErrQueued)
		_, err = d.Info(f.ctx)
		require.ErrorIs(f, err, acp.ErrNotFound)
		f.setOffline(false)
		time.Sleep(acp.T1)
		_, err = acp.Inspect(f.ctx, f.options.Store, d.ID())
		require.ErrorIs(f, err, acp.ErrNotFound)
	})
}

func TestAssetsBothWays(t *testing.T) {
	upperCaseAgent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		parts, err := t.Input.Parts()
		if err != nil {
			return err
		}
		in, err := t.OpenAsset(ctx, *parts[1].Asset)
		if err != nil {
			return err
		}
		defer in.Close()
		data, err := io.ReadAll(in)
		asset, err2 := t.Attach(ctx, bytes.NewReader(bytes.ToUpper(data)), acp.Asset{Name: "ü " + parts[1].Asset.Name})
		reply := acp.Text("here").With(asset)
		_, err3 := t.Reply(reply.ContentType).Write(reply.Body)
		return errors.Join(err, err2, err3)
	})
	runWithFixture(t, upperCaseAgent, acp.ServerOptions{Limits: acp.Limits{IdentityAssets: 3 << 20}}, func(f *fixture) {
		d := f.newDialog()
		for _, text := range []string{strings.Repeat("quiet ", 100_000), ""} {
			asset, err := d.Attach(f.ctx, strings.NewReader(text), acp.Asset{Name: "a.txt"})
			require.NoError(f, err)
			answer, err := d.Ask(f.ctx, acp.Text("louder").With(asset))
			require.NoError(f, err)
			parts, err := answer.Parts()
			require.NoError(f, err)
			assert.Equal(f, "ü a.txt", parts[1].Asset.Name)
			in, err := d.OpenAsset(f.ctx, *parts[1].Asset)
			require.NoError(f, err)
			data, err := io.ReadAll(in)
			require.NoError(f, err)
			assert.Equal(f, strings.ToUpper(text), string(data))
		}

		big, err := d.Attach(f.ctx, bytes.NewReader(make([]byte, 2<<20)), acp.Asset{})
		require.NoError(f, err)
		_, err = d.Ask(f.ctx, acp.Text("too much").With(big))
		require.ErrorIs(f, err, acp.ErrLimit)
	})
}
