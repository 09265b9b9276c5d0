package loopback_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/loopback"
)

func TestIsHost(t *testing.T) {
	for _, host := range []string{"localhost", "LocalHost", "127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"} {
		require.True(t, loopback.IsHost(host), host)
	}
	for _, host := range []string{"", "0.0.0.0", "::", "192.0.2.1", "localhost.example", "127.0.0.1.example", "127.0.0.1:80", "[::1]"} {
		require.False(t, loopback.IsHost(host), host)
	}
}
