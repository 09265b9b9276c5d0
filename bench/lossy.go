package main

import (
	"crypto/tls"
	"testing"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/udpproxy"
)

// These rows run on a link with 50 ms of round trip that loses 1% of the packets in each direction.
const roundTrip = 50 * time.Millisecond

func init() {
	for _, binding := range []struct {
		name string
		transport
	}{{"lossy", overWebTransport()}, {"lossy-moq", overMoQ}} {
		s := setup{transport: lossy(binding.transport)}
		workloads = append(workloads,
			workload{name: binding.name + "-turn-1", unit: "round trips", ours: inRoundTrips(s.turns(1, bodySize))},
			workload{name: binding.name + "-turn-64", unit: "round trips", ours: inRoundTrips(s.turns(64, bodySize))},
			workload{name: binding.name + "-resume", unit: "round trips", ours: inRoundTrips(s.resume(10))},
		)
	}
}

func lossy(t transport) transport {
	return func(e *env, server *tls.Config) (acp.Listener, acp.Address, func(*tls.Config) acp.Binding) {
		ln, address, binding := t(e, server)
		proxy := udpproxy.New(testAdapter{env: e}, address)
		proxy.Set(udpproxy.Faults{Loss: 0.01, Delay: roundTrip / 2})
		return ln, proxy.Address(), binding
	}
}

// inRoundTrips makes the median latency the figure.
func inRoundTrips(s side) side {
	return func(e *env) func(*env) sample {
		round := s(e)
		return func(e *env) sample {
			result := round(e)
			result.value = float64(result.p50) / float64(roundTrip)
			return result
		}
	}
}

// testAdapter adapts an env to the testing.TB that a test helper needs.
type testAdapter struct {
	testing.TB
	*env
}

func (testAdapter) Helper()            {}
func (t testAdapter) Cleanup(f func()) { t.addCleanup(f) }
