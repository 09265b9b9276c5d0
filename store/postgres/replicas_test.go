//go:build unix

package postgres

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/internal/wait"
)

var chaosTime = flag.Duration("chaos", 0, "how long TestChaos goes on after its first round of faults")

// These tests wait for leases, not for the processor, so all run at once whatever -parallel says.
func TestReplicas(t *testing.T) {
	t.Parallel()
	var wg sync.WaitGroup
	for name, test := range map[string]func(*replicaFixture){
		"ProgressAndCancelCrossOver": testProgressAndCancelAcrossReplicas,
		"LostNoticesAndStaleViews":   testLostNotices,
		"ALongTurnRunsOnce":          testLongTurnRunsOnce,
		"ADeadReplicasTurnMoves":     testTurnMovesFromKilledReplica,
		"APausedReplicaIsFenced":     testPausedReplicaIsFenced,
		"ShutdownHandsOver":          testShutdownReleasesTurn,
		"Expiry":                     testExpiry,
	} {
		wg.Go(func() { t.Run(name, func(t *testing.T) { test(newReplicaFixture(t, pgtest.URL(t))) }) })
	}
	wg.Go(func() { t.Run("DatabaseGoesDown", testDatabaseOutage) })
	wg.Go(func() { t.Run("DatabaseIsRestored", testDatabaseRestore) })
	wg.Wait()
}

func testProgressAndCancelAcrossReplicas(f *replicaFixture) {
	a, b := f.startReplica("a"), f.startReplica("b")
	phone := f.initiate(a)
	f.send(phone, "1h think")
	a.waitForOutput("began think")

	laptop := f.resume(phone.ID(), b)
	assert.Equal(f, "think by a", string(waitForEvent[acp.Progress](f, laptop, 1).Data))
	closing, err := laptop.Cancel(f.ctx, 1)
	require.NoError(f, err)
	assert.Equal(f, acp.Abort, closing.Type)
	a.waitForOutput("ended think " + acp.ErrCancelled.Error())
	assert.Equal(f, closing.Hash, waitForEvent[acp.Entry](f, phone, 1).Hash)
	assert.Empty(f, b.getOutput("began"))

	answer := f.waitForAnswer(f.send(phone, "0s more"))
	assert.Equal(f, answer, string(waitForEvent[acp.Entry](f, laptop, 3).Body))
}

// Neither replica is notified of the other's commits, so each keeps writing from a stale view.
func testLostNotices(f *replicaFixture) {
	phone := f.initiate(f.startReplica("non-publishing"))
	devices := []*acp.Dialog{phone, f.resume(phone.ID(), f.startReplica("non-publishing"))}
	var expected []string
	var sent []*acp.Outgoing
	for i := range 10 {
		sent = append(sent, f.send(devices[i%2], fmt.Sprint("0s ", i)))
		expected = append(expected, fmt.Sprint("input: 0s ", i), fmt.Sprint("output: ", i, " by non-publishing"))
	}
	for _, out := range sent {
		f.waitForAnswer(out)
	}
	for _, d := range devices {
		waitForEvent[acp.Entry](f, d, uint64(len(expected)-1))
	}
	assert.ElementsMatch(f, expected, f.readHistory(phone))
	assert.Equal(f, f.readHistory(phone), f.readHistory(devices[1]))
}

func testLongTurnRunsOnce(f *replicaFixture) {
	a, b := f.startReplica("a"), f.startReplica("b")
	assert.Equal(f, "long by a", f.waitForAnswer(f.send(f.initiate(a), "8s long")))
	assert.Len(f, a.getOutput("began"), 1)
	assert.Empty(f, b.getOutput("began"))
}

// startTurnOnA starts two replicas, and a turn on the first.
func startTurnOnA(f *replicaFixture, input string) (a, b *replica, d *acp.Dialog) {
	a, b = f.startReplica("a"), f.startReplica("b")
	d = f.initiate(a)
	f.send(d, input)
	a.waitForOutput("began")
	return a, b, d
}

