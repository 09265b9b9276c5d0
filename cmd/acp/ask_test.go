//go:build unix

package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/internal/udpproxy"
)

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func TestDialogOutlivesBothProcesses(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--", "cat")

	const text = "Zwei Nächte\r\nin \x1b[1mLisboa"
	first := alice.start(nil, "ask", s.address, text)
	require.Equal(t, text, first.succeeds())
	dialog := first.dialog()

	s.restart()
	mebibytes := 8
	if testing.Short() {
		mebibytes = 2
	}
	binary := randomBytes(mebibytes << 20)
	echo := alice.start(bytes.NewReader(binary), "ask", "--dialog", dialog, s.address).succeeds()
	require.True(t, echo == string(binary), "got %d bytes", len(echo))

	s.kill()
	moved := agent.serve(allow, "--", "cat")
	answer, _ := alice.ask("--dialog", dialog, moved.address, "on another port")
	assert.Equal(t, "on another port", answer)

	summary := alice.verifyDialog(dialog)
	assert.Contains(t, summary, "entries 1 to 6\n")
	assert.Equal(t, summary, agent.verifyDialog(dialog))
	assert.Contains(t, alice.run("log", dialog), fmt.Sprintf("[application/octet-stream, %d.0 MiB]", mebibytes))

	for _, h := range []*home{alice, agent} {
		require.NoError(t, filepath.Walk(h.dir, func(path string, info os.FileInfo, err error) error {
			if err == nil && path != h.dir {
				assert.Zero(t, info.Mode().Perm()&0o077, path)
			}
			return nil
		}))
	}
}

func TestEveryBindingServesOneDialog(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--trace", "--", "cat")
	_, dialog := h.ask(s.address, "first")
	for _, name := range bindingNames {
		p := h.start(nil, "ask", "--trace", "--binding", name, "--dialog", dialog, s.address, "over "+name)
		assert.Equal(t, "over "+name, p.succeeds())
		assert.Contains(t, p.stderr.String(), "> RESUME https://")
		assert.Contains(t, p.stderr.String(), "< Entry-Type: output")
	}
	assert.Len(t, h.log(dialog), 2+2*len(bindingNames))
	assert.Contains(t, s.stderr.String(), "Extensions: "+acp.LogRun, "tracing hides no extension")
}

func TestDefaultFallsBackWithoutUDP(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	address := h.host(func(context.Context, *acp.Turn) error { return nil }, auth.Allow(h.key().Identity()), func(ln acp.Listener) acp.Listener {
		if _, onTCP := ln.(*websocket.Listener); !onTCP {
			ln.Close()
		}
		return ln
	})
	h.ask(address, "hello")
	assert.Contains(t, h.fails(1, "ask", "--binding", "webtransport", "--timeout", "1s", address, "hello"), "gave up after 1s")
}

func TestAnswerStreamsThroughABadNetwork(t *testing.T) {
	t.Parallel()
	h, middle, end := newHome(t), newGate(t), newGate(t)
	const words = `for i in $(seq %d %d); do printf "w$i "; sleep 0.005; done; `
	s := h.serve("--", "sh", "-c", fmt.Sprintf(words, 1, 50)+middle.wait()+fmt.Sprintf(words, 51, 100)+"touch "+middle.home.path("written")+"; "+end.wait()+"echo done")
	address, err := acp.ParseAddress(s.address)
	require.NoError(t, err)
	proxy, bad := udpproxy.New(t, address), udpproxy.Faults{Loss: 0.2, Jitter: 10 * time.Millisecond}
	proxy.Set(bad)

	// The turn cannot end before its gates open, so whatever arrives before that has streamed.
	p := h.start(nil, "ask", "--binding", "webtransport", proxy.Address().String(), "go")
	p.await(&p.stdout, "w1 ")
	proxy.Set(udpproxy.Faults{Loss: 1})
	middle.open()
	waitUntil(t, "the agent writes on in the outage", func() bool { return exists(middle.home.path("written")) })
	require.NotContains(t, p.stdout.String(), "w51")
	proxy.Set(bad)
	end.open()

	var expected strings.Builder
	for i := range 100 {
		fmt.Fprintf(&expected, "w%d ", i+1)
	}
	assert.Equal(t, expected.String()+"done\n", p.succeeds())
	assert.Positive(t, proxy.Stats().Dropped)
}

