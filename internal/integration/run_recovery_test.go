package integration

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// Runs under replays, repeated calls, late commits and a clock that jumps.

func TestReplayIsToldOfTakenInputs(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		var notes []string
		for round := range 3 {
			name := fmt.Sprint("round", round)
			select {
			case <-turn.InputQueued():
				inputs, err := turn.TakeInputs(ctx, name)
				if err != nil {
					return err
				}
				notes = append(notes, fmt.Sprint(name, ":", len(inputs)))
			case <-time.After(time.Second):
			}
			if _, err := acp.Step(ctx, turn, name, func(context.Context, string) (int, error) { return round, nil }); err != nil {
				return err
			}
		}
		if err := acp.Sleep(ctx, turn, "pause", time.Second); err != nil {
			return err
		}
		return turn.ReplyWith(acp.Text(strings.Join(notes, " ")))
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		first := f.send(d, "first")
		time.Sleep(1500 * time.Millisecond)
		f.send(d, "second")
		waiting := f.waitForAnswer(first)
		result, err := d.AwaitResult(f.ctx, waiting.Waits()[0])
		require.NoError(f, err)
		assert.Equal(f, "round1:1", string(result.Body))
	})
}

func TestQuestionAfterTakenInputsIsAnswered(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		if string(turn.Input.Body) != "first" {
			_, isAnswer, err := turn.Question(ctx)
			return errors.Join(err, turn.ReplyWith(acp.Text(fmt.Sprint(isAnswer))))
		}
		<-turn.InputQueued()
		_, err := turn.TakeInputs(ctx, "take")
		return errors.Join(err, turn.AskPrincipal(acp.Text("Both?")))
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		f.send(d, "first")
		question := f.waitForAnswer(f.send(d, "second"))
		reply, err := d.Ask(f.ctx, acp.Text("yes").Answering(question))
		require.NoError(f, err)
		assert.Equal(f, "true", string(reply.Body))
	})
}

func TestRetriedStepRepeatsItsInnerNames(t *testing.T) {
	var innerCount, outerCount int
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		_, err := acp.Step(ctx, turn, "outer", func(ctx context.Context, _ string) (int, error) {
			_, err := acp.Step(ctx, turn, "inner", func(ctx context.Context, _ string) (int, error) {
				innerCount++
				return 1, nil
			})
			if err == nil {
				_, err = acp.Await[string](ctx, turn, "go", acp.WaitOptions{})
			}
			if outerCount++; err == nil && outerCount < 3 {
				err = errors.New("the service is busy")
			}
			return 0, err
		}, acp.WithRetry(acp.RetryPolicy{}))
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		require.NoError(f, f.server.Dialog(d.ID()).Signal(f.ctx, "go", acp.Text("go")))
		f.ask(d, "work")
		assert.Equal(f, []int{1, 3}, []int{innerCount, outerCount})
	})
}

func TestStartedRunsHaveTheirOwnStepKeys(t *testing.T) {
	keys := map[string]int{}
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		_, err := acp.Step(ctx, turn, "pay", func(_ context.Context, key string) (int, error) { keys[key]++; return 0, nil })
		if err == nil && turn.Input.Link().Kind != acp.LinkStarted {
			_, err = turn.Start(ctx, acp.Content{ContentType: "text/plain", Body: []byte("follow up"), Key: "order-1"})
		}
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		for _, key := range []string{"order-1", "order-2"} {
			_, err := d.Ask(f.ctx, acp.Content{ContentType: "text/plain", Body: []byte(key), Key: key})
			require.NoError(f, err)
			synctest.Wait()
		}
		assert.Len(f, keys, 3, "two runs of the principal, and one that both have started")
		for key, count := range keys {
			assert.Equal(f, 1, count, "runs with the step key %s", key)
		}
	})
}

func TestRepeatedScheduleKeepsTheNextTimer(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		id := f.newDialog().ID()
		dialog, firstTime := f.server.Dialog(id), time.Now().Add(time.Second)
		require.NoError(f, dialog.Schedule(f.ctx, "daily", firstTime, acp.Text("first")))
		time.Sleep(2 * time.Second)
		require.NoError(f, dialog.Schedule(f.ctx, "daily", time.Now().Add(time.Second), acp.Text("second")))
		require.NoError(f, dialog.Schedule(f.ctx, "daily", firstTime, acp.Text("first")))
		time.Sleep(2 * time.Second)
		assert.Equal(f, []string{"input first", "output first", "input second", "output second"}, f.getLogTexts(f.options.Store, id))
	})
}

