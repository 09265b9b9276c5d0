package sim

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// Failures that people meet with agents. Those that depend on the binding are in acptest.TestBinding.

// newDelayedAgent answers with its name and attempt after a time, and tells why its context ended.
func newDelayedAgent(name string, duration time.Duration, causes chan<- error) acp.Agent {
	return acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		if !sleep(ctx, duration) && causes != nil {
			causes <- context.Cause(ctx)
		}
		fmt.Fprint(t.Reply("text/plain"), name, t.Attempt)
		return nil
	})
}

// newFailingInterceptor returns an interceptor that fails from its nth step on, and first calls onFirstFailure.
func newFailingInterceptor(n int, onFirstFailure func()) func(string) error {
	var steps atomic.Int64
	return func(string) error {
		step := steps.Add(1)
		if step == int64(n) {
			onFirstFailure()
		}
		if step >= int64(n) {
			return errDisk
		}
		return nil
	}
}

func TestClientDiesAtEveryStepOfItsFirstInput(t *testing.T) {
	for n, died := 1, true; died; n++ {
		runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
			h, disk := newHost(t, store, echoAgent, acp.ServerOptions{}).withLatency(time.Millisecond), &interceptedStore{Store: acp.NewMemoryStore()}
			first := h.newClient(acp.ClientOptions{Store: disk})
			must(must(first.Compose(ctx, acptest.Address, nil)).Send(ctx, acp.Text("once")))
			var dead atomic.Bool
			disk.setInterceptor(newFailingInterceptor(n, func() { dead.Store(true); h.net.Break() }))
			time.Sleep(time.Second)
			first.Close()
			died = dead.Load()

			second := h.newClient(acp.ClientOptions{Store: disk.Store})
			for info, err := range second.Dialogs(ctx) {
				must(second.Open(ctx, must(info, err).ID))
			}
			time.Sleep(time.Second)
			expected := []string{"input once", "output once"}
			assert.Equal(t, expected, getLogTexts(t, store), "step %d", n)
			assert.Equal(t, expected, getLogTexts(t, disk.Store), "step %d", n)
			assert.True(t, died || n > 6, "the test has too few steps")
		})
	}
}

func TestServerDiesAtEveryStepOfACommit(t *testing.T) {
	for n, died := 1, true; died; n++ {
		runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
			disk := &interceptedStore{Store: store}
			h := newHost(t, disk, echoAgent, acp.ServerOptions{})
			d := h.newDialog(ctx)
			var dead atomic.Bool
			disk.setInterceptor(newFailingInterceptor(n, func() { dead.Store(true); h.net.Break() }))
			content := acp.Content{ContentType: "text/plain", Body: []byte("once"), Key: "order-1"}
			out := must(d.Send(ctx, content))
			synctest.Wait()
			died = dead.Load()
			h.Close()

			newHost(t, store, echoAgent, acp.ServerOptions{}).listenOn(h.net)
			_, err := out.Answer(ctx)
			require.NoError(t, err)
			assert.Equal(t, []string{"input once", "output once"}, getLogTexts(t, store), "step %d", n)
			assert.NotNil(t, must(store.Item(ctx, d.ID(), "k/"+string(acptest.Principal)+" order-1")), "the key is indexed")
			assert.True(t, died || n > 4, "the test has too few steps")
		})
	}
}

func TestStaleReplicaOverwritesNothing(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		a, b := newHost(t, store, echoAgent, acp.ServerOptions{}), newHost(t, store, echoAgent, acp.ServerOptions{})
		d := a.newDialog(ctx)
		other := b.resumeOnNewClient(ctx, d) // keeps b's view in memory
		var expected []string
		for i := range 10 { // no time passes, so neither polls
			text := fmt.Sprint(i)
			assert.EqualValues(t, i+1, must([]*host{a, b}[i%2].Dialog(d.ID()).Append(ctx, acp.Text(text))).Seq)
			expected = append(expected, "output "+text)
		}
		assert.Equal(t, expected, getLogTexts(t, store))
		expectEcho(t, ctx, other, "and on")
	})
}

