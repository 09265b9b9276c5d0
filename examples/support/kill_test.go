package main

import (
	"bufio"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

// killVariable makes the test binary a server. Its value is "before NAME" or "after NAME": the
// server kills itself at that side of the first commit that follows the invocation NAME.
const killVariable = "SUPPORT_KILL"

func TestMain(m *testing.M) {
	if killPoint, isServer := os.LookupEnv(killVariable); isServer {
		log.Fatal(runServerProcess(killPoint, os.Args[1], os.Args[2], acp.Identity(os.Args[3])))
	}
	os.Exit(m.Run())
}

func runServerProcess(killPoint, directory, listen string, principal acp.Identity) error {
	key, keyErr := auth.LoadOrCreate(filepath.Join(directory, "agent.key"))
	store, storeErr := sqlite.Open(filepath.Join(directory, "agent.db"))
	file, fileErr := os.OpenFile(filepath.Join(directory, "invocations"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err := errors.Join(keyErr, storeErr, fileErr); err != nil {
		return err
	}
	var remainingPoints, clockOffset atomic.Int64
	if killPoint == "" {
		clockOffset.Store(int64(time.Minute))
	}
	backend := recordingBackend{func(call invocation) error {
		if side, name, _ := strings.Cut(killPoint, " "); name == call.Name {
			remainingPoints.Store(map[string]int64{"before": 1, "after": 2}[side])
		}
		line, _ := json.Marshal(call)
		_, err := file.Write(append(line, '\n'))
		return err
	}}
	atCrashPoint := func() error {
		if remainingPoints.Add(-1) == 0 {
			self, _ := os.FindProcess(os.Getpid())
			_ = self.Kill()
			select {}
		}
		return nil
	}
	return serveAgent(backend.newAgent(), hookedStore{store, atCrashPoint, &clockOffset}, key, listen, principal)
}

var firstPort, portCount = 20000 + rand.IntN(10000), atomic.Int32{}

// findRestartAddress returns a free address below the ephemeral ports, so that no client takes it while the server is down.
func findRestartAddress() string {
	for {
		address := fmt.Sprint("127.0.0.1:", firstPort+int(portCount.Add(1)))
		if conn, err := net.ListenPacket("udp", address); !errors.Is(err, syscall.EADDRINUSE) {
			if err == nil {
				conn.Close()
			}
			return address
		}
	}
}

func runWithKill(t *testing.T, killPoint string) {
	directory, listen, key := t.TempDir(), findRestartAddress(), auth.Generate()
	var restart sync.WaitGroup
	defer restart.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	newCommand := func(killPoint string) *exec.Cmd {
		command := exec.CommandContext(ctx, os.Args[0], directory, listen, string(key.Identity()))
		command.Env, command.Stderr = append(os.Environ(), killVariable+"="+killPoint), os.Stderr
		return command
	}
	first := newCommand(killPoint)
	stdout, err := first.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, first.Start())
	address, err := bufio.NewReader(stdout).ReadString('\n')
	restart.Go(func() {
		_ = first.Wait()
		if assert.NoError(t, ctx.Err(), "the server did not reach the kill point") {
			_ = newCommand("").Run()
		}
	})
	require.NoError(t, err)

	var invocations invocationLog
	entries := runScenario(t, webtransport.New(key.TLS()), strings.TrimSpace(address), &invocations)
	data, err := os.ReadFile(filepath.Join(directory, "invocations"))
	require.NoError(t, err)
	for line := range strings.Lines(string(data)) {
		var call invocation
		require.NoError(t, json.Unmarshal([]byte(line), &call))
		invocations.addInvocation(call)
	}
	checkScenario(t, entries, &invocations)
	if killPoint == "before refund" {
		assert.Len(t, invocations.listInvocations("refund"), 2, "a call whose result was lost is repeated")
	}
}

func TestKillOfTheServerProcess(t *testing.T) {
	t.Parallel()
	var rounds sync.WaitGroup
	for _, killPoint := range []string{"before refund", "after refund", "after model with 3 messages", "before model with 7 messages"} {
		rounds.Go(func() { t.Run(killPoint, func(t *testing.T) { runWithKill(t, killPoint) }) })
	}
	rounds.Wait()
}