func TestOneKeyFromManyProcessesIsOneTurn(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	runs := h.path("runs")
	s := h.serve("--", "sh", "-c", "echo >> "+runs+"; echo $$")
	_, dialog := h.ask(s.address, "first")

	var same, others []*process
	for i := range 4 {
		same = append(same, h.start(nil, "ask", "--dialog", dialog, "--key", "pay-7", s.address, "pay"))
		others = append(others, h.start(nil, "ask", "--dialog", dialog, "--key", fmt.Sprint(i), s.address, "other"))
	}
	answers := map[string]bool{}
	for i := range same {
		assert.Equal(t, same[0].succeeds(), same[i].succeeds())
		answers[others[i].succeeds()] = true
	}
	assert.Len(t, answers, 4)
	assert.Contains(t, h.fails(1, "ask", "--dialog", dialog, "--key", "pay-7", s.address, "pay more"), "other content")

	s.kill()
	resumeFlags, _ := h.ask("--dialog", dialog, "--key", "pay-7", s.address, "pay")
	assert.Equal(t, same[0].succeeds(), resumeFlags, "it needs no server")
	count, err := os.ReadFile(runs)
	require.NoError(t, err)
	assert.Len(t, count, 6)
}

func TestAttachmentsReachTheProgram(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "sh", "-c", `cat; cd "$ACP_ATTACHMENTS"; echo " $ACP_CONTENT_TYPE" *; cat photo.bin 2-photo.bin empty`)
	photo := randomBytes(1 << 20)
	file, empty := h.file("photo.bin", photo), h.file("empty", nil)
	answer, dialog := h.ask("--attach", file, "--attach", file, "--attach", empty, s.address, "look")
	head, rest, _ := strings.Cut(answer, "\n")
	assert.Equal(t, "look "+acp.Text("").ContentType+" 2-photo.bin empty photo.bin", head)
	assert.Equal(t, sha256.Sum256(bytes.Repeat(photo, 2)), sha256.Sum256([]byte(rest)))
	assert.Contains(t, h.run("log", dialog), `[attachment "photo.bin", application/octet-stream, 1.0 MiB]`)

	assert.Contains(t, h.fails(1, "ask", "--attach", h.path("missing"), s.address, "x"), "no such file")
	assert.Contains(t, h.fails(1, "ask", "--attach", h.dir, s.address, "x"), "is a directory")
}

func TestAgentsAttachmentsAreSaved(t *testing.T) {
	t.Parallel()
	h, user := newHome(t), newHome(t)
	address := h.host(func(ctx context.Context, t *acp.Turn) error {
		draft, err1 := t.Attach(ctx, strings.NewReader("a draft"), acp.Asset{Name: "../.profile"})
		_, err2 := t.Append(ctx, acp.Text("so far").With(draft))
		ticket, err3 := t.Attach(ctx, strings.NewReader("seat 7"), acp.Asset{Name: "ticket.txt"})
		reply := acp.Text("Your ticket").With(ticket)
		_, err4 := t.Reply(reply.ContentType).Write(reply.Body)
		return errors.Join(err1, err2, err3, err4)
	}, auth.Allow(h.key().Identity()), func(ln acp.Listener) acp.Listener { return ln })
	files := func(dir string) map[string]string {
		found := map[string]string{}
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		for _, e := range entries {
			data, err := os.ReadFile(filepath.Join(dir, e.Name()))
			require.NoError(t, err)
			found[e.Name()] = string(data)
		}
		return found
	}

	require.NoError(t, os.Symlink(h.path("outside"), user.path("2-ticket.txt")))
	mine := user.file("ticket.txt", []byte("mine"))
	p := h.start(nil, "ask", "--save", user.dir, address, "book")
	assert.Equal(t, "Your ticket", p.succeeds())
	assert.Contains(t, p.stderr.String(), "\nsaved "+user.path("3-ticket.txt")+"\n")
	require.NoFileExists(t, h.path("outside"))
	require.NoError(t, os.Remove(user.path("2-ticket.txt")))
	assert.Equal(t, map[string]string{"profile": "a draft", "ticket.txt": "mine", "3-ticket.txt": "seat 7"}, files(user.dir))

	p = h.start(nil, "ask", address, "book")
	assert.Equal(t, "Your ticket", p.succeeds())
	advice := strings.Fields(p.await(&p.stderr, `to get them: acp (.*)`))
	advice[slices.Index(advice, "DIR")] = user.path("later")
	assert.Equal(t, "Your ticket", h.run(advice...))
	assert.Equal(t, map[string]string{"profile": "a draft", "ticket.txt": "seat 7"}, files(user.path("later")))

	assert.NotRegexp(t, dialogLine, h.fails(1, "ask", "--save", mine, address, "book"), "nothing is sent")
}

