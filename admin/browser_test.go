package admin_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/store/sqlite"
)

func openStore(t *testing.T) *sqlite.Store {
	store, err := sqlite.Open(filepath.Join(t.TempDir(), "acp.db"))
	require.NoError(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}

func TestPagesInChromium(t *testing.T) {
	_, noModules := os.Stat("testdata/browser/node_modules")
	browser, noBrowser := exec.LookPath("chromium-headless-shell")
	if noBrowser != nil {
		browser, noBrowser = exec.LookPath("chromium")
	}
	if (noModules != nil || noBrowser != nil) && os.Getenv("CI") != "true" {
		t.Skip(`needs chromium, and "npm ci" in admin/testdata/browser`)
	}
	f := newFixture(t, openStore(t))
	dialog := f.createDialog("alice", "flaky refund "+markup)
	mux := http.NewServeMux()
	mux.Handle("/admin/", f.handler)
	mux.HandleFunc("POST /send/{text}", func(_ http.ResponseWriter, r *http.Request) {
		_, err := dialog.Append(r.Context(), acp.Text(r.PathValue("text")))
		assert.NoError(t, err)
	})
	mux.HandleFunc("POST /proceed", func(http.ResponseWriter, *http.Request) { close(f.agent.proceed) })
	server := httptest.NewServer(mux)
	defer server.Close()
	defer f.handler.Close()

	cmd := exec.CommandContext(t.Context(), "npm", "test")
	cmd.Dir, cmd.Env = "testdata/browser", append(os.Environ(), "CHROMIUM="+browser, "SERVER_URL="+server.URL, "TOKEN="+token)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
}
