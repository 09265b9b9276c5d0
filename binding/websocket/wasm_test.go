//go:build unix

package websocket_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBrowserBuildIsSmall(t *testing.T) {
	cmd := exec.Command("go", "list", "-deps", ".", "../fallback")
	cmd.Env = append(os.Environ(), "GOOS=js", "GOARCH=wasm")
	out, err := cmd.Output()
	require.NoError(t, err)
	packages := strings.Fields(string(out))
	assert.Contains(t, packages, "syscall/js")
	assert.NotContains(t, packages, "net/http")
	assert.NotContains(t, packages, "crypto/x509")
}
