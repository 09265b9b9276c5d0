//go:build !race

package integration

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
)

// TestFullSizeOnWebTransport replays 50,000 entries and abandons 10,000 connections, on real sockets.
func TestFullSizeOnWebTransport(t *testing.T) {
	if os.Getenv("CI") != "true" {
		t.Skip("takes a minute; set CI=true to run it")
	}
	t.Setenv("ACP_TEST_FULL", "1")
	acptest.TestBinding(t, func(t *testing.T) (acp.Binding, acp.Listener, acp.Address) {
		listener, err := webtransport.Listen("127.0.0.1:0", auth.Generate().TLS())
		require.NoError(t, err)
		return webtransport.New(auth.Generate().TLS()), listener, listener.Address("/agent")
	})
}
