package otelacp

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/acp/acp"
)

// Agent returns an agent that runs each attempt at a turn in a span, a child of the one that sent
// the input. The span is in the context that agent gets. An [acp.Mux] stays one, and its paths become labels.
func Agent(agent acp.Agent, opts *Options) acp.Agent {
	mux, ok := agent.(acp.Mux)
	if router, routes := agent.(acp.Router); routes && !ok {
		return routed{instrumentAgent(agent, opts), router}
	}
	if !ok {
		// Here the client chooses the path, so it cannot be a label.
		return instrumentAgent(agent, opts)
	}
	observed := make(acp.Mux, len(mux))
	for path, agent := range mux {
		if agent != nil {
			observed[path] = instrumentAgent(agent, opts, attribute.String("acp.path", path))
		}
	}
	return observed
}

type routed struct {
	acp.Agent
	acp.Router
}

func instrumentAgent(agent acp.Agent, opts *Options, labels ...attribute.KeyValue) acp.Agent {
	tracer, meter := opts.getTracer(), opts.getMeter()
	duration := newDurationHistogram(meter, "acp.server.turn.duration", "Time that the agent spent on one attempt at a turn.")
	active := reportInstrumentError(meter.Int64UpDownCounter("acp.server.turn.active", metric.WithUnit("{turn}"), metric.WithDescription("Turns that are running.")))
	labelled := metric.WithAttributes(labels...)

	return acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		start := time.Now()
		ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{traceParent: t.TraceParent})
		ctx, span := tracer.Start(ctx, "acp.turn", trace.WithSpanKind(trace.SpanKindServer), trace.WithAttributes(labels...), trace.WithAttributes(
			keyDialog.String(t.ID().String()),
			attribute.Int64("acp.input.seq", int64(t.Input.Seq)),
			attribute.Int("acp.turn.attempt", t.Attempt),
		))
		active.Add(ctx, 1, labelled)
		result := outcome{"panic", true} // unless the agent returns
		defer func() {
			active.Add(ctx, -1, labelled)
			result.end(span, start, duration, labels...)
		}()

		err := agent.Respond(ctx, t)
		result = classifyReturn(ctx, err)
		return err
	})
}
