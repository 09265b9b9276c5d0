package otelacp

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/acp/acp"
)

// ClientHooks returns hooks for [acp.ClientOptions] that measure requests and commits, and give each event
// a span. That of an input lasts until its turn is closed, even if the call that sent it returns sooner.
func ClientHooks(opts *Options) acp.Hooks {
	meter := opts.getMeter()
	c := &client{
		tracer:   opts.getTracer(),
		duration: newDurationHistogram(meter, "acp.client.send.duration", "Time from sending an event to its answer, or to the commit of a meta entry."),
		changes:  reportInstrumentError(meter.Int64Counter("acp.client.state.changes", metric.WithUnit("{change}"), metric.WithDescription("Times that a dialog entered a state."))),
		open:     map[acp.ADID]map[*trace.Span]struct{}{},
	}
	hooks := newMetricHooks(meter, "acp.client")
	hooks.Send, hooks.State = c.send, c.state
	return hooks
}

func newMetricHooks(meter metric.Meter, role string) acp.Hooks {
	requests := newDurationHistogram(meter, role+".request.duration", "Time from a request to its response.")
	commits := newDurationHistogram(meter, role+".commit.duration", "Time that the store took for one batch of writes.")
	writes := reportInstrumentError(meter.Int64Counter(role+".commit.writes", metric.WithUnit("{write}"), metric.WithDescription("Writes given to the store.")))
	reconnects := reportInstrumentError(meter.Int64Counter(role+".reconnects", metric.WithUnit("{reconnect}"), metric.WithDescription("Times that a dialog was resumed on a connection.")))
	ctx := context.Background()
	return acp.Hooks{
		Response: func(method string, status int, duration time.Duration) {
			requests.Record(ctx, duration.Seconds(), metric.WithAttributes(attribute.String("acp.method", method), attribute.Int("acp.status", status)))
			if method == acp.MethodResume && status/100 == 2 {
				reconnects.Add(ctx, 1)
			}
		},
		Commit: func(n int, duration time.Duration) {
			commits.Record(ctx, duration.Seconds())
			writes.Add(ctx, int64(n))
		},
	}
}

type client struct {
	tracer   trace.Tracer
	duration metric.Float64Histogram
	changes  metric.Int64Counter

	mu   sync.Mutex
	open map[acp.ADID]map[*trace.Span]struct{} // by pointer: a Span need not be comparable
}

func (c *client) send(ctx context.Context, id acp.ADID) (string, func(error)) {
	start := time.Now()
	ctx, span := c.tracer.Start(ctx, "acp.send", trace.WithSpanKind(trace.SpanKindClient), trace.WithAttributes(keyDialog.String(id.String())))
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)

	c.mu.Lock()
	defer c.mu.Unlock()
	if c.open[id] == nil {
		c.open[id] = map[*trace.Span]struct{}{}
	}
	c.open[id][&span] = struct{}{}
	return carrier[traceParent], func(err error) {
		classifyOutcome(err).end(span, start, c.duration)
		c.mu.Lock()
		defer c.mu.Unlock()
		if delete(c.open[id], &span); len(c.open[id]) == 0 {
			delete(c.open, id)
		}
	}
}

// state also notes the change in the dialog's open spans, so that a trace shows why an answer was late.
func (c *client) state(id acp.ADID, s acp.State) {
	label := attribute.String("acp.state", s.String())
	c.changes.Add(context.Background(), 1, metric.WithAttributes(label))
	c.mu.Lock()
	defer c.mu.Unlock()
	for span := range c.open[id] {
		(*span).AddEvent("acp.state", trace.WithAttributes(label))
	}
}
