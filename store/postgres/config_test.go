//go:build unix

package postgres

import (
	"bytes"
	"context"
	"crypto/md5"
	"encoding/base64"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
)

func connect(t *testing.T, url string) *pgx.Conn {
	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close(context.Background()) })
	return conn
}

func queryValue[T any](t *testing.T, conn *pgx.Conn, sql string) (value T) {
	t.Helper()
	require.NoError(t, conn.QueryRow(t.Context(), sql).Scan(&value))
	return value
}

func commitOne(ctx context.Context, s *Store, w acp.Write) error {
	return s.Commit(ctx, []acp.Write{w})[0]
}

func checkHealth(t *testing.T, s acp.Store) error {
	return s.(acp.HealthChecker).CheckHealth(t.Context())
}

// requireUsable creates, reads and purges dialogs of one owner, on several connections at once.
func requireUsable(t *testing.T, s *Store) {
	t.Helper()
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for range 15 {
				h := acp.Head{ID: acp.NewADID(), Owner: "owner"}
				w := nextWrite(&h)
				w.Records, w.Items = []acp.Record{{Seq: 1, Data: []byte("\x00record")}}, []acp.Item{{Key: "k", Value: []byte("\x00item")}}
				if !assert.NoError(t, commitOne(t.Context(), s, w)) {
					return
				}
				loaded, err := s.Load(t.Context(), h.ID)
				assert.NoError(t, err)
				assert.Equal(t, h, loaded)
				item, err := s.Item(t.Context(), h.ID, "k")
				assert.NoError(t, err)
				assert.Equal(t, w.Items[0].Value, item)
				_, err = s.WriteBlob(t.Context(), h.ID, "a", 0, strings.NewReader("blob"))
				assert.NoError(t, err)
				assert.NoError(t, commitOne(t.Context(), s, acp.Write{Expect: h.Version, Head: acp.Head{ID: h.ID}, Purge: true}))
			}
		})
	}
	wg.Wait()
	require.NoError(t, checkHealth(t, s))
}

// subscribe returns a function that publishes a notice until receiver has it, and one that returns all received notices.
func subscribe(t *testing.T, sender, receiver *Store) (deliver func(notice string), getReceived func() string) {
	var received atomic.Value
	received.Store("")
	getReceived = func() string { return received.Load().(string) }
	go receiver.Subscribe(t.Context(), func(notice []byte) { received.Store(getReceived() + string(notice)) })
	return func(notice string) {
		t.Helper()
		waitUntil(t, func() bool {
			sender.Publish([]byte(notice))
			return strings.Contains(getReceived(), notice)
		})
	}, getReceived
}

func TestURLParameters(t *testing.T) {
	for _, parameters := range []string{
		"default_query_exec_mode=exec", "default_query_exec_mode=simple_protocol", "statement_cache_capacity=0&description_cache_capacity=0",
		"keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=3&tcp_user_timeout=5000", "keepalives=0",
		"default_transaction_isolation=repeatable%20read", "default_transaction_isolation=serializable", "lock_timeout=1",
	} {
		t.Run(parameters, func(t *testing.T) { requireUsable(t, open(t, pgtest.URL(t)+"&"+parameters)) })
	}
	_, err := Open(t.Context(), pgtest.URL(t)+"&keepalives_idle=soon")
	assert.ErrorContains(t, err, "keepalives_idle must be an integer")
}

func TestPgBouncer(t *testing.T) {
	t.Parallel()
	db := pgtest.NewCluster(t)
	db.Configure("default_transaction_isolation", "repeatable read")
	for _, mode := range []string{"session", "transaction"} {
		url, logPath := db.StartPooler(mode)
		sender, receiver := open(t, url), open(t, url)
		deliver, _ := subscribe(t, sender, receiver)
		requireUsable(t, sender)
		if mode == "session" {
			deliver("notice")
		}
		sender.Publish([]byte("notice"))
		requireUsable(t, receiver)
		log, err := os.ReadFile(logPath)
		require.NoError(t, err)
		assert.NotContains(t, string(log), "when not linked", mode)
	}
}

