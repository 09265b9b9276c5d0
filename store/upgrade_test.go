//go:build unix

package store_test

import (
	"bufio"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/store/postgres"
	"github.com/acp/acp/store/sqlite"
)

// buildFirstRelease builds the acp command of the first release from the repository's history.
func buildFirstRelease(t *testing.T) (binary string) {
	directory := t.TempDir()
	archive, binary := filepath.Join(directory, "source.tar"), filepath.Join(directory, "acp")
	if output, err := exec.Command("git", "-C", "..", "archive", "-o", archive, "6b55a31").CombinedOutput(); err != nil {
		pgtest.SkipOrFail(t, "git archive 6b55a31: "+err.Error()+": "+string(output))
	}
	for _, args := range [][]string{{"tar", "-xf", archive}, {"go", "build", "-trimpath", "-buildvcs=false", "-o", binary, "./cmd/acp"}} {
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir = directory
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
	}
	return binary
}

func listHeads(t *testing.T, store acp.Store) (heads []acp.Head) {
	for head, err := range store.List(t.Context(), acp.Filter{}) {
		require.NoError(t, err)
		heads = append(heads, head)
	}
	return heads
}

// A server of the first release would drop the fields that later releases add to a head.
func TestMigrationFencesTheFirstRelease(t *testing.T) {
	t.Parallel()
	binary := buildFirstRelease(t)
	for _, name := range []string{"SQLite", "Postgres"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
			defer cancel()
			home := t.TempDir()
			newCommand := func(args ...string) *exec.Cmd {
				cmd := exec.CommandContext(ctx, binary, args...)
				cmd.Env = append(os.Environ(), "ACP_HOME="+home)
				return cmd
			}
			location, serveArgs := filepath.Join(home, "server.db"), []string{"serve", "--listen", "127.0.0.1:0"}
			if name == "Postgres" {
				location = pgtest.URL(t)
				serveArgs = append(serveArgs, "--store", location)
			}
			serveArgs = append(serveArgs, "--", "cat")
			server := newCommand(serveArgs...)
			stdout, err := server.StdoutPipe()
			require.NoError(t, err)
			require.NoError(t, server.Start())
			defer func() {
				cancel()
				_ = server.Wait()
			}()
			address, err := bufio.NewReader(stdout).ReadString('\n')
			require.NoError(t, err)
			address = strings.TrimSpace(address)
			answer, err := newCommand("ask", address, "before").Output()
			require.NoError(t, err)
			require.Equal(t, "before", strings.TrimSpace(string(answer)))

			store := openStore(t, location)
			before := listHeads(t, store)
			require.Len(t, before, 1)
			id := before[0].ID.String()
			for _, args := range [][]string{
				{"ask", "--timeout", "2s", "--dialog", id, address, "after"},
				{"ask", "--timeout", "2s", address, "in a new dialog"},
			} {
				output, err := newCommand(args...).CombinedOutput()
				assert.Error(t, err, args)
				assert.Contains(t, string(output), "503", args)
			}
			output, _ := newCommand("rm", "--timeout", "2s", id).CombinedOutput()
			assert.Contains(t, string(output), "deleted here; a later command")
			assert.Equal(t, before, listHeads(t, store))
			info, err := acp.Inspect(ctx, store, before[0].ID)
			require.NoError(t, err)
			assert.EqualValues(t, 2, info.Tail.Seq)

			require.NoError(t, server.Process.Kill())
			output, err = newCommand(serveArgs...).CombinedOutput()
			assert.Error(t, err)
			assert.Contains(t, string(output), "format 2, and this program knows only format 1")
		})
	}
}

func TestProcessesMigrateConcurrently(t *testing.T) {
	t.Parallel()
	path, url := copySQLiteFixture(t, "server"), restorePostgresFixture(t, "server")
	var wg sync.WaitGroup
	for _, open := range slices.Repeat([]func() (sqlStore, error){
		func() (sqlStore, error) { return sqlite.Open(path) },
		func() (sqlStore, error) { return postgres.Open(t.Context(), url) },
	}, 6) {
		wg.Go(func() {
			if store, err := open(); assert.NoError(t, err) {
				errs := store.Commit(t.Context(), []acp.Write{{Head: acp.Head{ID: acp.NewADID(), Version: 1}}})
				assert.NoError(t, errors.Join(errs[0], store.Close()))
			}
		})
	}
	wg.Wait()
	assert.Len(t, listHeads(t, openStore(t, path)), 2+6)
	assert.Len(t, listHeads(t, openStore(t, url)), 2+6)
}