func TestCancelRacesTheReply(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		const latency = time.Millisecond
		random := newLockedRand(1, 0)
		h := newHost(t, store, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			sleep(ctx, pickOne(random, latency, 2*latency, 2*latency, 3*latency)) // CANCEL takes two
			return echoAgent(ctx, t)
		}), acp.ServerOptions{}).withLatency(latency)
		d := h.newDialog(ctx)
		var expected []string
		winners := map[acp.EntryType]int{}
		for range 1000 {
			closingEntry := must(d.Cancel(ctx, must(d.Append(ctx, acp.Text("go"))).Seq))
			winners[closingEntry.Type]++
			expected = append(expected, "input go", map[acp.EntryType]string{acp.Abort: "abort", acp.Output: "output go"}[closingEntry.Type])
		}
		time.Sleep(time.Second)
		assert.Equal(t, expected, getLogTexts(t, store))
		assert.Len(t, winners, 2)
	})
}

// countBlockedGoroutines counts the test's own goroutines. runtime.NumGoroutine also counts those that run finalizers, or are just ending.
func countBlockedGoroutines() int {
	synctest.Wait()
	stacks := make([]byte, 1<<20)
	// The runtime adds the minutes for a goroutine that has been blocked that long in real time.
	isBlocked := regexp.MustCompile(`\(durable\)(, \d+ minutes)?, synctest bubble`)
	return len(isBlocked.FindAllIndex(stacks[:runtime.Stack(stacks, true)], -1))
}

func TestAbandonedDialogsLeaveNothing(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, echoAgent, acp.ServerOptions{})
		abandon := func(n int) {
			for range n {
				client := must(acp.NewClient(h.net.Binding(acptest.Principal), &acp.ClientOptions{Store: acp.NewMemoryStore()}))
				expectEcho(t, ctx, must(client.Initiate(ctx, acptest.Address, &acp.DialogOptions{TTL: time.Second})), "bye")
				client.Close()
				time.Sleep(time.Millisecond)
			}
			time.Sleep(2 * acp.T2) // they expire, and the store forgets them too
		}
		const n = 5 * defaultSeeds
		abandon(1)
		goroutines := countBlockedGoroutines()
		require.NotZero(t, goroutines)
		abandon(n / 2) // grows the maps, which keep their size
		before := measureHeap()
		abandon(n / 2)
		assert.Equal(t, goroutines, countBlockedGoroutines())
		assert.Less(t, measureHeap()-before, int64(256<<10))
	})
}

func TestTwoDialogsStreamApart(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		h := newHost(t, store, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			for i := 0; i < 40 && sleep(ctx, 100*time.Millisecond); i++ {
				// Some pieces are more than a burst of datagrams, and more than one RETRIEVE.
				fmt.Fprint(t.Reply("text/plain"), i, strings.Repeat(string(t.Input.Body), 1<<(i%18)))
			}
			sleep(ctx, 20*time.Second)
			return nil
		}), acp.ServerOptions{})
		client := h.newClient(acp.ClientOptions{})
		var streams sync.WaitGroup
		for _, letter := range []string{"a", "b"} {
			d := must(client.Initiate(ctx, acptest.Address, nil))
			progress := collectEvents[acp.Progress](ctx, d)
			streams.Go(func() {
				var streamed, shown bytes.Buffer
				answer := must(must(d.Send(ctx, acp.Text(letter))).Stream(ctx, &streamed))
				for len(progress) > 0 {
					p := <-progress
					assert.Equal(t, shown.Len(), p.Offset)
					shown.Write(p.Data)
				}
				assert.Equal(t, strings.Repeat(letter, 4), string(answer.Body[6:10]))
				assert.True(t, bytes.Equal(answer.Body, streamed.Bytes()), "what was streamed is the answer")
				assert.True(t, bytes.Equal(answer.Body, shown.Bytes()), "all of it came as progress")
			})
		}
		h.net.SetFaults(acptest.Faults{Latency: 10 * time.Millisecond, Jitter: 50 * time.Millisecond, DatagramLoss: 0.2})
		time.Sleep(2 * time.Second)
		h.net.Break()
		streams.Wait()
	})
}

func TestLongTurnRunsOnce(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		d := newHost(t, store, newDelayedAgent("a", time.Minute, nil), acp.ServerOptions{}).newDialog(ctx)
		newHost(t, store, newDelayedAgent("b", 0, nil), acp.ServerOptions{})
		assert.Equal(t, "a1", string(must(d.Ask(ctx, acp.Text("go"))).Body))
	})
}

