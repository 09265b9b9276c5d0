package main

import (
	"crypto/tls"
	"fmt"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
)

// These rows change one thing at a time from those that have a goal.
func init() {
	turns := func(name string, s setup, dialogs, size int) {
		w := workload{name: name, unit: "turns/s", ours: s.turns(dialogs, size), rival: a2aTurns(overJSONRPC, dialogs, size, s.server != nil), rivalName: a2aMessage}
		if s.server != nil {
			w.rivalName = a2aTask
		}
		workloads = append(workloads, w)
	}
	workloads = append(workloads,
		workload{name: "turn-64", unit: "turns/s", ours: setup{}.turns(64, bodySize), rival: a2aTurns(overJSONRPC, 64, bodySize, false), rivalName: a2aMessage},
		workload{name: "grpc-turn-1", unit: "turns/s", ours: setup{}.turns(1, bodySize), rival: a2aTurns(overGRPC, 1, bodySize, false), rivalName: a2aMessage + ", on gRPC"},
		workload{name: "turn-durable-64", unit: "turns/s", ours: durable.turns(64, bodySize), rival: a2aTurns(overJSONRPC, 64, bodySize, true), rivalName: a2aTask},
		workload{name: "socket-asset", unit: "MB/s", ours: durable.upload(256 << 20), rival: rawStream(256<<20, plainSocket), rivalName: "a raw stream on a plain socket"},
	)
	for _, binding := range []struct {
		name string
		transport
	}{{"plain", overWebTransport(webtransport.WithoutLogRun())}, {"websocket", overWebSocket}} {
		inMemory, onDisk := setup{transport: binding.transport}, setup{transport: binding.transport, server: sqliteStore}
		turns(binding.name+"-turn-64", inMemory, 64, bodySize)
		turns(binding.name+"-turn-1", inMemory, 1, bodySize)
		turns(binding.name+"-turn-durable-64", onDisk, 64, bodySize)
		workloads = append(workloads, workload{
			name: binding.name + "-replay", unit: "entries/s", ours: onDisk.replay(100_000), rival: jetStreamReplay(100_000), rivalName: jetOrdered,
		})
	}
	for _, dialogs := range []int{1, 64} {
		turns(fmt.Sprint("wide-sqlite-both-", dialogs), setup{server: sqliteStore, client: sqliteStore}, dialogs, bodySize)
		turns(fmt.Sprint("wide-signed-", dialogs), setup{signed: true}, dialogs, bodySize)
		turns(fmt.Sprint("wide-16B-", dialogs), setup{}, dialogs, 16)
		turns(fmt.Sprint("wide-4KiB-", dialogs), setup{}, dialogs, 4<<10)
	}
	turns("wide-8MiB-1", setup{}, 1, 8<<20)
	turns("wide-8MiB-durable-1", durable, 1, 8<<20)
	turns("wide-5000", setup{}, 5000, bodySize)
	turns("wide-durable-5000", durable, 5000, bodySize)
}

func overWebSocket(_ *env, server *tls.Config) (acp.Listener, acp.Address, func(*tls.Config) acp.Binding) {
	ln := must(websocket.Listen("127.0.0.1:0", server))
	return ln, ln.Address("/bench"), websocket.New
}
