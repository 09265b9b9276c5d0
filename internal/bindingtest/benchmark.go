package bindingtest

import (
	"context"
	"io"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// Benchmark measures turns over a binding: alone, and beside an asset in each direction.
func Benchmark(b *testing.B, setup func(*testing.B) (acp.Binding, acp.Listener, acp.Address)) {
	start := func(b *testing.B) (turns, assets *acp.Dialog, srv *acp.Server) {
		binding, ln, address := setup(b)
		srv = Serve(b, Echo, acp.ServerOptions{}, ln)
		client := Client(b, binding, acp.ClientOptions{})
		return Initiate(b, client, address), Initiate(b, client, address), srv
	}
	b.Run("turn", func(b *testing.B) {
		d, _, _ := start(b)
		for b.Loop() {
			turn(b, d)
		}
	})
	b.Run("turns beside an upload", func(b *testing.B) {
		d, other, _ := start(b)
		beside(b, d, other.Attach, func(ctx context.Context, a acp.Asset) error {
			_, err := other.Append(ctx, acp.Content{Meta: true, ContentType: "text/plain"}.With(a))
			return err
		})
	})
	b.Run("turns beside a download", func(b *testing.B) {
		d, other, srv := start(b)
		beside(b, d, srv.Dialog(other.ID()).Attach, func(ctx context.Context, a acp.Asset) error {
			r, err := other.OpenAsset(ctx, a)
			if err != nil {
				return err
			}
			defer r.Close()
			_, err = io.Copy(io.Discard, r)
			return err
		})
	})
}

var turnInput = acp.Text(strings.Repeat("x", 256))

func turn(b *testing.B, d *acp.Dialog) {
	if _, err := d.Ask(b.Context(), turnInput); err != nil {
		b.Fatal(err)
	}
}

// beside reports the rate of turns while an asset moves, as a share of the rate just before.
func beside(b *testing.B, d *acp.Dialog, attach func(context.Context, io.Reader, acp.Asset) (acp.Asset, error), move func(context.Context, acp.Asset) error) {
	const size = 64 << 20
	rate := func(work func()) (perSecond float64, took time.Duration) {
		var done atomic.Bool
		start, turns := time.Now(), 0
		go func() { defer done.Store(true); work() }()
		for ; !done.Load(); turns++ {
			turn(b, d)
		}
		return float64(turns) / time.Since(start).Seconds(), time.Since(start)
	}
	var idle, busy, seconds float64
	for b.Loop() {
		alone, _ := rate(func() { time.Sleep(300 * time.Millisecond) })
		content := strings.Repeat(acp.NewADID().String()[:32], size/32)
		asset, err := attach(b.Context(), strings.NewReader(content), acp.Asset{ContentType: "text/plain"})
		require.NoError(b, err)
		together, took := rate(func() { err = move(b.Context(), asset) })
		require.NoError(b, err)
		idle, busy, seconds = idle+alone, busy+together, seconds+took.Seconds()
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(busy/idle, "of-idle-rate")
	b.ReportMetric(float64(b.N)*size/1e6/seconds, "asset-MB/s")
}
