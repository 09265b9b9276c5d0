package otelacp

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/acp/acp"
)

// ServerHooks returns hooks for [acp.ServerOptions] that measure requests, commits, refusals by limit and the
// time to a turn's first token, and give each try of a step a span. For turns, see [Agent] and [ObserveServer].
func ServerHooks(opts *Options) acp.Hooks {
	ctx, meter := context.Background(), opts.getMeter()
	firstToken := newDurationHistogram(meter, "acp.server.turn.time_to_first_token", "Time from the start of an attempt at a turn to the first byte that it streams.")
	refusals := reportInstrumentError(meter.Int64Counter("acp.server.limit.refusals", metric.WithUnit("{refusal}"), metric.WithDescription("Refusals because of a limit.")))

	hooks := newMetricHooks(meter, "acp.server")
	hooks.Step = newStepHook(opts.getTracer(), meter)
	hooks.FirstOutput = func(delay time.Duration) { firstToken.Record(ctx, delay.Seconds()) }
	hooks.OverLimit = func(limit string) { refusals.Add(ctx, 1, metric.WithAttributes(attribute.String("acp.limit", limit))) }
	recordResponse := hooks.Response
	hooks.Response = func(method string, status int, duration time.Duration) {
		if recordResponse(method, status, duration); status == acp.StatusTooLarge {
			hooks.OverLimit("MessageSize")
		}
	}
	return hooks
}

func newStepHook(tracer trace.Tracer, meter metric.Meter) func(context.Context, acp.ADID, string) (context.Context, func(error)) {
	duration := newDurationHistogram(meter, "acp.server.step.duration", "Time that one try of a step took.")
	return func(ctx context.Context, id acp.ADID, name string) (context.Context, func(error)) {
		start := time.Now()
		// A step's name may hold the ID of a tool call, so it is neither the span's name nor a label.
		ctx, span := tracer.Start(ctx, "acp.step", trace.WithAttributes(keyDialog.String(id.String()), attribute.String("acp.step.name", name)))
		return ctx, func(err error) { classifyReturn(ctx, err).end(span, start, duration) }
	}
}

// ObserveServer reports a server's queued and failed turns and its connections, and the turns in its store by
// state. Unregister the result before the store is closed.
func ObserveServer(server *acp.Server, opts *Options) (metric.Registration, error) {
	meter, turnUnit := opts.getMeter(), metric.WithUnit("{turn}")
	queued := reportInstrumentError(meter.Int64ObservableUpDownCounter("acp.server.turn.queued", turnUnit, metric.WithDescription("Turns that wait for a slot on this server.")))
	failures := reportInstrumentError(meter.Int64ObservableCounter("acp.server.turn.failures", turnUnit, metric.WithDescription("Turns that have failed on this server.")))
	connections := reportInstrumentError(meter.Int64ObservableUpDownCounter("acp.server.connection.active", metric.WithUnit("{connection}"), metric.WithDescription("Connections that are open.")))
	// A gauge, since the values of replicas must not be added up.
	stored := reportInstrumentError(meter.Int64ObservableGauge("acp.store.turns", turnUnit, metric.WithDescription("Turns in the store, by state.")))

	counter := &turnCounter{store: server.Store()}
	return meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		stats := server.Stats()
		o.ObserveInt64(queued, int64(stats.QueuedTurns))
		o.ObserveInt64(failures, stats.FailedTurns)
		o.ObserveInt64(connections, int64(stats.Connections))
		for state, count := range counter.getCounts(ctx) {
			o.ObserveInt64(stored, int64(count), metric.WithAttributes(attribute.String("acp.turn.state", string(state))))
		}
		return nil
	}, queued, failures, connections, stored)
}

const (
	// countLifetime bounds the load that frequent collections put on the store.
	countLifetime = 5 * time.Second
	countTimeout  = 3 * time.Second
)

// A turnCounter caches the result of [acp.CountTurns].
type turnCounter struct {
	store acp.Store

	mu       sync.Mutex
	counts   map[acp.TurnState]int
	readTime time.Time
}

// getCounts returns nil if the store fails. An error from the callback would make a periodic reader drop all other metrics too.
func (c *turnCounter) getCounts(ctx context.Context) map[acp.TurnState]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.readTime) >= countLifetime {
		ctx, cancel := context.WithTimeout(ctx, countTimeout)
		defer cancel()
		c.counts = reportInstrumentError(acp.CountTurns(ctx, c.store))
		c.readTime = time.Now()
	}
	return c.counts
}