func TestPausedReplicaCannotAnswer(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		disk, wake := &interceptedStore{Store: store}, make(chan struct{})
		d := newHost(t, disk, newDelayedAgent("a", time.Second, nil), acp.ServerOptions{}).newDialog(ctx)
		out := must(d.Send(ctx, acp.Text("go")))
		must(out.Wait(ctx))
		disk.setInterceptor(func(string) error { <-wake; return nil })
		newHost(t, store, newDelayedAgent("b", 10*time.Second, nil), acp.ServerOptions{})
		time.Sleep(8 * time.Second) // b is in the turn, and a's answer is about to be written
		close(wake)
		assert.Equal(t, "b2", string(must(out.Answer(ctx)).Body))
		assert.Equal(t, []string{"input go", "output b2"}, getLogTexts(t, store))
	})
}

func TestCancelThroughAnotherReplica(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		causes := make(chan error, 1)
		d := newHost(t, store, newDelayedAgent("a", time.Hour, causes), acp.ServerOptions{}).newDialog(ctx)
		input := must(d.Append(ctx, acp.Text("go")))
		d.Close()
		start := time.Now()
		must(newHost(t, store, echoAgent, acp.ServerOptions{}).resumeOnNewClient(ctx, d).Cancel(ctx, input.Seq))
		assert.ErrorIs(t, <-causes, acp.ErrCancelled)
		assert.Less(t, time.Since(start), time.Second)
		assert.Equal(t, []string{"input go", "abort"}, getLogTexts(t, store))
	})
}

func TestServerDiesInMidTurn(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		disk := &interceptedStore{Store: store}
		h := newHost(t, disk, newDelayedAgent("a", time.Hour, nil), acp.ServerOptions{})
		out := must(h.newDialog(ctx).Send(ctx, acp.Text("go")))
		must(out.Wait(ctx))
		disk.setInterceptor(newFailingInterceptor(0, nil))
		h.Close()
		newHost(t, store, newDelayedAgent("b", 0, nil), acp.ServerOptions{}).listenOn(h.net)
		must(out.Answer(ctx))
		assert.Equal(t, []string{"input go", "output b2"}, getLogTexts(t, store))
	})
}

// writeSizeStore is a store that notes the largest write.
type writeSizeStore struct {
	acp.Store
	maxRecordCount, totalRecordCount atomic.Int64
}

func (p *writeSizeStore) Commit(ctx context.Context, writes []acp.Write) []error {
	n := int64(len(writes[0].Records))
	p.maxRecordCount.Store(max(p.maxRecordCount.Load(), n))
	p.totalRecordCount.Add(n)
	time.Sleep(10 * time.Millisecond) // the network is faster than this disk
	return p.Store.Commit(ctx, writes)
}

func TestLongReplayComesInBoundedParts(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		const n, size = 25 * defaultSeeds, 2000
		h := newHost(t, store, echoAgent, acp.ServerOptions{CheckpointEvery: 2 * n})
		d := h.newDialog(ctx)
		d.Close()
		synctest.Wait()
		for range n {
			must(h.Dialog(d.ID()).Append(ctx, acp.Content{Body: make([]byte, size)}))
		}
		disk := &writeSizeStore{Store: acp.NewMemoryStore()}
		must(h.newClient(acp.ClientOptions{Store: disk}).Resume(ctx, acptest.Address, d.ID()))
		assert.EqualValues(t, n, disk.totalRecordCount.Load())
		assert.Equal(t, must(acp.Inspect(ctx, store, d.ID())).Tail, must(acp.Inspect(ctx, disk, d.ID())).Tail)
		assert.Less(t, disk.maxRecordCount.Load()*size, int64(32<<20), "bytes that waited for the disk")
	})
}

func TestFiveQuietMinutes(t *testing.T) {
	runScripted(t, func(t *testing.T, ctx context.Context, store acp.Store) {
		d := newHost(t, store, echoAgent, acp.ServerOptions{}).newDialog(ctx)
		states := collectEvents[acp.StateChange](ctx, d)
		time.Sleep(5 * time.Minute)
		assert.Equal(t, acp.StateChange{State: acp.Active}, <-states)
		assert.Empty(t, states)
		expectEcho(t, ctx, d, "still there")
	})
}
