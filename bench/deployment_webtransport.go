//go:build unix

package main

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	"github.com/quic-go/webtransport-go"
)

// bareWebTransportSystem has no protocol. A session has one stream, on which the client sends a
// token count. The server sends a datagram for each token, and then repeats the count.
var bareWebTransportSystem = system{serverKind: "bare-webtransport", connect: func(e *env, address string) remoteClient {
	_, clientTLS := plainTLS()
	transport := &webtransport.Transport{TLSClientConfig: clientTLS, QUICConfig: newBareQUICConfig(0)}
	e.closeAtEnd(transport)
	_, session, err := transport.Dial(e.ctx, "https://"+address, nil)
	for retryCount := 0; err != nil && retryCount < 20; retryCount++ { // quic-go refuses connections while its accept queue is full
		time.Sleep(250 * time.Millisecond)
		_, session, err = transport.Dial(e.ctx, "https://"+address, nil)
	}
	check(err)
	e.addCleanup(func() { _ = session.CloseWithError(0, "") })
	stream := must(session.OpenStreamSync(e.ctx))
	requestTokens := func(tokenCount int) {
		request, response := binary.BigEndian.AppendUint32(nil, uint32(tokenCount)), make([]byte, 4)
		must(stream.Write(request))
		must(io.ReadFull(stream, response))
		expectEqual(response, request)
	}
	requestTokens(0)
	return remoteClient{exchange: func() { requestTokens(0) }, streamTokens: func(tokenCount int, w io.Writer) {
		ctx, cancel := context.WithCancel(e.ctx)
		defer cancel()
		received := make(chan struct{})
		go func() {
			defer close(received)
			for range tokenCount {
				datagram, err := session.ReceiveDatagram(ctx)
				if err != nil {
					return
				}
				must(w.Write(datagram))
			}
		}()
		requestTokens(tokenCount)
		defer time.AfterFunc(time.Second, cancel).Stop() // a lost datagram is not sent again
		<-received
	}}
}}

func newBareQUICConfig(keepAlivePeriod time.Duration) *quic.Config {
	return &quic.Config{EnableDatagrams: true, EnableStreamResetPartialDelivery: true, KeepAlivePeriod: keepAlivePeriod, MaxIdleTimeout: time.Minute}
}

func startBareWebTransportServer(config serverConfig) string {
	serverTLS, _ := plainTLS()
	server := &webtransport.Server{H3: &http3.Server{TLSConfig: http3.ConfigureTLSConfig(serverTLS), QUICConfig: newBareQUICConfig(15 * time.Second)}}
	server.H3.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		session := must(server.Upgrade(w, r))
		go func() { _ = serveBareSession(session) }() // it fails when the client closes the session
	})
	socket := must(net.ListenPacket("udp", config.Listen))
	go func() { check(server.Serve(socket)) }()
	return socket.LocalAddr().String()
}

func serveBareSession(session *webtransport.Session) error {
	stream, err := session.AcceptStream(session.Context())
	for request := make([]byte, 4); err == nil; _, err = stream.Write(request) {
		if _, err := io.ReadFull(stream, request); err != nil {
			return err
		}
		for token := range generateTokens(int(binary.BigEndian.Uint32(request))) {
			if err := session.SendDatagram(token); err != nil {
				return err
			}
		}
	}
	return err
}
