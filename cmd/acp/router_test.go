//go:build unix

package main

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/udpproxy"
)

func TestProgramsOnOneHomeKeepToTheirDialogs(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	orphan := func(s *served) string {
		p := h.start(nil, "ask", s.address, "go")
		p.await(&p.stdout, "begun")
		p.kill()
		return p.dialog()
	}
	const script = `[ -e "$ACP_HOME/again" ] || { printf begun; sleep 600; }; printf $0`
	one, two := h.serve("--grace", "0", "--", "sh", "-c", script, "one"), h.serve("--grace", "0", "--", "sh", "-c", script, "two")
	ofOne, ofTwo := orphan(one), orphan(two)
	for _, s := range []*served{one, two} {
		s.signal(syscall.SIGTERM) // it gives up its turn at once
		s.succeeds()
	}
	h.file("again", nil)

	// Both turns are there for the taking. The same program on another port takes its own.
	h.listen("127.0.0.1:0", two.args)
	server := h.store(serverRole)
	answers := func(dialog string) (texts []string) {
		id, err := acp.ParseADID(dialog)
		require.NoError(t, err)
		for _, e := range readEntries(t, server, id)[1:] {
			texts = append(texts, string(e.Body))
		}
		return texts
	}
	waitUntil(t, "the turn is taken up", func() bool { return len(answers(ofTwo)) > 0 })
	assert.Equal(t, []string{"two"}, answers(ofTwo))

	// A port's dialogs stay with the port when its program changes.
	h.listen(strings.Split(one.address, "/")[2], []string{"serve", "--", "printf", "one, mended"})
	assert.Equal(t, "one, mended", h.run("answer", ofOne))
}

func TestRouter(t *testing.T) {
	t.Setenv("ACP_HOME", t.TempDir())
	serve := func(listen string, args ...string) *router {
		r, err := newRouter(nil, args, listen, acp.Address{URI: "https://" + listen + "/"})
		require.NoError(t, err)
		return r
	}
	r := serve("127.0.0.1:1", "cat")
	serve("127.0.0.1:2", "cat")
	serve("127.0.0.1:3", "cat", "-n")
	serve("0.0.0.0:4", "sort")
	serve("127.0.0.1:5", "sort")
	serve("127.0.0.1:5", "cat")
	t.Chdir(t.TempDir())
	serve("127.0.0.1:6", "cat")
	for host, expected := range map[string]bool{
		"127.0.0.1:1": true, "agent.example:1": true, "127.0.0.1:2": true, "127.0.0.1:5": true,
		"proxy.example": true, "proxy.example:3": true, "127.0.0.1:9": true,
		"127.0.0.1:3": false, "localhost:3": false, "agent.example:4": false, "127.0.0.1:6": false,
	} {
		assert.Equal(t, expected, r.Serves("https://"+host+"/"), host)
	}
}

func TestProgramsBehindProxiesKeepToTheirDialogs(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	const script = `[ -e "$ACP_HOME/again" ] || { printf begun; sleep 600; }; printf $0`
	var servers []*served
	var dialogs []string
	for _, name := range []string{"one", "two"} {
		s := h.serve("--grace", "0", "--", "sh", "-c", script, name)
		address, err := acp.ParseAddress(s.address)
		require.NoError(t, err)
		p := h.start(nil, "ask", "--binding", "webtransport", udpproxy.New(t, address).Address().String(), "go")
		p.await(&p.stdout, "begun")
		p.kill()
		servers, dialogs = append(servers, s), append(dialogs, p.dialog())
	}
	for _, s := range servers {
		s.signal(syscall.SIGTERM)
		s.succeeds()
	}
	h.file("again", nil)
	for i, expected := range []string{"one", "two"} {
		h.listen("127.0.0.1:0", servers[i].args)
		id, err := acp.ParseADID(dialogs[i])
		require.NoError(t, err)
		store := h.store(serverRole)
		waitUntil(t, "the turn is answered", func() bool { return len(readEntries(t, store, id)) == 2 })
		assert.Equal(t, expected, string(readEntries(t, store, id)[1].Body))
	}
}
