//go:build unix

package main

import (
	"cmp"
	"flag"
	"fmt"
	"io"
	"iter"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"
)

// In these rows the server has its own process, and each client its own connection.

var clientCountFlag = flag.Int("clients", 0, "client count of the rows with a server process; 0 means each row's default")

func getClientCount(defaultCount int) int { return cmp.Or(*clientCountFlag, scaleCount(defaultCount)) }

func init() {
	webSocket, webTransport := newACPSystem("websocket"), newACPSystem("webtransport")
	rows := []workload{
		{name: "stream", unit: "µs/token", ours: webSocket.measureStreaming(), rival: a2aSystem.measureStreaming(), rivalName: "a2a-go on gRPC", goal: 2},
		{name: "stream-http", unit: "µs/token", ours: httpSystem.measureStreaming(), rival: a2aSystem.measureStreaming(), rivalName: "a2a-go on gRPC", goal: 2},
		{name: "stream-wt", unit: "µs/token", ours: webTransport.measureStreaming(), rival: bareWebTransportSystem.measureStreaming(), rivalName: "a bare datagram for each token", goal: 0.95},
		{name: "idle-cpu", unit: "% of a core", ours: webSocket.measureIdleCPU(), rival: centrifugeSystem.measureIdleCPU(), rivalName: "Centrifuge", goal: 2},
		{name: "idle-cpu-wt", unit: "% of a core", ours: webTransport.measureIdleCPU(), rival: bareWebTransportSystem.measureIdleCPU(), rivalName: "bare webtransport-go", goal: 0.7},
		{name: "idle-conn", unit: "KiB/client", ours: webSocket.measureIdleMemory(), rival: centrifugeSystem.measureIdleMemory(), rivalName: "Centrifuge", goal: 0.5},
		{name: "idle-conn-wt", unit: "KiB/client", ours: webTransport.measureIdleMemory(), rival: bareWebTransportSystem.measureIdleMemory(), rivalName: "bare webtransport-go", goal: 0.85},
		{name: "storm", unit: "s", ours: webTransport.measureRecovery(), rival: webSocket.measureRecovery(), rivalName: "ourselves on WebSocket", goal: 0.33},
	}
	for _, name := range []string{"fallback", "moq"} {
		rows = append(rows, workload{name: "storm-" + name, unit: "s", ours: newACPSystem(name).measureRecovery(), rival: webSocket.measureRecovery(), rivalName: "ourselves on WebSocket"})
	}
	for i := range rows {
		rows[i].lowerIsBetter, rows[i].maxRoundCount = true, 3
	}
	for _, name := range slices.Sorted(maps.Keys(acpBindings)) {
		rows = append(rows, workload{name: "connected-" + name, unit: "clients", ours: newACPSystem(name).measureStableConnections(), maxRoundCount: 1})
	}
	workloads = append(rows, workloads...)
}

// A system is a kind of server, and the client for it.
type system struct {
	serverKind string
	// connect returns a client on a new connection, after one exchange with the server.
	connect func(e *env, address string) remoteClient
	// verifyStore, unless nil, checks what the server has stored for the clients, once it has exited.
	verifyStore func(e *env, directory string, clients []remoteClient)
}

// A remoteClient is one user of a server process.
type remoteClient struct {
	// exchange sends a request and checks the response. It is nil in a system that only streams.
	exchange func()
	// streamTokens requests tokenCount tokens, and writes them to w as they arrive. It is nil in a system that does not stream.
	streamTokens func(tokenCount int, w io.Writer)
	// dialog is nil for a rival.
	dialog *dialogClient
}

// A deployment is a running system.
type deployment struct {
	*env
	system
	server  *serverProcess
	clients []remoteClient
}

// deploy returns a side whose rounds each start a server, call measure, and verify the server's store.
func (s system) deploy(measure func(*deployment) sample) side {
	return newStatelessSide(func(e *env) sample {
		d := &deployment{env: e, system: s}
		d.server = startServerProcess(e, serverConfig{s.serverKind, findFreeAddress(), e.tempDir()})
		result := measure(d)
		d.server.kill()
		if s.verifyStore != nil {
			s.verifyStore(e, d.server.config.Directory, d.clients)
		}
		return result
	})
}

// addClients connects clientCount more clients, 256 at a time.
func (d *deployment) addClients(clientCount int) {
	clients, scopes := make([]remoteClient, clientCount), make([]env, clientCount)
	d.addCleanup(func() { runParallel(clientCount, func(i int) { scopes[i].runCleanups() }) })
	runParallel(clientCount, func(i int) {
		scopes[i].ctx = d.ctx
		clients[i] = d.connect(&scopes[i], d.server.address)
	})
	d.clients = append(d.clients, clients...)
}

// forAllClients calls f for all clients at once.
func (d *deployment) forAllClients(f func(index int, client remoteClient)) {
	var group sync.WaitGroup
	for i, client := range d.clients {
		group.Go(func() { f(i, client) })
	}
	group.Wait()
}

func (d *deployment) exchangeWithAll() {
	runParallel(len(d.clients), func(i int) { d.clients[i].exchange() })
}

func sleepRounds(roundCount int) { time.Sleep(time.Duration(roundCount) * *roundTime) }

