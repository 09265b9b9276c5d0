package sqlite

import (
	"context"
	"slices"
	"time"

	"github.com/acp/acp"
)

const (
	// maxListedChanges bounds the writes that a changeLog holds.
	maxListedChanges = 4096
	// changeListTimeout bounds the wait for the writer, so that a blocked commit does not stop polling.
	changeListTimeout = 100 * time.Millisecond
)

// A changeLog has the dialogs of the latest writes through this Store. A cursor is an index into all its writes.
type changeLog struct {
	start       uint64 // the cursor of ids[0]
	ids         []acp.ADID
	dataVersion int64 // of the writer's connection: it changes when any other connection commits
}

func (l *changeLog) getEnd() uint64 { return l.start + uint64(len(l.ids)) }

func (l *changeLog) add(writes []acp.Write) {
	for i := range writes {
		l.ids = append(l.ids, writes[i].Head.ID)
	}
	if len(l.ids) > maxListedChanges {
		dropCount := len(l.ids) - maxListedChanges/2
		l.start, l.ids = l.start+uint64(dropCount), slices.Delete(l.ids, 0, dropCount)
	}
}

// ListChanges implements [acp.ChangeLister]. The list is incomplete after a commit of another process.
func (s *Store) ListChanges(ctx context.Context, cursor uint64) (changes acp.Changes, err error) {
	waitCtx, cancel := context.WithTimeout(ctx, changeListTimeout)
	defer cancel()
	err = s.writer.use(waitCtx, func(c *conn) error {
		l := &s.changes
		var dataVersion int64
		if err := c.scanRow("PRAGMA data_version", nil, &dataVersion); err != nil {
			return err
		}
		if dataVersion != l.dataVersion {
			*l = changeLog{start: l.getEnd() + 1, ids: l.ids[:0], dataVersion: dataVersion}
		}
		changes.Cursor = l.getEnd()
		if changes.IsComplete = l.start <= cursor && cursor <= changes.Cursor; changes.IsComplete {
			changes.IDs = slices.Clone(l.ids[cursor-l.start:])
		}
		return nil
	})
	return changes, s.wrapError(err)
}
