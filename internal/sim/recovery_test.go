package sim

import (
	"context"
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// Narrow races and failures that the simulation meets only now and then, each brought about on purpose.

func newKeyedText(text string) acp.Content {
	return acp.Content{ContentType: "text/plain", Body: []byte(text), Key: "k"}
}

func TestShutdownHandsATurnOverAtOnce(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, newDelayedAgent("a", time.Hour, nil), acp.ServerOptions{})
		must(h.newDialog(ctx).Append(ctx, acp.Text("go")))
		newHost(t, store, newDelayedAgent("b", 0, nil), acp.ServerOptions{})
		synctest.Wait()
		h.Close()
		time.Sleep(time.Second)
		assert.Equal(t, []string{"input go", "output b2"}, getLogTexts(t, store))
	})
}

func TestEventsReportWhyAnAppendIsDeferred(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		disk := &interceptedStore{Store: store}
		d := newHost(t, disk, echoAgent, acp.ServerOptions{}).newDialog(ctx)
		states := collectEvents[acp.StateChange](ctx, d)
		disk.setInterceptor(func(string) error { return fmt.Errorf("writing: %w", syscall.ENOSPC) })
		out := must(d.Send(ctx, acp.Text("go")))
		time.Sleep(time.Minute)
		disk.setInterceptor(nil)
		must(out.Answer(ctx))
		synctest.Wait()
		require.Len(t, states, 3)
		<-states
		assert.ErrorContains(t, (<-states).Err, "disk is full")
		assert.Equal(t, acp.StateChange{State: acp.Active}, <-states)
	})
}

func TestSendHookIsToldOnceOfEachEnd(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, acp.AgentFunc(func(context.Context, *acp.Turn) error { return errDisk }), acp.ServerOptions{})
		ends := make(chan error, 10)
		hooks := acp.Hooks{Send: func(context.Context, acp.ADID) (string, func(error)) { return "", func(err error) { ends <- err } }}
		d := must(h.newClient(acp.ClientOptions{Hooks: hooks}).Initiate(ctx, acptest.Address, nil))
		for range 2 {
			_, _ = d.Ask(ctx, newKeyedText("again"))
			assert.ErrorAs(t, <-ends, new(*acp.AbortError))
		}
		d.Close()
		_, _ = d.Ask(ctx, acp.Text("late"))
		_, _ = d.Send(ctx, acp.Text("late"))
		require.Len(t, ends, 2)
		assert.ErrorIs(t, <-ends, acp.ErrClosed)
	})
}

func TestWithdrawnEventCannotArriveLate(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, echoAgent, acp.ServerOptions{})
		slow := h.newDelayingBinding("APPEND")
		d := must(h.newClientOn(slow, acp.ClientOptions{}).Initiate(ctx, acptest.Address, nil))
		must(d.Checkpoint(ctx)) // after which a plain CHECKPOINT would not move the tail
		out := must(d.Send(ctx, acp.Text("regret")))
		synctest.Wait()
		require.NoError(t, out.Cancel(ctx))
		_, err := out.Wait(ctx)
		close(slow.release)
		require.ErrorIs(t, err, acp.ErrWithdrawn)
		time.Sleep(2 * acp.T1)
		assert.Empty(t, getLogTexts(t, store))
	})
}

func TestCancellingAgainSparesTheKeysNextEvent(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, echoAgent, acp.ServerOptions{}).withLatency(time.Second)
		d := must(h.newClient(acp.ClientOptions{}).Compose(ctx, acptest.Address, nil))
		first := must(d.Send(ctx, newKeyedText("first")))
		require.NoError(t, first.Cancel(ctx))
		second := must(d.Send(ctx, newKeyedText("second")))
		require.NoError(t, first.Cancel(ctx))
		_, err := second.Answer(ctx)
		assert.NoError(t, err)
	})
}

