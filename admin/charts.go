package admin

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/acp/acp"
)

const (
	sampleInterval = 2 * time.Second
	sampleCount    = 150 // five minutes
	// rateWindow is over how many intervals rates and means are computed, so that single turns make a readable line.
	rateWindow = 5
)

// A sampleHistory holds the recent counts of one server, the oldest first.
type sampleHistory struct {
	mu      sync.Mutex
	samples []acp.ServerStats
}

func (h *sampleHistory) collect(ctx context.Context, server *acp.Server) {
	for ticks := time.Tick(sampleInterval); ; {
		stats := server.Stats()
		h.mu.Lock()
		h.samples = append(h.samples[max(0, len(h.samples)-sampleCount):], stats)
		h.mu.Unlock()
		select {
		case <-ticks:
		case <-ctx.Done():
			return
		}
	}
}

type chart struct {
	Title   string
	Maximum string // the value at the top
	Series  []series
}

type series struct {
	Name, Latest string
	Path         string // of SVG, in a box of 150 by 100
}

// A metric computes a value from a sample and the one rateWindow before it. NaN means that there is none.
type metric struct {
	name    string
	compute func(sample, earlier acp.ServerStats) float64
}

func (h *sampleHistory) buildCharts() []chart {
	h.mu.Lock()
	samples := slices.Clone(h.samples)
	h.mu.Unlock()
	type stats = acp.ServerStats
	const windowsPerMinute = float64(time.Minute / (rateWindow * sampleInterval))
	formatSeconds := func(value float64) string { return formatDuration(time.Duration(value * float64(time.Second))) }
	formatCount := func(value float64) string { return formatNumber(int(value)) }
	return []chart{
		buildChart("Open turns", samples, formatCount,
			metric{"running", func(s, _ stats) float64 { return float64(s.RunningTurns) }},
			metric{"waiting for a slot", func(s, _ stats) float64 { return float64(s.QueuedTurns) }}),
		buildChart("Turns per minute", samples, formatCount,
			metric{"closed", func(s, earlier stats) float64 { return float64(s.ClosedTurns-earlier.ClosedTurns) * windowsPerMinute }},
			metric{"failed", func(s, earlier stats) float64 { return float64(s.FailedTurns-earlier.FailedTurns) * windowsPerMinute }}),
		buildChart("Turn latency", samples, formatSeconds,
			metric{"mean", func(s, earlier stats) float64 {
				if s.ClosedTurns == earlier.ClosedTurns {
					return math.NaN()
				}
				return (s.TurnTime - earlier.TurnTime).Seconds() / float64(s.ClosedTurns-earlier.ClosedTurns)
			}}),
		buildChart("Connections", samples, formatCount, metric{"open", func(s, _ stats) float64 { return float64(s.Connections) }}),
	}
}

func buildChart(title string, samples []acp.ServerStats, format func(float64) string, metrics ...metric) chart {
	values, largest := make([][]float64, len(metrics)), 0.0
	for i, m := range metrics {
		for j, sample := range samples {
			value := m.compute(sample, samples[max(0, j-rateWindow)])
			if values[i] = append(values[i], value); value > largest {
				largest = value
			}
		}
	}
	maximum := roundUpScale(largest)
	c := chart{Title: title, Maximum: format(maximum)}
	for i, m := range metrics {
		var path strings.Builder
		latest, command := "–", "M"
		for j, value := range values[i] {
			if math.IsNaN(value) {
				latest, command = "–", "M"
				continue
			}
			fmt.Fprintf(&path, "%s%d %.1fh0", command, sampleCount+1-len(samples)+j, 100-100*value/maximum) // h0 shows a single point
			latest, command = format(value), "L"
		}
		c.Series = append(c.Series, series{m.name, latest, path.String()})
	}
	return c
}

// roundUpScale returns the least of 1, 2 or 5 times a power of ten that is at least value.
func roundUpScale(value float64) float64 {
	if value <= 0 {
		return 1
	}
	power := math.Pow10(int(math.Floor(math.Log10(value))))
	for _, factor := range []float64{1, 2, 5} {
		if value <= factor*power {
			return factor * power
		}
	}
	return 10 * power
}