func testTurnMovesFromKilledReplica(f *replicaFixture) {
	a, b, d := startTurnOnA(f, "2s work")
	a.stop(syscall.SIGKILL)
	died := time.Now()
	b.waitForOutput("began work")
	assert.Less(f, time.Since(died), 10*time.Second)
	assert.Equal(f, "work by b", string(waitForEvent[acp.Entry](f, f.resume(d.ID(), b), 1).Body))
}

func testPausedReplicaIsFenced(f *replicaFixture) {
	a, b, d := startTurnOnA(f, "2s work")
	a.signal(syscall.SIGSTOP)
	b.waitForOutput("began work")
	a.signal(syscall.SIGCONT) // its answer is ready, and the other's is not
	a.waitForOutput("ended work")
	waitForEvent[acp.Entry](f, d, 1)
	f.waitForAnswer(f.send(d, "0s next"))
	assert.Equal(f, []string{"input: 2s work", "output: work by b", "input: 0s next"}, f.readHistory(d)[:3])
}

func testShutdownReleasesTurn(f *replicaFixture) {
	a, b, d := startTurnOnA(f, "1h work")
	a.stop(syscall.SIGTERM)
	b.waitForOutput("began work")
	assert.Equal(f, []string{"began work attempt 2"}, b.getOutput("began"))
	closing, err := f.resume(d.ID(), b).Cancel(f.ctx, 1)
	require.NoError(f, err)
	assert.EqualValues(f, 2, closing.Seq, "the shutdown aborted nothing")
}

func testExpiry(f *replicaFixture) {
	replicas, store := []*replica{f.startReplica("a"), f.startReplica("b"), f.startReplica("c")}, open(f, f.url)
	var dialogs []*acp.Dialog
	for _, r := range replicas {
		client := f.newClient(acp.Hooks{}, r)
		for range 5 {
			d, err := client.Initiate(f.ctx, f.getAddress(), &acp.DialogOptions{TTL: 3 * time.Second})
			require.NoError(f, err)
			f.waitForAnswer(f.send(d, "0s text"))
			dialogs = append(dialogs, d)
		}
	}
	attached := dialogs[0]
	for _, d := range dialogs[1:] {
		require.NoError(f, d.Close())
	}
	f.waitUntil("only the attached dialog is left", func() bool {
		left, _, err := store.Usage(f.ctx, f.principal.Identity())
		require.NoError(f, err)
		return left <= 1
	})
	var records int
	require.NoError(f, store.query(f.ctx, "SELECT count(*) FROM acp_records", nil, []any{&records}, nil))
	assert.Equal(f, 2, records)
	_, err := f.newClient(acp.Hooks{}, replicas[2]).Resume(f.ctx, f.getAddress(), dialogs[1].ID())
	assert.ErrorIs(f, err, acp.ErrNotFound)
	assert.Equal(f, "still by a", f.waitForAnswer(f.send(attached, "0s still")))
}

func testDatabaseOutage(t *testing.T) {
	db := pgtest.NewCluster(t)
	f := newReplicaFixture(t, db.URL)
	a := f.startReplica("a")
	var unavailable atomic.Bool
	d, err := f.newClient(acp.Hooks{Response: func(_ string, status int, _ time.Duration) {
		if status == 503 {
			unavailable.Store(true)
		}
	}}, a).Initiate(f.ctx, f.getAddress(), nil)
	require.NoError(t, err)
	before := f.send(d, "1s before")
	a.waitForOutput("began before")

	db.Crash()
	during := f.send(d, "0s during")
	f.waitUntil("the client gets 503", unavailable.Load)
	pending, err := d.Pending(f.ctx)
	require.NoError(t, err)
	assert.NotEmpty(t, pending)
	db.Start()

	assert.Equal(t, "before by a", f.waitForAnswer(before))
	assert.Equal(t, "during by a", f.waitForAnswer(during))
	assert.Len(t, f.readHistory(f.resume(d.ID(), f.startReplica("b"))), 4)
}