func TestLateRefusalSparesTheKeysNextEvent(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, echoAgent, acp.ServerOptions{Modalities: []string{"text/*"}})
		shared := acp.ClientOptions{Store: acp.NewMemoryStore()}
		far := must(h.withLatency(time.Second).newClient(shared).Initiate(ctx, acptest.Address, nil))
		near := must(h.withLatency(300*time.Millisecond).newClient(shared).Resume(ctx, acptest.Address, far.ID()))
		must(far.Send(ctx, acp.Content{ContentType: "image/png", Key: "k"}))
		time.Sleep(1800 * time.Millisecond) // near has sent it too and was refused; far is about to be
		_, err := near.Ask(ctx, newKeyedText("text"))
		assert.NoError(t, err)
	})
}

func TestResumeOfAnotherProcessOvertakesInitiate(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h, shared := newHost(t, store, echoAgent, acp.ServerOptions{}), acp.ClientOptions{Store: acp.NewMemoryStore()}
		slow := h.newDelayingBinding("INITIATE")
		d := must(h.newClientOn(slow, shared).Compose(ctx, acptest.Address, nil))
		other := must(h.withLatency(time.Second).newClient(shared).Open(ctx, d.ID()))
		time.Sleep(3500 * time.Millisecond) // its 404 is on the way back
		close(slow.release)
		time.Sleep(acp.T1)
		expectEcho(t, ctx, other, "it has not expired")
	})
}

func TestAnotherProcessDiscardsDuringResume(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, echoAgent, acp.ServerOptions{CheckpointEvery: 3})
		shared := acp.ClientOptions{Store: acp.NewMemoryStore(), Discard: true}
		d := must(h.newClient(shared).Initiate(ctx, acptest.Address, nil))
		rollbacks := collectEvents[acp.Rollback](ctx, d)
		other := must(h.withLatency(time.Second).newClient(shared).Open(ctx, d.ID()))
		time.Sleep(2500 * time.Millisecond) // its RESUME names an empty replica
		expectEcho(t, ctx, d, "one")
		expectEcho(t, ctx, d, "two")
		time.Sleep(2 * acp.T1)
		assert.Equal(t, acp.Active, other.State())
		assert.Empty(t, rollbacks)
	})
}

func TestFailedResumeKeepsAnotherProcessesEvents(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h, shared := newHost(t, store, echoAgent, acp.ServerOptions{}).withLatency(time.Second), acp.ClientOptions{Store: acp.NewMemoryStore()}
		unknown := acp.NewADID()
		go func() { _, _ = h.newClient(shared).Resume(ctx, acptest.Address, unknown) }()
		synctest.Wait()
		d := must(h.newClient(shared).Open(ctx, unknown))
		must(d.Send(ctx, acp.Text("keep me")))
		time.Sleep(2 * acp.T1)
		assert.Len(t, must(d.Pending(ctx)), 1)
	})
}

func TestFailedReadDoesNotFailAnEvent(t *testing.T) {
	for n := range int64(3) {
		runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
			disk := &interceptedStore{Store: acp.NewMemoryStore()}
			d := must(newHost(t, store, echoAgent, acp.ServerOptions{}).newClient(acp.ClientOptions{Store: disk}).Initiate(ctx, acptest.Address, nil))
			must(d.Ask(ctx, newKeyedText("first")))
			var reads atomic.Int64
			disk.setInterceptor(func(step string) error {
				if step == "records" && reads.Add(1) == n+1 {
					return errDisk
				}
				return nil
			})
			if out, err := d.Send(ctx, newKeyedText("first")); err == nil {
				_, err = out.Answer(ctx)
				assert.NoError(t, err)
			}
		})
	}
}

// itemFailingStore is a store whose next read of an item fails once it is armed.
type itemFailingStore struct {
	acp.Store
	armed atomic.Bool
}

func (s *itemFailingStore) Item(ctx context.Context, id acp.ADID, key string) ([]byte, error) {
	if s.armed.Swap(false) {
		return nil, errDisk
	}
	return s.Store.Item(ctx, id, key)
}

func TestKeyWithOtherContentIsNeverCalledQueued(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		disk := &itemFailingStore{Store: acp.NewMemoryStore()}
		d := must(newHost(t, store, echoAgent, acp.ServerOptions{}).newClient(acp.ClientOptions{Store: disk}).Initiate(ctx, acptest.Address, nil))
		must(d.Ask(ctx, newKeyedText("first")))
		disk.armed.Store(true)
		_, err := d.Send(ctx, newKeyedText("other"))
		require.ErrorIs(t, err, errDisk)
		assert.NotErrorIs(t, err, acp.ErrQueued)
	})
}

