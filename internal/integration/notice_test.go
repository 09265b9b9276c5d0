package integration

import (
	"context"
	"fmt"
	"io"
	"iter"
	"slices"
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

// A fleetReplica is a server on a shared memory store, with a network and a client of its own. It is its own
// [acp.Store], which counts its calls. Notices take no virtual time, so what is prompt has not come from polling.
type fleetReplica struct {
	acp.Store
	subscribers *sync.Map // by address
	server      *acp.Server
	client      *acp.Client

	sentCount, receivedCount, commitCount, readCount atomic.Int64
	isFailing                                        atomic.Bool
}

func startFleet(t *testing.T, replicaCount int, agent acp.Agent) (replicas []*fleetReplica) {
	store, subscribers := acp.NewMemoryStore(), new(sync.Map)
	for range replicaCount {
		r, network := &fleetReplica{Store: store, subscribers: subscribers}, acptest.NewNetwork(1)
		var err error
		r.server, err = acp.NewServer(agent, &acp.ServerOptions{Store: r, Authorize: func(context.Context, acp.Request) error { return nil }})
		require.NoError(t, err)
		t.Cleanup(func() { r.server.Close() })
		listener := network.Listen(acptest.Agent)
		go func() { _ = r.server.Serve(listener) }()
		r.client, err = acp.NewClient(network.Binding(acptest.Principal), &acp.ClientOptions{Store: acp.NewMemoryStore()})
		require.NoError(t, err)
		t.Cleanup(func() { r.client.Close() })
		replicas = append(replicas, r)
	}
	synctest.Wait()
	return replicas
}

// open resumes a dialog, or for the zero ADID initiates one.
func (r *fleetReplica) open(t *testing.T, id acp.ADID) (d *acp.Dialog) {
	var err error
	if id.IsZero() {
		d, err = r.client.Initiate(t.Context(), acptest.Address, nil)
	} else {
		d, err = r.client.Resume(t.Context(), acptest.Address, id)
	}
	require.NoError(t, err)
	synctest.Wait()
	return d
}

func (r *fleetReplica) Commit(ctx context.Context, writes []acp.Write) []error {
	if r.isFailing.Load() {
		return slices.Repeat([]error{errTransient}, len(writes))
	}
	r.commitCount.Add(int64(len(writes)))
	return r.Store.Commit(ctx, writes)
}

func (r *fleetReplica) Load(ctx context.Context, id acp.ADID) (acp.Head, error) {
	r.readCount.Add(1)
	return r.Store.Load(ctx, id)
}

func (r *fleetReplica) Item(ctx context.Context, id acp.ADID, key string) ([]byte, error) {
	r.readCount.Add(1)
	return r.Store.Item(ctx, id, key)
}

func (r *fleetReplica) Items(ctx context.Context, id acp.ADID, prefix string) iter.Seq2[acp.Item, error] {
	r.readCount.Add(1)
	return r.Store.Items(ctx, id, prefix)
}

func (r *fleetReplica) Publish(notice []byte) { r.PublishTo(0, notice) }

func (r *fleetReplica) PublishTo(address uint64, notice []byte) {
	r.sentCount.Add(1)
	for subscriber, handle := range r.subscribers.Range {
		if address == 0 || address == subscriber {
			handle.(func([]byte))(slices.Clone(notice))
		}
	}
}

func (r *fleetReplica) Subscribe(ctx context.Context, handle func([]byte)) {
	r.SubscribeAt(ctx, 0, handle)
}

func (r *fleetReplica) SubscribeAt(ctx context.Context, address uint64, handle func([]byte)) {
	r.subscribers.Store(address, func(notice []byte) {
		r.receivedCount.Add(1)
		handle(notice)
	})
	<-ctx.Done()
	r.subscribers.Delete(address)
}

func runOneTurn(t *testing.T, d *acp.Dialog) {
	_, err := d.Ask(t.Context(), acp.Text("hello"))
	require.NoError(t, err)
	synctest.Wait()
}

func getTailSeq(t *testing.T, d *acp.Dialog) uint64 {
	info, err := d.Info(t.Context())
	require.NoError(t, err)
	return info.Tail.Seq
}

func TestReplicaReceivesOnlyTheNoticesOfItsDialogs(t *testing.T) {
	const turnCount = 10
	for _, replicaCount := range []int{2, 8} {
		synctest.Test(t, func(t *testing.T) {
			replicas := startFleet(t, replicaCount, echoAgent)
			var dialogs []*acp.Dialog
			for _, r := range replicas {
				dialogs = append(dialogs, r.open(t, acp.ADID{}))
			}
			secondDevice := replicas[1].open(t, dialogs[0].ID())
			runTurns := func() (receivedCounts []int64) {
				for _, r := range replicas {
					r.receivedCount.Store(0)
				}
				for _, d := range slices.Repeat(dialogs, turnCount) {
					runOneTurn(t, d)
				}
				for _, r := range replicas {
					receivedCounts = append(receivedCounts, r.receivedCount.Load())
				}
				return receivedCounts
			}

			counts := runTurns()
			assert.EqualValues(t, 2*turnCount, getTailSeq(t, secondDevice))
			assert.LessOrEqual(t, counts[0], int64(turnCount), "subscriptions to progress")
			assert.InDelta(t, 3*turnCount, counts[1], turnCount, "two commits in each turn, and perhaps its progress")
			for i, r := range replicas[2:] {
				assert.Zero(t, counts[2+i])
				assert.Zero(t, r.sentCount.Load())
			}

			require.NoError(t, secondDevice.Close())
			synctest.Wait()
			assert.Equal(t, make([]int64, replicaCount), runTurns())
		})
	}
}

func TestNoticesReachMoreReplicasThanAHeadLists(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := startFleet(t, 20, echoAgent)
		devices := []*acp.Dialog{replicas[0].open(t, acp.ADID{})}
		for _, r := range replicas[1:] {
			devices = append(devices, r.open(t, devices[0].ID()))
		}
		for expectedSeq := uint64(2); len(devices) > 0; devices, expectedSeq = devices[1:], expectedSeq+2 {
			runOneTurn(t, devices[0])
			for _, d := range devices {
				require.Equal(t, expectedSeq, getTailSeq(t, d))
			}
			require.NoError(t, devices[0].Close())
			synctest.Wait()
		}
	})
}

