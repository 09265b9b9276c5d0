package postgres

import (
	"context"
	"fmt"
	"time"

	"github.com/acp/acp/internal/sqlstore"
)

// healthTimeout bounds the commit with which the store checks its health.
const healthTimeout = 3 * time.Second

// diskProbe makes the database write a temporary file of over 1 MiB.
const diskProbe = `SELECT count(*) FROM generate_series(1, (
	SELECT 100000 WHERE set_config('work_mem', '64kB', true) || set_config('temp_tablespaces', '', true) <> ''))`

// CheckHealth implements [acp.HealthChecker], with a commit that changes no row.
// After a statement has failed for lack of disk space, it also checks that there is space again.
func (s *Store) CheckHealth(ctx context.Context) error {
	probeCtx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	var found int
	err := s.query(probeCtx, "SELECT version, setval('acp_write_probe', 1) FROM acp_format", nil, []any{&found, nil}, nil)
	switch {
	case err != nil && probeCtx.Err() != nil && ctx.Err() == nil:
		return fmt.Errorf("%w: no commit within %v: the database or its synchronous standby does not respond", err, healthTimeout)
	case err != nil:
		return err
	case found != format:
		return wrapError(sqlstore.NewFormatError(int64(found), int64(format)))
	case s.diskFull.Load():
		if err := s.query(probeCtx, diskProbe, nil, []any{nil}, nil); err != nil {
			return err
		}
		s.diskFull.Store(false)
	}
	return nil
}
