package accounts

import (
	"context"
	"io"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// A capturingListener gives a test the server's Receiver for each connection.
type capturingListener struct {
	acp.Listener
	receivers chan acp.Receiver
}

type capturingConn struct {
	acp.Conn
	receivers chan acp.Receiver
}

func (l capturingListener) Accept(ctx context.Context) (acp.Conn, error) {
	conn, err := l.Listener.Accept(ctx)
	return capturingConn{conn, l.receivers}, err
}

func (c capturingConn) Receive(r acp.Receiver) error {
	c.receivers <- r
	return c.Conn.Receive(r)
}

func TestInboundBytesCountByAccount(t *testing.T) {
	runWithServer(t, func(f *fixture) {
		const bodySize = 1 << 20
		require.NoError(f, f.server.Close())
		f.options.Limits.IdentityInboundBytes = bodySize
		receivers := make(chan acp.Receiver, 2)
		startServer(f.T, f.options, capturingListener{f.network.Listen(acptest.Agent), receivers})
		backend := f.newBackend(nil)
		ofAlice, ofBob := f.initiate(backend.ForUser("alice")), f.initiate(backend.ForUser("bob"))
		f.resume(f.signIn(phone, alice), ofAlice.ID())
		onBackend, onPhone := <-receivers, <-receivers

		// startBody sends the head of a large entry, and returns the refusal, or nil if the server waits for the body.
		startBody := func(receiver acp.Receiver, id acp.ADID) error {
			m := acp.Message{Method: acp.MethodAppend, URI: "https://agent.invalid/", ADID: id}
			m.Entry = acp.NewLog(id).Next(acp.Entry{Type: acp.Input, Author: phone, Timestamp: "2027-01-01T00:00:00Z", ContentType: "text/plain", Cursor: "c", Body: make([]byte, bodySize)})
			head, err := m.AppendHead(nil, nil)
			require.NoError(f, err)
			source, sink := io.Pipe()
			f.Cleanup(func() { _ = sink.Close() })
			reader, result := acp.NewReader(source), make(chan error, 1)
			reader.Reserver = receiver.(acp.BodyReserver)
			go func() { result <- reader.ReadInto(new(acp.Message)) }()
			_, err = sink.Write(head)
			require.NoError(f, err)
			if synctest.Wait(); len(result) == 0 {
				return nil
			}
			return <-result
		}
		require.NoError(f, startBody(onPhone, ofAlice.ID()))
		require.ErrorContains(f, startBody(onBackend, ofAlice.ID()), "may be sending 1048576 bytes")
		require.NoError(f, startBody(onBackend, ofBob.ID()))
	})
}