func TestProgressAndCancelReachAReplicaWithoutClients(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var hasEnded atomic.Bool
		replicas := startFleet(t, 2, acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
			_, err := io.WriteString(turn.Reply("text/plain"), "so far")
			<-ctx.Done()
			hasEnded.Store(true)
			return err
		}))
		d := replicas[0].open(t, acp.ADID{})
		input, err := replicas[1].server.Dialog(d.ID()).Start(t.Context(), acp.Text("work"))
		require.NoError(t, err)
		synctest.Wait()
		start := time.Now()
		abort, err := d.Cancel(t.Context(), input.Seq)
		require.NoError(t, err)
		synctest.Wait()
		assert.Contains(t, string(abort.Body), "so far")
		assert.True(t, hasEnded.Load())
		assert.Equal(t, start, time.Now())
	})
}

func TestFramesCrossReplicasOutsideATurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := startFleet(t, 3, echoAgent)
		d := replicas[0].open(t, acp.ADID{})
		remote := replicas[1].server.Dialog(d.ID())
		speaker, err := remote.StartTrack(t.Context(), "speaker", "audio/opus")
		require.NoError(t, err)
		microphone, err := d.StartTrack(t.Context(), "microphone", "audio/opus")
		require.NoError(t, err)
		go func() {
			for frame, err := range remote.Frames(t.Context()) {
				if err == nil {
					assert.NoError(t, speaker.Send(fmt.Appendf(nil, "echo of %s", frame.Data)))
				}
			}
		}()
		time.AfterFunc(time.Millisecond, func() { assert.NoError(t, microphone.Send([]byte("a"))) })
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		for frame, err := range d.Frames(ctx) {
			require.NoError(t, err)
			assert.Equal(t, "echo of a", string(frame.Data))
			break
		}
		assert.Zero(t, replicas[2].receivedCount.Load())
	})
}