func TestRolesAndSchemas(t *testing.T) {
	t.Parallel()
	db := pgtest.NewCluster(t)
	require.NoError(t, pgtest.Exec(db.URL, `CREATE ROLE app LOGIN; CREATE ROLE other LOGIN; GRANT CREATE ON SCHEMA public TO app;
		ALTER DEFAULT PRIVILEGES FOR ROLE app GRANT ALL ON TABLES TO other`))
	appURL, otherURL := strings.Replace(db.URL, "test@", "app@", 1), strings.Replace(db.URL, "test@", "other@", 1)
	admin, s, h := connect(t, db.URL), open(t, appURL), acp.Head{ID: acp.NewADID(), Owner: "owner"}
	require.NoError(t, commitOne(t.Context(), s, nextWrite(&h)))

	t.Run("OnlyTheOwnerReadsTables", func(t *testing.T) {
		assert.Zero(t, queryValue[int](t, connect(t, otherURL), "SELECT count(*) FROM acp_dialogs"))
		assert.Zero(t, queryValue[int](t, admin, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public' AND NOT rowsecurity"))
		_, err := Open(t.Context(), otherURL)
		assert.ErrorContains(t, err, "connect as the owner")
	})

	t.Run("NoticesAreEncryptedAndAuthenticated", func(t *testing.T) {
		deliver, getReceived := subscribe(t, s, open(t, appURL))
		deliver("first")
		channel := queryValue[string](t, admin, `SELECT substring(query FROM 'acp_\w+') FROM pg_stat_activity WHERE query LIKE 'LISTEN%'`)
		assert.NotEqual(t, fmt.Sprintf("acp_%x", md5.Sum([]byte("public"))), channel)
		other := connect(t, otherURL) // it is given the channel's name, which it cannot derive
		_, err := other.Exec(t.Context(), "LISTEN "+channel)
		require.NoError(t, err)
		deliver("private answer")
		var payload []byte
		for len(payload) < len("private answer") {
			notification, err := other.WaitForNotification(t.Context())
			require.NoError(t, err)
			payload, err = base64.StdEncoding.DecodeString(notification.Payload)
			require.NoError(t, err)
			assert.NotRegexp(t, "private answer|first", string(payload))
		}

		for _, forged := range [][]byte{[]byte("\x00\x06forged"), append(bytes.Clone(payload), "\x00\x06forged"...), {}} {
			_, err = other.Exec(t.Context(), "SELECT pg_notify($1, $2)", channel, base64.StdEncoding.EncodeToString(forged))
			require.NoError(t, err)
		}
		deliver("last")
		assert.NotContains(t, getReceived(), "forged")
	})

	t.Run("NewUserSchemaDoesNotHideTheStore", func(t *testing.T) {
		requireFound := func(s *Store) {
			loaded, err := s.Load(t.Context(), h.ID)
			require.NoError(t, err)
			assert.Equal(t, h, loaded)
		}
		require.NoError(t, pgtest.Exec(db.URL, "CREATE SCHEMA app AUTHORIZATION app"))
		requireFound(open(t, appURL))
		requireUsable(t, open(t, appURL+"&search_path=app"))
		requireFound(s)
	})

	t.Run("AmbiguousSearchPathIsRefused", func(t *testing.T) {
		require.NoError(t, pgtest.Exec(db.URL, "CREATE SCHEMA tenant AUTHORIZATION app"))
		_, err := Open(t.Context(), appURL+"&search_path=tenant,public")
		assert.ErrorContains(t, err, "name only one of them")
		_, err = Open(t.Context(), appURL+"&search_path=missing")
		assert.ErrorContains(t, err, "search_path names no schema")
	})

	t.Run("MigrationByAnotherRoleKeepsTheOwner", func(t *testing.T) {
		require.NoError(t, pgtest.Exec(db.URL, "CREATE SCHEMA old AUTHORIZATION app"))
		require.NoError(t, pgtest.Exec(appURL+"&search_path=old", migration1+"UPDATE acp_format SET version = 1"))
		open(t, db.URL+"&search_path=old")
		requireUsable(t, open(t, appURL+"&search_path=old"))
	})

	t.Run("NowIsTheDatabaseTime", func(t *testing.T) {
		require.NoError(t, pgtest.Exec(db.URL, `CREATE OR REPLACE FUNCTION pg_catalog.clock_timestamp() RETURNS timestamptz
			LANGUAGE sql AS $$ SELECT now() + interval '5 hours' $$`))
		assert.WithinDuration(t, time.Now().Add(5*time.Hour), open(t, appURL).Now(), time.Minute)
	})
}