func testDatabaseRestore(t *testing.T) {
	db := pgtest.NewCluster(t)
	f := newReplicaFixture(t, db.URL)
	a := f.startReplica("a")
	d := f.initiate(a)
	f.waitForAnswer(f.send(d, "0s kept"))
	db.Backup()
	f.waitForAnswer(f.send(d, "0s lost"))
	db.Restore()

	// The client does nothing: it is the server that notices.
	f.waitUntil("the input runs again", func() bool { return len(a.getOutput("began lost")) == 2 })
	f.waitForAnswer(f.send(d, "0s new"))
	expected := []string{"input: 0s kept", "output: kept by a", "input: 0s lost", "output: lost by a", "input: 0s new", "output: new by a"}
	assert.ElementsMatch(t, expected, f.readHistory(d))
	assert.Equal(t, f.readHistory(d), f.readHistory(f.resume(d.ID(), a)))
}

// Three replicas and 200 dialogs, through kills, pauses, rolling restarts and crashes of the database.
func TestChaos(t *testing.T) {
	t.Parallel()
	db := pgtest.NewCluster(t)
	f := newReplicaFixture(t, db.URL)
	replicas := []*replica{f.startReplica("a"), f.startReplica("b"), f.startReplica("c")}

	dialogs, inputCounts := make([]*acp.Dialog, 200), make([]int, 200)
	var client *acp.Client
	var faultsStopped atomic.Bool
	var askers errgroup.Group
	for i := range dialogs {
		if i%20 == 0 {
			client = f.newClient(acp.Hooks{}, replicas...)
		}
		d, err := client.Initiate(f.ctx, f.getAddress(), nil)
		require.NoError(t, err)
		dialogs[i] = d
		askers.Go(func() error {
			for last := false; !last; inputCounts[i]++ {
				last = faultsStopped.Load()
				if _, err := d.Ask(f.ctx, acp.Text(fmt.Sprintf("%dms %d", rand.IntN(1000), inputCounts[i]))); err != nil {
					return fmt.Errorf("dialog %d in state %v, input %d: %w", i, d.State(), inputCounts[i], err)
				}
			}
			return nil
		})
	}

	pause, faults := time.Second, 0
	for start := time.Now(); faults == 0 || time.Since(start) < *chaosTime; pause = rand.N(12 * time.Second) {
		for _, fault := range []func(*replica){
			func(r *replica) { r.stop(syscall.SIGKILL); r.start() },
			func(r *replica) { r.signal(syscall.SIGSTOP); wait.For(f.ctx, pause); r.signal(syscall.SIGCONT) },
			func(*replica) { db.Crash(); wait.For(f.ctx, pause/2); db.Start() },
			func(*replica) {
				for _, r := range replicas {
					r.stop(syscall.SIGTERM)
					r.start()
				}
			},
		} {
			wait.For(f.ctx, rand.N(pause+1))
			fault(replicas[rand.IntN(len(replicas))])
			faults++
		}
	}
	faultsStopped.Store(true)
	require.NoError(t, askers.Wait())

	auditor, inputs := f.newClient(acp.Hooks{}, replicas...), 0
	for i, d := range dialogs {
		stored, err := auditor.Resume(f.ctx, f.getAddress(), d.ID())
		require.NoError(t, err)
		entries := f.readHistory(stored)
		require.Equal(t, f.readHistory(d), entries)
		require.Len(t, entries, 2*inputCounts[i])
		for n := range inputCounts[i] {
			input, output := entries[2*n], entries[2*n+1]
			require.True(t, strings.HasPrefix(input, "input: ") && strings.HasSuffix(input, fmt.Sprint("ms ", n)), input)
			require.True(t, strings.HasPrefix(output, fmt.Sprint("output: ", n, " by ")), output)
		}
		inputs += inputCounts[i]
	}
	runs := 0
	for _, r := range replicas {
		runs += len(r.getOutput("began"))
	}
	t.Logf("%d faults; %d inputs, each logged once and answered once, in %d runs of the agent", faults, inputs, runs)
}
