package postgres

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"net"
	"net/url"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/internal/pgtest"
)

func open(t testing.TB, url string) *Store {
	t.Helper()
	s, err := Open(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s
}

// nextWrite returns the write that gives a head a new version.
func nextWrite(h *acp.Head) acp.Write {
	expect := h.Version
	h.Version = 1 + rand.Uint64N(1<<53-1)
	return acp.Write{Expect: expect, Head: *h}
}

func waitUntil(t *testing.T, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(20 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "timeout")
	}
}

func TestKit(t *testing.T) {
	acptest.TestStore(t, func(t *testing.T) acp.Store { return open(t, pgtest.URL(t)) })
}

func TestReplicasStartTogether(t *testing.T) {
	url := pgtest.URL(t)
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if s, err := Open(t.Context(), url); assert.NoError(t, err) {
				assert.NoError(t, s.Commit(t.Context(), []acp.Write{nextWrite(&acp.Head{ID: acp.NewADID(), Owner: "o"})})[0])
				assert.NoError(t, s.Close())
				_, err = s.Load(t.Context(), acp.NewADID())
				assert.ErrorIs(t, err, acp.ErrClosed)
			}
		})
	}
	wg.Wait()
	dialogs, _, err := open(t, url).Usage(t.Context(), "o")
	require.NoError(t, err)
	assert.Equal(t, 8, dialogs)

	running := open(t, url)
	require.NoError(t, pgtest.Exec(url, "UPDATE acp_format SET version = 3"))
	_, err = Open(t.Context(), url)
	for _, err := range []error{err, running.CheckHealth(t.Context()), running.Commit(t.Context(), []acp.Write{nextWrite(&acp.Head{})})[0]} {
		assert.ErrorContains(t, err, "format 3, and this program knows only format 2")
	}
}

// Replicas create, change and remove the same dialogs of the same owners, in batches of any order.
func TestReplicasNeverDeadlock(t *testing.T) {
	url, ids := pgtest.URL(t), make([]acp.ADID, 60)
	for i := range ids {
		ids[i] = acp.NewADID()
	}
	var wg sync.WaitGroup
	for seed := range uint64(4) {
		s, rng := open(t, url), rand.New(rand.NewPCG(seed, 0))
		wg.Go(func() {
			for range 30 {
				var writes []acp.Write
				for _, i := range rng.Perm(len(ids))[:20] {
					h, err := s.Load(t.Context(), ids[i])
					assert.NoError(t, err)
					h.Owner, h.Size = acp.Identity(fmt.Sprint(i%3)), rng.Int64N(100)
					w := nextWrite(&h)
					if w.Purge = rng.IntN(4) == 0; w.Purge {
						w.Head.Version = 0
					}
					writes = append(writes, w)
				}
				for _, err := range s.Commit(t.Context(), writes) {
					if err != nil {
						assert.ErrorIs(t, err, acp.ErrConflict)
					}
				}
			}
		})
	}
	wg.Wait()
	s := open(t, url)
	for _, owner := range []acp.Identity{"0", "1", "2"} {
		dialogs, size, err := s.Usage(t.Context(), owner)
		require.NoError(t, err)
		for h, err := range s.List(t.Context(), acp.Filter{Owner: owner}) {
			require.NoError(t, err)
			dialogs, size = dialogs-1, size-h.Size
		}
		assert.Zero(t, dialogs)
		assert.Zero(t, size)
	}
}

func TestCommitsSyncWhateverTheDefault(t *testing.T) {
	for _, c := range []struct {
		setting  string
		lazy     bool
		expected string
	}{{"off", false, "on"}, {"remote_apply", false, "remote_apply"}, {"on", true, "off"}} {
		url := pgtest.URL(t) + "&synchronous_commit=" + c.setting
		s := open(t, url)
		// A deferred trigger sees the setting that the commit has.
		require.NoError(t, pgtest.Exec(url, `CREATE TABLE seen (setting text);
			CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS
				'BEGIN INSERT INTO seen VALUES (current_setting(''synchronous_commit'')); RETURN NULL; END';
			CREATE CONSTRAINT TRIGGER see AFTER INSERT ON acp_dialogs INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION see()`))
		w := nextWrite(&acp.Head{ID: acp.NewADID()})
		w.Lazy = c.lazy
		require.NoError(t, s.Commit(t.Context(), []acp.Write{w})[0])
		var got string
		require.NoError(t, s.query(t.Context(), "SELECT setting FROM seen", nil, []any{&got}, nil))
		assert.Equal(t, c.expected, got, c)
	}
}

