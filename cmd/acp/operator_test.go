//go:build unix

package main

import (
	"encoding/json/v2"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
)

var reservedPortCount, firstReservedPort = new(atomic.Int32), 10_000 + rand.Int32N(10_000)

// reservePort returns a free loopback address below the ephemeral ports, so that no other socket takes it during a restart.
func reservePort(t *testing.T) (hostPort string) {
	waitUntil(t, "a port is free", func() bool {
		hostPort = fmt.Sprint("127.0.0.1:", firstReservedPort+reservedPortCount.Add(1))
		ln, err := net.Listen("tcp", hostPort)
		return err == nil && ln.Close() == nil
	})
	return hostPort
}

func (h *home) readFile(name string) string {
	data, err := os.ReadFile(h.path(name))
	require.NoError(h.t, err)
	return strings.TrimSpace(string(data))
}

// sendRequest sends a POST, or a GET if body is empty. header alternates names and values.
func sendRequest(t *testing.T, client *http.Client, url, body string, header ...string) (status int, _ string, _ error) {
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	if err != nil {
		return 0, "", err
	}
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
	}
	response, err := client.Do(request)
	if err != nil {
		return 0, "", err
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	return response.StatusCode, string(data), err
}

func (s *served) getAdminPage(path, token string) (status int, body string) {
	status, body, err := sendRequest(s.t, http.DefaultClient, s.await(&s.stdout, `(?m)^admin (.*)\n`)+path, "", "Authorization", "Bearer "+token, "Accept", "application/json")
	require.NoError(s.t, err)
	return status, body
}

func (s *served) waitUntilReady() {
	waitUntil(s.t, "/readyz gives 200", func() bool {
		status, _ := s.getAdminPage("/readyz", "")
		return status == http.StatusOK
	})
}

func TestOperatorRetriesAndCancels(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	agent.env, alice.env = []string{"ACP_STORE=" + newHome(t).path("dialogs.sqlite")}, []string{"ACP_REQUIRE_SIGNATURES=true"}
	assert.Contains(t, agent.fails(1, "turns"), "dialogs.sqlite")
	s := agent.serve(allow, "--sign", "--", "sh", "-c", `read input; [ $input = hang ] && echo started && exec sleep 600; [ -e `+agent.path("fixed")+` ] && echo "answer$ACP_STORE"`)

	failing := alice.start(nil, "ask", s.address, "fail")
	require.Equal(t, 1, failing.wait())
	hanging := alice.start(nil, "ask", s.address, "hang")
	hanging.await(&hanging.stdout, "started")
	assert.Regexp(t, "^"+hanging.dialog()+` +1 +running +1 +\S+s +-\n`+failing.dialog()+` +1 +failed +1 .*exit status 1.*\n$`, agent.run("turns"))
	var row turnRow
	require.NoError(t, json.Unmarshal([]byte(agent.run("turns", "--state", "failed", "--format", "json")), &row))
	assert.Equal(t, []string{alice.id(), "fail"}, []string{string(row.Owner), row.Preview})

	assert.Contains(t, agent.fails(1, "retry", hanging.dialog()), "no failed turn")
	assert.Contains(t, agent.fails(1, "cancel", failing.dialog(), "1"), "no open turn")
	withoutKey := newHome(t)
	withoutKey.env = agent.env
	assert.Contains(t, withoutKey.fails(1, "cancel", hanging.dialog()), "needs the key of "+agent.id())
	agent.run("cancel", "--reason", "maintenance", hanging.dialog())
	assert.Equal(t, 1, hanging.wait())
	assert.Contains(t, hanging.stderr.String(), "maintenance")

	agent.file("fixed", nil)
	assert.Equal(t, "3\n", agent.run("retry", "--operator", "dana", failing.dialog()))
	assert.Equal(t, "answer\n", alice.run("answer", failing.dialog()), "the program must not inherit ACP_STORE")
	assert.Contains(t, alice.log(failing.dialog())[2].ContentType, "dana")
	assert.Contains(t, alice.verifyDialog(failing.dialog()), "signed")
	assert.Empty(t, agent.run("turns"))
	assert.NoFileExists(t, agent.path(serverStoreFile))
}

func TestAdminPort(t *testing.T) {
	t.Parallel()
	const token = "0123456789abcdef"
	h, gate := newHome(t), newGate(t)
	s := h.serve("--admin-listen", "127.0.0.1:0", "--admin-tokens", h.file("operators", []byte("# on call\ndana "+token+"\n")), "--grace", "2m",
		"--", "sh", "-c", `echo started; read input; [ $input = wait ] || exit 1; `+gate.wait())
	s.waitUntilReady()
	failing := h.start(nil, "ask", s.address, "fail")
	require.Equal(t, 1, failing.wait())
	waiting := h.start(nil, "ask", s.address, "wait")
	waiting.await(&waiting.stdout, "started")

	_, metrics := s.getAdminPage("/metrics", "")
	for _, line := range []string{
		"acp_server_turn_active 1", "acp_server_turn_queued 0", "acp_server_turn_failures_total 1", `acp_store_turns{acp_turn_state="failed"} 1`,
		"acp_server_turn_time_to_first_token_seconds_count 2", "acp_server_commit_duration_seconds_bucket{",
	} {
		assert.Contains(t, metrics, "\n"+line)
	}
	status, _ := s.getAdminPage("/turns/failed", token[1:])
	assert.Equal(t, http.StatusUnauthorized, status)
	_, page := s.getAdminPage("/turns/failed", token)
	assert.Contains(t, page, failing.dialog())

	s.signal(syscall.SIGTERM)
	waitUntil(t, "/readyz gives 503", func() bool {
		status, _ := s.getAdminPage("/readyz", "")
		return status == http.StatusServiceUnavailable
	})
	gate.open()
	waitUntil(t, "the server exits", s.ended)
	s.succeeds()
}

