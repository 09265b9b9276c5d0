package sqlite

import (
	"bytes"
	"context"
	"database/sql"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

func open(t testing.TB, path string) *Store {
	t.Helper()
	s, err := Open(path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	return s
}

func newTempPath(t testing.TB) string { return filepath.Join(t.TempDir(), "store.db") }

// nextWrite returns the write that adds records to a dialog, whose Size counts them, and moves h on.
func nextWrite(h *acp.Head, data ...[]byte) acp.Write {
	w := acp.Write{Expect: h.Version}
	for _, d := range data {
		h.Size++
		w.Records = append(w.Records, acp.Record{Seq: uint64(h.Size), Data: d})
	}
	h.Version, h.Owner = 1+rand.Uint64N(1<<53-1), "owner"
	w.Head = *h
	return w
}

func commit(t testing.TB, s *Store, writes ...acp.Write) {
	t.Helper()
	for _, err := range s.Commit(t.Context(), writes) {
		require.NoError(t, err)
	}
}

func readAllRecords(ctx context.Context, s *Store, id acp.ADID) (all [][]byte, err error) {
	for r, err := range s.Records(ctx, id, acp.Range{To: 1 << 52}) {
		if err != nil {
			return all, err
		}
		all = append(all, r.Data)
	}
	return all, nil
}

// openRawDatabase opens a database as another program would.
func openRawDatabase(t *testing.T, path string) *sql.DB {
	db, err := sql.Open("sqlite", path)
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

// readFiles returns the contents of the files under a directory.
func readFiles(t *testing.T, dir string) map[string][]byte {
	all := map[string][]byte{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			all[path], err = os.ReadFile(path)
		}
		return err
	}))
	return all
}

func TestKit(t *testing.T) {
	acptest.TestStore(t, func(t *testing.T) acp.Store { return open(t, newTempPath(t)) })
}

func TestPathsAreLiteral(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("these names and permissions are those of Unix")
	}
	for _, name := range []string{"a b.db", "what?mode=ro", "#1", "100%", "%41", "é'\"&", ":memory:", "file:x", `a\b`} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			s, h := open(t, name), acp.Head{ID: acp.NewADID()}
			commit(t, s, nextWrite(&h, []byte("text")))
			_, err := s.WriteBlob(t.Context(), h.ID, "a", 0, strings.NewReader("asset"))
			require.NoError(t, err)
			count := 0
			require.NoError(t, filepath.Walk(".", func(path string, info fs.FileInfo, err error) error {
				if path != "." {
					count++
					assert.True(t, strings.HasPrefix(path, name), path)
					assert.Zero(t, info.Mode().Perm()&0o077, path)
				}
				return err
			}))
			assert.Equal(t, 7, count)

			require.NoError(t, os.Symlink(name, "link"))
			linked := open(t, "link")
			t.Chdir(t.TempDir())
			got, err := readAllRecords(t.Context(), linked, h.ID)
			require.NoError(t, err)
			assert.Equal(t, [][]byte{[]byte("text")}, got)
			size, err := linked.BlobSize(t.Context(), h.ID, "a")
			require.NoError(t, err)
			assert.EqualValues(t, 5, size)
		})
	}
}

func TestOpenRefuses(t *testing.T) {
	run := func(t *testing.T, path, statement string) {
		db := openRawDatabase(t, path)
		_, err := db.Exec(statement)
		require.NoError(t, err)
		require.NoError(t, db.Close())
	}
	for expected, corruptFile := range map[string]func(*testing.T, string){
		"not a database": func(t *testing.T, path string) {
			require.NoError(t, os.WriteFile(path, bytes.Repeat([]byte("notes\n"), 100), 0o600))
		},
		"another program": func(t *testing.T, path string) { run(t, path, "CREATE TABLE photos (name)") },
		"format 3, and this program knows only format 2": func(t *testing.T, path string) {
			require.NoError(t, open(t, path).Close())
			run(t, path, "PRAGMA user_version = 3")
		},
		"not a regular file": func(t *testing.T, path string) { require.NoError(t, os.Mkdir(path, 0o700)) },
	} {
		t.Run(expected, func(t *testing.T) {
			path := newTempPath(t)
			corruptFile(t, path)
			before := readFiles(t, filepath.Dir(path))
			_, err := Open(path)
			require.ErrorContains(t, err, expected)
			assert.ErrorContains(t, err, "store.db")
			assert.Equal(t, before, readFiles(t, filepath.Dir(path)))
		})
	}
	_, err := Open(filepath.Join(t.TempDir(), "missing", "store.db"))
	assert.ErrorIs(t, err, fs.ErrNotExist)
	_, err = Open("")
	assert.ErrorContains(t, err, "empty")
}

func checkHealth(t *testing.T, s acp.Store) error {
	require.Implements(t, (*acp.HealthChecker)(nil), s)
	return s.(acp.HealthChecker).CheckHealth(t.Context())
}

func TestHealthFailsAfterALaterMigration(t *testing.T) {
	s := open(t, newTempPath(t))
	_, err := openRawDatabase(t, s.path).Exec("PRAGMA user_version = 3")
	require.NoError(t, err)
	assert.ErrorContains(t, checkHealth(t, s), "upgrade the program")
}

func TestHealthFailsOnAReadOnlyDatabase(t *testing.T) {
	s := open(t, newTempPath(t))
	require.NoError(t, s.writer.use(t.Context(), func(c *conn) error { return c.execScript("PRAGMA query_only = ON") }))
	assert.ErrorContains(t, checkHealth(t, s), "readonly")
}

