// Package vectors gives tests the recorded output of the Python implementation,
// which is not part of this repository.
package vectors

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// Read returns a file from the directory $ACP_PEER_VECTORS, by default
// ../shared/vectors beside the repository. Without the directory the test is skipped.
func Read(t *testing.T, name string) []byte {
	moduleFile, err := exec.Command("go", "env", "GOMOD").Output() // runtime.Caller has no directory under -trimpath
	require.NoError(t, err)
	dir := cmp.Or(os.Getenv("ACP_PEER_VECTORS"), filepath.Join(filepath.Dir(string(moduleFile)), "../shared/vectors"))
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		t.Skipf("no vectors in %s", dir)
	}
	text, err := os.ReadFile(filepath.Join(dir, name))
	require.NoError(t, err)
	return text
}
