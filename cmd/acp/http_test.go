//go:build unix

package main

import (
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/oidctest"
)

// runCurl returns the output of a shell command that uses curl.
func (h *home) runCurl(command string) string {
	h.t.Helper()
	requireProgram(h.t, "curl")
	cmd := exec.Command("sh", "-c", command)
	cmd.Env = append(os.Environ(), "no_proxy=*")
	return h.launch(cmd).succeeds()
}

func (s *served) getHTTPURL() string { return s.await(&s.stdout, `(?m)^(http://.*)\n`) }

func TestPrintedCurlLineWorks(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--http", "127.0.0.1:0", "--origin", "http://localhost:5173", "--", "tr", "a-z", "A-Z")
	curl, token := s.await(&s.stdout, `(?m)^(curl .*)\n`), s.await(&s.stdout, `(?m)^token (.*)\n`)
	assert.Equal(t, "HELLO\n", h.runCurl(curl))
	assert.Regexp(t, `(?s)^HTTP/1.1 401 .*the token that acp serve has printed`, h.runCurl(strings.Replace(curl, token, token[1:], 1)+" -i"))
	assert.Regexp(t, `^HTTP/1.1 403 `, h.runCurl(curl+" -i -H 'Origin: http://other.example'"))
	assert.Regexp(t, `(?is)Access-Control-Allow-Origin: http://localhost:5173.*HELLO\n$`, h.runCurl(curl+" -i -H 'Origin: http://localhost:5173'"))

	dialog, rest, _ := strings.Cut(h.run("ls"), " ")
	assert.Contains(t, rest, "account:local")
	assert.Equal(t, []string{"HELLO", "HELLO"}, bodies(h.log(dialog), acp.Output))
	assert.Contains(t, newHome(t).fails(1, "ask", s.address, "hello"), "--allow")

	s.restart()
	assert.Equal(t, token, s.await(&s.stdout, `(?m)^token (.*)\n`))
	assert.Equal(t, "HELLO\n", h.runCurl(s.await(&s.stdout, `(?m)^(curl .*)\n`)))
	s.signal(syscall.SIGTERM)
	s.succeeds()
}

func TestHTTPServesTheAccountsOfTheIssuer(t *testing.T) {
	t.Parallel()
	provider, h := oidctest.StartForTest(t), newHome(t)
	s := h.serveWorker(testWorker, append(getProviderFlags(provider), "--http", "127.0.0.1:0")...)
	url, alice := s.getHTTPURL(), h.signIn(provider, "alice")
	h.signIn(provider, "bob")
	curl := func(subject, path, arguments string) string {
		return h.runCurl(`curl -sN -H "Authorization: Bearer $(cat ` + h.path(subject) + `)" -H 'Content-Type: application/json' ` + arguments + " " + url + path)
	}
	assert.Contains(t, curl("alice", "/chat", `-d '{"id":"c","trigger":"submit-message","messages":[{"id":"m","role":"user","parts":[{"type":"text","text":"account"}]}]}'`), `alice`)
	assert.Contains(t, curl("alice", "/ag-ui", `-d '{"threadId":"c","runId":"r","messages":[{"id":"n","role":"user","content":"echo hi"}]}'`), "RUN_FINISHED")
	dialog, _, _ := strings.Cut(h.run("ls", alice, s.address), " ")
	require.Equal(t, "hi", h.run("answer", alice, dialog, s.address))
	assert.Contains(t, curl("alice", "/dialogs", ""), dialog)
	assert.NotContains(t, curl("bob", "/dialogs", ""), dialog)
	assert.Regexp(t, `^HTTP/1.1 401 `, h.runCurl("curl -si "+url+"/dialogs"))
	assert.NotContains(t, s.stdout.String(), "token")
	assert.NoFileExists(t, h.path(httpTokenFile))
}