func TestSmallUDPBuffer(t *testing.T) {
	t.Parallel()
	const warning = "QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING"
	h := newHome(t)
	h.env = []string{smallBuffers + "=1"}
	s := h.serve("--", "cat")
	body := randomBytes(256 << 10)
	p := h.start(bytes.NewReader(body), "ask", "--binding", "webtransport", s.address)
	require.True(t, p.succeeds() == string(body))
	assert.Equal(t, s.address+"\n", s.stdout.String())
	assert.NotContains(t, p.stderr.String()+s.stderr.String(), "buffer")

	// The QUIC library does find the buffer too small, and even its warning keeps out of the result.
	h.env = append(h.env, warning+"=false")
	p = h.start(nil, "ask", "--binding", "webtransport", s.address, "hello")
	assert.Equal(t, "hello", p.succeeds())
	assert.Contains(t, p.stderr.String(), "buffer size")
}

func TestUnreachableServer(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--", "cat")
	s.kill()

	withoutTimeout := alice.start(nil, "ask", s.address, "waited")
	withoutTimeout.await(&withoutTimeout.stderr, "cannot reach .* still trying")
	// This starts second, since a command sends the inputs that are queued at its start, with its own flags.
	withTimeout := alice.start(nil, "ask", "--timeout", "1s", "--sign", s.address, "kept")
	assert.Equal(t, 1, withTimeout.wait())
	assert.Contains(t, withTimeout.stderr.String(), "acp answer --sign "+withTimeout.dialog())

	s.restart()
	assert.Equal(t, "waited", withoutTimeout.succeeds())
	assert.Equal(t, "kept", alice.run("answer", "--sign", withTimeout.dialog()))
	assert.NotEmpty(t, agent.log(withTimeout.dialog())[0].Signature)
}

func TestUnauthorizedClientIsToldTheAllowFlag(t *testing.T) {
	t.Parallel()
	unauthorized, agent, allow := pair(t)
	s := agent.serve("--", "cat")
	assert.Contains(t, unauthorized.fails(1, "ask", s.address, "hello"), "--allow "+unauthorized.id())
	assert.Contains(t, unauthorized.fails(1, "ls", s.address), "--allow "+unauthorized.id())
	assert.Contains(t, unauthorized.fails(1, "ask", strings.Replace(s.address, agent.id(), unauthorized.id(), 1), "hello"), "identity")
	assert.Empty(t, unauthorized.run("ls"), "what was refused is not kept to be sent later")

	s.args = []string{"serve", allow, "--", "cat"}
	s.restart()
	_, dialog := unauthorized.ask(s.address, "hello again")
	assert.Equal(t, 1, strings.Count(agent.run("ls"), "\n"))

	// Being shut out for a while does not end a dialog.
	s.kill()
	closed := agent.serve("--", "cat")
	assert.Contains(t, unauthorized.fails(1, "ask", "--dialog", dialog, closed.address, "refused"), "--allow "+unauthorized.id())
	closed.args = s.args
	closed.restart()
	unauthorized.ask("--dialog", dialog, closed.address, "back")
	assert.Equal(t, []string{"hello again", "back"}, bodies(agent.log(dialog), acp.Input))
}

func TestInputOverTheLimit(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "cat")
	p := h.start(io.LimitReader(rand.NewChaCha8([32]byte{}), acp.DefaultMaxBody+1), "ask", s.address)
	assert.Equal(t, 1, p.wait())
	assert.Contains(t, p.stderr.String(), "--attach")
}

func TestClosedPipeEndsQuietly(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	s := h.serve("--", "cat")
	r, w, err := os.Pipe()
	require.NoError(t, err)
	r.Close()
	defer w.Close()
	cmd := h.command("ask", s.address, "hello")
	cmd.Stdout = w
	p := h.launch(cmd)
	assert.Equal(t, 1, p.wait())
	assert.NotContains(t, p.stderr.String(), "pipe")
	assert.Equal(t, "hello", h.run("answer", p.dialog()))
}
