package main

import (
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

// TestMain also makes this program the server that page.test.ts starts and kills.
func TestMain(m *testing.M) {
	if os.Getenv("SERVER_PROGRAM") != "" {
		main()
	}
	m.Run()
}

func TestPageInChromium(t *testing.T) {
	_, err := os.Stat("node_modules")
	if testing.Short() || err != nil && os.Getenv("CI") != "true" {
		t.Skip("it needs Chromium and npm install")
	}
	program, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.CommandContext(t.Context(), "npm", "test")
	cmd.Env = append(os.Environ(), "SERVER_PROGRAM="+program)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
}
