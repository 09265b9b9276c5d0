package acptest_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

var upperCaseAgent = acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
	_, err := t.Reply("text/plain").Write(bytes.ToUpper(t.Input.Body))
	return err
})

func TestStart(t *testing.T) {
	answer, err := acptest.Start(t, upperCaseAgent, nil).Dialog().Ask(t.Context(), acp.Text("hello"))
	require.NoError(t, err)
	assert.Equal(t, "HELLO", string(answer.Body))
}

func TestDialogSurvivesFaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		harness := acptest.Start(t, upperCaseAgent, nil)
		d := harness.Dialog()
		losses := make(chan int)
		go func() {
			n := 0
			for ev, err := range d.Events(t.Context(), 0) {
				if s, ok := ev.(acp.StateChange); err == nil && ok && s.State == acp.Suspended {
					n++
				}
			}
			losses <- n
		}()
		harness.Network.SetFaults(acptest.Faults{Latency: time.Second / 10, Jitter: time.Second / 10, Rate: 1000, Break: 0.1, DatagramLoss: 0.5})
		start := time.Now()
		for i := range 30 {
			text := fmt.Sprint("text ", i)
			answer, err := d.Ask(t.Context(), acp.Text(text))
			require.NoError(t, err)
			assert.Equal(t, strings.ToUpper(text), string(answer.Body))
		}
		assert.Greater(t, time.Since(start), 20*time.Second)
		d.Close()
		assert.Positive(t, <-losses)
	})
}

func setUpNetwork(*testing.T) (acp.Binding, acp.Listener, acp.Address) {
	n := acptest.NewNetwork(1)
	return n.Binding(acptest.Principal), n.Listen(acptest.Agent), acp.Address{URI: "https://example.org/", Agent: acptest.Agent}
}

func TestNetworkConn(t *testing.T) { acptest.TestConn(t, setUpNetwork) }

func TestNetworkBinding(t *testing.T) { acptest.TestBinding(t, setUpNetwork) }
