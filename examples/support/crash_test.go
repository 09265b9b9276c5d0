package main

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/store/postgres"
	"github.com/acp/acp/store/sqlite"
)

var errDead = errors.New("the server is dead")

// A hookedStore calls atCrashPoint before and after each commit, and adds an offset to its clock.
type hookedStore struct {
	acp.Store
	atCrashPoint func() error
	clockOffset  *atomic.Int64
}

func (s hookedStore) Unwrap() acp.Store { return s.Store }

func (s hookedStore) Now() time.Time { return s.Store.Now().Add(time.Duration(s.clockOffset.Load())) }

func (s hookedStore) Commit(ctx context.Context, writes []acp.Write) (errs []error) {
	err := s.atCrashPoint()
	if err == nil {
		errs, err = s.Store.Commit(ctx, writes), s.atCrashPoint()
	}
	if err != nil {
		errs = make([]error, len(writes))
		for i := range errs {
			errs[i] = err
		}
	}
	return errs
}

// A database has a store for each replica. Its clock advances at each crash, so that the dead server's leases expire at once.
type database struct {
	stores      []acp.Store
	clockOffset atomic.Int64
}

// runWithCrash runs the scenario, and kills the server that reaches crashPoint. It reports whether one did.
// A sole server is restarted; otherwise the other replica takes over.
func (db *database) runWithCrash(t *testing.T, crashPoint int64) bool {
	network := acptest.NewNetwork(uint64(crashPoint))
	var invocations invocationLog
	var pointCount atomic.Int64
	var servers sync.WaitGroup
	ctx, stopServers := context.WithCancel(t.Context())

	var runServer func(store acp.Store, listener acp.Listener)
	runServer = func(store acp.Store, listener acp.Listener) {
		alive, kill := context.WithCancelCause(ctx)
		defer kill(nil)
		var mu sync.Mutex // no invocation is recorded after the crash
		backend := recordingBackend{func(call invocation) error {
			mu.Lock()
			defer mu.Unlock()
			if alive.Err() == nil {
				invocations.addInvocation(call)
			}
			return context.Cause(alive)
		}}
		atCrashPoint := func() error {
			mu.Lock()
			defer mu.Unlock()
			if alive.Err() == nil && pointCount.Add(1) == crashPoint {
				kill(errDead)
				listener.Close()
			}
			return context.Cause(alive)
		}
		server, err := acp.NewServer(backend.newAgent(), &acp.ServerOptions{
			Store: hookedStore{store, atCrashPoint, &db.clockOffset}, Authorize: auth.Allow(acptest.Principal),
		})
		if !assert.NoError(t, err) {
			return
		}
		defer server.Close()
		servers.Go(func() { _ = server.Serve(listener) })
		if <-alive.Done(); errors.Is(context.Cause(alive), errDead) {
			db.clockOffset.Add(int64(time.Minute))
			if len(db.stores) == 1 {
				servers.Go(func() { runServer(store, network.Listen(acptest.Agent)) })
			}
		}
	}
	for _, store := range db.stores {
		listener := network.Listen(acptest.Agent)
		servers.Go(func() { runServer(store, listener) })
	}
	defer servers.Wait()
	defer stopServers()

	entries := runScenario(t, network.Binding(acptest.Principal), acptest.Address, &invocations)
	checkScenario(t, entries, &invocations)
	return pointCount.Load() >= crashPoint
}

// testEveryCrashPoint has workers try the crash points in order, until the scenario ends before it reaches one.
func testEveryCrashPoint(t *testing.T, openStores func() []acp.Store) {
	const workerCount, minCrashCount = 4, 24
	var nextPoint, crashCount atomic.Int64
	var workers sync.WaitGroup
	for range workerCount {
		db := &database{stores: openStores()}
		workers.Go(func() {
			for hasCrashed := true; hasCrashed; {
				crashPoint := nextPoint.Add(1)
				hasCrashed = false
				t.Run(fmt.Sprint(crashPoint), func(t *testing.T) {
					if hasCrashed = db.runWithCrash(t, crashPoint); hasCrashed {
						crashCount.Add(1)
					}
				})
			}
		})
	}
	workers.Wait()
	assert.GreaterOrEqual(t, crashCount.Load(), int64(minCrashCount))
	t.Log(crashCount.Load(), "crashes")
}

func TestCrashAtEveryCommitOnSQLite(t *testing.T) {
	t.Parallel()
	testEveryCrashPoint(t, func() []acp.Store {
		store, err := sqlite.Open(filepath.Join(t.TempDir(), "agent.db"))
		require.NoError(t, err)
		t.Cleanup(func() { store.Close() })
		return []acp.Store{store}
	})
}

func TestCrashAtEveryCommitOnTwoPostgreSQLReplicas(t *testing.T) {
	t.Parallel()
	testEveryCrashPoint(t, func() (stores []acp.Store) {
		url := pgtest.URL(t) + "&pool_max_conns=2"
		for range 2 {
			store, err := postgres.Open(t.Context(), url)
			require.NoError(t, err)
			t.Cleanup(func() { store.Close() })
			stores = append(stores, store)
		}
		return stores
	})
}
