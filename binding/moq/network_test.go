package moq_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/udpproxy"
)

// Loss and jitter make streams overtake each other: objects their SUBSCRIBE_OK, subscriptions their announcement.
func TestABadNetwork(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{})
	proxy := udpproxy.New(t, r.address)
	proxy.Set(udpproxy.Faults{Loss: 0.05, Delay: 2 * time.Millisecond, Jitter: 10 * time.Millisecond})
	r.address = proxy.Address()
	client, other := r.client(nil), r.client(nil)
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() {
			d := r.initiate(client)
			for i := range 5 {
				bt.RequireEcho(t, d, fmt.Sprint(i, strings.Repeat("x", 1000*i)))
				moqtest.AppendEntries(t, r.Server, d.ID(), "note ", 10)
			}
			moqtest.RequireSameLog(t, d, r.store)
			moqtest.RequireSameLog(t, r.resume(other, d.ID()), r.store)
		})
	}
	all.Wait()
	assert.Positive(t, proxy.Stats().Dropped)
}

func TestABusyAgentDoesNotShutTheClientOut(t *testing.T) {
	t.Parallel()
	r := newFixture(t, acp.ServerOptions{})
	proxy := udpproxy.New(t, r.address)
	proxy.Set(udpproxy.Faults{Delay: 20 * time.Millisecond})
	r.address = proxy.Address()
	d := r.initiate(r.client(nil))

	ctx, stop := context.WithCancel(r.ctx)
	var agent sync.WaitGroup
	agent.Go(func() {
		for tick := time.Tick(2 * time.Millisecond); ctx.Err() == nil; <-tick {
			_, _ = r.Dialog(d.ID()).Append(ctx, acp.Text("busy"))
		}
	})
	for range 3 {
		_, err := d.Append(r.ctx, acp.Content{Meta: true, Body: []byte("me too")})
		require.NoError(t, err)
	}
	stop()
	agent.Wait()
	moqtest.RequireSameLog(t, d, r.store)
}
