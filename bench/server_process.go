//go:build unix

package main

import (
	"bufio"
	"crypto/tls"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// serverVariable holds a serverConfig as JSON. If it is set, this program runs as that server.
const serverVariable = "ACP_BENCH_SERVER"

type serverConfig struct {
	Kind      string // a key of serverKinds or acpBindings
	Listen    string // host:port
	Directory string // for the key and the store
}

// serverKinds has the servers other than those of acpBindings. Each starts listening, and returns its address.
var serverKinds = map[string]func(serverConfig) (address string){
	"http":              startHTTPServer,
	"a2a":               startA2AServer,
	"centrifuge":        startCentrifugeServer,
	"bare-webtransport": startBareWebTransportServer,
}

// serverStats is the response to a statsRequest.
type serverStats struct {
	CPUSeconds     float64 // user and system
	MemoryBytes    float64 // heap and stacks; only in response to withMemory
	HandshakeCount int64   // TLS handshakes that the process has begun
}

type statsRequest string

const (
	withoutMemory statsRequest = "cpu"
	withMemory    statsRequest = "memory" // runs the garbage collector
)

var handshakeCount atomic.Int64

// countHandshakes makes config count each ClientHello in handshakeCount.
func countHandshakes(config *tls.Config) *tls.Config {
	config.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) {
		handshakeCount.Add(1)
		return nil, nil
	}
	return config
}

// The check is in init so that it also applies to the test binary.
func init() {
	if text := os.Getenv(serverVariable); text != "" {
		var config serverConfig
		check(json.Unmarshal([]byte(text), &config))
		runServer(config)
		os.Exit(0)
	}
}

// runServer prints the server's address, and then responds to each statsRequest until standard input ends.
func runServer(config serverConfig) {
	start, isListed := serverKinds[config.Kind]
	if !isListed {
		start = startACPServer
	}
	fmt.Println(start(config))
	for requests := bufio.NewScanner(os.Stdin); requests.Scan(); {
		var usage syscall.Rusage
		check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		stats := serverStats{CPUSeconds: time.Duration(usage.Utime.Nano() + usage.Stime.Nano()).Seconds(), HandshakeCount: handshakeCount.Load()}
		if statsRequest(requests.Text()) == withMemory {
			stats.MemoryBytes = measureMemory()
		}
		fmt.Printf("%s\n", must(json.Marshal(stats)))
	}
}

// findFreeAddress returns a loopback port that is free for TCP and UDP. It is below the
// ephemeral range, so that no client's socket takes it while the server restarts.
func findFreeAddress() string {
	var errs error
	for range 10 {
		address := fmt.Sprint("127.0.0.1:", 20_000+rand.N(5000))
		listener, tcpErr := net.Listen("tcp", address)
		if tcpErr == nil {
			listener.Close()
		}
		socket, udpErr := net.ListenPacket("udp", address)
		if udpErr == nil {
			socket.Close()
		}
		if tcpErr == nil && udpErr == nil {
			return address
		}
		errs = errors.Join(errs, tcpErr, udpErr)
	}
	panic(errs)
}

// A serverProcess is a child process that runs one server.
type serverProcess struct {
	config    serverConfig
	address   string
	requests  io.Writer
	responses *bufio.Scanner
	kill      func() // sends SIGKILL, and waits for the exit
}

func startServerProcess(e *env, config serverConfig) *serverProcess {
	cmd := exec.Command(must(os.Executable()))
	cmd.Env, cmd.Stderr = append(os.Environ(), serverVariable+"="+string(must(json.Marshal(config)))), os.Stderr
	p := &serverProcess{config: config, requests: must(cmd.StdinPipe()), responses: bufio.NewScanner(must(cmd.StdoutPipe()))}
	check(cmd.Start())
	p.kill = sync.OnceFunc(func() {
		check(cmd.Process.Kill())
		_ = cmd.Wait() // it reports the signal
	})
	e.addCleanup(p.kill)
	p.address = p.readLine()
	return p
}

func (p *serverProcess) readLine() string {
	if !p.responses.Scan() {
		panic(fmt.Sprintf("the %s server process exited", p.config.Kind))
	}
	return p.responses.Text()
}

func (p *serverProcess) getStats(request statsRequest) (stats serverStats) {
	must(fmt.Fprintln(p.requests, request))
	check(json.Unmarshal([]byte(p.readLine()), &stats))
	return stats
}
