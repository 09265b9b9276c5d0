package bridge_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/authtest"
	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/bridge"
	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/transport"
	"github.com/acp/acp/store/sqlite"
)

// A fixture is a host that serves an agent from a file and can be restarted, and its guest.
type fixture struct {
	*testing.T
	ctx         context.Context
	agent       acp.AgentFunc
	opts        acp.ServerOptions
	path        string
	key         *identity.Key
	link        transport.Link
	host, guest *peer.Node
	guestKey    *identity.Key
	stop        func()
}

func newFixture(t *testing.T, agent acp.AgentFunc, opts acp.ServerOptions) *fixture {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	r := &fixture{T: t, ctx: ctx, agent: agent, opts: opts, path: filepath.Join(t.TempDir(), "tasks.db"), key: identity.NewKey(nil), guestKey: identity.NewKey(nil)}
	r.start()
	t.Cleanup(func() { r.stop() })
	var err error
	r.guest, err = peer.New(&peer.Options{Key: r.guestKey})
	require.NoError(t, err)
	t.Cleanup(func() { r.guest.Close() })
	r.join()
	return r
}

func (r *fixture) start() {
	store, err := sqlite.Open(r.path)
	require.NoError(r, err)
	r.host, err = peer.New(&peer.Options{Key: r.key})
	require.NoError(r, err)
	r.opts.Store = store
	b, err := bridge.New(r.host, r.agent, r.opts)
	require.NoError(r, err)
	// On a new port each time, so that the test says when the guest comes back.
	r.link, err = r.host.Listen(r.ctx, "127.0.0.1:0", nil)
	require.NoError(r, err)
	r.stop = func() {
		require.NoError(r, b.Close())
		require.NoError(r, store.Close())
	}
}

func (r *fixture) restart() {
	r.stop()
	r.start()
}

func (r *fixture) join() {
	_, err := r.guest.Join(r.ctx, r.link)
	require.NoError(r, err)
}

func (r *fixture) ask(parts ...peer.Part) string {
	task, err := r.guest.StartTask(r.ctx, peer.Message{Parts: parts})
	require.NoError(r, err)
	require.NoError(r, r.guest.WaitSettled(r.ctx, task.Peer, task.History[0].ID))
	return task.ID
}

func (r *fixture) wait(n *peer.Node, id string, expected peer.State) peer.Task {
	r.Helper()
	task, err := n.WaitTask(r.ctx, "", id, expected)
	require.NoError(r, err)
	require.Equal(r, expected, task.State, task.Error)
	return task
}

// awaitTerminated waits until the host has wound up all its dialogs.
func (r *fixture) awaitTerminated() {
	authtest.WaitUntil(r, func() bool {
		for info, err := range acp.Dialogs(r.ctx, r.opts.Store) {
			if err != nil || !info.Terminated {
				return false
			}
		}
		return true
	})
}

func texts(task peer.Task) (all []string) {
	for _, a := range task.Artifacts {
		all = append(all, string(a.Extra)+a.Parts[0].Text())
	}
	return all
}

func reply(t *acp.Turn, contentType string, body []byte) error {
	_, err := t.Reply(contentType).Write(body)
	return err
}

func TestQuestionSurvivesRestarts(t *testing.T) {
	var turns atomic.Int32
	r := newFixture(t, func(ctx context.Context, turn *acp.Turn) error {
		turns.Add(1)
		question, answered, err := turn.Question(ctx)
		if err != nil || !answered {
			if _, err := turn.Append(ctx, acp.Text("thinking")); err != nil {
				return err
			}
			return turn.AskPrincipal(acp.Text("Which city?"))
		}
		return reply(turn, "text/plain", fmt.Appendf(nil, "%s %s, says %s", question.Body, turn.Input.Body, turn.Input.Author))
	}, acp.ServerOptions{})
	id := r.ask(peer.Text("Book a hotel"))
	r.wait(r.guest, id, peer.InputRequired)

	r.restart()
	r.join()
	r.wait(r.host, id, peer.InputRequired)
	authtest.WaitUntil(t, func() bool { return r.host.Peers()[0].Queued == 0 })
	_, err := r.guest.ContinueTask(r.ctx, peer.Message{TaskID: id, Parts: []peer.Part{peer.Text("Lisbon")}})
	require.NoError(t, err)
	expected := []string{`{"name":"event"}thinking`, `{"name":"question"}Which city?`, `{"name":"reply"}Which city? Lisbon, says ` + identity.DID(r.guestKey.Public())}
	done := r.wait(r.guest, id, peer.Completed)
	assert.Equal(t, expected, texts(done))

	r.awaitTerminated()
	r.restart()
	kept := r.wait(r.host, id, peer.Completed)
	assert.Equal(t, expected, texts(kept))
	require.Len(t, kept.History, 2)
	assert.Equal(t, done.History[1].ID, kept.History[1].ID)
	assert.Zero(t, r.host.Peers()[0].Queued, "the peer has been told")
	assert.EqualValues(t, 2, turns.Load())
}

func TestTurnAndResultSurviveRestarts(t *testing.T) {
	var runs atomic.Int32
	running := make(chan struct{})
	r := newFixture(t, func(ctx context.Context, turn *acp.Turn) error {
		if runs.Add(1) == 1 {
			close(running)
			<-ctx.Done()
			return ctx.Err()
		}
		return reply(turn, "text/plain", []byte("done"))
	}, acp.ServerOptions{})
	id := r.ask(peer.Text("slow"))
	<-running
	r.restart()
	r.wait(r.host, id, peer.Completed) // while the guest is away
	r.restart()

	other, err := peer.New(nil)
	require.NoError(t, err)
	defer other.Close()
	_, err = other.Join(r.ctx, r.link)
	require.NoError(t, err)
	r.join()
	assert.Equal(t, []string{`{"name":"reply"}done`}, texts(r.wait(r.guest, id, peer.Completed)))
	assert.EqualValues(t, 2, runs.Load())
	assert.Zero(t, other.Stats().Refused, "it was sent nothing")
}

