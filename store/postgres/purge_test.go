//go:build unix

package postgres

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
)

const countRows = "SELECT (SELECT count(*) FROM acp_records) + (SELECT count(*) FROM acp_items) + (SELECT count(*) FROM acp_blobs)"

// createLargeDialog stores several purge steps of records, items and blobs.
func createLargeDialog(t *testing.T, s *Store) acp.Head {
	h, data := acp.Head{ID: acp.NewADID()}, make([]byte, 1<<20)
	w := nextWrite(&h)
	for i := range uint64(10) {
		w.Records, w.Items = append(w.Records, acp.Record{Seq: i + 1, Data: data}), append(w.Items, acp.Item{Key: fmt.Sprint(i), Value: data})
	}
	require.NoError(t, commitOne(t.Context(), s, w))
	_, err := s.WriteBlob(t.Context(), h.ID, "a", 0, bytes.NewReader(bytes.Repeat(data, 10)))
	require.NoError(t, err)
	return h
}

func readContents(t *testing.T, s *Store, id acp.ADID) (contents []string) {
	for record, err := range s.Records(t.Context(), id, acp.Range{To: 100}) {
		require.NoError(t, err)
		contents = append(contents, fmt.Sprint("record ", record.Seq))
	}
	for item, err := range s.Items(t.Context(), id, "") {
		require.NoError(t, err)
		contents = append(contents, "item "+item.Key)
	}
	blob, err := s.OpenBlob(t.Context(), id, "a", 0)
	if err != nil {
		require.ErrorIs(t, err, fs.ErrNotExist)
		return contents
	}
	data, err := io.ReadAll(blob)
	require.NoError(t, err)
	return append(contents, fmt.Sprint("blob of ", len(data)))
}

func TestLargePurgeDelaysNoWrite(t *testing.T) {
	t.Parallel()
	for name, recreate := range map[string]func(*Store, acp.ADID) (expected []string, err error){
		"NotRecreated": func(*Store, acp.ADID) ([]string, error) { return nil, nil },
		"RecreatedWithARecord": func(s *Store, id acp.ADID) ([]string, error) {
			w := nextWrite(&acp.Head{ID: id})
			w.Records = []acp.Record{{Seq: 9, Data: []byte("new")}}
			return []string{"record 9"}, commitOne(t.Context(), s, w)
		},
		"RecreatedWithABlob": func(s *Store, id acp.ADID) ([]string, error) {
			_, err := s.WriteBlob(t.Context(), id, "a", 0, strings.NewReader("new"))
			return []string{"blob of 3"}, err
		},
	} {
		t.Run(name, func(t *testing.T) {
			url := pgtest.URL(t)
			s, admin := open(t, url), connect(t, url)
			h := createLargeDialog(t, s)
			// A row lock stops the deletion in the middle, as many gigabytes would.
			lock, err := admin.Begin(t.Context())
			require.NoError(t, err)
			_, err = lock.Exec(t.Context(), "SELECT FROM acp_records WHERE seq = 8 FOR UPDATE")
			require.NoError(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			defer cancel()
			errs := s.Commit(ctx, []acp.Write{{Expect: h.Version, Head: acp.Head{ID: h.ID}, Purge: true}, nextWrite(&acp.Head{ID: acp.NewADID()})})
			require.Equal(t, []error{nil, nil}, errs)
			assert.Empty(t, readContents(t, s, h.ID))
			require.NoError(t, s.Close())
			require.NoError(t, lock.Rollback(t.Context()))

			s = open(t, url) // another process finishes the purge
			expected, err := recreate(s, h.ID)
			require.NoError(t, err)
			waitUntil(t, func() bool { return queryValue[int](t, admin, countRows) == len(expected) })
			assert.Equal(t, expected, readContents(t, s, h.ID))
		})
	}
}

func TestDeletionsOutlastTheStatementTimeout(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	s, admin := open(t, url), connect(t, url)
	first, second := createLargeDialog(t, s), createLargeDialog(t, s)
	require.NoError(t, pgtest.Exec(url, `CREATE FUNCTION delay() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.6); RETURN NULL; END';
		CREATE TRIGGER delay AFTER DELETE ON acp_blobs FOR EACH ROW WHEN (length(old.data) = 1) EXECUTE FUNCTION delay();
		UPDATE acp_blobs SET data = 'x' WHERE ctid IN (SELECT min(ctid) FROM acp_blobs GROUP BY dialog)`))

	s = open(t, url+"&statement_timeout=500")
	require.NoError(t, s.RemoveBlob(t.Context(), first.ID, "a"))
	require.NoError(t, commitOne(t.Context(), s, acp.Write{Expect: second.Version, Head: acp.Head{ID: second.ID}, Purge: true}))
	waitUntil(t, func() bool { return queryValue[int](t, admin, countRows) == 20 })
	assert.Len(t, readContents(t, s, first.ID), 20)
}
