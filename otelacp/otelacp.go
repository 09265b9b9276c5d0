// Package otelacp gives ACP clients and servers OpenTelemetry traces and metrics.
//
// A client takes [ClientHooks]. A server takes [ServerHooks], its agent is wrapped in [Agent], and it is given to [ObserveServer].
// One trace then runs from Ask through the turn and on through Delegate, across reconnects and restarts.
//
// Nothing that a participant wrote is recorded, and no error's text, which may quote it.
package otelacp

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/acp/acp"
)

// Options select the telemetry providers. They may be nil; the defaults are OpenTelemetry's global providers.
type Options struct {
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

const (
	scope       = "github.com/acp/acp/otelacp"
	traceParent = "traceparent"

	keyDialog  = attribute.Key("acp.dialog.id")
	keyOutcome = attribute.Key("acp.outcome")
)

func (o *Options) getTracer() trace.Tracer {
	if o == nil || o.TracerProvider == nil {
		return otel.Tracer(scope)
	}
	return o.TracerProvider.Tracer(scope)
}

func (o *Options) getMeter() metric.Meter {
	if o == nil || o.MeterProvider == nil {
		return otel.Meter(scope)
	}
	return o.MeterProvider.Meter(scope)
}

// reportInstrumentError passes err to OpenTelemetry's handler. The instrument works even if err is not nil.
func reportInstrumentError[T any](instrument T, err error) T {
	if err != nil {
		otel.Handle(err)
	}
	return instrument
}

// newDurationHistogram makes a histogram whose buckets reach from a write in memory to a turn of an hour.
func newDurationHistogram(m metric.Meter, name, description string) metric.Float64Histogram {
	return reportInstrumentError(m.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
		metric.WithExplicitBucketBoundaries(.0001, .0005, .001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300, 3600)))
}

// An outcome says how a span ended, in one of a few fixed words.
type outcome struct {
	name   string
	failed bool
}

// interruptions end work on request, or leave it to another process. They are not failures.
var interruptions = []struct {
	err  error
	name string
}{
	{acp.ErrCancelled, "cancelled"},
	{acp.ErrWithdrawn, "withdrawn"},
	{acp.ErrLeaseLost, "lease_lost"},
	{acp.ErrClosed, "closed"},
	{acp.ErrTerminated, "terminated"},
}

func classifyOutcome(err error) outcome {
	if err == nil {
		return outcome{name: "ok"}
	}
	for _, i := range interruptions {
		if errors.Is(err, i.err) {
			return outcome{name: i.name}
		}
	}
	if _, ok := errors.AsType[*acp.Error](err); ok {
		return outcome{"refused", true}
	}
	return classifyFailure(err)
}

// classifyReturn returns the outcome of an agent or a step that has returned err.
func classifyReturn(ctx context.Context, err error) outcome {
	switch cause := context.Cause(ctx); {
	case cause != nil || err == nil:
		return classifyOutcome(cause) // once the context has ended, the server ignores err
	case errors.Is(err, acp.ErrSuspended):
		return outcome{name: "suspended"}
	}
	return classifyFailure(err)
}

func classifyFailure(err error) outcome {
	if _, ok := errors.AsType[*acp.AbortError](err); ok {
		return outcome{"aborted", true}
	}
	return outcome{"error", true}
}

// end ends a span that began at start, and records how long it took.
func (o outcome) end(span trace.Span, start time.Time, duration metric.Float64Histogram, labels ...attribute.KeyValue) {
	label := keyOutcome.String(o.name)
	ctx := trace.ContextWithSpan(context.Background(), span) // for exemplars
	duration.Record(ctx, time.Since(start).Seconds(), metric.WithAttributes(label), metric.WithAttributes(labels...))
	span.SetAttributes(label)
	if o.failed {
		span.SetAttributes(attribute.String("error.type", o.name))
		span.SetStatus(codes.Error, o.name)
	}
	span.End()
}
