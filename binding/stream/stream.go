// Package stream carries ACP over any confidential, authenticated stream of bytes,
// such as TLS, a Unix socket or a pipe. With it a new binding is a few dozen lines.
//
// The channels take turns in small frames (yamux), each with flow control of its own.
// Progress has a channel too, and is dropped when that backs up.
package stream

import (
	"context"
	"io"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/streams"
)

// Client returns the client's end of a connection over rw, which it then owns. Closing rw
// must end a blocked Read or Write. The caller must have verified the identities in ends.
func Client(ctx context.Context, rw io.ReadWriteCloser, ends acp.Endpoints) (acp.Conn, error) {
	return streams.Client(ctx, newSession(rw, true), streams.Config{Endpoints: ends})
}

// Server is like [Client], for the server's end.
func Server(rw io.ReadWriteCloser, ends acp.Endpoints) acp.Conn {
	return streams.Server(newSession(rw, false), streams.Config{Endpoints: ends})
}

// A Dialer is an [acp.Binding] made of a function that connects to an address and
// authenticates the server. If that is another, its error must match [acp.ErrIdentity].
type Dialer func(ctx context.Context, address acp.Address) (io.ReadWriteCloser, acp.Endpoints, error)

// Dial implements [acp.Binding].
func (d Dialer) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	rw, ends, err := d(ctx, address)
	if err != nil {
		return nil, err
	}
	return Client(ctx, rw, ends)
}