func TestBlobNamesStayInTheStore(t *testing.T) {
	s := open(t, newTempPath(t))
	for _, name := range []string{"", "a/../../../x", "A", strings.Repeat("a", 65)} {
		_, err := s.WriteBlob(t.Context(), acp.NewADID(), name, 0, strings.NewReader("x"))
		assert.ErrorContains(t, err, "blob name")
		assert.ErrorContains(t, s.RemoveBlob(t.Context(), acp.NewADID(), name), "blob name")
	}
}

func TestClosed(t *testing.T) {
	s := open(t, newTempPath(t))
	require.NoError(t, s.Close())
	_, err := s.Load(t.Context(), acp.NewADID())
	assert.ErrorIs(t, err, acp.ErrClosed)
	assert.ErrorIs(t, s.Commit(t.Context(), []acp.Write{nextWrite(&acp.Head{})})[0], acp.ErrClosed)
}

func TestOnlyLazyBatchesSkipTheSync(t *testing.T) {
	s := open(t, newTempPath(t))
	for _, lazy := range [][]bool{{false}, {true, true}, {true, false}, {true}, {false}} {
		var writes []acp.Write
		expected := int64(1) // NORMAL
		for _, lazy := range lazy {
			writes = append(writes, nextWrite(&acp.Head{ID: acp.NewADID()}))
			if writes[len(writes)-1].Lazy = lazy; !lazy {
				expected = 2 // FULL
			}
		}
		commit(t, s, writes...)
		var got int64
		require.NoError(t, s.writer.use(t.Context(), func(c *conn) error { return c.scanRow("SELECT * FROM pragma_synchronous", nil, &got) }))
		assert.Equal(t, expected, got, lazy)
	}
}

// No test sees a sync, but SQLite syncs the log before it copies from it.
func TestOpenMakesDurableWhatACrashLeftInTheLog(t *testing.T) {
	s, h := open(t, newTempPath(t)), acp.Head{ID: acp.NewADID()}
	commit(t, s, nextWrite(&h, []byte("text")))
	crashed := t.TempDir()
	require.NoError(t, os.CopyFS(crashed, os.DirFS(filepath.Dir(s.path))))

	withoutLog, err := os.ReadFile(open(t, filepath.Join(crashed, "store.db")).path)
	require.NoError(t, err)
	path := newTempPath(t)
	require.NoError(t, os.WriteFile(path, withoutLog, 0o600))
	got, err := readAllRecords(t.Context(), open(t, path), h.ID)
	require.NoError(t, err)
	assert.Equal(t, [][]byte{[]byte("text")}, got)
}

func TestCommitWaitsForAnotherWriter(t *testing.T) {
	path := newTempPath(t)
	s, h := open(t, path), acp.Head{ID: acp.NewADID()}
	tx, err := openRawDatabase(t, path).Begin()
	require.NoError(t, err)
	_, err = tx.Exec("DELETE FROM purges")
	require.NoError(t, err)

	w := nextWrite(&h)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, s.Commit(ctx, []acp.Write{w})[0], context.DeadlineExceeded)
	time.AfterFunc(50*time.Millisecond, func() { _ = tx.Rollback() })
	commit(t, s, w)
}

// Processes that create a store at the same moment, and then race to append to one dialog.
func TestProcessesShareAStore(t *testing.T) {
	const processes, appends, variable = 4, 40, "ACP_TEST_SQLITE_PATH"
	id := acp.ADID{1}
	if path := os.Getenv(variable); path != "" {
		_, _ = os.Stdin.Read(make([]byte, 1)) // all start when it closes
		s, h := open(t, path), acp.Head{ID: id}
		for done := 0; done < appends; {
			err := s.Commit(t.Context(), []acp.Write{nextWrite(&h, fmt.Appendf(nil, "%300d", h.Size))})[0]
			if err == nil {
				done++
				continue
			}
			require.ErrorIs(t, err, acp.ErrConflict)
			h, err = s.Load(t.Context(), id)
			require.NoError(t, err)
		}
		return
	}
	path := newTempPath(t)
	gate, start, err := os.Pipe()
	require.NoError(t, err)
	defer gate.Close()
	var children [processes]*exec.Cmd
	for i := range children {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env, child.Stdin, child.Stdout = append(os.Environ(), variable+"="+path), gate, new(bytes.Buffer)
		require.NoError(t, child.Start())
		children[i] = child
	}
	require.NoError(t, start.Close())
	for _, child := range children {
		require.NoError(t, child.Wait(), child.Stdout)
	}
	got, err := readAllRecords(t.Context(), open(t, path), id)
	require.NoError(t, err)
	require.Len(t, got, processes*appends)
	for i, data := range got {
		require.Equal(t, fmt.Sprintf("%300d", i), string(data))
	}
}

func TestDamageSparesOtherDialogs(t *testing.T) {
	path := newTempPath(t)
	s, bad, good := open(t, path), acp.Head{ID: acp.NewADID()}, acp.Head{ID: acp.NewADID()}
	data := make([]byte, 5000)
	commit(t, s, nextWrite(&bad, data), nextWrite(&good, data))
	_, err := openRawDatabase(t, path).Exec("UPDATE chunks SET data = substr(data, 1, 100) WHERE dialog = 1")
	require.NoError(t, err)

	_, err = readAllRecords(t.Context(), s, bad.ID)
	require.ErrorIs(t, err, acp.ErrDamaged)
	drop := nextWrite(&bad)
	drop.DropBelow = 1
	errs := s.Commit(t.Context(), []acp.Write{nextWrite(&good, data), drop})
	require.NoError(t, errs[0])
	require.ErrorIs(t, errs[1], acp.ErrDamaged)
	h, err := s.Load(t.Context(), bad.ID)
	require.NoError(t, err)
	assert.Equal(t, drop.Expect, h.Version)
	got, err := readAllRecords(t.Context(), s, good.ID)
	require.NoError(t, err)
	assert.Equal(t, [][]byte{data, data}, got)
}
