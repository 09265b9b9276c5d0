// Package netlab builds networks out of Linux network namespaces, for tests.
// They have no way out: nothing in them can reach the machine's own networks.
package netlab

import (
	"bufio"
	"crypto/rand"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const roleVariable = "ACP_NETLAB_ROLE"

// A Host is a network namespace.
type Host struct {
	t    *testing.T
	name string
}

// NewHost returns a namespace with only loopback. Where none can be made the
// test is skipped, or fails if CI is true.
func NewHost(t *testing.T) *Host {
	h := &Host{t, "acp" + rand.Text()[:8]}
	_, err := exec.LookPath("nft")
	if err == nil {
		err = exec.Command("ip", "netns", "add", h.name).Run()
	}
	if err != nil {
		if os.Getenv("CI") == "true" && runtime.GOOS == "linux" {
			t.Fatalf("needs root, iproute2 and nftables: %v", err)
		}
		t.Skipf("needs Linux, root, iproute2 and nftables: %v", err)
	}
	t.Cleanup(func() { require.NoError(t, exec.Command("ip", "netns", "delete", h.name).Run()) })
	h.Run("ip link set lo up")
	return h
}

// Run runs a shell script on the host.
func (h *Host) Run(script string) {
	out, err := exec.Command("ip", "netns", "exec", h.name, "sh", "-ec", script).CombinedOutput()
	require.NoError(h.t, err, "%s\n%s", script, out)
}

// Wire joins a new interface of h to a new interface of other, and gives each an address.
func (h *Host) Wire(device, addr string, other *Host, otherDevice, otherAddr string) {
	h.Run("ip link add " + device + " type veth peer name " + otherDevice + " netns " + other.name)
	h.Run("ip addr add " + addr + " dev " + device + "; ip link set " + device + " up")
	other.Run("ip addr add " + otherAddr + " dev " + otherDevice + "; ip link set " + otherDevice + " up")
}

// Start runs the test binary on the host until the test ends, in one of the
// roles given to Main. It returns a function that reads a line of its output.
func (h *Host) Start(role string, args ...string) (readLine func() string) {
	self, err := os.Executable()
	require.NoError(h.t, err)
	cmd := exec.Command("ip", append([]string{"netns", "exec", h.name, self}, args...)...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING=true")
	cmd.Stderr = os.Stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(h.t, err)
	stdin, err := cmd.StdinPipe()
	require.NoError(h.t, err)
	require.NoError(h.t, cmd.Start())
	h.t.Cleanup(func() {
		stdin.Close()
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	lines := bufio.NewReader(stdout)
	return func() string {
		line, err := lines.ReadString('\n')
		require.NoError(h.t, err, "the %s ended", role)
		return strings.TrimSpace(line)
	}
}

// Main is for TestMain. It runs the tests, or the role that Start asked for.
// A role that returns nil lives on until its test ends.
func Main(m *testing.M, roles map[string]func(args []string) error) {
	role := roles[os.Getenv(roleVariable)]
	if role == nil {
		os.Exit(m.Run())
	}
	go func() {
		if err := role(os.Args[1:]); err != nil {
			os.Stdout.WriteString("error: " + err.Error() + "\n")
			os.Exit(1)
		}
	}()
	_, _ = os.Stdin.Read(make([]byte, 1))
	os.Exit(0)
}
