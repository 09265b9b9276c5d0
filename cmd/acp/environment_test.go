package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFlagsFromTheEnvironment(t *testing.T) {
	parseFlags := func(args ...string) (*cobra.Command, error) {
		root := rootCommand()
		root.SetOut(io.Discard)
		root.SetArgs(args)
		cmd, _, err := root.Find(args)
		require.NoError(t, err)
		cmd.RunE = func(*cobra.Command, []string) error { return nil }
		return root.ExecuteC()
	}
	for name, value := range map[string]string{
		"ACP_TIMEOUT": "1s", "ACP_ASK_TIMEOUT": "2s", "ACP_ASK_KEY": "variable", "ACP_ATTACH": "a,b", "ACP_SIGN": "true", "ACP_TTL": "", "ACP_DIALOG": "of the turn",
	} {
		t.Setenv(name, value)
	}
	cmd, err := parseFlags("ask", "--key", "flag", "address")
	require.NoError(t, err)
	for flag, expected := range map[string]string{"timeout": "2s", "key": "flag", "attach": "[a,b]", "sign": "true", "ttl": "0s", "dialog": ""} {
		assert.Equal(t, expected, cmd.Flag(flag).Value.String(), flag)
	}
	t.Setenv("ACP_TURN_TIMEOUT", "soon")
	_, err = parseFlags("serve", "cat")
	assert.ErrorContains(t, err, `ACP_TURN_TIMEOUT: invalid argument "soon"`)
}

func TestStoreLocationIsAPathOrAPostgresURL(t *testing.T) {
	for _, location := range []storeLocation{"", "agent.db", "/var/lib/acp/a=b.db", `C:\acp\agent.db`, "postgresql://db/acp"} {
		assert.NoError(t, location.validate(), location)
	}
	for _, location := range []storeLocation{"mysql://db/acp", "postgres:/db/acp", "sqlite:agent.db", "db.internal:5432", "host=db password=secret"} {
		assert.Error(t, location.validate(), location)
	}
}

// A message that the library rewords would otherwise reach the user with its Go names again.
func TestAdviceMatchesTheLibrary(t *testing.T) {
	var source strings.Builder
	for _, directory := range []string{".", "acphttp", "auth/oidc", "internal/fingerprint", "internal/runs", "internal/tlsid"} {
		paths, err := filepath.Glob(filepath.Join("../..", directory, "*.go"))
		require.NoError(t, err)
		for _, path := range paths {
			data, err := os.ReadFile(path)
			require.NoError(t, err)
			source.Write(data)
		}
	}
	for i := 0; i < len(libraryAdvice); i += 2 {
		assert.True(t, strings.Contains(source.String(), libraryAdvice[i]), libraryAdvice[i])
		assert.NotRegexp(t, `\w\.[A-Z]`, formatNotice("%s", libraryAdvice[i]))
	}
}

func TestFlagsOfOneCallIgnoreTheShortVariable(t *testing.T) {
	for _, test := range []struct{ command, flag, variable, value string }{
		{"ask", "key", "ACP_KEY", "an API key"},
		{"ask", "retry", "ACP_RETRY", "3"},
		{"set", "archived", "ACP_ARCHIVED", "true"},
		{"id rotate", "force", "ACP_FORCE", "true"},
	} {
		t.Setenv(test.variable, test.value)
		cmd, _, err := rootCommand().Find(strings.Fields(test.command))
		require.NoError(t, err)
		require.NoError(t, cmd.PreRunE(cmd, nil))
		assert.False(t, cmd.Flag(test.flag).Changed, test.variable)
	}
}
