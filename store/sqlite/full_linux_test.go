package sqlite

import (
	"bytes"
	"context"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/store/internal/disktest"
)

// runOnSmallDisk runs a test with a store on a disk of 8 MiB that it can fill.
func runOnSmallDisk(t *testing.T, test func(s *Store, fill func() (free func()))) {
	disktest.Run(t, 8<<20, func(disk disktest.Disk) { test(open(t, filepath.Join(disk.Directory, "store.db")), disk.Fill) })
}

func TestFullDisk(t *testing.T) {
	runOnSmallDisk(t, func(s *Store, fill func() func()) {
		h, data := acp.Head{ID: acp.NewADID()}, bytes.Repeat([]byte("x"), 100_000)
		commit(t, s, nextWrite(&h, data))
		larger := bytes.Repeat(data, 3) // than the write-ahead log, which a checkpoint frees
		free, w := fill(), nextWrite(&h, larger)
		_, blobErr := s.WriteBlob(t.Context(), h.ID, "a", 0, bytes.NewReader(data))
		_, openErr := Open(filepath.Join(filepath.Dir(s.path), "new.db"))
		for _, err := range []error{s.Commit(t.Context(), []acp.Write{w})[0], blobErr, openErr} {
			assert.ErrorIs(t, err, syscall.ENOSPC)
			assert.ErrorContains(t, err, "the disk is full")
		}
		got, err := readAllRecords(t.Context(), s, h.ID)
		require.NoError(t, err, "reading needs no free space")
		assert.Len(t, got, 1)

		free()
		commit(t, s, w)
		got, err = readAllRecords(t.Context(), s, h.ID)
		require.NoError(t, err)
		assert.Equal(t, [][]byte{data, larger}, got)
	})
}

func TestServerOnAFullDisk(t *testing.T) {
	runOnSmallDisk(t, func(s *Store, fill func() func()) {
		e := newEchoFixture(t, s)
		d, text := e.startDialog(e.newClient(acp.NewMemoryStore()), "first"), strings.Repeat("x", 100_000)
		free := fill()
		out, err := d.Send(e.ctx, acp.Text(text))
		require.NoError(t, err)
		e.retryUntilError("disk is full", func(ctx context.Context) error {
			_, err := out.Wait(ctx)
			return err
		})
		assert.ErrorIs(t, e.server.Ready(e.ctx), acp.ErrUnavailable)
		info, err := d.Info(e.ctx)
		require.NoError(t, err)
		assert.Equal(t, 1, info.Pending)
		assert.EqualValues(t, 2, info.Tail.Seq)

		free()
		answer, err := out.Answer(e.ctx)
		require.NoError(t, err)
		assert.EqualValues(t, 4, answer.Seq)
		assert.True(t, string(answer.Body) == text)
	})
}

func TestClientOnAFullDisk(t *testing.T) {
	runOnSmallDisk(t, func(s *Store, fill func() func()) {
		e := newEchoFixture(t, open(t, newTempPath(t)))
		d := e.startDialog(e.newClient(s), "first")
		free := fill()
		_, err := d.Send(e.ctx, acp.Text(strings.Repeat("x", 100_000)))
		require.ErrorIs(t, err, syscall.ENOSPC)

		free()
		answer, err := d.Ask(e.ctx, acp.Text("second"))
		require.NoError(t, err)
		assert.EqualValues(t, 4, answer.Seq, "what was refused is not sent")
	})
}

func TestLongDialogIsPurgedWithLittleFreeSpace(t *testing.T) {
	runOnSmallDisk(t, func(s *Store, _ func() func()) {
		h := acp.Head{ID: acp.NewADID()}
		for range 50 { // 5 of the disk's 8 MB
			commit(t, s, nextWrite(&h, slices.Repeat([][]byte{record}, 250)...))
			require.NoError(t, s.writer.use(t.Context(), func(c *conn) error { return c.execScript("PRAGMA wal_checkpoint(TRUNCATE)") }))
		}
		commit(t, s, newPurgeWrite(h))
	})
}

func TestHealthFailsOnAFullDisk(t *testing.T) {
	runOnSmallDisk(t, func(s *Store, fill func() func()) {
		require.NoError(t, checkHealth(t, s))
		free := fill()
		require.ErrorIs(t, checkHealth(t, s), syscall.ENOSPC)
		free()
		require.NoError(t, checkHealth(t, s))
	})
}

// The store fills the disk itself, so its write-ahead log has pages for which the database has no space.
func TestPurgesFreeAFullDisk(t *testing.T) {
	runOnSmallDisk(t, func(s *Store, fill func() func()) {
		for range 3 {
			var purges []acp.Write
			var keys [][]byte
			for {
				h := acp.Head{ID: acp.NewADID()}
				if err := s.Commit(t.Context(), []acp.Write{nextWrite(&h, make([]byte, 20_000))})[0]; err != nil {
					require.ErrorIs(t, err, syscall.ENOSPC)
					break
				}
				purges, keys = append(purges, newPurgeWrite(h)), append(keys, readKey(t, s, h.ID))
			}
			require.Greater(t, len(purges), 250, "the space of purged dialogs is used again")
			free := fill()
			errs := s.Commit(t.Context(), append(purges, nextWrite(&acp.Head{ID: acp.NewADID()}, make([]byte, 4<<20))))
			require.Equal(t, make([]error, len(purges)), errs[:len(purges)])
			require.ErrorIs(t, errs[len(purges)], syscall.ENOSPC)
			waitUntilPurged(t, s)
			assert.Zero(t, countTraces(t, s, keys...))
			free()
			require.NoError(t, checkHealth(t, s))
		}
	})
}

// The second dialog is deleted by a client that starts on the full disk.
func TestDeleteOnAFullDisk(t *testing.T) {
	runOnSmallDisk(t, func(s *Store, fill func() func()) {
		clientStore := open(t, filepath.Join(filepath.Dir(s.path), "client.db"))
		e := newEchoFixture(t, s)
		client := e.newClient(clientStore)
		dialogs := []*acp.Dialog{e.startDialog(client, strings.Repeat("x", 100_000)), e.startDialog(client, "suspended")}
		require.NoError(t, dialogs[1].Close())
		fill()
		require.NoError(t, dialogs[0].Delete(e.ctx))

		require.NoError(t, client.Close())
		require.NoError(t, clientStore.Close())
		fill()
		dialog, err := e.newClient(open(t, clientStore.path)).Open(e.ctx, dialogs[1].ID())
		require.NoError(t, err)
		ctx, cancel := context.WithTimeout(e.ctx, 20*time.Second)
		defer cancel()
		require.NoError(t, dialog.Delete(ctx))
		count, _, err := s.Usage(ctx, e.principal.Identity())
		require.NoError(t, err)
		assert.Zero(t, count)
	})
}
