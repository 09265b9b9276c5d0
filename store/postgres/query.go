package postgres

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/sqlstore"
)

// SQLSTATE codes.
const (
	codeReadOnly = "25006"
	codeDiskFull = "53100"
)

// buildSettings returns expressions that pin the schema in parameter $1, and override the defaults that would break a statement.
// Every statement has an index to follow. Left to its statistics, the planner reads and sorts all of an unusually long dialog for each page.
func buildSettings(isLocal bool) string {
	return fmt.Sprintf(`set_config('search_path', $1, %[1]t), set_config('client_min_messages', 'warning', %[1]t),
		set_config('statement_timeout', '%[2]d', %[1]t), set_config('lock_timeout', '0', %[1]t),
		set_config('enable_seqscan', 'off', %[1]t), set_config('enable_bitmapscan', 'off', %[1]t),
		set_config('enable_sort', 'off', %[1]t), set_config('jit', 'off', %[1]t),
		set_config('enable_hashjoin', 'off', %[1]t), set_config('enable_mergejoin', 'off', %[1]t),
		set_config('plan_cache_mode', 'force_generic_plan', %[1]t)`, isLocal, sqlstore.Timeout.Milliseconds())
}

// forceSync is evaluated in each transaction, because a reload of the database's configuration may change the setting.
const forceSync = "CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"

// A stricter isolation level than READ COMMITTED fails concurrent updates where that one waits.
// A pooler may share a session with other programs, so behind one each transaction applies the settings for itself.
var (
	sessionSettings     = "SELECT set_config('default_transaction_isolation', 'read committed', false), " + buildSettings(false)
	transactionSettings = "SELECT " + forceSync + ", " + buildSettings(true)
)

var errNotReplicated = errors.New("the wait for the synchronous standby was cancelled, so the commit may not be replicated")

// query runs a statement as one transaction in one round trip. It scans each row of the result into columns, and then calls onRow unless that is nil.
func (s *Store) query(ctx context.Context, sql string, args, columns []any, onRow func()) error {
	var batch pgx.Batch
	if s.pooler != noPooler {
		batch.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
		batch.Queue(transactionSettings, s.searchPath)
	} else if sql != commitStatement { // acp_commit chooses the setting itself
		batch.Queue("SELECT " + forceSync)
	}
	batch.Queue(sql, args...).Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, columns, func() error {
			if onRow != nil {
				onRow()
			}
			return nil
		})
		return err
	})
	if s.pooler != noPooler {
		batch.Queue("COMMIT")
	}
	return s.sendBatch(ctx, &batch)
}

func (s *Store) sendBatch(ctx context.Context, batch *pgx.Batch) error {
	if s.open.Err() != nil {
		return wrapError(acp.ErrClosed)
	}
	timeoutCtx, cancel := context.WithTimeout(ctx, sqlstore.Timeout)
	defer cancel()
	cancelledWaits := s.cancelledWaits.Load()
	err := s.pool.SendBatch(timeoutCtx, batch).Close()
	switch {
	case err == nil && s.cancelledWaits.Load() != cancelledWaits:
		err = errNotReplicated
	case err == nil:
	case hasCode(err, codeDiskFull):
		s.diskFull.Store(true)
		err = fmt.Errorf("%w: %w", err, syscall.ENOSPC)
	case hasCode(err, codeReadOnly), timeoutCtx.Err() != nil && ctx.Err() == nil:
		s.reconnect()
	}
	return wrapError(err)
}

// countCancelledWait detects a commit that PostgreSQL reports as successful with only a warning, as after pg_cancel_backend.
func (s *Store) countCancelledWait(_ *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.Routine == "SyncRepWaitForLSN" { // it has no SQLSTATE of its own, and its message may be translated
		s.cancelledWaits.Add(1)
	}
}

// reconnect replaces all connections, because their host may no longer be the primary.
func (s *Store) reconnect() {
	s.pool.Reset()
	s.bus.generation.Add(1)
}

func hasCode(err error, code string) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == code
}
