package sqlite

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func readKey(t *testing.T, s *Store, id acp.ADID) (secret []byte) {
	require.NoError(t, s.read(t.Context(), func(c *conn) error {
		return c.scanRow("SELECT key FROM dialogs JOIN keys USING (n) WHERE id = ?", args{id[:]}, &secret)
	}))
	require.Len(t, secret, keySize)
	return secret
}

// countTraces counts the traces that are in some file beside a store.
func countTraces(t *testing.T, s *Store, traces ...[]byte) (n int) {
	var all []byte
	for _, content := range readFiles(t, filepath.Dir(s.path)) {
		all = append(all, content...)
	}
	for _, trace := range traces {
		if bytes.Contains(all, trace) {
			n++
		}
	}
	return n
}

func newPurgeWrite(h acp.Head) acp.Write {
	return acp.Write{Expect: h.Version, Head: acp.Head{ID: h.ID}, Purge: true}
}

// Rows of many sizes grow and shrink, so that SQLite moves them about.
func TestPurgeLeavesNeitherTextNorKey(t *testing.T) {
	s, rng := open(t, newTempPath(t)), rand.New(rand.NewPCG(1, 2))
	heads := make([]acp.Head, 400)
	for range 3 {
		for range 5 {
			var writes []acp.Write
			for i := range heads {
				h := &heads[i]
				if h.Version == 0 {
					h.ID = acp.NewADID()
				}
				text := func() []byte { return bytes.Repeat(fmt.Appendf(nil, "<%x>", h.ID[:6]), 1+rng.IntN(50)) }
				h.State = text()
				w := nextWrite(h, text())
				w.Items = []acp.Item{{Key: fmt.Sprint(rng.IntN(3)), Value: text()}}
				writes = append(writes, w)
			}
			commit(t, s, writes...)
		}
		var writes []acp.Write
		var secrets, texts [][]byte
		for _, i := range rng.Perm(len(heads))[:100] {
			h := &heads[i]
			secrets, texts = append(secrets, readKey(t, s, h.ID)), append(texts, fmt.Appendf(nil, "<%x>", h.ID[:6]))
			writes, *h = append(writes, newPurgeWrite(*h)), acp.Head{}
		}
		require.Equal(t, len(secrets), countTraces(t, s, secrets...))
		commit(t, s, writes...)
		assert.Zero(t, countTraces(t, s, secrets...))
		assert.Zero(t, countTraces(t, s, texts...))
	}
}

// createDialogWithAsset makes a dialog, and returns what a purge must erase.
func createDialogWithAsset(t *testing.T, s *Store) (acp.Head, [][]byte) {
	h := acp.Head{ID: acp.NewADID()}
	commit(t, s, nextWrite(&h, []byte("text")))
	_, err := s.WriteBlob(t.Context(), h.ID, "a", 0, strings.NewReader("a private asset"))
	require.NoError(t, err)
	return h, [][]byte{readKey(t, s, h.ID), []byte("a private asset")}
}

func TestOpenFinishesAPurgeThatACrashCutShort(t *testing.T) {
	s := open(t, newTempPath(t))
	h, traces := createDialogWithAsset(t, s)
	require.NoError(t, s.writer.use(t.Context(), func(c *conn) error {
		return s.applyAll(t.Context(), c, []acp.Write{newPurgeWrite(h)}, make([]error, 1))
	}))
	require.Equal(t, 2, countTraces(t, s, traces...))
	crashed := t.TempDir()
	require.NoError(t, os.CopyFS(crashed, os.DirFS(filepath.Dir(s.path))))
	assert.Zero(t, countTraces(t, open(t, filepath.Join(crashed, "store.db")), traces...))
}

// waitUntilPurged waits for the background part of all purges.
func waitUntilPurged(t *testing.T, s *Store) {
	t.Helper()
	isPurged := func() bool {
		var unfinished int64
		trash, _ := os.ReadDir(filepath.Join(s.path+"-assets", "purged"))
		return s.read(t.Context(), func(c *conn) error {
			return c.scanRow(`SELECT (SELECT count(*) FROM purges) + (SELECT count(*) FROM chunks WHERE dialog NOT IN (SELECT n FROM dialogs))`, nil, &unfinished)
		}) == nil && unfinished == 0 && len(trash) == 0
	}
	for deadline := time.Now().Add(time.Minute); !isPurged(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "timeout waiting for purges")
	}
}