// The statistics say that dialogs are short, which tempts the planner to sort this one for each page.
func TestAPageOfALongDialogReadsOnlyItself(t *testing.T) {
	url, id := pgtest.URL(t), acp.NewADID()
	s := open(t, url)
	for _, sql := range []string{
		"INSERT INTO acp_records SELECT md5((i % 300)::text)::uuid, i / 300, repeat('x', 400)::bytea FROM generate_series(1, 20000) i",
		"ANALYZE acp_records",
		"INSERT INTO acp_records SELECT '" + id.String() + "', i, 'x' FROM generate_series(1, 20000) i",
	} {
		require.NoError(t, s.query(t.Context(), sql, nil, nil, nil))
	}
	var line, plan string
	args := []any{toUUID(id), 1, 20000}
	require.NoError(t, s.query(t.Context(), "EXPLAIN ANALYZE "+recordsAscending, args, []any{&line}, func() { plan += line + "\n" }))
	assert.Contains(t, plan, "rows=512 ")
	assert.NotContains(t, plan, "rows=20000 loops")
}

func TestErrorsHideThePassword(t *testing.T) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer ln.Close()
	go func() {
		for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
			conn.Close()
		}
	}()
	host := ln.Addr().String()
	for format, expected := range map[string]string{
		"postgres://u:SECRET@%s/db":                       host,
		"postgres://u:SECRET%%40SECRET@%s/db":             host,
		"postgres://%s/db?password=SECRET":                host,
		"postgres://u:SECRET@%s/db?sslmode=wrong":         "sslmode",
		"postgres://%s/db?password=SECRET&sslmode=wrong":  "sslmode",
		"postgres://u:SECRET@%s/db?pool_max_conns=none":   "pool_max_conns",
		"postgres://u:SECRET@SECRET@%s/db":                "percent-encode",
		"postgres://u:SECRET/SECRET@%s/db":                "percent-encode",
		"postgres://u:1?SECRET@%s/db":                     "percent-encode",
		"postgres://u:SECRET#SECRET@%s/db":                "percent-encode",
		"postgres://u:%%SECRET@%s/db":                     "percent-encode",
		"postgres://%s/db?password=%%SECRET":              "percent-encode",
		"postgres://u:SECRET%%40%s/db":                    "no @ follows",
		"postgres://u:SECRET/db?host=%s":                  "no @ follows",
		"postgres://%s/db&password=SECRET":                "password=",
		"postgres://%s/db;password=SECRET":                "password=",
		"postgres://%s/db?sslmode=allow?password=SECRET":  "password=",
		"postgres://%s/db?Password=SECRET&sslmode=wrong":  "password=",
		"postgress://u:SECRET@%s/db":                      "postgres://",
		"host=127.0.0.1 password=SECRET SECRET dbname=%s": "postgres://",
	} {
		_, err := Open(t.Context(), fmt.Sprintf(format, host))
		require.ErrorContains(t, err, expected, format)
		assert.NotContains(t, fmt.Sprintf("%+v", err), "SE", format)
	}

	refused, err := url.Parse(pgtest.URL(t))
	require.NoError(t, err)
	refused.User = url.UserPassword("no_such_user", "SECRET")
	_, err = Open(t.Context(), refused.String())
	require.ErrorContains(t, err, "no_such_user")
	assert.NotContains(t, err.Error(), "SECRET")
}

func TestURLsThatLibpqTakes(t *testing.T) {
	for _, url := range []string{
		"postgres://", "postgresql:///db?host=/run/postgresql", "postgres://%2Frun%2Fpostgresql/db", "postgres://db.example:",
		"postgres://[::1]:5432,[::1],one:5433,two/db", "postgres://u:my:password=@one/db", "postgres://one?password=a&sslpassword=b",
	} {
		_, err := parseURL(url)
		assert.NoError(t, err, url)
	}
}

func TestClockFollowsTheDatabase(t *testing.T) {
	var c clock
	local := time.Now()
	observe := func(skew, there, back time.Duration) time.Duration {
		local = local.Add(time.Minute)
		c.observe(local, local.Add(there+back), local.Add(there+skew).Round(0))
		return c.getTimeAt(local).Sub(local) - skew
	}
	const ms = time.Millisecond
	assert.Equal(t, -ms, observe(time.Hour, ms, ms))
	assert.Equal(t, -ms, observe(time.Hour, ms, 30*time.Second), "a paused process")
	assert.Equal(t, -ms, observe(time.Hour, 30*time.Second, ms), "a slow database")
	assert.Equal(t, ms, observe(-time.Hour, ms, ms), "another database took over")
}