func TestCancelStopsTheAgentForGood(t *testing.T) {
	started, stopped := make(chan struct{}, 9), make(chan error, 9)
	r := newFixture(t, func(ctx context.Context, _ *acp.Turn) error {
		started <- struct{}{}
		<-ctx.Done()
		stopped <- context.Cause(ctx)
		return ctx.Err()
	}, acp.ServerOptions{})
	var ids []string
	for _, c := range []struct {
		by    *peer.Node
		state peer.State
	}{{r.guest, peer.Canceled}, {r.guest, peer.Cancelling}, {r.host, peer.Canceled}} {
		id := r.ask(peer.Text("forever"))
		<-started
		_, err := c.by.UpdateTask(r.ctx, peer.Update{TaskID: id, State: c.state})
		require.NoError(t, err)
		assert.ErrorIs(t, <-stopped, acp.ErrTerminated)
		r.wait(r.guest, id, peer.Canceled)
		ids = append(ids, id)
	}
	r.restart()
	for _, id := range ids {
		r.wait(r.host, id, peer.Canceled)
	}
	assert.Empty(t, started)
}

func TestFailures(t *testing.T) {
	r := newFixture(t, func(_ context.Context, turn *acp.Turn) error {
		if string(turn.Input.Body) == "public" {
			return &acp.AbortError{Reason: "no rooms"}
		}
		return io.ErrUnexpectedEOF
	}, acp.ServerOptions{Modalities: []string{"text/*"}})
	assert.Equal(t, "no rooms", r.wait(r.guest, r.ask(peer.Text("public")), peer.Failed).Error)
	assert.Equal(t, "the agent failed", r.wait(r.guest, r.ask(peer.Text("private")), peer.Failed).Error)
	assert.Contains(t, r.wait(r.guest, r.ask(peer.Data([]byte("1"))), peer.Failed).Error, "application/json")

	r = newFixture(t, r.agent, acp.ServerOptions{Authorize: func(context.Context, acp.Request) error { return io.EOF }})
	r.wait(r.guest, r.ask(peer.Text("public")), peer.Failed)
}

func TestContent(t *testing.T) {
	long := strings.Repeat("é\x00", 200_000)
	r := newFixture(t, func(_ context.Context, turn *acp.Turn) error {
		switch string(turn.Input.Body) {
		case "long":
			return reply(turn, "text/markdown", []byte(long))
		case "binary":
			return reply(turn, "image/png", bytes.Repeat([]byte{0xff}, 200_000))
		case "nothing":
			return nil
		}
		return reply(turn, turn.Input.ContentType, turn.Input.Body)
	}, acp.ServerOptions{})
	answer := func(parts ...peer.Part) (all []peer.Part) {
		for _, a := range r.wait(r.guest, r.ask(parts...), peer.Completed).Artifacts {
			all = append(all, a.Parts...)
		}
		return all
	}
	parts := []peer.Part{peer.Text("a\r\n--b"), peer.Data([]byte(`{"n":1.0}`)), peer.File("https://files.example/a", "image/png", "a\r\n.png")}
	assert.Equal(t, parts, answer(parts...))
	assert.Empty(t, answer(peer.Text("nothing")))
	var text, binary string
	for _, p := range answer(peer.Text("long")) {
		assert.Equal(t, "text/markdown", p.MediaType)
		text += p.Text()
	}
	assert.True(t, text == long)
	for _, p := range answer(peer.Text("binary")) {
		chunk, err := base64.StdEncoding.DecodeString(strings.TrimPrefix(p.URL, "data:image/png;base64,"))
		require.NoError(t, err)
		binary += string(chunk)
	}
	assert.True(t, binary == strings.Repeat("\xff", 200_000))
}

func TestInputsQueueAndOnlyAnAnswerAnswers(t *testing.T) {
	release := make(chan struct{})
	r := newFixture(t, func(ctx context.Context, turn *acp.Turn) error {
		if string(turn.Input.Body) == "pay" {
			<-release
			return turn.AskPrincipal(acp.Text("Sure?"))
		}
		_, answered, _ := turn.Question(ctx)
		return reply(turn, "text/plain", fmt.Append(nil, "approved: ", answered))
	}, acp.ServerOptions{})
	id := r.ask(peer.Text("pay"))
	early, err := r.guest.Send(r.ctx, peer.Message{TaskID: id, Parts: []peer.Part{peer.Text("yes")}})
	require.NoError(t, err)
	require.NoError(t, r.guest.WaitSettled(r.ctx, early.Peer, early.ID))
	close(release)
	assert.Equal(t, []string{`{"name":"reply"}Sure?`, `{"name":"reply"}approved: false`}, texts(r.wait(r.guest, id, peer.Completed)))
}

func TestLongMessageIDSurvivesARestart(t *testing.T) {
	r := newFixture(t, func(context.Context, *acp.Turn) error { return nil }, acp.ServerOptions{})
	id := strings.Repeat("m", 200)
	task, err := r.guest.StartTask(r.ctx, peer.Message{ID: id, Parts: []peer.Part{peer.Text("x")}})
	require.NoError(t, err)
	r.wait(r.guest, task.ID, peer.Completed)
	r.restart()
	assert.Equal(t, id, r.wait(r.host, task.ID, peer.Completed).History[0].ID)
}
