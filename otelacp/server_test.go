package otelacp_test

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/trace"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/otelacp"
)

func TestEachTryOfAStepHasASpan(t *testing.T) {
	runWithTelemetry(t, func(r *fixture) {
		var tries []trace.SpanContext
		r.startServer(acptest.Agent, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			if _, err := acp.Step(ctx, t, "charge", func(ctx context.Context, _ string) (string, error) {
				if tries = append(tries, trace.SpanContextFromContext(ctx)); len(tries) == 1 {
					return "", errors.New(secret)
				}
				return secret, nil
			}, acp.WithRetry(acp.RetryPolicy{})); err != nil {
				return err
			}
			if err := acp.Sleep(ctx, t, "pause", time.Second); err != nil {
				return err
			}
			_, err := acp.Step(ctx, t, "ship", func(context.Context, string) (int, error) { panic(secret) })
			return err
		}), acp.NewMemoryStore())
		r.sendInput(r.Context(), "/")
		time.Sleep(time.Minute)

		steps, turns := r.getEndedSpans("acp.step"), r.getEndedSpans("acp.turn")
		require.Len(r, steps, 3, "a stored step is not tried again")
		require.Len(r, turns, 2)
		assert.Contains(r, turns[0].Attributes, newOutcomeAttribute("suspended"))
		assert.Equal(r, codes.Unset, turns[0].Status.Code)
		assert.Equal(r, tries, []trace.SpanContext{steps[0].SpanContext, steps[1].SpanContext})
		assert.Equal(r, turns[0].SpanContext, steps[1].Parent)
		assert.Contains(r, steps[1].Attributes, attribute.String("acp.step.name", "charge"))
		assert.Equal(r, []codes.Code{codes.Error, codes.Unset, codes.Error}, []codes.Code{steps[0].Status.Code, steps[1].Status.Code, steps[2].Status.Code})
	})
}

func TestTimeToFirstToken(t *testing.T) {
	runWithTelemetry(t, func(r *fixture) {
		r.startServer(acptest.Agent, acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
			for _, w := range []io.Writer{t.Stream("text/plain"), t.Reply("text/plain")} {
				time.Sleep(2 * time.Second)
				if _, err := io.WriteString(w, secret); err != nil {
					return err
				}
			}
			return nil
		}), acp.NewMemoryStore())
		_, err := r.sendInput(r.Context(), "/").Answer(r.Context())
		require.NoError(r, err)

		var data metricdata.ResourceMetrics
		require.NoError(r, r.metrics.Collect(r.Context(), &data))
		var seconds float64
		for _, m := range data.ScopeMetrics[0].Metrics {
			if m.Name == "acp.server.turn.time_to_first_token" {
				seconds = m.Data.(metricdata.Histogram[float64]).DataPoints[0].Sum
			}
		}
		assert.InDelta(r, 2, seconds, 0.001)
	})
}

func TestMetricsForAlerts(t *testing.T) {
	runWithTelemetry(t, func(r *fixture) {
		r.limits = acp.Limits{Turns: 1, IdentityDialogs: 3}
		server := r.startServer(acptest.Agent, acp.Mux{
			"/fail": acp.AgentFunc(func(context.Context, *acp.Turn) error { return errors.New(secret) }),
			"/wait": acp.AgentFunc(waitForCancel),
		}, acp.NewMemoryStore())
		registration, err := otelacp.ObserveServer(server, r.opts)
		require.NoError(r, err)
		for _, path := range []string{"/fail", "/wait", "/wait"} {
			r.sendInput(r.Context(), path)
		}
		assert.NotContains(r, r.collectSeries(), "acp.server.reconnects{}")
		r.network.Break()
		time.Sleep(10 * time.Second)
		assert.Subset(r, r.collectSeries(), map[string]int64{
			"acp.server.turn.active{acp.path=/wait}":     1,
			"acp.server.turn.queued{}":                   1,
			"acp.server.turn.failures{}":                 1,
			"acp.server.connection.active{}":             3,
			"acp.server.reconnects{}":                    3,
			"acp.client.reconnects{}":                    3,
			"acp.store.turns{acp.turn.state=running}":    1,
			"acp.store.turns{acp.turn.state=queued}":     1,
			"acp.store.turns{acp.turn.state=failed}":     1,
			"acp.store.turns{acp.turn.state=taken-over}": 0,
		})

		_, err = r.initiateDialog("/wait")
		require.ErrorIs(r, err, acp.ErrLimit)
		assert.Positive(r, r.collectSeries()["acp.server.limit.refusals{acp.limit=IdentityDialogs}"])
		require.NoError(r, registration.Unregister())
	})
}
