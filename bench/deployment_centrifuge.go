//go:build unix

package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"time"

	"github.com/centrifugal/centrifuge"
	"github.com/coder/websocket"
)

// centrifugeSystem subscribes each client to a channel of its own, as an attached dialog can be sent entries.
var centrifugeSystem = system{serverKind: "centrifuge", connect: func(e *env, address string) remoteClient {
	_, clientTLS := plainTLS()
	options := &websocket.DialOptions{HTTPClient: &http.Client{Transport: &http.Transport{TLSClientConfig: clientTLS}}}
	conn, _, err := websocket.Dial(e.ctx, "wss://"+address, options)
	check(err)
	e.addCleanup(func() { _ = conn.CloseNow() })

	replies := make(chan []byte, 1)
	go func() {
		defer close(replies)
		for {
			_, frame, err := conn.Read(e.ctx)
			if err != nil {
				return
			}
			for message := range bytes.SplitSeq(frame, []byte("\n")) {
				if string(message) == "{}" { // a ping, and also its pong
					_ = conn.Write(e.ctx, websocket.MessageText, message) // the next Read reports a failure
				} else {
					replies <- message
				}
			}
		}
	}()
	call := func(command, expected string) {
		check(conn.Write(e.ctx, websocket.MessageText, []byte(command)))
		if reply := <-replies; !bytes.Contains(reply, []byte(expected)) {
			panic(fmt.Sprintf("Centrifuge replied %q, expected it to contain %q", reply, expected))
		}
	}
	body := string(generateText(bodySize))
	exchange := func() { call(fmt.Sprintf(`{"id":2,"rpc":{"data":%q}}`, body), body) }
	call(`{"id":1,"connect":{}}`, `"subs"`)
	exchange()
	return remoteClient{exchange: exchange}
}}

// startCentrifugeServer sets the options that reduce the memory of an idle connection.
func startCentrifugeServer(config serverConfig) string {
	node := must(centrifuge.New(centrifuge.Config{ClientStaleCloseDelay: time.Minute}))
	node.OnConnecting(func(_ context.Context, event centrifuge.ConnectEvent) (centrifuge.ConnectReply, error) {
		return centrifuge.ConnectReply{
			Credentials:   &centrifuge.Credentials{UserID: event.ClientID},
			Subscriptions: map[string]centrifuge.SubscribeOptions{event.ClientID: {}},
			WriteDelay:    time.Millisecond, WriteWithTimer: true,
		}, nil
	})
	node.OnConnect(func(client *centrifuge.Client) {
		client.OnRPC(func(event centrifuge.RPCEvent, reply centrifuge.RPCCallback) {
			reply(centrifuge.RPCReply{Data: event.Data}, nil)
		})
	})
	check(node.Run())
	handler := centrifuge.NewWebsocketHandler(node, centrifuge.WebsocketConfig{
		ReadBufferSize: 512, UseWriteBufferPool: true, ProcessCommandsOffReadLoop: true,
		WriteTimeout: time.Minute, // the default of 1 s drops clients on a busy machine
	})
	serverTLS, _ := plainTLS()
	listener := must(tls.Listen("tcp", config.Listen, serverTLS))
	go func() { check(http.Serve(listener, handler)) }()
	return listener.Addr().String()
}
