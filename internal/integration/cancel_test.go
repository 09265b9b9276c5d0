package integration

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	bt "github.com/acp/acp/internal/bindingtest"
)

// A slowLogBinding delays each received entry, so that responses overtake entries.
type slowLogBinding struct {
	acp.Binding
	delay time.Duration
}

type slowLogConn struct {
	acp.Conn
	delay time.Duration
}

type slowLogReceiver struct {
	acp.Receiver
	delay time.Duration
}

func (b slowLogBinding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := b.Binding.Dial(ctx, address)
	return slowLogConn{conn, b.delay}, err
}

func (c slowLogConn) Receive(r acp.Receiver) error {
	return c.Conn.Receive(slowLogReceiver{r, c.delay})
}

func (r slowLogReceiver) Message(channel acp.Channel, m *acp.Message) {
	if channel == acp.LogChannel {
		time.Sleep(r.delay)
	}
	r.Receiver.Message(channel, m)
}

// waitForClosingEntry returns the entry that closes the first turn, as Events yields it.
func (f *fixture) waitForClosingEntry(d *acp.Dialog) (entry acp.Entry) {
	f.Helper()
	for event, err := range d.Events(f.ctx, 0) {
		require.NoError(f, err)
		if entry, _ = event.(acp.Entry); entry.Target == 1 {
			break
		}
	}
	return entry
}

func TestOfflineCancelKeepsWhatWasShownBeforeAServerCrash(t *testing.T) {
	words := strings.SplitAfter(strings.Repeat("word ", 100), " ")
	expectedShown := acp.Text(strings.Join(words[:50], ""))
	for name, c := range map[string]struct {
		logDelay            time.Duration
		restartClient       bool
		cancelBySequence    bool
		secondAttemptPrefix string
	}{
		"the client stays open":           {},
		"by Sequence":                     {cancelBySequence: true},
		"the client restarts":             {restartClient: true},
		"the response precedes the abort": {logDelay: 100 * time.Millisecond},
		"the second attempt differs":      {restartClient: true, secondAttemptPrefix: strings.Repeat("other ", 100)},
	} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, newChunkAgent("text/plain", words...), acp.ServerOptions{}, func(f *fixture) {
				options := acp.ClientOptions{Store: acp.NewMemoryStore()}
				binding := slowLogBinding{dialer{f, principal}, c.logDelay}
				client := bt.Client(f, binding, options)
				d := f.initiate(client)
				reload := func() {
					client.Close()
					client = bt.Client(f, binding, options)
					var err error
					d, err = client.Open(f.ctx, d.ID())
					require.NoError(f, err)
				}
				out := f.send(d, "go")
				var streamed bytes.Buffer
				streamResult := bt.Go(func() error { _, err := out.Stream(f.ctx, &streamed); return err })
				time.Sleep(49500 * time.Millisecond)

				f.crashServer()
				f.setOffline(true)
				if c.cancelBySequence {
					ctx, cancel := context.WithTimeout(f.ctx, time.Second)
					defer cancel()
					_, err := d.Cancel(ctx, 1)
					require.ErrorIs(f, err, acp.ErrQueued)
				} else {
					require.NoError(f, out.Cancel(f.ctx))
				}
				if c.restartClient {
					reload()
				}
				f.agent = newChunkAgent("text/plain", append([]string{c.secondAttemptPrefix}, words...)...)
				f.startServer()
				time.Sleep(10 * time.Second) // the second attempt begins
				f.setOffline(false)

				expectCancelled := func(entry acp.Entry) {
					abort := f.getAbort(entry)
					assert.ErrorIs(f, abort, acp.ErrCancelled)
					assert.Equal(f, string(expectedShown.Body), string(abort.Shown.Body))
					assert.Equal(f, expectedShown.ContentType, abort.Shown.ContentType)
					assert.Equal(f, entry.Hash, entry.Sum(), "the entry itself is the server's")
				}
				expectCancelled(f.waitForClosingEntry(d))
				if err := <-streamResult; !c.restartClient {
					assert.ErrorIs(f, err, acp.ErrCancelled)
				}
				assert.Equal(f, string(expectedShown.Body), streamed.String())

				f.setOffline(true)
				reload()
				expectCancelled(f.waitForClosingEntry(d))
				for entry, err := range d.History(f.ctx, acp.Range{From: 2}) {
					require.NoError(f, err)
					expectCancelled(entry)
				}
				for item, err := range options.Store.Items(f.ctx, d.ID(), "") {
					require.NoError(f, err)
					assert.Fail(f, "the cancel has left an item", item.Key)
				}
			})
		})
	}
}

