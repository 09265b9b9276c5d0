package integration

import (
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestClosedClientIsGarbageCollected(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		client, err := acp.NewClient(dialer{f, principal}, &acp.ClientOptions{Store: acp.NewMemoryStore()})
		require.NoError(t, err)
		d, err := client.Initiate(f.ctx, address, nil)
		require.NoError(t, err)
		f.ask(d, "hello")
		require.NoError(t, client.Close())

		left := weak.Make(client)
		// The runtime drops stopped timers only as time passes, and pools let go at the second collection.
		time.Sleep(time.Second)
		for range 3 {
			runtime.GC()
		}
		require.True(f, left.Value() == nil, "something still holds the client")
	})
}
