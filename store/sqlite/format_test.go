package sqlite_test

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/store/sqlite"
)

// TestFormat1StillOpens resumes a dialog from files that must never be made anew.
// It has a key, a checkpoint, an open turn with a stored step, and a pending entry.
func TestFormat1StillOpens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		id, err := acp.ParseADID("376a5d73-8d5b-4a34-82a0-51b2ffcddeb8")
		require.NoError(t, err)
		dir := t.TempDir()
		require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/format1")))
		open := func(name string) acp.Store {
			store, err := sqlite.Open(filepath.Join(dir, name))
			require.NoError(t, err)
			t.Cleanup(func() { store.Close() })
			var wire bytes.Buffer
			require.NoError(t, acp.WriteTranscript(t.Context(), &wire, store, id))
			transcript, err := acp.VerifyTranscript(&wire, acp.Signatures{})
			require.NoError(t, err)
			assert.Equal(t, "sha256-1WV1QsEUvhEa6Z7CuUH0qNiUKTanPnngVWKx6S88D0o", transcript.Tail.Hash.String())
			return store
		}
		serverStore, clientStore := open("server.db"), open("client.db")

		// The bubble's clock is before the files' times, so the dialog has not expired.
		started := acptest.Start(t, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			paid, err := acp.Step(ctx, t, "pay", func(context.Context, string) (string, error) { return "paid now", nil })
			fmt.Fprintf(t.Reply("text/plain"), "%s: %s", t.Input.Body, paid)
			return err
		}), &acp.ServerOptions{Store: serverStore})
		client, err := acp.NewClient(started.Network.Binding(acptest.Principal), &acp.ClientOptions{Store: clientStore})
		require.NoError(t, err)
		defer client.Close()
		d, err := client.Open(t.Context(), id)
		require.NoError(t, err)
		keyed, err := d.Ask(t.Context(), acp.Content{ContentType: "text/plain", Body: []byte("keyed"), Key: "k"})
		require.NoError(t, err)
		assert.EqualValues(t, 2, keyed.Seq)

		var answers []string
		for event, err := range d.Events(t.Context(), 6) {
			require.NoError(t, err)
			if e, ok := event.(acp.Entry); ok && e.Target != 0 {
				if answers = append(answers, string(e.Body)); len(answers) == 2 {
					break
				}
			}
		}
		assert.Equal(t, []string{"open: paid before", "queued: paid now"}, answers)
	})
}
