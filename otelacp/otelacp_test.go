package otelacp_test

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/otelacp"
)

// secret is in every body, token and error of these tests, and must be in no telemetry.
const secret = "s3cret"

type fixture struct {
	*testing.T
	opts    *otelacp.Options
	spans   *tracetest.InMemoryExporter
	metrics *sdkmetric.ManualReader
	network *acptest.Network
	limits  acp.Limits // of the servers
}

func runWithTelemetry(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		r := &fixture{T: t, spans: tracetest.NewInMemoryExporter(), metrics: sdkmetric.NewManualReader(), network: acptest.NewNetwork(1)}
		r.opts = &otelacp.Options{
			TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(r.spans)),
			MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.metrics)),
		}
		test(r)
		synctest.Wait()
		spans, err := json.Marshal(r.spans.GetSpans())
		require.NoError(t, err)
		require.Equal(t, len(r.spans.GetSpans()), strings.Count(string(spans), "acp.outcome"), "attributes must be in the text")
		assert.NotContains(t, fmt.Sprint(string(spans), r.collectSeries()), secret)
	})
}

func (r *fixture) startServer(id acp.Identity, agent acp.Agent, store acp.Store) *acp.Server {
	srv, err := acp.NewServer(otelacp.Agent(agent, r.opts), &acp.ServerOptions{
		Store: store, Authorize: func(context.Context, acp.Request) error { return nil }, Hooks: otelacp.ServerHooks(r.opts), Limits: r.limits,
	})
	require.NoError(r, err)
	r.Cleanup(func() { srv.Close() })
	ln := r.network.Listen(id)
	go func() { _ = srv.Serve(ln) }()
	return srv
}

func (r *fixture) newClient(id acp.Identity) *acp.Client {
	c, err := acp.NewClient(r.network.Binding(id), &acp.ClientOptions{
		Store: acp.NewMemoryStore(), Hooks: otelacp.ClientHooks(r.opts),
		Token: func(context.Context, acp.Address) (string, error) { return secret, nil },
	})
	require.NoError(r, err)
	r.Cleanup(func() { c.Close() })
	return c
}

func (r *fixture) initiateDialog(path string) (*acp.Dialog, error) {
	return r.newClient(acptest.Principal).Initiate(r.Context(), "https://example.org"+path+"#"+string(acptest.Agent), nil)
}

func (r *fixture) sendInput(ctx context.Context, path string) *acp.Outgoing {
	d, err := r.initiateDialog(path)
	require.NoError(r, err)
	out, err := d.Send(ctx, acp.Text(secret))
	require.NoError(r, err)
	synctest.Wait()
	return out
}

// getEndedSpans returns the spans of a name, in the order in which they ended.
func (r *fixture) getEndedSpans(name string) tracetest.SpanStubs {
	synctest.Wait()
	return slices.DeleteFunc(r.spans.GetSpans(), func(s tracetest.SpanStub) bool { return s.Name != name })
}

// collectSeries returns each sum, and each histogram's count, by "name{labels}".
func (r *fixture) collectSeries() map[string]int64 {
	synctest.Wait()
	var data metricdata.ResourceMetrics
	require.NoError(r, r.metrics.Collect(r.Context(), &data))
	all := map[string]int64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		name := func(s attribute.Set) string { return m.Name + "{" + s.Encoded(attribute.DefaultEncoder()) + "}" }
		switch data := m.Data.(type) {
		case metricdata.Sum[int64]:
			for _, p := range data.DataPoints {
				all[name(p.Attributes)] = p.Value
			}
		case metricdata.Gauge[int64]:
			for _, p := range data.DataPoints {
				all[name(p.Attributes)] = p.Value
			}
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				all[name(p.Attributes)] = int64(p.Count)
			}
		}
	}
	return all
}

func echo(_ context.Context, t *acp.Turn) error {
	_, err := t.Reply("text/plain").Write(t.Input.Body)
	return err
}

func waitForCancel(ctx context.Context, _ *acp.Turn) error {
	<-ctx.Done()
	return ctx.Err()
}

func newOutcomeAttribute(name string) attribute.KeyValue {
	return attribute.String("acp.outcome", name)
}

