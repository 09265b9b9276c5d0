package main

const (
	a2aMessage = "a2a-go, bare message"
	a2aTask    = "a2a-go, with a task in memory"
	jetSynced  = "JetStream, sync always"
	jetOrdered = "JetStream, ordered consumer"
)

// workloads starts with the rows that have a goal. Other files add theirs.
var workloads = []workload{
	{name: "grpc-turn-64", unit: "turns/s", ours: setup{}.turns(64, bodySize), rival: a2aTurns(overGRPC, 64, bodySize, false), rivalName: a2aMessage + ", on gRPC", goal: 2.5},
	{name: "turn-1", unit: "turns/s", ours: setup{}.turns(1, bodySize), rival: a2aTurns(overJSONRPC, 1, bodySize, false), rivalName: a2aMessage, goal: 1.5},
	{name: "grpc-turn-durable-64", unit: "turns/s", ours: durable.turns(64, bodySize), rival: a2aTurns(overGRPC, 64, bodySize, true), rivalName: a2aTask + ", on gRPC", goal: 4},
	{name: "append-64", unit: "entries/s", ours: durable.appends(64), rival: jetStreamAppends(64), rivalName: jetSynced, goal: 5},
	{name: "append-1", unit: "entries/s", ours: durable.appends(1), rival: jetStreamAppends(1), rivalName: jetSynced, goal: 1.1},
	{name: "replay", unit: "entries/s", ours: durable.replay(100_000), rival: jetStreamReplay(100_000), rivalName: jetOrdered, goal: 1.6},
	{name: "tokens", unit: "writes/s", ours: setup{}.tokens(10_000), rival: mcpTokens(10_000), rivalName: "MCP progress notifications", goal: 50},
	{name: "parse", unit: "messages/s", ours: newStatelessSide(parseOurs), rival: newStatelessSide(parseRivals), rivalName: "the faster of sipgo and net/textproto", goal: 4},
	{name: "asset", unit: "MB/s", ours: durable.upload(256 << 20), rival: rawStream(256<<20, ourSocket), rivalName: "one raw WebTransport stream", goal: 0.7},
	{name: "idle", unit: "KiB/dialog", ours: setup{}.idle(100_000), rival: mcpIdle(2_000), rivalName: "MCP session", goal: 10, lowerIsBetter: true, maxRoundCount: 3},
	{name: "resume", unit: "resumes/s", ours: durable.resume(1_000_000), rival: durable.resume(10), rivalName: "ourselves with 10 entries", goal: 0.9},
}

var durable = setup{server: sqliteStore}
