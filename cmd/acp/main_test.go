//go:build unix

package main

import (
	"bytes"
	"context"
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
)

func TestDemo(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	assert.Regexp(t, `(?s)> INITIATE.*> APPEND.*> APPEND.*SUSPENDED. The principal has 2 entries, and the agent 4.*`+
		`> RESUME.*Tail-Seq: 2.*206.*Replay-From: 3.*< APPEND.*< APPEND.*ACTIVE.*The logs are the same`, h.run("demo"))
	files, err := os.ReadDir(h.dir)
	require.NoError(t, err)
	assert.Empty(t, files)
}

func TestWrongUsage(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	address, id := "https://127.0.0.1:0/#"+h.id(), acp.NewADID().String()
	for expected, args := range map[string][]string{
		"unknown command":           {"sevre"},
		`command "aks"`:             {"help", "aks"},
		`command "bsah"`:            {"completion", "bsah"},
		"not a media type":          {"serve", "--content-type", "json", "--", "cat"},
		"[http require-signatures]": {"serve", "--http", "127.0.0.1:0", "--require-signatures", "--", "cat"},
		"unknown flag":              {"ask", "--dailog", id, address},
		"name the program":          {"serve"},
		"whole line":                {"ask", "https://127.0.0.1:0/", "hello"},
		"ADID":                      {"ask", "--dialog", "", address, "hello"},
		"--key is empty":            {"ask", "--key", "", address, "hello"},
		"choose one of":             {"log", "--format", "xml", id},
		"neither a did:key":         {"serve", "--allow", h.id()[:30], "--", "cat"},
		"takes HOST:PORT":           {"serve", "--listen", "4433", "--", "cat"},
		"--svid needs":              {"ask", "--svid", "svid.pem", address, "hello"},
		"expected https://HOST":     {"serve", "--public-url", "http://agent.test", "--", "cat"},
		"--acme needs":              {"serve", "--acme", "--", "cat"},
		"--tls-key needs":           {"serve", "--tls-key", "site.key", "--", "cat"},
		"is not an origin":          {"serve", "--origin", "app.test", "--", "cat"},
		"--turn-timeout must":       {"serve", "--turn-timeout", "-1s", "--", "cat"},
		"INPUT must be":             {"retry", id, "0"},
		"accepts 1 arg(s), ":        {"verify"},
	} {
		assert.Contains(t, h.fails(2, args...), expected)
	}
	assert.Contains(t, h.fails(1, "log", id), "no dialog "+id)
	assert.Contains(t, h.fails(1, "rm", id), "no dialog "+id)
	assert.Contains(t, h.run("--version"), "acp version ")
	assert.Contains(t, h.run("help", "id", "export"), "acp id export FILE")
	assert.Contains(t, h.run("completion", "bash"), "__start_acp")
}

func TestErrorsKeepPathsWhole(t *testing.T) {
	assert.Equal(t, "open talk.acp: no such file", formatNotice("open talk.acp: no such file"))
	assert.Equal(t, "no home: mkdir /home/acp: denied", formatNotice("acp: no home: acp: mkdir /home/acp: denied"))
}

func TestSecondDevice(t *testing.T) {
	t.Parallel()
	phone, agent, allow := pair(t)
	s := agent.serve(allow, "--", "cat")
	_, dialog := phone.ask(s.address, "from the phone")

	laptop, file := newHome(t), phone.path("exported")
	phone.run("id", "export", file)
	assert.Contains(t, phone.fails(1, "id", "export", file), "exists")
	assert.Equal(t, phone.run("id"), laptop.run("id", "import", file))
	assert.Contains(t, agent.fails(1, "id", "import", file), "is already "+agent.id())

	assert.Regexp(t, "^"+dialog+` +remote +open +2 .*\n$`, laptop.run("ls", s.address))
	laptop.ask("--dialog", dialog, s.address, "from the laptop")
	assert.Equal(t, "from the laptop", phone.run("answer", dialog))
	assert.Equal(t, phone.verifyDialog(dialog), laptop.verifyDialog(dialog))
	assert.Contains(t, laptop.run("__complete", "log", dialog[:4]), dialog)
}

