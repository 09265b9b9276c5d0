package postgres

import (
	"context"
	"time"

	"github.com/acp/acp"
)

const (
	// purgeStepBytes is how much of purged dialogs one transaction deletes. The rest is deleted in the background.
	purgeStepBytes = 4 << 20
	// purgeInterval is how often the store looks for purges that another process left unfinished.
	purgeInterval = 10 * time.Second

	// notPurged hides the remaining rows of the dialog in parameter $1.
	notPurged = " AND NOT EXISTS (SELECT FROM acp_purges WHERE dialog = $1)"
)

func (s *Store) requestPurge() {
	select {
	case s.purgeRequests <- struct{}{}:
	default:
	}
}

// finishPurges deletes the remaining rows of purged dialogs until the store is closed.
func (s *Store) finishPurges() {
	for {
		_ = s.runPurgeSteps(s.open, "LIMIT 1 FOR UPDATE SKIP LOCKED") // it is retried after purgeInterval
		select {
		case <-s.open.Done():
			return
		case <-s.purgeRequests:
		case <-time.After(purgeInterval):
		}
	}
}

// finishPurge deletes the remaining rows of one dialog, if it was purged.
func (s *Store) finishPurge(ctx context.Context, id acp.ADID) error {
	return s.runPurgeSteps(ctx, "WHERE dialog = $2 FOR UPDATE", toUUID(id))
}

// runPurgeSteps runs transactions until the clause selects no row of acp_purges.
func (s *Store) runPurgeSteps(ctx context.Context, clause string, args ...any) (err error) {
	sql := "SELECT acp_purge(dialog, $1) FROM (SELECT dialog FROM acp_purges " + clause + ") AS unfinished"
	for found := true; found && err == nil; {
		found = false
		err = s.query(ctx, sql, append([]any{purgeStepBytes}, args...), []any{nil}, func() { found = true })
	}
	return err
}
