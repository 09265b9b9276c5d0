package main

import (
	"context"
	"crypto/tls"
	"net"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/stream"
)

// newBinding returns a binding that finds every agent at one socket.
// TLS runs on it so that each end proves its identity.
func newBinding(socket string, conf *tls.Config) acp.Binding {
	return stream.ClientTLS(conf, func(ctx context.Context, _ acp.Address) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	})
}

// listen returns the other end.
func listen(socket string, conf *tls.Config) (acp.Listener, error) {
	ln, err := net.Listen("unix", socket)
	if err != nil {
		return nil, err
	}
	return stream.Listen(ln, stream.ServerTLS(conf)), nil
}