func TestOneTraceAcrossAReconnectARestartAndDelegate(t *testing.T) {
	runWithTelemetry(t, func(r *fixture) {
		const helper = "spiffe://example.org/helper"
		r.startServer(helper, acp.AgentFunc(echo), acp.NewMemoryStore())
		delegator, store := r.newClient(acptest.Agent), acp.NewMemoryStore()
		first := r.startServer(acptest.Agent, acp.AgentFunc(waitForCancel), store)

		ctx, root := r.opts.TracerProvider.Tracer("app").Start(r.Context(), "app")
		out := r.sendInput(ctx, "/")
		r.network.Break()
		time.Sleep(5 * time.Second)
		r.network.SetFaults(acptest.Faults{Offline: true})
		first.Close()
		synctest.Wait() // Close does not wait for the agent to return
		r.startServer(acptest.Agent, acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
			_, err := t.Delegate(ctx, delegator, "help", "https://example.org/#"+helper, acp.Text(secret))
			return err
		}), store)
		r.network.SetFaults(acptest.Faults{})
		_, err := out.Answer(ctx)
		require.NoError(r, err)

		sends, turns := r.getEndedSpans("acp.send"), r.getEndedSpans("acp.turn")
		require.Len(r, sends, 2)
		require.Len(r, turns, 3)
		delegated, asked, released, helped, finished := sends[0], sends[1], turns[0], turns[1], turns[2]
		assert.Equal(r, root.SpanContext(), asked.Parent)
		assert.Equal(r, asked.SpanContext.WithRemote(true), released.Parent)
		assert.Equal(r, asked.SpanContext.WithRemote(true), finished.Parent)
		assert.Equal(r, finished.SpanContext, delegated.Parent)
		assert.Equal(r, delegated.SpanContext.WithRemote(true), helped.Parent)
		assert.Equal(r, root.SpanContext().TraceID(), helped.SpanContext.TraceID())
		assert.Contains(r, released.Attributes, newOutcomeAttribute("closed"))
		assert.Contains(r, asked.Attributes, newOutcomeAttribute("ok"))

		losses := slices.DeleteFunc(asked.Events, func(e sdktrace.Event) bool { return e.Attributes[0].Value.AsString() != acp.Suspended.String() })
		assert.GreaterOrEqual(r, len(losses), 2)
	})
}

func TestOutcomes(t *testing.T) {
	for _, c := range []struct {
		turn, send string
		status     codes.Code
		agent      acp.AgentFunc
	}{
		{"ok", "ok", codes.Unset, echo},
		{"cancelled", "cancelled", codes.Unset, waitForCancel},
		{"aborted", "aborted", codes.Error, func(context.Context, *acp.Turn) error { return &acp.AbortError{Reason: secret} }},
		{"error", "aborted", codes.Error, func(context.Context, *acp.Turn) error { return errors.Join(errors.New(secret), acp.ErrClosed) }},
		{"panic", "aborted", codes.Error, func(context.Context, *acp.Turn) error { panic(secret) }},
	} {
		t.Run(c.turn, func(t *testing.T) {
			runWithTelemetry(t, func(r *fixture) {
				r.startServer(acptest.Agent, c.agent, acp.NewMemoryStore())
				require.NoError(r, r.sendInput(r.Context(), "/").Cancel(r.Context()))
				turns, series := r.getEndedSpans("acp.turn"), r.collectSeries()
				require.Len(r, turns, 1)
				assert.Contains(r, turns[0].Attributes, newOutcomeAttribute(c.turn))
				assert.Equal(r, c.status, turns[0].Status.Code)
				assert.EqualValues(r, 1, series["acp.server.turn.duration{acp.outcome="+c.turn+"}"])
				assert.EqualValues(r, 1, series["acp.client.send.duration{acp.outcome="+c.send+"}"])
				assert.Zero(r, series["acp.server.turn.active{}"])
			})
		})
	}
}

func TestSeriesDoNotGrowWithDialogsOrPaths(t *testing.T) {
	runWithTelemetry(t, func(r *fixture) {
		r.startServer(acptest.Agent, acp.AgentFunc(echo), acp.NewMemoryStore())
		r.sendInput(r.Context(), "/")
		few := len(r.collectSeries())
		for i := range 20 {
			r.sendInput(r.Context(), fmt.Sprint("/", secret, i))
		}
		series := r.collectSeries()
		assert.Len(r, series, few)
		for _, role := range []string{"acp.client", "acp.server"} {
			assert.EqualValues(r, 21, series[role+".request.duration{acp.method=INITIATE,acp.status=200}"], series)
			assert.Positive(r, series[role+".commit.duration{}"])
			assert.GreaterOrEqual(r, series[role+".commit.writes{}"], int64(42))
		}
		assert.EqualValues(r, 21, series["acp.client.state.changes{acp.state=ACTIVE}"])
	})
}

func TestAMuxStillRefusesOtherPaths(t *testing.T) {
	runWithTelemetry(t, func(r *fixture) {
		r.startServer(acptest.Agent, acp.Mux{"/wait": acp.AgentFunc(waitForCancel)}, acp.NewMemoryStore())
		_, err := r.initiateDialog("/" + secret)
		assert.ErrorIs(r, err, acp.ErrNotFound)
		r.sendInput(r.Context(), "/wait")
		assert.EqualValues(r, 1, r.collectSeries()["acp.server.turn.active{acp.path=/wait}"])
	})
}

func TestSpansEndWhenTheDialogIsClosed(t *testing.T) {
	runWithTelemetry(t, func(r *fixture) {
		r.startServer(acptest.Agent, acp.AgentFunc(waitForCancel), acp.NewMemoryStore())
		c := r.newClient(acptest.Principal)
		d, err := c.Initiate(r.Context(), acptest.Address, nil)
		require.NoError(r, err)
		_, err = d.Append(r.Context(), acp.Text(secret))
		require.NoError(r, err)
		assert.Empty(r, r.getEndedSpans("acp.send"), "the turn is still open")
		c.Close()
		assert.EqualValues(r, 1, r.collectSeries()["acp.client.send.duration{acp.outcome=closed}"])
		_, err = d.Ask(r.Context(), acp.Text(secret))
		require.ErrorIs(r, err, acp.ErrClosed)
		assert.Len(r, r.getEndedSpans("acp.send"), 2)
	})
}
