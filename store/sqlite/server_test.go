package sqlite

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
)

// An echoFixture is a real server on a store, and its principal.
type echoFixture struct {
	*testing.T
	ctx       context.Context
	server    *acp.Server
	address   string
	principal *auth.Key
}

func newEchoFixture(t *testing.T, s *Store) *echoFixture {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	principal := auth.Generate()
	server, err := acp.NewServer(acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
		_, err := t.Reply("text/plain").Write(t.Input.Body)
		return err
	}), &acp.ServerOptions{Store: s, Authorize: auth.Allow(principal.Identity())})
	require.NoError(t, err)
	t.Cleanup(func() { server.Close() })
	ln, err := webtransport.Listen("127.0.0.1:0", auth.Generate().TLS())
	require.NoError(t, err)
	go func() { _ = server.Serve(ln) }()
	return &echoFixture{t, ctx, server, ln.Address("/echo").String(), principal}
}

func (e *echoFixture) newClient(s acp.Store) *acp.Client {
	client, err := acp.NewClient(webtransport.New(e.principal.TLS()), &acp.ClientOptions{Store: s})
	require.NoError(e, err)
	e.Cleanup(func() { client.Close() })
	return client
}

// startDialog begins a dialog with one turn.
func (e *echoFixture) startDialog(client *acp.Client, text string) *acp.Dialog {
	d, err := client.Initiate(e.ctx, e.address, nil)
	require.NoError(e, err)
	e.ask(d, text)
	return d
}

func (e *echoFixture) ask(d *acp.Dialog, text string) {
	e.Helper()
	answer, err := d.Ask(e.ctx, acp.Text(text))
	require.NoError(e, err)
	require.True(e, string(answer.Body) == text)
}

// retryUntilError makes a call that keeps trying, with ever more time, until its error names a cause.
func (e *echoFixture) retryUntilError(cause string, call func(context.Context) error) {
	e.Helper()
	for wait := 50 * time.Millisecond; ; wait *= 2 {
		ctx, cancel := context.WithTimeout(e.ctx, wait)
		err := call(ctx)
		cancel()
		require.Error(e, err)
		if strings.Contains(err.Error(), cause) {
			return
		}
		require.NoError(e, e.ctx.Err(), "the last error: %v", err)
	}
}

func TestDeleteLeavesNothingOnEitherSide(t *testing.T) {
	stores := []*Store{open(t, newTempPath(t)), open(t, newTempPath(t))}
	e := newEchoFixture(t, stores[0])
	client := e.newClient(stores[1])
	const text = "my passport number"
	kept, d := e.startDialog(client, "hello"), e.startDialog(client, text)
	e.ask(d, strings.Repeat(text, 10_000))
	var secrets [][]byte
	for _, s := range stores {
		secrets = append(secrets, readKey(t, s, d.ID()))
		_, err := s.WriteBlob(e.ctx, d.ID(), "scan", 0, strings.NewReader(text))
		require.NoError(t, err)
		require.Equal(t, 2, countTraces(t, s, []byte(text), secrets[len(secrets)-1]))
	}
	require.NoError(t, d.Delete(e.ctx))
	for i, s := range stores {
		assert.Zero(t, countTraces(t, s, []byte(text), secrets[i]))
	}
	e.ask(kept, "still here")
}

func TestServerReportsADamagedRecord(t *testing.T) {
	s := open(t, newTempPath(t))
	e := newEchoFixture(t, s)
	client := e.newClient(acp.NewMemoryStore())
	bad, good := e.startDialog(client, strings.Repeat("x", 5000)), e.startDialog(client, strings.Repeat("y", 5000))

	db, id := openRawDatabase(t, s.path), bad.ID()
	var chunk int64
	var data []byte
	require.NoError(t, db.QueryRow("SELECT chunks.rowid, data FROM chunks JOIN dialogs ON dialog = n WHERE id = ? ORDER BY last", id[:]).Scan(&chunk, &data))
	data[len(data)/2] ^= 1
	_, err := db.Exec("UPDATE chunks SET data = ? WHERE rowid = ?", data, chunk)
	require.NoError(t, err)

	for _, err = range e.server.Dialog(id).History(e.ctx, acp.Range{From: 1, To: 1}) {
	}
	require.ErrorIs(t, err, acp.ErrDamaged)
	device := e.newClient(acp.NewMemoryStore())
	e.retryUntilError("damaged", func(ctx context.Context) error {
		_, err := device.Resume(ctx, e.address, id)
		return err
	})
	again, err := device.Resume(e.ctx, e.address, good.ID())
	require.NoError(t, err)
	e.ask(again, "unharmed")
}
