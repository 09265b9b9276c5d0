package acptest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	bt "github.com/acp/acp/internal/bindingtest"
)

// A BindingSetup makes the two ends of a binding for one test: a listener, the address of an
// agent behind it, and a binding for a client with another identity. Both ends must prove their
// identities on the channel. The kit closes the listener.
type BindingSetup func(t *testing.T) (acp.Binding, acp.Listener, acp.Address)

// TestBinding tests a binding by running dialogs over it, with a real client and
// server, through losses and restarts. It counts goroutines, so run nothing in parallel.
//
// With ACP_TEST_FULL set in the environment it replays 50,000 entries and abandons 10,000 connections, which takes minutes.
// With -short, as suits the race detector, its bulk transfers are smaller.
func TestBinding(t *testing.T, setup BindingSetup) {
	for name, test := range map[string]func(*bindingTest){
		"bodies arrive exactly":          (*bindingTest).testBodies,
		"dialogs run side by side":       (*bindingTest).testConcurrentDialogs,
		"a wrong identity is refused":    (*bindingTest).testWrongIdentity,
		"a silent server ends the wait":  (*bindingTest).testUnresponsiveServer,
		"an oversized entry fails alone": (*bindingTest).testOversizedEntry,
		"missed entries arrive once":     (*bindingTest).testMissedEntries,
		"replay turns live":              (*bindingTest).testReplayDuringAppends,
		"a new device starts at the end": (*bindingTest).testRecentEntries,
		"two dialogs replay apart":       (*bindingTest).testTwoReplays,
		"a stalled device blocks nobody": (*bindingTest).testStalledDevice,
		"the server restarts":            (*bindingTest).testServerRestart,
		"a turn outlives its client":     (*bindingTest).testTurnOutlivesClient,
		"progress and cancelling":        (*bindingTest).testProgressAndCancel,
		"assets":                         (*bindingTest).testAssets,
		"live media":                     (*bindingTest).testMedia,
		"nothing leaks":                  (*bindingTest).testNoLeak,
	} {
		t.Run(name, func(t *testing.T) {
			b := &bindingTest{T: t, ctx: bt.Context(t), store: acp.NewMemoryStore()}
			if b.full = os.Getenv("ACP_TEST_FULL") != ""; b.full {
				b.ctx = t.Context()
			}
			b.binding, b.listener, b.address = setup(t)
			t.Cleanup(func() { b.listener.Close() })
			test(b)
		})
	}
}

// A bindingTest is also the binding that its clients use, so that it can cut them off.
type bindingTest struct {
	*testing.T
	ctx      context.Context
	full     bool
	binding  acp.Binding
	listener acp.Listener
	address  acp.Address
	store    acp.Store
	server   *acp.Server

	mu      sync.Mutex
	offline bool
	conns   []acp.Conn
}

func (b *bindingTest) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := b.binding.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.offline {
		go conn.Close()
		return nil, errors.New("the test has cut the network")
	}
	b.conns = append(b.conns, conn)
	return conn, nil
}

// whileOffline drops every connection, runs f, and lets clients connect again.
func (b *bindingTest) whileOffline(f func()) {
	b.mu.Lock()
	conns := b.conns
	b.offline, b.conns = true, nil
	b.mu.Unlock()
	for _, conn := range conns {
		conn.Close()
	}
	f()
	b.mu.Lock()
	b.offline = false
	b.mu.Unlock()
}

// An uncloseableListener outlives the servers that use it.
type uncloseableListener struct{ acp.Listener }

func (uncloseableListener) Close() error { return nil }

func (l uncloseableListener) Bind(source acp.LogSource) {
	if p, ok := l.Listener.(acp.LogPublisher); ok {
		p.Bind(source)
	}
}

// scaleIfShort returns size, or a third of it with -short.
func scaleIfShort(size int) int {
	if testing.Short() {
		return size / 3
	}
	return size
}

// pickSize picks the size of a quick run, or of a full one.
func (b *bindingTest) pickSize(quick, full int) int {
	if b.full {
		return full
	}
	return quick
}

func (b *bindingTest) serve(agent acp.Agent) { b.serveWith(agent, acp.Limits{}) }

func (b *bindingTest) serveWith(agent acp.Agent, limits acp.Limits) {
	b.server = bt.Serve(b, agent, acp.ServerOptions{Store: b.store, Limits: limits}, uncloseableListener{b.listener})
}

func (b *bindingTest) newClient() *acp.Client { return bt.Client(b, b, acp.ClientOptions{}) }

func (b *bindingTest) newDialog() *acp.Dialog { return bt.Initiate(b, b.newClient(), b.address) }

func newNote(d *acp.Dialog, i, size int) acp.Content {
	return acp.Content{Meta: true, ContentType: "text/plain", Body: fmt.Appendf(nil, "%-*s", size, fmt.Sprint(d.ID(), " ", i))}
}

// writeNotes has the agent append the notes from 0 to n-1.
func (b *bindingTest) writeNotes(d *acp.Dialog, n, size int) error {
	return b.writeNoteRange(d, 0, n, size)
}

func (b *bindingTest) writeNoteRange(d *acp.Dialog, start, end, size int) error {
	for i := start; i < end; i++ {
		if _, err := b.server.Dialog(d.ID()).Append(b.ctx, newNote(d, i, size)); err != nil {
			return err
		}
	}
	return nil
}

// expectNotes reads what write wrote: each note once, in order, in a log without gaps.
func (b *bindingTest) expectNotes(d *acp.Dialog, n, size int) {
	b.Helper()
	var seq uint64
	i := 0
	for event, err := range d.Events(b.ctx, 0) {
		require.NoError(b, err, "after %d of %d notes", i, n)
		e, ok := event.(acp.Entry)
		if !ok {
			continue
		}
		if seq++; e.Seq != seq || e.Type == acp.Meta && string(e.Body) != string(newNote(d, i, size).Body) {
			b.Fatalf("entry %d should hold note %d, but is %d with %.80q", seq, i, e.Seq, e.Body)
		}
		if e.Type == acp.Meta {
			if i++; i == n {
				return
			}
		}
	}
	b.Fatalf("the dialog ended after %d of %d notes", i, n)
}