func TestTurnTimeout(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--turn-timeout", "100ms", "--", "sleep", "600")
	assert.Contains(t, h.fails(1, "ask", s.address, "hello"), "100ms")
}

func TestDiscard(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--discard", "--checkpoint-every", "2", "--", "sh", "-c", `tail -n 1 "$ACP_HISTORY"`)
	_, dialog := alice.ask(s.address, "first")
	waitUntil(t, "the server discards", func() bool {
		alice.ask("--dialog", dialog, s.address, "again")
		return agent.log(dialog)[0].Sequence > 1
	})
	answer, _ := alice.ask("--dialog", dialog, s.address, "last")
	assert.Contains(t, answer, `"sequence"`)
	assert.Equal(t, "first", bodies(alice.log(dialog), acp.Input)[0])
}

func TestBackupOfSQLite(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--", "cat")
	_, dialog := alice.ask("--attach", alice.file("notes", []byte("attached text")), s.address, "before")
	restored := &home{t: t, dir: newHome(t).path("backup")}
	agent.run("backup", restored.dir)
	assert.Contains(t, agent.fails(1, "backup", restored.dir), "exists")
	assert.Contains(t, agent.fails(1, "backup", "--store", agent.path("missing.db"), restored.dir+"2"), "missing.db")
	assert.NoDirExists(t, restored.dir+"2")
	s.kill()

	assert.True(t, restored.containsText("attached text"))
	s = restored.serve(allow, "--", "cat")
	alice.ask("--dialog", dialog, s.address, "after")
	assert.Equal(t, alice.verifyDialog(dialog), restored.verifyDialog(dialog))
}

func TestBackupOfPostgres(t *testing.T) {
	t.Parallel()
	requireProgram(t, "pg_dump")
	alice, agent, allow := pair(t)
	database := pgtest.URL(t)
	agent.env = []string{"ACP_STORE=" + database + "&pool_max_conns=2"}
	s := agent.serve(allow, "--", "cat")
	_, dialog := alice.ask(s.address, "before")
	restored := &home{t: t, dir: newHome(t).path("backup"), env: agent.env}
	agent.run("backup", restored.dir)
	s.kill()

	u, err := url.Parse(database)
	require.NoError(t, err)
	query := u.Query()
	require.NoError(t, pgtest.Exec(database, "DROP SCHEMA "+query.Get("search_path")+" CASCADE"))
	query.Del("search_path")
	u.RawQuery = query.Encode()
	restored.launch(exec.Command("pg_restore", "--dbname", u.String(), restored.path(postgresDumpFile))).succeeds()
	alice.ask("--dialog", dialog, restored.serve(allow, "--", "cat").address, "after")
	assert.Equal(t, alice.verifyDialog(dialog), restored.verifyDialog(dialog))
}

func TestBackupHasTheCertificateOfAnyDomain(t *testing.T) {
	t.Parallel()
	agent, restored := newHome(t), &home{t: t, dir: newHome(t).path("backup")}
	agent.key()
	require.NoError(t, os.Mkdir(agent.path(acmeCacheDirectory), 0o700))
	name := acmeCacheDirectory + "/agent.dbtools.example"
	agent.file(name, []byte("certificate"))
	agent.run("backup", restored.dir)
	assert.FileExists(t, restored.path(name))
}

func TestBackupReportsAMissingKey(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	p := h.start(nil, "backup", "--store", h.file("agent.db", nil), h.path("backup"))
	p.succeeds()
	assert.Contains(t, p.stderr.String(), "the backup has no key")
}

// pg_dump does not expand $user, so it would omit the schema with the tables.
func TestBackupOfASearchPathWithTheUsersSchema(t *testing.T) {
	t.Parallel()
	h, restored := newHome(t), &home{t: t, dir: newHome(t).path("backup")}
	require.NoError(t, os.Chmod(h.file("pg_dump", []byte("#!/bin/sh\necho \"$@\"\n")), 0o700))
	h.env = []string{"PATH=" + h.dir}
	h.run("backup", "--store", `postgres://127.0.0.1/acp?search_path="$user",public`, restored.dir)
	assert.NotContains(t, restored.readFile(postgresDumpFile), "--schema")
}

func TestBackupKeepsAKeysPasswordOffTheCommandLine(t *testing.T) {
	err := dumpPostgres(t.Context(), "postgres://127.0.0.1/acp?sslpassword=hunter2", filepath.Join(t.TempDir(), "dump"))
	require.ErrorContains(t, err, "--store has sslpassword")
}
