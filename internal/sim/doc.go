// Package sim holds the tests of the promise that nothing is lost and nothing happens twice.
//
// TestSimulation runs real clients and servers in virtual time, on a network and on disks that
// fail, and checks what they did against the writes to the server's disk. To choose its seeds:
//
//	go test ./internal/sim -run Simulation -seeds 5000 -first 1
//	go test ./internal/sim -run Simulation -seeds 1000000 -for 30m -timeout 0 -v
//
// A seed fixes the nodes, the kinds of fault and the schedule of actions. It does not fix the
// order of goroutines, nor the identifiers and pauses that package acp draws itself, so a failure
// may need many tries to come again: -first N -seeds 1 -tries 1000. Each prints its own trace.
package sim