func TestPurgesDuringABackupDelayNoWrite(t *testing.T) {
	s := open(t, newTempPath(t))
	var purges []acp.Write
	var traces [][]byte
	for range 20 {
		h, dialogTraces := createDialogWithAsset(t, s)
		purges, traces = append(purges, newPurgeWrite(h)), append(traces, dialogTraces...)
	}
	backup, err := openRawDatabase(t, s.path).Query("SELECT * FROM keys")
	require.NoError(t, err)
	require.True(t, backup.Next())
	start := time.Now()
	for _, purge := range purges {
		commit(t, s, purge, nextWrite(&acp.Head{ID: acp.NewADID()}))
	}
	assert.Less(t, time.Since(start), 5*time.Second)
	require.Equal(t, len(purges), countTraces(t, s, traces...), "the backup still needs the keys, and the assets are gone")

	require.NoError(t, backup.Close())
	waitUntilPurged(t, s)
	assert.Zero(t, countTraces(t, s, traces...))
}

func TestLargePurgeContinuesInTheBackground(t *testing.T) {
	s, h := open(t, newTempPath(t)), acp.Head{ID: acp.NewADID()}
	commit(t, s, nextWrite(&h, slices.Repeat([][]byte{make([]byte, 20_000)}, 200)...))
	_, err := s.WriteBlob(t.Context(), h.ID, "a", 0, bytes.NewReader(bytes.Repeat([]byte("a private asset."), 1<<20+1)))
	require.NoError(t, err)
	traces := [][]byte{readKey(t, s, h.ID), []byte("a private asset.")}
	s.stop() // without the background purge, as in a process that then dies
	s.background.Wait()

	commit(t, s, newPurgeWrite(h))
	var chunkCount int
	require.NoError(t, openRawDatabase(t, s.path).QueryRow("SELECT count(*) FROM chunks").Scan(&chunkCount))
	assert.Greater(t, chunkCount, 100, "the commit deletes a bounded part")
	assert.Equal(t, []int{0, 1}, []int{countTraces(t, s, traces[0]), countTraces(t, s, traces[1])}, "the key is erased first")
	h = acp.Head{ID: h.ID} // the dialog is created again before the purge has finished
	commit(t, s, nextWrite(&h, make([]byte, 5000)))
	_, err = s.WriteBlob(t.Context(), h.ID, "a", 0, strings.NewReader("new"))
	require.NoError(t, err)

	waitUntilPurged(t, open(t, s.path))
	assert.Zero(t, countTraces(t, s, traces...))
	got, err := readAllRecords(t.Context(), s, h.ID)
	require.NoError(t, err)
	assert.Equal(t, [][]byte{make([]byte, 5000)}, got)
	size, err := s.BlobSize(t.Context(), h.ID, "a")
	require.NoError(t, err)
	assert.EqualValues(t, 3, size)
}

func TestPurgeErasesKeysAfterAnyVacuum(t *testing.T) {
	s, heads, backup := open(t, newTempPath(t)), newHeads(1000), newTempPath(t)
	appendToAll(t, s, heads)
	db := openRawDatabase(t, s.path)
	_, err := db.Exec("PRAGMA secure_delete = OFF; VACUUM INTO ?", backup)
	require.NoError(t, err)
	_, err = db.Exec("PRAGMA secure_delete = OFF; VACUUM")
	require.NoError(t, err)

	for _, s := range []*Store{s, open(t, backup)} {
		var purges []acp.Write
		var keys [][]byte
		for _, h := range heads[:500] {
			purges, keys = append(purges, newPurgeWrite(h)), append(keys, readKey(t, s, h.ID))
		}
		commit(t, s, purges...)
		assert.Zero(t, countTraces(t, s, keys...))
		got, err := readAllRecords(t.Context(), s, heads[500].ID)
		require.NoError(t, err)
		assert.Equal(t, [][]byte{record}, got)
	}
}

func TestDocumentedBackupRunsRepeatedly(t *testing.T) {
	if _, err := exec.LookPath("sqlite3"); err != nil && os.Getenv("CI") != "true" {
		t.Skip(err)
	}
	manual, err := os.ReadFile("../../docs/stores.md")
	require.NoError(t, err)
	script := regexp.MustCompile("(?s)### Backups.*?```sh\n(.*?)```").FindSubmatch(manual)
	require.NotNil(t, script)
	directory := t.TempDir()
	s := open(t, filepath.Join(directory, "agent.db"))
	runBackup := func() {
		cmd := exec.CommandContext(t.Context(), "sh", "-ec", string(script[1]))
		cmd.Dir = directory
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	runBackup() // without assets
	h, _ := createDialogWithAsset(t, s)
	runBackup()
	runBackup()

	backups, err := filepath.Glob(filepath.Join(directory, "backup-*", "agent.db"))
	require.NoError(t, err)
	var contents []string
	for _, path := range backups {
		restored := open(t, path)
		got, err := readAllRecords(t.Context(), restored, h.ID)
		require.NoError(t, err)
		size, err := restored.BlobSize(t.Context(), h.ID, "a")
		require.NoError(t, err)
		contents = append(contents, fmt.Sprintf("%s %d", got, size))
	}
	assert.ElementsMatch(t, []string{"[] 0", "[text] 15", "[text] 15"}, contents)
}