func TestNoticesReachTheStoresOwnReplicas(t *testing.T) {
	url := pgtest.URL(t)
	sender, replica, otherStore := open(t, url), open(t, url), open(t, pgtest.URL(t))
	var received, receivedByOther atomic.Pointer[string]
	go replica.Subscribe(t.Context(), func(n []byte) { received.Store(new(string(n))) })
	go otherStore.Subscribe(t.Context(), func(n []byte) { receivedByOther.Store(new(string(n))) })
	publishUntilReceived := func(text string) {
		waitUntil(t, func() bool {
			sender.Publish([]byte(text))
			return received.Load() != nil && *received.Load() == text
		})
	}
	publishUntilReceived("one")
	require.NoError(t, pgtest.Exec(url, `SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
		WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()`))
	publishUntilReceived("two")
	assert.Nil(t, receivedByOther.Load())
}

type readerFunc func() error

func (f readerFunc) Read([]byte) (int, error) { return 0, f() }

func TestPurgeStopsAnUpload(t *testing.T) {
	s, id, piece := open(t, pgtest.URL(t)), acp.NewADID(), make([]byte, pieceSize)
	purge := readerFunc(func() error {
		assert.NoError(t, s.Commit(t.Context(), []acp.Write{{Head: acp.Head{ID: id}, Purge: true}})[0])
		return io.EOF
	})
	_, err := s.WriteBlob(t.Context(), id, "a", 0, io.MultiReader(bytes.NewReader(piece), purge, bytes.NewReader(piece)))
	require.ErrorIs(t, err, fs.ErrNotExist)
	size, err := s.BlobSize(t.Context(), id, "a")
	require.NoError(t, err)
	assert.Zero(t, size)
}

func BenchmarkStore(b *testing.B) {
	s, heads, data := open(b, pgtest.URL(b)), make([]acp.Head, 64), make([]byte, 400)
	seqs := make([]uint64, len(heads))
	for i := range heads {
		heads[i] = acp.Head{ID: acp.NewADID(), Owner: "owner", State: data[:300]}
	}
	run := func(name string, each int, unit string, op func() error) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, op())
			}
			b.ReportMetric(float64(b.N*each)/b.Elapsed().Seconds(), unit+"/s")
		})
	}
	for _, n := range []int{1, 64} {
		run(fmt.Sprint("append-", n), n, "records", func() error {
			writes := make([]acp.Write, n)
			for i := range writes {
				seqs[i]++
				heads[i].Due = time.Now().Add(time.Hour)
				writes[i] = nextWrite(&heads[i])
				writes[i].Records = []acp.Record{{Seq: seqs[i], Data: data}}
			}
			return errors.Join(s.Commit(b.Context(), writes)...)
		})
	}
	run("read", int(seqs[0]), "records", func() (err error) {
		for _, err = range s.Records(b.Context(), heads[0].ID, acp.Range{To: seqs[0]}) {
		}
		return err
	})
	asset := slices.Repeat([]byte("asset..."), 8<<20)
	run("blob", len(asset)/1e6, "MB", func() error {
		_, err := s.WriteBlob(b.Context(), acp.NewADID(), "a", 0, bytes.NewReader(asset))
		return err
	})
}

// The statistics say that the tables are empty, which tempts the planner to read all of a table or of its other index.
func TestCommitReadsOnlyItsRowsAfterTheTablesHaveGrown(t *testing.T) {
	url := pgtest.URL(t)
	s, h := open(t, url+"&pool_max_conns=1"), acp.Head{ID: acp.NewADID(), Owner: "owner"}
	commit := func() {
		w := nextWrite(&h)
		w.Items = []acp.Item{{Key: "removed"}}
		require.NoError(t, commitOne(t.Context(), s, w))
	}
	run := func(sql string, columns ...any) { require.NoError(t, s.query(t.Context(), sql, nil, columns, nil)) }
	countBlocks := func() (count int) {
		run("SELECT pg_stat_force_next_flush()", nil)
		run("SELECT sum(idx_blks_read + idx_blks_hit) FROM pg_statio_user_indexes WHERE schemaname = current_schema()", &count)
		return count
	}
	commit()
	run("ALTER TABLE acp_dialogs SET (autovacuum_enabled = off)")
	run("ALTER TABLE acp_items SET (autovacuum_enabled = off)")
	require.NoError(t, pgtest.Exec(url, "VACUUM ANALYZE acp_dialogs, acp_items"))
	commit() // makes the plans
	run("INSERT INTO acp_dialogs SELECT gen_random_uuid(), 1, 0, 0, 'owner' FROM generate_series(1, 20000)")
	run("INSERT INTO acp_items SELECT id, 'key', 'value' FROM acp_dialogs")
	before := countBlocks()
	commit()
	assert.Less(t, countBlocks()-before, 30)
}