func TestDelete(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--", "cat")
	_, online := alice.ask("--attach", newHome(t).file("notes", []byte("secret")), s.address, "one")
	_, offline := alice.ask(s.address, "two")
	_, byOperator := alice.ask(s.address, "three")

	require.True(t, agent.containsText("secret") && alice.containsText("secret"))
	alice.run("rm", online)
	assert.False(t, agent.containsText("secret") || alice.containsText("secret"))
	assert.NotContains(t, agent.run("ls"), online)

	agent.run("rm", byOperator)
	assert.Contains(t, alice.fails(1, "ask", "--dialog", byOperator, s.address, "hello?"), "deleted there")
	assert.Len(t, alice.log(byOperator), 2)

	s.kill()
	p := alice.start(nil, "rm", offline)
	p.succeeds()
	assert.Contains(t, p.stderr.String(), "deleted here")
	assert.NotContains(t, alice.run("ls"), offline)
	assert.Contains(t, agent.run("ls"), offline)
	s.restart()
	for later := 0; strings.Contains(agent.run("ls"), offline); later++ {
		require.Less(t, later, 10, "later commands do not send the deletion")
		alice.ask(s.address, "later")
	}
}

// host serves an agent in this process, with the identity of a home.
func (h *home) host(agent acp.AgentFunc, authorize acp.Authorizer, wrap func(acp.Listener) acp.Listener) string {
	server, err := acp.NewServer(agent, &acp.ServerOptions{Store: h.store(serverRole), Authorize: authorize})
	require.NoError(h.t, err)
	h.t.Cleanup(func() { server.Close() })
	port, err := listen("127.0.0.1:0", h.key().TLS())
	require.NoError(h.t, err)
	for _, ln := range port.listeners {
		go server.Serve(wrap(ln)) //nolint:errcheck // it ends with ErrClosed
	}
	return port.address.String()
}

// A nonReceivingListener loses the first INITIATE, and its connection with it.
type nonReceivingListener struct {
	acp.Listener
	lost *atomic.Bool
}

type nonReceivingConn struct {
	acp.Conn
	lost *atomic.Bool
}

func (l nonReceivingListener) Accept(ctx context.Context) (acp.Conn, error) {
	conn, err := l.Listener.Accept(ctx)
	return nonReceivingConn{conn, l.lost}, err
}

func (c nonReceivingConn) Receive(r acp.Receiver) error {
	return c.Conn.Receive(discardingReceiver{r, c})
}

type discardingReceiver struct {
	acp.Receiver
	conn nonReceivingConn
}

func (r discardingReceiver) Message(ch acp.Channel, m *acp.Message) {
	if m.Method == "INITIATE" && !r.conn.lost.Swap(true) {
		go r.conn.Close()
		return
	}
	r.Receiver.Message(ch, m)
}

func TestDialogWithTwoNames(t *testing.T) {
	t.Parallel()
	alice, agent := newHome(t), newHome(t)
	var lost atomic.Bool
	address := agent.host(func(context.Context, *acp.Turn) error { return nil }, auth.Allow(alice.key().Identity()),
		func(ln acp.Listener) acp.Listener { return nonReceivingListener{ln, &lost} })
	p := alice.start(nil, "ask", address, "one")
	p.succeeds()
	first, second := p.dialog(), p.await(&p.stderr, `know it as (\S+);`)
	require.NotEqual(t, first, second)
	alice.ask("--dialog", second, address, "two")
	assert.Equal(t, 1, strings.Count(alice.run("ls"), "\n"))
	assert.Equal(t, agent.verifyDialog(second), alice.verifyDialog(first))
	assert.Equal(t, agent.verifyDialog(second), alice.verifyDialog(second))
}

func TestDisplayShowsControlCharacters(t *testing.T) {
	const sent = "é\t\x1b]0;title\a\u009b2J\u202ex\ry\r\n\xff世\r"
	const shown = `é` + "\t" + `\x1b]0;title\x07\u009b2J\u202ex\x0dy` + "\n" + `\xff世\x0d` + "\n"
	for cut := range len(sent) {
		var out bytes.Buffer
		d := display{w: &out}
		_, err1 := d.Write([]byte(sent[:cut]))
		_, err2 := d.Write([]byte(sent[cut:]))
		require.NoError(t, errors.Join(err1, err2))
		d.endLine()
		assert.Equal(t, shown, out.String(), "cut at %d", cut)
	}
}

func TestTraceHidesTokens(t *testing.T) {
	m := &acp.Message{Method: "RESUME", URI: "https://agent.example/", Fields: []acp.Field{
		{Name: "authorization", Value: "Bearer hunter2"}, {Name: "Workload-Identity-Token", Value: "hunter2"},
		{Name: "Workload-Proof-Token", Value: "hunter2"}, {Name: "Session-TTL", Value: "60"},
	}}
	var out bytes.Buffer
	(&wireTrace{w: &out}).message(true, m)
	assert.NotContains(t, out.String(), "hunter2")
	assert.Contains(t, out.String(), "> Session-TTL: 60\n")
	assert.Equal(t, "Bearer hunter2", m.Get("Authorization"))
}
