package moq_test

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	"github.com/acp/acp/binding/moq/relay"
	bt "github.com/acp/acp/internal/bindingtest"
)

const browserFiles = "testdata/browser"

// TestMoQNetInChromium holds a dialog with a MOQT implementation that is not ours.
func TestMoQNetInChromium(t *testing.T) {
	_, noBrowser := exec.LookPath("chromium")
	_, noPackage := os.Stat(browserFiles + "/node_modules/@moq/net")
	if noBrowser != nil || noPackage != nil {
		const why = "needs chromium, and \"npm ci\" in binding/moq/" + browserFiles
		require.NotEqual(t, "true", os.Getenv("CI"), why)
		t.Skip(why)
	}
	t.Run("directly", func(t *testing.T) {
		key := auth.Generate()
		ln, err := moq.Listen("127.0.0.1:0", auth.ForBrowsers(key.TLS(), key.BrowserCertificate))
		require.NoError(t, err)
		browse(t, key, ln.Address("/agent"), ln.Address("/agent"), ln)
	})
	t.Run("through the relay", func(t *testing.T) {
		key, agent := auth.Generate(), auth.Generate()
		address := acp.Address{URI: "https://agent.invalid/travel", Agent: agent.Identity()}
		r, err := relay.Listen("127.0.0.1:0", auth.ForBrowsers(key.TLS(), key.BrowserCertificate),
			&relay.Options{Agents: []acp.Address{address}, Authorize: auth.Allow("")})
		require.NoError(t, err)
		defer r.Close()
		ln, err := moq.ListenAtRelay(r.Address(), address, agent.TLS())
		require.NoError(t, err)
		browse(t, key, r.Address(), address, ln)
	})
}

// browse runs the page against the peer that has key, and compares the page's log with the server's.
func browse(t *testing.T, key *auth.Key, peer, address acp.Address, ln acp.Listener) {
	ctx, store, alice, meter := bt.Context(t), acp.NewMemoryStore(), auth.Generate(), &moqtest.Meter{Listener: ln}
	server := moqtest.Serve(t, acp.ServerOptions{Store: store}, address, meter)
	const missed = 200

	type result struct {
		Error, Version string
		ADID           acp.ADID
		Hash           acp.Digest
		Bodies         []string
	}
	results := make(chan result, 1)
	mux := http.NewServeMux()
	mux.Handle("/", http.FileServer(http.Dir(browserFiles)))
	mux.HandleFunc("/setting", func(w http.ResponseWriter, _ *http.Request) {
		var hashes []string
		for _, hash := range key.BrowserHashes() {
			hashes = append(hashes, hex.EncodeToString(hash[:]))
		}
		assert.NoError(t, json.NewEncoder(w).Encode(map[string]any{
			"dial": peer.URI, "hashes": hashes, "uri": address.URI, "from": alice.Identity(), "to": address.Agent}))
	})
	mux.HandleFunc("/proof", func(w http.ResponseWriter, r *http.Request) {
		proof, err := alice.Prover().Prove(ctx, acp.Challenge{From: alice.Identity(), Agent: address.Agent, URI: address.URI, Nonce: r.FormValue("nonce")})
		assert.NoError(t, err)
		_, _ = io.WriteString(w, proof.ProofToken)
	})
	mux.HandleFunc("/subscribed", func(http.ResponseWriter, *http.Request) {
		bt.WaitUntil(t, func() bool { return meter.Following.Load() == 1 })
	})
	mux.HandleFunc("/work", func(_ http.ResponseWriter, r *http.Request) {
		id, err := acp.ParseADID(r.FormValue("adid"))
		assert.NoError(t, err)
		moqtest.AppendEntries(t, server, id, "missed ", missed)
	})
	mux.HandleFunc("/result", func(_ http.ResponseWriter, r *http.Request) {
		var got result
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&got))
		results <- got
	})
	page := httptest.NewServer(mux)
	defer page.Close()
	defer startChromium(ctx, t, page.URL)()

	got := bt.Next(t, results)
	require.Empty(t, got.Error)
	assert.Equal(t, "moq-transport-18", got.Version)
	expected := []string{"Olá from the browser", "Olá from the browser"}
	for i := range missed {
		expected = append(expected, fmt.Sprint("missed ", i))
	}
	assert.Equal(t, append(expected, "and again", "and again"), got.Bodies)
	info, err := acp.Inspect(ctx, store, got.ADID)
	require.NoError(t, err)
	assert.Equal(t, info.Tail.Hash, got.Hash)
}

// startChromium opens a page in a browser that reaches only loopback.
func startChromium(ctx context.Context, t *testing.T, url string) (stop func()) {
	profile, err := os.MkdirTemp("", "acp-chromium") // not the test's: Chromium's children may still be writing at its end
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(ctx)
	cmd := exec.CommandContext(ctx, "chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run",
		"--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server",
		"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--enable-logging=stderr", "--user-data-dir="+profile, url)
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, 5*time.Second
	cmd.Stderr = t.Output()
	require.NoError(t, cmd.Start())
	return func() {
		cancel()
		_ = cmd.Wait()
		_ = os.RemoveAll(profile)
	}
}
