package moq_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/quicnet/virtualnet"
)

func TestSlowSubscriberHoldsTheOutboundBudgetForTenMinutes(t *testing.T) {
	virtualnet.Run(t, func(t *testing.T, network *virtualnet.Network) {
		network.Downlink.BitsPerSecond = 32_000 // 17 minutes for the entry
		r := newFixture(t, acp.ServerOptions{Limits: acp.Limits{IdentityOutboundBytes: 5 << 20}})
		d := r.initiate(r.client(nil))
		time.Sleep(10 * time.Second)
		_, err := r.Dialog(d.ID()).Append(r.ctx, acp.Content{Body: make([]byte, 4<<20)})
		require.NoError(t, err)
		time.Sleep(5 * time.Second)

		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		start := time.Now()
		for _, err := range r.meter.LogSource.Entries(ctx, d.ID(), acp.Range{From: 1, To: 1}) {
			require.NoError(t, err)
		}
		require.Equal(t, 10*time.Minute, time.Since(start).Round(time.Minute))
	})
}
