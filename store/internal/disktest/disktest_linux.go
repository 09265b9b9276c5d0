// Package disktest gives a test a small file system that it can fill.
package disktest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// A Disk is a mounted file system.
type Disk struct {
	Directory string

	t    *testing.T
	size int
}

// Run runs a top-level test again in a mount namespace of its own, with a disk of size bytes.
func Run(t *testing.T, size int, test func(Disk)) {
	const variable = "ACP_TEST_SMALL_DISK"
	if directory := os.Getenv(variable); directory != "" {
		require.NoError(t, syscall.Mount("small", directory, "tmpfs", 0, fmt.Sprint("size=", size)))
		test(Disk{directory, t, size})
		return
	}
	if os.Geteuid() != 0 && os.Getenv("CI") != "true" {
		t.Skip("mounting a disk needs root")
	}
	directory, err := os.MkdirTemp("", "disktest") // another user cannot enter t.TempDir
	require.NoError(t, err)
	defer os.Remove(directory)
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+directory)
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	output, err := child.CombinedOutput()
	if errors.Is(err, syscall.EPERM) && os.Getenv("CI") != "true" {
		t.Skip("this container allows no mounts")
	}
	require.NoError(t, err, "%s", output)
}

// Fill takes all free space, until free is called.
func (d Disk) Fill() (free func()) {
	f, err := os.CreateTemp(d.Directory, "filler")
	require.NoError(d.t, err)
	defer f.Close()
	_, err = f.Write(make([]byte, d.size+1))
	require.ErrorIs(d.t, err, syscall.ENOSPC)
	return func() { require.NoError(d.t, os.Remove(f.Name())) }
}
