package quicnet

import (
	"net"
	"os"
	"sync"

	"github.com/quic-go/quic-go"
)

// disableBufferWarning stops quic-go from printing a warning about small UDP buffers. It has no other switch.
var disableBufferWarning = sync.OnceFunc(func() {
	const name = "QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING"
	if _, set := os.LookupEnv(name); !set {
		_ = os.Setenv(name, "true")
	}
})

// ListenPacket opens every socket. Tests replace it, to run on a simulated network.
var ListenPacket = func(addr string) (net.PacketConn, error) {
	conn, err := net.ListenPacket("udp", addr)
	if err != nil {
		return nil, err
	}
	return enableGRO(conn.(*net.UDPConn)), nil
}

// A socket is a UDP socket with QUIC on it.
type socket struct{ *quic.Transport }

func openSocket(addr string) (socket, error) {
	disableBufferWarning()
	conn, err := ListenPacket(addr)
	if err != nil {
		return socket{}, err
	}
	return socket{&quic.Transport{Conn: conn, ConnectionIDLength: 8}}, nil
}

func (s socket) Close() error {
	s.Transport.Close()
	return s.Conn.Close()
}
