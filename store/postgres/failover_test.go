//go:build unix

package postgres

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
)

func TestUnreplicatedCommitIsNeverConfirmed(t *testing.T) {
	t.Parallel()
	primary := pgtest.NewCluster(t)
	s, otherReplica, admin := open(t, primary.URL), open(t, primary.URL), connect(t, primary.URL)
	standby := primary.NewStandby()
	primary.Configure("synchronous_standby_names", "*")
	waitUntil(t, func() bool {
		return queryValue[bool](t, admin, "SELECT EXISTS (SELECT FROM pg_stat_replication WHERE sync_state = 'sync')")
	})
	purged, created := acp.Head{ID: acp.NewADID()}, acp.Head{ID: acp.NewADID()}
	require.NoError(t, commitOne(t.Context(), s, nextWrite(&purged)))
	require.NoError(t, checkHealth(t, s))
	standby.Crash()

	// Cancelling the wait, as a timeout or an operator does, makes the commit visible.
	errs := make(chan []error)
	go func() {
		errs <- s.Commit(t.Context(), []acp.Write{nextWrite(&created), {Expect: purged.Version, Head: acp.Head{ID: purged.ID}, Purge: true}})
	}()
	waitUntil(t, func() bool {
		return queryValue[int](t, admin, "SELECT count(pg_cancel_backend(pid)) FROM pg_stat_activity WHERE wait_event = 'SyncRep'") > 0
	})
	assert.ErrorContains(t, (<-errs)[0], "may not be replicated")
	require.Equal(t, created.ID.String(), queryValue[string](t, admin, "SELECT id::text FROM acp_dialogs"))
	for _, id := range []acp.ADID{created.ID, purged.ID} {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		_, err := otherReplica.Load(ctx, id)
		cancel()
		assert.ErrorIs(t, err, context.DeadlineExceeded, "a retry must not find the commit")
	}
	assert.ErrorContains(t, checkHealth(t, s), "synchronous standby")

	standby.Start()
	waitUntil(t, func() bool { return checkHealth(t, s) == nil })
	loaded, err := otherReplica.Load(t.Context(), created.ID)
	require.NoError(t, err)
	assert.Equal(t, created, loaded)
	primary.Crash()
	standby.Promote()
	assert.Equal(t, created.ID.String(), queryValue[string](t, connect(t, standby.URL), "SELECT id::text FROM acp_dialogs"))
}

func TestSwitchoverLeavesAReadOnlyPrimary(t *testing.T) {
	t.Parallel()
	primary := pgtest.NewCluster(t)
	singleHost := open(t, primary.URL)
	standby := primary.NewStandby()
	url := strings.Replace(primary.URL, primary.Address(), primary.Address()+","+standby.Address(), 1)
	writer, reader := open(t, url), open(t, url+"&target_session_attrs=read-write")
	deliver, _ := subscribe(t, writer, reader)
	deliver("before")
	requireUsable(t, writer)

	standby.Promote()
	primary.Configure("default_transaction_read_only", "on")
	waitUntil(t, func() bool { return commitOne(t.Context(), singleHost, nextWrite(&acp.Head{ID: acp.NewADID()})) != nil })
	assert.ErrorContains(t, checkHealth(t, singleHost), "read-only")
	var h acp.Head
	start := time.Now()
	newPrimary := connect(t, standby.URL)
	waitUntil(t, func() bool {
		h = acp.Head{ID: acp.NewADID()}
		return commitOne(t.Context(), writer, nextWrite(&h)) == nil &&
			queryValue[bool](t, newPrimary, fmt.Sprintf("SELECT EXISTS (SELECT FROM acp_dialogs WHERE id = '%s')", h.ID))
	})
	waitUntil(t, func() bool {
		loaded, err := reader.Load(t.Context(), h.ID)
		return err == nil && loaded.Version == h.Version
	})
	assert.Less(t, time.Since(start), 10*time.Second)
	require.NoError(t, checkHealth(t, writer))
	deliver("after")
}

// A silenceableWriter discards what is written while silent is set.
type silenceableWriter struct {
	io.Writer
	silent *atomic.Bool
}

func (w silenceableWriter) Write(p []byte) (int, error) {
	if w.silent.Load() {
		return len(p), nil
	}
	return w.Writer.Write(p)
}

// startProxy forwards connections to an address, and returns its own.
func startProxy(t *testing.T, address string, silent *atomic.Bool) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	context.AfterFunc(t.Context(), func() { listener.Close() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			context.AfterFunc(t.Context(), func() { client.Close() })
			if server, err := net.Dial("tcp", address); err == nil {
				context.AfterFunc(t.Context(), func() { server.Close() })
				go func() { _, _ = io.Copy(silenceableWriter{server, silent}, client) }()
				go func() { _, _ = io.Copy(silenceableWriter{client, silent}, server) }()
			}
		}
	}()
	return listener.Addr().String()
}

func TestStoreLeavesAHostThatFallsSilent(t *testing.T) {
	t.Parallel()
	db := pgtest.NewCluster(t)
	var silent atomic.Bool
	s := open(t, strings.Replace(db.URL, db.Address(), startProxy(t, db.Address(), &silent)+","+db.Address(), 1))
	requireUsable(t, s)
	silent.Store(true)
	start := time.Now()
	waitUntil(t, func() bool { return commitOne(t.Context(), s, nextWrite(&acp.Head{ID: acp.NewADID()})) == nil })
	assert.Less(t, time.Since(start), 30*time.Second)
	requireUsable(t, s)
}

func TestOpenSkipsASilentHost(t *testing.T) {
	t.Parallel()
	db := pgtest.NewCluster(t)
	silent, err := net.Listen("tcp", "127.0.0.1:0") // the kernel accepts its connections, and nothing answers
	require.NoError(t, err)
	defer silent.Close()
	s := open(t, strings.Replace(db.URL, db.Address(), silent.Addr().String()+","+db.Address(), 1))

	var attempts int
	requireUsable(t, s)
	require.NoError(t, silent.(*net.TCPListener).SetDeadline(time.Now().Add(time.Second)))
	for conn, err := silent.Accept(); err == nil; conn, err = silent.Accept() {
		attempts++
		conn.Close()
	}
	assert.Equal(t, 1, attempts, "later connections go to the host that answered")
}
