package main

import (
	"crypto/tls"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq"
)

func init() {
	inMemory, onDisk := setup{transport: overMoQ}, setup{transport: overMoQ, server: sqliteStore}
	workloads = append(workloads,
		workload{name: "moq-turn-64", unit: "turns/s", ours: inMemory.turns(64, bodySize), rival: a2aTurns(overJSONRPC, 64, bodySize, false), rivalName: a2aMessage},
		workload{name: "moq-turn-1", unit: "turns/s", ours: inMemory.turns(1, bodySize), rival: a2aTurns(overJSONRPC, 1, bodySize, false), rivalName: a2aMessage},
		workload{name: "moq-turn-durable-64", unit: "turns/s", ours: onDisk.turns(64, bodySize), rival: a2aTurns(overJSONRPC, 64, bodySize, true), rivalName: a2aTask},
		workload{name: "moq-replay", unit: "entries/s", ours: onDisk.replay(100_000), rival: jetStreamReplay(100_000), rivalName: jetOrdered},
	)
}

func overMoQ(_ *env, server *tls.Config) (acp.Listener, acp.Address, func(*tls.Config) acp.Binding) {
	ln := must(moq.Listen("127.0.0.1:0", server))
	return ln, ln.Address("/bench"), func(client *tls.Config) acp.Binding { return moq.New(client) }
}