func TestWaitsSettledWhileTheRunSuspends(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
		var approvalErr error
		if string(turn.Input.Body) == "both" {
			_, approvalErr = acp.Await[bool](ctx, turn, "approval", acp.WaitOptions{Question: acp.Text("Pay?"), Timeout: time.Hour})
		}
		_, err := acp.Await[string](ctx, turn, "payment", acp.WaitOptions{})
		time.Sleep(time.Second)
		return errors.Join(approvalErr, err)
	})
	signalSoon := func(f *fixture, d *acp.Dialog) {
		time.Sleep(time.Second / 2)
		require.NoError(f, f.server.Dialog(d.ID()).Signal(f.ctx, "payment", acp.Text("paid")))
	}
	t.Run("a rejected answer keeps its problem and its deadline", func(t *testing.T) {
		runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
			d := f.newDialog()
			before := new(f.waitForAnswer(f.send(d, "both"))).Waits()[0]
			out, err := d.Send(f.ctx, acp.Text("perhaps").Settling(before))
			require.NoError(f, err)
			signalSoon(f, d)
			after := new(f.waitForAnswer(out)).Waits()
			require.Len(f, after, 1)
			assert.Equal(f, "expected yes or no", after[0].Problem)
			assert.Equal(f, before.Deadline, after[0].Deadline)
		})
	})
	t.Run("the finished run leaves no item", func(t *testing.T) {
		runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
			d := f.newDialog()
			out := f.send(d, "payment")
			signalSoon(f, d)
			require.Empty(f, new(f.waitForAnswer(out)).Waits())
			for item, err := range f.options.Store.Items(f.ctx, d.ID(), "t/") {
				require.NoError(f, err)
				assert.Fail(f, "an item is left", item.Key)
			}
		})
	})
}

// A lateCommitStore reports that a commit has failed, and applies it right after the next read of an item. Its clock can be moved.
type lateCommitStore struct {
	acp.Store
	acp.BlobStore
	isArmed     atomic.Bool
	delayed     atomic.Pointer[acp.Write]
	clockOffset atomic.Int64
}

func newLateCommitStore() *lateCommitStore {
	store := acp.NewMemoryStore()
	return &lateCommitStore{Store: store, BlobStore: store.(acp.BlobStore)}
}

func (s *lateCommitStore) Now() time.Time { return time.Now().Add(time.Duration(s.clockOffset.Load())) }

func (s *lateCommitStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if !s.isArmed.Swap(false) {
		return s.Store.Commit(ctx, writes)
	}
	write := writes[0]
	write.Head.State, write.Items, write.Records = append([]byte(nil), write.Head.State...), nil, nil
	for _, item := range writes[0].Items {
		write.Items = append(write.Items, acp.Item{Key: item.Key, Value: append([]byte(nil), item.Value...)})
	}
	s.delayed.Store(&write)
	return []error{errors.New("the connection to the database is lost")}
}

func (s *lateCommitStore) Item(ctx context.Context, id acp.ADID, key string) ([]byte, error) {
	value, err := s.Store.Item(ctx, id, key)
	if write := s.delayed.Swap(nil); write != nil {
		err = errors.Join(s.Store.Commit(ctx, []acp.Write{*write})...)
	}
	return value, err
}

func TestLateCommitIsNotTakenForAnotherWriter(t *testing.T) {
	store := newLateCommitStore()
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		d := f.newDialog()
		dialog := f.server.Dialog(d.ID())
		f.setOffline(true) // so that each try begins with a head that has just been loaded
		store.isArmed.Store(true)
		require.NoError(f, dialog.UpdateState(f.ctx, "count", func(count int) int { return count + 1 }))
		count, err := dialog.GetState[int](f.ctx, "count")
		require.NoError(f, err)
		assert.Equal(f, 1, count)

		store.isArmed.Store(true)
		assert.NoError(f, dialog.Signal(f.ctx, "payment", acp.Text("paid")))
	})
}