func TestCancelReachesADelegatedChildAfterARestart(t *testing.T) {
	type stopFunc func(*fixture, *acp.Dialog) error
	stops := map[string]stopFunc{
		"Cancel":    func(f *fixture, d *acp.Dialog) error { _, err := d.Cancel(f.ctx, 1); return err },
		"Terminate": func(f *fixture, d *acp.Dialog) error { return d.Terminate(f.ctx, "done") },
		"Delete":    func(f *fixture, d *acp.Dialog) error { return d.Delete(f.ctx) },
	}
	// run stops the turn while its second attempt has not yet called Delegate.
	run := func(t *testing.T, restart func(*fixture), stop stopFunc, afterStop func(*fixture, *acptest.Network)) {
		runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
			var runningChildCount atomic.Int32
			child := acptest.Start(f, acp.AgentFunc(func(ctx context.Context, _ *acp.Turn) error {
				runningChildCount.Add(1)
				defer runningChildCount.Add(-1)
				<-ctx.Done()
				return nil
			}), nil)
			f.agent = acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
				_, err := turn.Delegate(ctx, child.Client, "hotel", acptest.Address, acp.Text("Lisbon"))
				return err
			})
			f.restartServer()
			d := f.newDialog()
			f.send(d, "go")
			time.Sleep(time.Second)

			f.agent = newChunkAgent("text/plain", make([]string, 1000)...)
			restart(f)
			child.Client.Close()
			time.Sleep(2 * acp.T1)
			require.EqualValues(f, 1, runningChildCount.Load())
			require.NoError(f, stop(f, d))
			afterStop(f, child.Network)
			time.Sleep(3 * acp.T1)
			assert.Zero(f, runningChildCount.Load(), "the child's turn is still running")
		})
	}
	registerClient := func(f *fixture, network *acptest.Network) {
		f.server.RegisterClient(bt.Client(f, network.Binding(acptest.Principal), acp.ClientOptions{}))
	}
	for restartName, restart := range restartKinds {
		for stopName, stop := range stops {
			t.Run(restartName+"/"+stopName, func(t *testing.T) { run(t, restart, stop, registerClient) })
		}
		t.Run(restartName+"/the child is unreachable until a second restart", func(t *testing.T) {
			run(t, restart, stops["Cancel"], func(f *fixture, network *acptest.Network) {
				network.SetFaults(acptest.Faults{Offline: true})
				registerClient(f, network)
				time.Sleep(time.Minute)
				restart(f)
				network.SetFaults(acptest.Faults{})
				registerClient(f, network)
			})
		})
	}
}

func TestDelegateMayRepeatAName(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		child := acptest.Start(f, acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
			_, err := fmt.Fprint(turn.Reply("text/plain"), turn.Input.Seq)
			return err
		}), nil)
		f.agent = acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
			for _, key := range []string{"first", "second"} {
				reply, err := turn.Delegate(ctx, child.Client, "hotel", acptest.Address, newKeyedText(key, key))
				if err != nil {
					return err
				}
				fmt.Fprintf(turn.Reply("text/plain"), "%s ", reply.Body)
			}
			return nil
		})
		f.restartServer()
		synctest.Wait()
		assert.Equal(f, "1 3 ", f.ask(f.newDialog(), "go"), "both inputs are in one child dialog")
	})
}
