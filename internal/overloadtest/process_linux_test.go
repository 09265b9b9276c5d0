package overloadtest

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

const (
	// directoryVariable makes the test binary a server that keeps its files in that directory.
	directoryVariable = "ACP_OVERLOAD_DIRECTORY"
	// testTimeout leaves a margin for a loaded machine.
	testTimeout = 4 * time.Minute
	mebibyte    = 1 << 20
)

func TestMain(m *testing.M) {
	if directory := os.Getenv(directoryVariable); directory != "" {
		log.Fatal(runServer(directory, os.Args[1], os.Args[2]))
	}
	os.Exit(m.Run())
}

// runServer serves any principal with default limits. The first line of its output is its address.
func runServer(directory, bindingName, listenAddress string) error {
	key, keyErr := auth.LoadOrCreate(filepath.Join(directory, "agent.key"))
	store, storeErr := sqlite.Open(filepath.Join(directory, "server.db"))
	if err := errors.Join(keyErr, storeErr); err != nil {
		return err
	}
	listener, err := bindings[bindingName].listen(listenAddress, key.TLS())
	if err != nil {
		return err
	}
	fmt.Println(listener.Address(""))
	server, err := acp.NewServer(newAgent(directory), &acp.ServerOptions{
		Store: store, Authorize: func(context.Context, acp.Request) error { return nil }, Logger: slog.Default(),
	})
	if err != nil {
		return err
	}
	return server.Serve(listener)
}

type addressedListener interface {
	acp.Listener
	Address(path string) acp.Address
}

var bindings = map[string]struct {
	listen     func(string, *tls.Config) (addressedListener, error)
	newBinding func(*tls.Config) acp.Binding
}{
	"websocket": {
		func(address string, conf *tls.Config) (addressedListener, error) {
			return websocket.Listen(address, conf)
		},
		websocket.New,
	},
	"webtransport": {
		func(address string, conf *tls.Config) (addressedListener, error) {
			return webtransport.Listen(address, conf)
		},
		func(conf *tls.Config) acp.Binding { return webtransport.New(conf) },
	},
}

// A serverProcess is a child process that can be restarted on the same store and port.
type serverProcess struct {
	t                                     *testing.T
	ctx                                   context.Context
	directory, bindingName, listenAddress string

	cmd     *exec.Cmd
	output  *bufio.Reader
	address acp.Address

	refusalCount atomic.Int64 // of the 429 responses to all clients
}

func startServer(t *testing.T, bindingName string) *serverProcess {
	ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
	t.Cleanup(cancel)
	p := &serverProcess{t: t, ctx: ctx, directory: t.TempDir(), bindingName: bindingName, listenAddress: findListenAddress(t)}
	p.startProcess()
	t.Cleanup(p.killProcess)
	return p
}

// findListenAddress returns a free address below the ephemeral ports, so that no client takes it during a restart.
func findListenAddress(t *testing.T) string {
	for {
		address := fmt.Sprint("127.0.0.1:", 10_000+rand.IntN(10_000))
		tcp, tcpErr := net.Listen("tcp", address)
		udp, udpErr := net.ListenPacket("udp", address)
		for _, socket := range []io.Closer{tcp, udp} {
			if socket != nil {
				socket.Close()
			}
		}
		if err := errors.Join(tcpErr, udpErr); !errors.Is(err, syscall.EADDRINUSE) {
			require.NoError(t, err)
			return address
		}
	}
}

func (p *serverProcess) startProcess() {
	p.cmd = exec.CommandContext(p.ctx, os.Args[0], p.bindingName, p.listenAddress)
	p.cmd.Env = append(os.Environ(), directoryVariable+"="+p.directory, "GOGC=", "GOMEMLIMIT=", "GORACE=halt_on_error=1")
	p.cmd.Stderr, p.cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stdout, err := p.cmd.StdoutPipe()
	require.NoError(p.t, err)
	require.NoError(p.t, p.cmd.Start())
	p.output = bufio.NewReader(stdout)
	p.address, err = acp.ParseAddress(p.readLine())
	require.NoError(p.t, err)
}

// killProcess sends SIGKILL, and waits for the process to exit.
func (p *serverProcess) killProcess() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}

func (p *serverProcess) readLine() string {
	line, err := p.output.ReadString('\n')
	require.NoError(p.t, err, "the server has exited or timed out")
	return strings.TrimSpace(line)
}

// newClient returns a client with its own connection.
func (p *serverProcess) newClient(key *auth.Key) *acp.Client {
	return p.newClientWithStore(key, acp.NewMemoryStore())
}

func (p *serverProcess) newClientWithStore(key *auth.Key, store acp.Store) *acp.Client {
	client, err := acp.NewClient(bindings[p.bindingName].newBinding(key.TLS()), &acp.ClientOptions{
		Store: store,
		Hooks: acp.Hooks{Response: func(_ string, status int, _ time.Duration) {
			if status == acp.StatusOverLimit {
				p.refusalCount.Add(1)
			}
		}},
	})
	require.NoError(p.t, err)
	p.t.Cleanup(func() { client.Close() })
	return client
}

func (p *serverProcess) getAddress(path string) string {
	return acp.Address{URI: strings.TrimSuffix(p.address.URI, "/") + path, Agent: p.address.Agent}.String()
}

func (p *serverProcess) initiateDialog(client *acp.Client, path string) *acp.Dialog {
	dialog, err := client.Initiate(p.ctx, p.getAddress(path), nil)
	require.NoError(p.t, err)
	return dialog
}

// readPeakMebibytes returns the peak resident set size of the current process, VmHWM.
func (p *serverProcess) readPeakMebibytes() int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	require.NoError(p.t, err)
	_, rest, found := bytes.Cut(status, []byte("VmHWM:"))
	require.True(p.t, found, "the server has exited")
	kibibytes, err := strconv.Atoi(strings.Fields(string(rest))[0])
	require.NoError(p.t, err)
	return kibibytes >> 10
}

// checkPeakMemory fails the test if the peak resident set size has reached limitMebibytes.
func (p *serverProcess) checkPeakMemory(phase string, limitMebibytes int) {
	peak := p.readPeakMebibytes()
	p.t.Logf("peak RSS %s: %d MiB", phase, peak)
	if peak >= limitMebibytes && !isRaceEnabled() {
		p.t.Errorf("peak RSS %s is %d MiB, expected less than %d MiB", phase, peak, limitMebibytes)
	}
}

// isRaceEnabled reports whether the race detector is on, which multiplies the use of memory.
func isRaceEnabled() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