func TestCallbackIsRepeatedAfterTheClockGoesBack(t *testing.T) {
	for _, offsets := range [][2]time.Duration{{0, -time.Hour}, {100 * time.Hour, 0}} {
		store := newLateCommitStore()
		var callCount atomic.Int32
		options := acp.ServerOptions{Store: store, OnTurnClosed: func(context.Context, acp.ClosedTurn) error {
			if callCount.Add(1) == 1 {
				return errors.New("the push service is busy")
			}
			return nil
		}}
		runWithFixture(t, echoAgent, options, func(f *fixture) {
			d := f.newDialog()
			store.clockOffset.Store(int64(offsets[0]))
			f.ask(d, "hello")
			d.Close()
			synctest.Wait()
			store.clockOffset.Store(int64(offsets[1]))
			time.Sleep(acp.T1)
			assert.EqualValues(f, 2, callCount.Load(), "with the clock offsets %v", offsets)
		})
	}
}

func TestCallbacksEndWhenNoServerMakesThem(t *testing.T) {
	options := acp.ServerOptions{OnTurnClosed: func(context.Context, acp.ClosedTurn) error { return errors.New("the push service is gone") }}
	store := newLateCommitStore()
	options.Store = store
	runWithFixture(t, echoAgent, options, func(f *fixture) {
		d, err := f.newClient(acp.ClientOptions{}).Initiate(f.ctx, address, &acp.DialogOptions{TTL: 30 * 24 * time.Hour})
		require.NoError(f, err)
		f.ask(d, "first")
		f.ask(d, "second")
		d.Close()
		f.options.OnTurnClosed = nil
		f.restartServer()
		for range 450 { // a little more than the failures that one entry may have
			store.clockOffset.Add(int64(6 * time.Minute))
			time.Sleep(time.Second)
		}
		head, err := store.Load(t.Context(), d.ID())
		require.NoError(f, err)
		assert.Greater(f, head.Due.Sub(store.Now()), time.Hour, "only the expiry is due")
	})
}

// A flakyReadStore fails one read of records.
type flakyReadStore struct {
	acp.Store
	readsUntilFailure atomic.Int32
}

func (s *flakyReadStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	if s.readsUntilFailure.Add(-1) == 0 {
		return func(yield func(acp.Record, error) bool) { yield(acp.Record{}, errors.New("the disk is busy")) }
	}
	return s.Store.Records(ctx, id, r)
}

var takingAgent = acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
	<-turn.InputQueued()
	_, err := turn.TakeInputs(ctx, "take")
	return errors.Join(err, turn.ReplyWith(acp.Text("both")))
})

func TestSharedReplyOutlastsAFailedRead(t *testing.T) {
	runWithFixture(t, takingAgent, acp.ServerOptions{}, func(f *fixture) {
		store := &flakyReadStore{Store: acp.NewMemoryStore()}
		d := f.initiate(f.newClient(acp.ClientOptions{Store: store}))
		f.send(d, "first")
		content := acp.Content{ContentType: "text/plain", Body: []byte("second"), Key: "second"}
		for readCount := range int32(8) { // with its key, the input is looked up in the store from the second time on
			store.readsUntilFailure.Store(readCount)
			reply, err := d.Ask(f.ctx, content)
			require.NoError(f, err, "when read %d fails", readCount)
			assert.Equal(f, "both", string(reply.Body))
		}
	})
}

func TestSharedReplyOutlastsADiscard(t *testing.T) {
	runWithFixture(t, takingAgent, acp.ServerOptions{Discard: true}, func(f *fixture) {
		d := f.initiate(f.newClient(acp.ClientOptions{Discard: true}))
		first, second := f.send(d, "first"), f.send(d, "second")
		reply := f.waitForAnswer(first)
		_, err := d.Checkpoint(f.ctx)
		require.NoError(f, err)
		time.Sleep(acp.T1)
		info, err := d.Info(f.ctx)
		require.NoError(f, err)
		require.Greater(f, info.MinSeq, reply.Seq)
		assert.Equal(f, "both", string(f.waitForAnswer(second).Body))
	})
}
