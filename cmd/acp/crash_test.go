//go:build unix

package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/store/sqlite"
)

// libraryClient returns a client in this process, with the identity of a home.
func (h *home) libraryClient(binding string, hooks acp.Hooks) *acp.Client {
	client, err := acp.NewClient(newBinding(binding, h.key().TLS()), &acp.ClientOptions{Store: acp.NewMemoryStore(), Hooks: hooks})
	require.NoError(h.t, err)
	h.t.Cleanup(func() { client.Close() })
	return client
}

func (h *home) store(r role) acp.Store {
	store, err := sqlite.Open(h.path(string(r) + ".db"))
	require.NoError(h.t, err)
	h.t.Cleanup(func() { store.Close() })
	return store
}

func TestKilledClientFindsItsFirstInput(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	g := newGate(t)
	s := agent.serve(allow, "--", "sh", "-c", "touch "+g.home.path("began")+"; "+g.wait()+"cat")
	p := alice.start(nil, "ask", s.address, "first")
	waitUntil(t, "the turn begins", func() bool { return exists(g.home.path("began")) })
	p.kill()
	g.open()

	dialog, _, _ := strings.Cut(alice.run("ls"), " ")
	assert.Equal(t, p.dialog(), dialog)
	assert.Equal(t, "first", alice.run("answer", dialog))
	alice.ask("--dialog", dialog, s.address, "second")
	assert.Equal(t, []string{"first", "second"}, bodies(agent.log(dialog), acp.Input))
}

func TestServerKilledInMidTurn(t *testing.T) {
	t.Parallel()
	for _, binding := range bindingNames[1:] {
		t.Run(binding, func(t *testing.T) {
			t.Parallel()
			alice, agent, allow := pair(t)
			s := agent.serve(allow, "--", "sh", "-c", `printf "so far "; [ $ACP_ATTEMPT = 1 ] && sleep 600; cat`)
			p := alice.start(nil, "ask", "--binding", binding, s.address, "so good")
			p.await(&p.stdout, "so far ")
			s.restart()
			assert.Equal(t, "so far so good", p.succeeds())
			assert.Len(t, agent.log(p.dialog()), 2)
		})
	}
	t.Run("with another answer", func(t *testing.T) {
		t.Parallel()
		h := newHome(t)
		s := h.serve("--", "sh", "-c", `printf "attempt $ACP_ATTEMPT"; [ $ACP_ATTEMPT = 2 ] || sleep 600`)
		p := h.start(nil, "ask", s.address, "go")
		p.await(&p.stdout, "attempt 1")
		s.restart()
		assert.Equal(t, 1, p.wait())
		assert.Equal(t, "attempt 1", p.stdout.String())
		advice := p.await(&p.stderr, `final answer: acp (.*)`)
		assert.Equal(t, "attempt 2", h.run(strings.Fields(advice)...))
	})
}

// TestClientReturnsWithTheServer logs how long a client that waits on a killed server needs once that is back.
func TestClientReturnsWithTheServer(t *testing.T) {
	t.Parallel()
	for _, binding := range bindingNames {
		t.Run(binding, func(t *testing.T) {
			t.Parallel()
			h, active := newHome(t), make(chan time.Time, 64)
			s := h.serve("--", "cat")
			client := h.libraryClient(binding, acp.Hooks{State: func(_ acp.ADID, state acp.State) {
				if state == acp.Active {
					active <- time.Now()
				}
			}})
			_, err := client.Initiate(t.Context(), s.address, nil)
			require.NoError(t, err)
			<-active
			var took []time.Duration
			for round := range getRoundCount(1) {
				s.kill()
				time.Sleep(time.Duration(round) * 700 * time.Millisecond) // the outage
				s.restart()
				back := time.Now()
				select {
				case at := <-active:
					took = append(took, at.Sub(back).Round(time.Millisecond))
				case <-time.After(25 * time.Second): // an idle QUIC client probes after 14 s, and times out after 30 s
					t.Fatal("the client waits for its idle timeout")
				}
			}
			t.Logf("active again after %v", took)
		})
	}
}

