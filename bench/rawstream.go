package main

import (
	"io"
	"net"
	"net/http"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"github.com/quic-go/webtransport-go"

	"github.com/acp/acp/internal/quicnet"
)

// A socketKind opens the socket on which a raw stream is received.
type socketKind func(addr string) (net.PacketConn, error)

var (
	plainSocket socketKind = func(addr string) (net.PacketConn, error) { return net.ListenPacket("udp", addr) }
	ourSocket   socketKind = quicnet.ListenPacket // which uses UDP_GRO
)

// rawStream moves bytes over one WebTransport stream, and neither hashes nor stores them.
func rawStream(size int, kind socketKind) side {
	return newStatelessSide(func(e *env) sample {
		size := scaleCount(size)
		src := newFillerReader(size)
		result := measureThroughput(size, kind.transfer(e, func(w io.Writer) { must(io.Copy(w, src)) }, func(r io.Reader) {
			if must(io.CopyBuffer(struct{ io.Writer }{io.Discard}, r, make([]byte, 256<<10))) != int64(size) {
				panic("the raw stream was cut short")
			}
		}))
		return sample{value: result.value / 1e6}
	})
}

// transfer opens a WebTransport session, and returns a function that runs send and receive on the ends of a stream.
func (kind socketKind) transfer(e *env, send func(io.Writer), receive func(io.Reader)) func() {
	serverTLS, clientTLS := plainTLS()
	config := &quic.Config{
		EnableDatagrams: true, EnableStreamResetPartialDelivery: true,
		InitialStreamReceiveWindow: 8 << 20, MaxStreamReceiveWindow: 8 << 20,
		InitialConnectionReceiveWindow: 16 << 20, MaxConnectionReceiveWindow: 16 << 20,
	}
	received := make(chan struct{})
	srv := &webtransport.Server{H3: &http3.Server{TLSConfig: http3.ConfigureTLSConfig(serverTLS), QUICConfig: config}}
	srv.H3.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer close(received)
		receive(must(must(srv.Upgrade(w, r)).AcceptUniStream(e.ctx)))
	})
	socket := must(kind("127.0.0.1:0"))
	e.closeAtEnd(socket)
	e.closeAtEnd(srv)
	go func() { _ = srv.Serve(socket) }() // it ends with the server

	dialer := &webtransport.Transport{TLSClientConfig: clientTLS, QUICConfig: config}
	_, session, err := dialer.Dial(e.ctx, "https://"+socket.LocalAddr().String(), nil)
	check(err)
	e.addCleanup(func() { _ = session.CloseWithError(0, "") })
	return func() {
		stream := must(session.OpenUniStreamSync(e.ctx))
		send(stream)
		check(stream.Close())
		<-received
	}
}
