package integration

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

const shortTTL = 72 * time.Second

func (f *fixture) initiateWithShortTTL() *acp.Dialog {
	d, err := f.newClient(acp.ClientOptions{}).Initiate(f.ctx, address, &acp.DialogOptions{TTL: shortTTL})
	require.NoError(f, err)
	return d
}

// expectExpiryAfter checks that the server keeps a dialog for a duration from now, and no longer.
func (f *fixture) expectExpiryAfter(duration time.Duration, id acp.ADID) {
	f.Helper()
	isStored := func() bool {
		_, err := acp.Inspect(f.ctx, f.options.Store, id)
		return !errors.Is(err, acp.ErrNotFound)
	}
	time.Sleep(duration - time.Second)
	assert.True(f, isStored(), "the dialog was purged early")
	time.Sleep(2 * time.Second)
	assert.False(f, isStored(), "the dialog was not purged")
}

func TestServerAppendRestartsTheTTL(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.initiateWithShortTTL()
		d.Close()
		time.Sleep(shortTTL * 2 / 3)
		_, err := f.server.Dialog(d.ID()).Append(f.ctx, acp.Text("the job has finished"))
		require.NoError(f, err)
		f.expectExpiryAfter(shortTTL, d.ID())
	})
}

func TestOpenTurnPreventsExpiry(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, _ *acp.Turn) error {
		select {
		case <-time.After(2 * shortTTL):
		case <-ctx.Done():
		}
		return ctx.Err()
	})
	for name, downtime := range map[string]time.Duration{"the turn runs": 0, "no server runs": 2 * shortTTL} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, agent, acp.ServerOptions{}, func(f *fixture) {
				d := f.initiateWithShortTTL()
				_, err := d.Append(f.ctx, acp.Text("research"))
				require.NoError(f, err)
				d.Close()
				if downtime > 0 {
					time.Sleep(time.Second)
					f.server.Close()
					time.Sleep(downtime)
					f.startServer()
				}
				f.expectExpiryAfter(3*shortTTL, d.ID()) // the reply restarts the TTL
			})
		})
	}
}
