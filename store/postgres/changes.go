package postgres

import (
	"context"

	"github.com/acp/acp"
)

// ListChanges implements [acp.ChangeLister]. It never lists IDs. The cursor is a hash of PostgreSQL's current
// snapshot, so the result is complete only if no transaction has ended in any database of that server since the last call.
func (s *Store) ListChanges(ctx context.Context, cursor uint64) (acp.Changes, error) {
	const query = "SELECT hashtextextended(pg_current_snapshot()::text || ' ' || extract(epoch FROM pg_postmaster_start_time()), 0)"
	var hash int64
	err := s.query(ctx, query, nil, []any{&hash}, func() {})
	return acp.Changes{Cursor: uint64(hash), IsComplete: err == nil && uint64(hash) == cursor}, err
}