func TestDiscardWaitsForAnAttachedDevice(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, echoAgent, acp.ServerOptions{CheckpointEvery: 3, Discard: true})
		d, far := h.newDialog(ctx), h.withLatency(0)
		gaps := collectEvents[acp.Gap](ctx, far.resumeOnNewClient(ctx, d))
		far.net.SetFaults(acptest.Faults{Rate: 1000})
		for range 5 {
			expectEcho(t, ctx, d, "more")
		}
		time.Sleep(time.Minute)
		assert.Empty(t, gaps)
		assert.Greater(t, must(acp.Inspect(ctx, store, d.ID())).MinSeq, uint64(10))
	})
}

func TestProgressGoesOnAcrossReplicas(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			for _, word := range []string{"one", "two", "three"} {
				must(t.Reply("text/plain").Write([]byte(word)))
				sleep(ctx, 10*time.Second)
			}
			return nil
		}), acp.ServerOptions{})
		// Without a bus the other replica has no progress, and answers RETRIEVE with 404.
		other := newHost(t, store, echoAgent, acp.ServerOptions{})
		route := &switchableBinding{}
		route.target.Store(h)
		d := must(h.newClientOn(route, acp.ClientOptions{}).Initiate(ctx, acptest.Address, nil))
		progress := collectEvents[acp.Progress](ctx, d)
		out := must(d.Send(ctx, acp.Text("go")))
		time.Sleep(9900 * time.Millisecond)
		h.net.SetFaults(acptest.Faults{DatagramLoss: 1})
		time.Sleep(120 * time.Millisecond) // "two" is lost
		h.net.SetFaults(acptest.Faults{Latency: 100 * time.Millisecond})
		time.Sleep(150 * time.Millisecond) // the client knows that, and has no answer yet
		for _, next := range []*host{other, h} {
			route.target.Swap(next).net.Break()
			time.Sleep(2 * time.Second)
		}
		must(out.Answer(ctx))
		shown := ""
		for len(progress) > 0 {
			shown += string((<-progress).Data)
		}
		assert.Equal(t, "onetwothree", shown)
	})
}

// A switchableBinding is a binding that dials the host that a test has chosen.
type switchableBinding struct{ target atomic.Pointer[host] }

func (r *switchableBinding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	return r.target.Load().net.Binding(acptest.Principal).Dial(ctx, address)
}

// The replica has discarded entry 3 when it restarts at the checkpoint of a forked log, so no digest shows the fork to a reader.
func TestReaderThatResumesJustBeforeARollbackGetsAGap(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		clientOptions := acp.ClientOptions{Store: acp.NewMemoryStore(), Discard: true}
		serverOptions := acp.ServerOptions{CheckpointEvery: 3, Discard: true}
		h, backup := newHost(t, store, echoAgent, serverOptions), acp.NewMemoryStore()
		client := h.newClient(clientOptions)
		d := must(client.Initiate(ctx, acptest.Address, nil))
		require.NoError(t, backup.Commit(ctx, []acp.Write{{Head: must(store.Load(ctx, d.ID()))}})[0])
		appendUntilCheckpoint := func(text string) {
			for range 3 {
				must(h.Dialog(d.ID()).Append(ctx, acp.Text(text)))
			}
			time.Sleep(time.Second)
		}
		appendUntilCheckpoint("old")
		client.Close()

		h = newHost(t, backup, echoAgent, serverOptions)
		h.resumeOnNewClient(ctx, d) // its acknowledgement lets the server discard
		appendUntilCheckpoint("new")
		client = h.newClient(clientOptions)
		must(client.Open(ctx, d.ID()))
		time.Sleep(time.Second)
		client.Close()

		for event, err := range must(h.newClient(clientOptions).Open(ctx, d.ID())).Events(ctx, 3) {
			require.Equal(t, acp.Gap{After: 3, Next: 4}, must(event, err))
			break
		}
	})
}