// TestKillEitherSideUnderLoad kills at random moments, so at every point of a commit in time.
func TestKillEitherSideUnderLoad(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--", "cat")
	stopLoad := appendWithoutPause(t, alice, s.address)

	asks := map[string]*process{} // by their text
	var shared string
	random := rand.New(rand.NewPCG(1, 2))
	for round := range getRoundCount(4) {
		// How long an undisturbed command takes is the span in which to strike.
		start := time.Now()
		if _, dialog := alice.ask(s.address, "undisturbed"); round%8 == 0 {
			shared = dialog
		}
		span := 3 * time.Since(start)
		var running []*process
		for i, flags := range [][]string{{"--dialog", shared}, {"--dialog", shared}, {}} {
			text := fmt.Sprintf("%d.%d", round, i)
			asks[text] = alice.start(nil, append([]string{"ask", s.address, text}, flags...)...)
			running = append(running, asks[text])
		}
		time.Sleep(time.Duration(random.Int64N(int64(span))))
		if round%2 == 0 {
			s.restart()
			continue
		}
		for _, p := range running {
			p.kill()
		}
	}
	loaded, acknowledged := stopLoad()

	// Each input that was called stored is in the log once, and each answer that was printed is its one answer.
	inputs, answered := map[string][]string{}, 0
	for text, p := range asks {
		if p.wait() == 0 {
			answered++
			assert.Equal(t, text, p.stdout.String())
		}
		if match := regexp.MustCompile(dialogLine).FindStringSubmatch(p.stderr.String()); match != nil {
			inputs[match[1]] = append(inputs[match[1]], text)
		}
	}
	clientStore, serverStore := alice.store(clientRole), agent.store(serverRole)
	for dialog, texts := range inputs {
		alice.start(nil, "answer", dialog).wait()
		id, err := acp.ParseADID(dialog)
		require.NoError(t, err)
		info, err := acp.Inspect(t.Context(), clientStore, id)
		require.NoError(t, err)
		log := readEntries(t, serverStore, info.ServerID)
		require.Equal(t, log, readEntries(t, clientStore, id))
		for _, text := range texts {
			requireOneTurn(t, log, text)
		}
	}
	log := slices.DeleteFunc(readEntries(t, serverStore, loaded), func(e acp.Entry) bool { return e.Type != acp.Meta })
	require.Equal(t, acknowledged, log)
	t.Logf("%d commands, %d of them answered; %d dialogs; %d acknowledged appends", len(asks), answered, len(inputs), len(log))
}

// appendWithoutPause keeps the server committing. stop returns every entry that it has acknowledged.
func appendWithoutPause(t *testing.T, h *home, address string) (stop func() (acp.ADID, []acp.Entry)) {
	d, err := h.libraryClient("websocket", acp.Hooks{}).Initiate(t.Context(), address, nil)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	var acknowledged []acp.Entry
	var running sync.WaitGroup
	running.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			e, err := d.Append(t.Context(), acp.Content{Meta: true, Body: fmt.Append(nil, i)})
			if !assert.NoError(t, err) {
				return
			}
			acknowledged = append(acknowledged, e)
		}
	})
	t.Cleanup(running.Wait)
	return func() (acp.ADID, []acp.Entry) {
		cancel()
		running.Wait()
		return d.ID(), acknowledged
	}
}

func readEntries(t *testing.T, store acp.Store, id acp.ADID) (log []acp.Entry) {
	for e, err := range acp.History(t.Context(), store, id, acp.Range{}) {
		require.NoError(t, err)
		log = append(log, e)
	}
	return log
}

func requireOneTurn(t *testing.T, log []acp.Entry, text string) {
	var inputs, closers []acp.Entry
	for _, e := range log {
		if e.Type == acp.Input && string(e.Body) == text {
			inputs = append(inputs, e)
		} else if len(inputs) > 0 && e.Target == inputs[0].Seq {
			closers = append(closers, e)
		}
	}
	require.Len(t, inputs, 1, text)
	require.Len(t, closers, 1, text)
	if err := closers[0].Err(); err != nil {
		require.ErrorContains(t, err, "the server failed", "only repeated crashes abort a turn")
	} else {
		require.Equal(t, text, string(closers[0].Body))
	}
}
