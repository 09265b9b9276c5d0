package integration

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestFailuresAbortTheTurn(t *testing.T) {
	agent := acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
		w := t.Reply("text/plain")
		switch string(t.Input.Body) {
		case "error":
			return errors.New("password hunter2 was refused")
		case "panic":
			panic("hunter2")
		case "reason":
			return fmt.Errorf("hunter2: %w", &acp.AbortError{Reason: "no rooms\r\nFrom: x"})
		}
		fmt.Fprint(w, strings.Repeat("a", 190))
		fmt.Fprint(w, strings.Repeat("a", 190)) // the agent ignores that this fails
		return nil
	})
	runWithFixture(t, agent, acp.ServerOptions{Limits: acp.Limits{Body: 200}}, func(f *fixture) {
		d := f.newDialog()
		for input, reason := range map[string]string{
			"error": "the agent failed", "panic": "the agent failed", "reason": "no rooms  From: x",
			"long": "200",
		} {
			closingEntry, err := d.Ask(f.ctx, acp.Text(input))
			var abort *acp.AbortError
			require.ErrorAs(f, err, &abort)
			assert.Contains(f, abort.Reason, reason)
			assert.NotContains(f, abort.Reason, "hunter2")
			assert.LessOrEqual(f, len(closingEntry.Body), 200)
			assert.Equal(f, input == "long", len(abort.Shown.Body) > 0)
		}
	})
}

func TestShutdownAbortsNoAnswer(t *testing.T) {
	var attempts []int
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		attempts = append(attempts, t.Attempt)
		select {
		case <-time.After(time.Minute):
			return echoAgent(ctx, t)
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		synctest.Wait()
		require.NoError(f, f.server.Ready(f.ctx))
		out, err := f.newDialog().Send(f.ctx, acp.Text("slow"))
		require.NoError(f, err)
		for range 5 {
			synctest.Wait()
			shortCtx, cancel := context.WithTimeout(f.ctx, time.Second)
			require.ErrorIs(f, f.server.Shutdown(shortCtx), context.DeadlineExceeded)
			cancel()
			require.ErrorIs(f, f.server.Ready(f.ctx), acp.ErrUnavailable)
			f.startServer()
		}
		time.Sleep(30 * time.Second)
		require.NoError(f, f.server.Shutdown(f.ctx), "this time it may finish")
		answer, err := out.Answer(f.ctx)
		require.NoError(f, err)
		assert.Equal(f, "slow", string(answer.Body))
		assert.Equal(f, []int{1, 2, 3, 4, 5, 6}, attempts, "a shutdown does not count toward the limit of 4 crashes")
	})
}

func TestServerLeavesOtherAgentsTurnsAlone(t *testing.T) {
	runWithFixture(t, acp.Mux{"/travel": newHalfReplyAgent(make(chan error, 1))}, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		_, err := d.Append(f.ctx, acp.Text("go"))
		require.NoError(f, err)
		f.setOffline(true)
		for _, c := range []struct {
			path    string
			entries int
		}{{"/other", 1}, {"/travel", 2}} {
			f.agent = acp.Mux{c.path: echoAgent}
			f.restartServer()
			time.Sleep(2 * acp.T1)
			assert.Len(f, f.getLogTexts(f.options.Store, d.ID()), c.entries)
		}
	})
}

func TestLimitOnConcurrentTurns(t *testing.T) {
	var running, peakCount atomic.Int32
	agent := acp.AgentFunc(func(context.Context, *acp.Turn) error {
		if n := running.Add(1); n > peakCount.Load() {
			peakCount.Store(n)
		}
		defer running.Add(-1)
		time.Sleep(7 * time.Second)
		return nil
	})
	runWithFixture(t, agent, acp.ServerOptions{Limits: acp.Limits{Turns: 3, DialogTurns: 2}}, func(f *fixture) {
		start := time.Now()
		var all []*acp.Outgoing
		for range 4 {
			d := f.newDialog()
			for range 3 { // the third is refused until a turn closes
				out, err := d.Send(f.ctx, acp.Text("work"))
				require.NoError(f, err)
				all = append(all, out)
			}
		}
		for _, out := range all {
			_, err := out.Answer(f.ctx)
			require.NoError(f, err)
		}
		assert.EqualValues(f, 2, peakCount.Load(), "one owner leaves the last slot free")
		assert.Less(f, time.Since(start), 50*time.Second)
	})
}