// measureRecovery kills the server and starts it again at once. It measures the time from the kill until every client has completed a turn.
func (s system) measureRecovery() side {
	return s.deploy(func(d *deployment) sample {
		d.addClients(getClientCount(2000))
		sleepRounds(2)
		latencies := make([]time.Duration, len(d.clients))
		start := time.Now()
		d.server.kill()
		var restart sync.WaitGroup
		restart.Go(func() { d.server = startServerProcess(d.env, d.server.config) })
		d.forAllClients(func(i int, client remoteClient) {
			client.exchange()
			latencies[i] = time.Since(start)
		})
		restart.Wait()
		result := withLatencies(time.Since(start).Seconds(), latencies)
		result.details = map[string]float64{"handshakes/client": float64(d.server.getStats(withoutMemory).HandshakeCount) / float64(len(d.clients))}
		return result
	})
}

// measureStableConnections counts the clients that are still on their first connection after an
// idle period, longer than every keep-alive timeout, and one more turn.
func (s system) measureStableConnections() side {
	return s.deploy(func(d *deployment) sample {
		start := time.Now()
		d.addClients(getClientCount(5000))
		connectTime := time.Since(start)
		sleepRounds(60)
		d.exchangeWithAll()
		stableCount := 0
		for _, client := range d.clients {
			if client.dialog.connectionCount.Load() == 1 {
				stableCount++
			}
		}
		return sample{value: float64(stableCount), details: map[string]float64{
			"clients":           float64(len(d.clients)),
			"s to connect":      connectTime.Seconds(),
			"handshakes/client": float64(d.server.getStats(withoutMemory).HandshakeCount) / float64(len(d.clients)),
		}}
	})
}

func (s system) measureIdleCPU() side {
	return s.deploy(func(d *deployment) sample {
		d.addClients(getClientCount(2000))
		sleepRounds(5)
		before, start := d.server.getStats(withoutMemory), time.Now()
		sleepRounds(60)
		after, elapsed := d.server.getStats(withoutMemory), time.Since(start)
		d.exchangeWithAll()
		return sample{value: 100 * (after.CPUSeconds - before.CPUSeconds) / elapsed.Seconds()}
	})
}

func (s system) measureIdleMemory() side {
	return s.deploy(func(d *deployment) sample {
		clientCount := max(getClientCount(2000), 20) // the memory of fewer is below the noise
		d.addClients(1)                              // excludes what the server allocates once
		before := d.server.getStats(withMemory)
		d.addClients(clientCount)
		sleepRounds(5)
		after := d.server.getStats(withMemory)
		d.exchangeWithAll()
		return sample{value: (after.MemoryBytes - before.MemoryBytes) / float64(clientCount) / 1024}
	})
}

const (
	tokenInterval = time.Second / 50
	tokenSize     = 8 // hexadecimal digits: the low 32 bits of the time of writing, in microseconds
)

// measureStreaming divides the server's CPU time, from the first request to the last response, by the token count.
func (s system) measureStreaming() side {
	return s.deploy(func(d *deployment) sample {
		d.addClients(getClientCount(300))
		tokenCount := int(10 * *roundTime / tokenInterval)
		recorders := make([]latencyRecorder, len(d.clients))
		before := d.server.getStats(withoutMemory)
		d.forAllClients(func(i int, client remoteClient) {
			time.Sleep(*roundTime * time.Duration(i) / time.Duration(len(d.clients))) // users do not ask in the same instant
			client.streamTokens(tokenCount, &recorders[i])
		})
		cpuSeconds := d.server.getStats(withoutMemory).CPUSeconds - before.CPUSeconds
		var latencies []time.Duration
		for _, recorder := range recorders {
			latencies = append(latencies, recorder.latencies...)
		}
		sentCount := float64(tokenCount * len(d.clients))
		result := withLatencies(cpuSeconds*1e6/sentCount, latencies)
		result.details = map[string]float64{"p99 ms": result.p99.Seconds() * 1000, "% delivered": 100 * float64(len(latencies)) / sentCount}
		return result
	})
}

// generateTokens yields tokenCount tokens, tokenInterval apart. It is the model behind every streaming server.
func generateTokens(tokenCount int) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		ticker := time.NewTicker(tokenInterval)
		defer ticker.Stop()
		token := make([]byte, 0, tokenSize)
		for range tokenCount {
			<-ticker.C
			if !yield(fmt.Appendf(token, "%08x", uint32(time.Now().UnixMicro()))) {
				return
			}
		}
	}
}

// A latencyRecorder records the age of each token that is written to it.
type latencyRecorder struct {
	buffer    []byte
	latencies []time.Duration
}

func (r *latencyRecorder) Write(p []byte) (int, error) {
	now := uint32(time.Now().UnixMicro())
	for r.buffer = append(r.buffer, p...); len(r.buffer) >= tokenSize; r.buffer = r.buffer[tokenSize:] {
		writeTime := uint32(must(strconv.ParseUint(string(r.buffer[:tokenSize]), 16, 32)))
		r.latencies = append(r.latencies, time.Duration(now-writeTime)*time.Microsecond)
	}
	return len(p), nil
}
