package main

import (
	"bytes"
	"context"
	"iter"
	"net/http"
	"net/http/httptest"

	"github.com/coder/websocket"

	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/identity"
)

func init() {
	const bare = "one bare coder/websocket echo, without TLS"
	workloads = append(workloads,
		workload{name: "peer", unit: "echoes/s", ours: peerEchoes(bodySize, false), rival: bareEchoes(bodySize), rivalName: bare, goal: 0.3},
		workload{name: "peer-signed", unit: "echoes/s", ours: peerEchoes(bodySize, true), rival: bareEchoes(bodySize), rivalName: bare},
		workload{name: "peer-large", unit: "echoes/s", ours: peerEchoes(512<<10, false), rival: bareEchoes(512 << 10), rivalName: bare},
	)
}

// peerEchoes sends a message from one node to another and back, one at a time.
// So each echo is two messages and two receipts, all under TLS.
func peerEchoes(size int, signed bool) side {
	return newStatelessSide(func(e *env) sample {
		newNode := func() *peer.Node {
			var opts peer.Options
			if signed {
				opts.Key = identity.NewKey(nil)
			}
			node := must(peer.New(&opts))
			e.closeAtEnd(node)
			return node
		}
		host, guest := newNode(), newNode()
		must(guest.Join(e.ctx, must(host.Listen(e.ctx, "127.0.0.1:0", nil))))
		go func() {
			for event, err := range host.Events(e.ctx, 0) {
				if err == nil && event.Type == peer.EventMessage {
					must(host.Send(e.ctx, peer.Message{Role: peer.RoleAgent, Parts: event.Message.Parts}))
				}
			}
		}()
		next, stop := iter.Pull2(guest.Events(e.ctx, 0))
		defer stop()
		body := generateText(size)
		return measureRate(1, func(int) {
			must(guest.Send(e.ctx, peer.Message{Parts: []peer.Part{peer.Text(string(body))}}))
			for {
				event, err, _ := next()
				if check(err); event.Type == peer.EventMessage {
					expectEqual([]byte(event.Message.Parts[0].Text()), body)
					return
				}
			}
		})
	})
}

// bareEchoes is the ceiling: the same bytes there and back, with no JSON, receipts or encryption.
func bareEchoes(size int) side {
	return newStatelessSide(func(e *env) sample {
		ctx := context.Background() // one that can end costs the library time on each call
		read := func(ws *websocket.Conn, buf *bytes.Buffer) ([]byte, error) {
			_, r, err := ws.Reader(ctx)
			if buf.Reset(); err == nil {
				_, err = buf.ReadFrom(r)
			}
			return buf.Bytes(), err
		}
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			ws := must(websocket.Accept(w, r, nil))
			ws.SetReadLimit(int64(size))
			for buf := new(bytes.Buffer); ; {
				frame, err := read(ws, buf)
				if err != nil {
					return
				}
				check(ws.Write(ctx, websocket.MessageText, frame))
			}
		}))
		e.addCleanup(server.Close)
		ws, _, err := websocket.Dial(e.ctx, server.URL, nil)
		check(err)
		e.addCleanup(func() { _ = ws.CloseNow() })
		ws.SetReadLimit(int64(size))
		body, buf := generateText(size), new(bytes.Buffer)
		return measureRate(1, func(int) {
			check(ws.Write(ctx, websocket.MessageText, body))
			expectEqual(must(read(ws, buf)), body)
		})
	})
}