func TestAnswerIsBoundToItsQuestion(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		question, ok, err := t.Question(ctx)
		if err != nil || !ok {
			return errors.Join(err, t.AskPrincipal(acp.Text("pay "+string(t.Input.Body))))
		}
		_, err = fmt.Fprintf(t.Reply("text/plain"), "did %s", question.Body)
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		ask := func(c acp.Content) acp.Entry {
			e, err := d.Ask(f.ctx, c)
			require.NoError(f, err)
			return e
		}
		old, newer := ask(acp.Text("10")), ask(acp.Text("1000"))
		require.True(f, old.IsQuestion())
		stale := ask(acp.Text("yes").Answering(old))
		assert.True(f, stale.IsQuestion(), "a yes to the old question approves nothing")
		passed := ask(acp.Text("yes").Answering(newer))
		assert.True(f, passed.IsQuestion(), "nor does one to a question that another turn has followed")
		assert.Equal(f, "did pay yes", string(ask(acp.Text("yes").Answering(passed)).Body))
		repeated := ask(acp.Text("yes").Answering(passed))
		assert.True(f, repeated.IsQuestion(), "nor a second yes")
		unbound := ask(acp.Text("yes"))
		assert.True(f, unbound.IsQuestion(), "nor one that is not bound")
	})
}

func TestStepKeySurvivesRenumbering(t *testing.T) {
	var keys []string
	var seqs []uint64
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		_, err := acp.Step(ctx, t, "pay", func(_ context.Context, key string) (int, error) {
			keys, seqs = append(keys, key), append(seqs, t.Input.Seq)
			return 1, nil
		})
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		backup := copyDialog(f, d.ID())
		f.ask(d, "pay")
		f.setOffline(true)
		f.options.Store = backup
		f.restartServer()
		_, err := f.server.Dialog(d.ID()).Append(f.ctx, acp.Text("fork"))
		require.NoError(f, err)
		f.setOffline(false)
		f.ask(d, "pay")

		require.Equal(f, []uint64{1, 2}, seqs[:2])
		require.Len(f, keys, 3)
		assert.Equal(f, keys[0], keys[1])
		assert.NotEqual(f, keys[0], keys[2])
		for item, err := range backup.Items(f.ctx, d.ID(), "") {
			require.NoError(f, err)
			assert.Fail(f, "a closed turn has left an item", item.Key)
		}
	})
}

func TestDelegationFindsItsChildAndPassesCancelOn(t *testing.T) {
	var client *acp.Client
	var causes chan error
	var parents chan [2]acp.ADID
	mux := acp.Mux{
		"/travel": acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			_, err := t.Delegate(ctx, client, "hotel", strings.Replace(address, "/travel#", "/hotels#", 1), acp.Text("Lisbon"))
			return err
		}),
		"/hotels": acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			parents <- [2]acp.ADID{t.Parent, t.ID()}
			return newHalfReplyAgent(causes).Respond(ctx, t)
		}),
	}
	runWithFixture(t, mux, acp.ServerOptions{}, func(f *fixture) {
		causes, parents = make(chan error, 2), make(chan [2]acp.ADID, 2) // of the bubble, or its time would stand still
		client = f.newClient(acp.ClientOptions{})
		_, err := client.Initiate(f.ctx, strings.Replace(address, "/travel#", "/nobody#", 1), nil)
		require.ErrorIs(f, err, acp.ErrNotFound)

		d := f.newDialog()
		input, err := d.Append(f.ctx, acp.Text("go"))
		require.NoError(f, err)
		first := <-parents
		assert.Equal(f, d.ID(), first[0])

		// The turn runs again on a server whose client has never seen the child.
		f.server.Close()
		require.ErrorIs(f, <-causes, acp.ErrClosed)
		synctest.Wait()
		client = f.newClient(acp.ClientOptions{})
		f.startServer()
		assert.Equal(f, first, <-parents)
		time.Sleep(acp.T1)

		_, err = d.Cancel(f.ctx, input.Seq)
		require.NoError(f, err)
		require.ErrorIs(f, <-causes, acp.ErrCancelled)
		assert.Equal(f, []string{"input Lisbon", "abort application/acp-abort"}, f.getLogTexts(f.options.Store, first[1]))
	})
}