func TestTurnWithStepsReadsNothing(t *testing.T) {
	const stepCount = 5
	synctest.Test(t, func(t *testing.T) {
		r := startFleet(t, 1, acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) (err error) {
			for i := 0; i < stepCount && err == nil; i++ {
				time.Sleep(time.Microsecond) // as on a real clock
				_, err = acp.Step(ctx, turn, fmt.Sprint(i), func(context.Context, string) (int, error) { return i, nil })
			}
			return err
		}))[0]
		d := r.open(t, acp.ADID{})
		assert.EqualValues(t, 1, r.commitCount.Swap(0))
		r.readCount.Store(0)
		runOneTurn(t, d)
		assert.Zero(t, r.readCount.Load())
		assert.EqualValues(t, stepCount+2, r.commitCount.Load())
		for item, err := range r.Items(t.Context(), d.ID(), "t/") {
			require.NoError(t, err)
			assert.Fail(t, "an item outlasts its run", item.Key)
		}
	})
}

func TestFinishedRunLeavesNoItemThatAnotherReplicaWrote(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var replicas []*fleetReplica
		replicas = startFleet(t, 2, acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
			_, err := acp.Step(ctx, turn, fmt.Sprint(turn.Attempt), func(context.Context, string) (int, error) { return 0, nil })
			if turn.Attempt < 3 { // the turn moves to the other replica
				replicas[0].isFailing.Store(turn.Attempt == 1)
				replicas[1].isFailing.Store(turn.Attempt == 2)
				<-ctx.Done()
			}
			return err
		}))
		d := replicas[0].open(t, acp.ADID{})
		runOneTurn(t, d)
		for item, err := range replicas[0].Items(t.Context(), d.ID(), "t/") {
			require.NoError(t, err)
			assert.Fail(t, "an item outlasts its run", item.Key)
		}
	})
}

func TestStepDoesNotStartAfterACancel(t *testing.T) {
	for name, c := range map[string]struct {
		replicaIndex int
		delay        time.Duration
	}{"on this server": {0, 0}, "on another server, whose notice is lost": {1, 0}, "the same, a round trip later": {1, 200 * time.Microsecond}} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var replicas []*fleetReplica
				stepErrors := make(chan error, 1)
				replicas = startFleet(t, 2, acp.AgentFunc(func(_ context.Context, turn *acp.Turn) error {
					replicas[0].subscribers.Clear()
					assert.NoError(t, replicas[c.replicaIndex].server.Dialog(turn.ID()).Cancel(t.Context(), turn.Input.Seq, "stop"))
					time.Sleep(c.delay)
					_, err := acp.Step(t.Context(), turn, "pay", func(context.Context, string) (int, error) {
						t.Error("the step has started")
						return 0, nil
					})
					stepErrors <- err
					return err
				}))
				_, err := replicas[0].open(t, acp.ADID{}).Send(t.Context(), acp.Text("pay"))
				require.NoError(t, err)
				assert.ErrorIs(t, <-stepErrors, acp.ErrCancelled)
			})
		})
	}
}

func TestReadsSucceedWhileAWatcherCannotBeStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replicas := startFleet(t, 2, echoAgent)
		d := replicas[0].open(t, acp.ADID{})
		runOneTurn(t, d)
		remote := replicas[1].server.Dialog(d.ID())
		require.NoError(t, remote.SetState(t.Context(), "count", 1))

		replicas[1].isFailing.Store(true)
		var lastSeqs [2]atomic.Uint64
		for i := range lastSeqs {
			go func() {
				for event, err := range remote.EventsAfter(t.Context(), acp.Position{}) {
					if e, ok := event.(acp.Entry); ok && err == nil {
						lastSeqs[i].Store(e.Seq)
					}
				}
			}()
			synctest.Wait()
			assert.EqualValues(t, 2, lastSeqs[i].Load(), "reader %d", i)
		}
		count, err := remote.GetState[int](t.Context(), "count")
		require.NoError(t, err)
		assert.Equal(t, 1, count)

		replicas[1].isFailing.Store(false)
		time.Sleep(time.Second)
		runOneTurn(t, d)
		assert.EqualValues(t, 4, lastSeqs[0].Load(), "the replica watches the dialog once it can commit")
	})
}