func TestProgressOfSeveralEvents(t *testing.T) {
	agent := acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
		thought := t.Stream("text/x-reasoning")
		fmt.Fprint(thought, "hmm")
		time.Sleep(time.Second)
		err := thought.Close()
		for _, word := range []string{"Two ", strings.Repeat("long ", 50_000), "nights"} {
			fmt.Fprint(t.Reply("text/plain"), word)
			time.Sleep(time.Second)
		}
		return err
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		start := time.Now()
		out, err := d.Send(f.ctx, acp.Text("go"))
		require.NoError(f, err)
		var seen []string
		var late bytes.Buffer
		done := make(chan struct{})
		time.AfterFunc(2500*time.Millisecond, func() { // a second device comes in mid-answer
			defer close(done)
			other, err := f.newClient(acp.ClientOptions{}).Resume(f.ctx, address, d.ID())
			require.NoError(f, err)
			for ev, err := range other.Events(f.ctx, 2) {
				require.NoError(f, err)
				if p, ok := ev.(acp.Progress); ok {
					late.Write(p.Data)
				} else if _, ok := ev.(acp.Entry); ok {
					return
				}
			}
		})
		for ev, err := range d.Events(f.ctx, 1) {
			require.NoError(f, err)
			if p, ok := ev.(acp.Progress); ok && len(p.Data) < 10 {
				seen = append(seen, fmt.Sprint(time.Since(start), " ", p.ContentType, " ", p.Reply, " ", string(p.Data)))
			} else if e, ok := ev.(acp.Entry); ok && e.Target != 0 {
				break
			}
		}
		assert.Equal(f, []string{"0s text/x-reasoning false hmm", "1s text/plain true Two ", "3s text/plain true nights"}, seen)
		<-done
		answer, err := out.Answer(f.ctx)
		require.NoError(f, err)
		assert.Equal(f, string(answer.Body), late.String())
	})
}

func TestLiveMedia(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		speaker, err := t.StartTrack(ctx, "speaker", "audio/opus")
		if err != nil {
			return err
		}
		for frame, err := range t.Frames(ctx) {
			if err != nil || len(frame.Data) == 0 {
				return errors.Join(err, speaker.Stop(ctx))
			}
			if err := speaker.Send(bytes.ToUpper(frame.Data)); err != nil {
				return err
			}
		}
		return nil
	})
	runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		call, err := d.Send(f.ctx, acp.Text("call"))
		require.NoError(f, err)
		mic, err := d.StartTrack(f.ctx, "mic", "audio/opus")
		require.NoError(f, err)
		receivedFrames := make(chan string, 10)
		go func() {
			for frame, err := range d.Frames(f.ctx) {
				if err == nil {
					receivedFrames <- fmt.Sprint(frame.Track, frame.Number, string(frame.Data))
				}
				if string(frame.Data) == "B" {
					time.Sleep(time.Second) // so that the next frame is late
				}
			}
		}()
		synctest.Wait()
		for _, frame := range []string{"a", "b", "c", "d", ""} {
			require.NoError(f, mic.Send([]byte(frame)))
			time.Sleep(600 * time.Millisecond)
		}
		assert.Equal(f, []string{"speaker0A", "speaker1B", "speaker3D"}, []string{<-receivedFrames, <-receivedFrames, <-receivedFrames})
		require.ErrorIs(f, mic.Send(make([]byte, acp.MaxFrame+1)), acp.ErrTooLarge)
		_, err = call.Answer(f.ctx)
		require.NoError(f, err)
		require.NoError(f, mic.Stop(f.ctx))

		var changes []string
		for e, err := range d.History(f.ctx, acp.Range{}) {
			require.NoError(f, err)
			if c, ok := e.TrackChange(); ok {
				changes = append(changes, fmt.Sprint(c))
			}
		}
		assert.ElementsMatch(f, []string{"{mic audio/opus true}", "{speaker audio/opus true}", "{speaker audio/opus false}", "{mic audio/opus false}"}, changes)
	})
}
