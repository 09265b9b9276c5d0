package otelacp_test

import (
	"context"
	"log"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/otelacp"
)

// With nil options, telemetry goes to the providers of otel.SetTracerProvider and otel.SetMeterProvider.
func Example() {
	agent := acp.AgentFunc(func(context.Context, *acp.Turn) error { return nil })
	srv, err := acp.NewServer(otelacp.Agent(agent, nil), &acp.ServerOptions{
		Store:     acp.NewMemoryStore(),
		Authorize: auth.Allow(acptest.Principal),
		Hooks:     otelacp.ServerHooks(nil),
	})
	if err != nil {
		log.Fatal(err)
	}
	defer srv.Close()
	if _, err := otelacp.ObserveServer(srv, nil); err != nil {
		log.Fatal(err)
	}

	client, err := acp.NewClient(acptest.NewNetwork(1).Binding(acptest.Principal), &acp.ClientOptions{
		Store: acp.NewMemoryStore(),
		Hooks: otelacp.ClientHooks(nil),
	})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	// Output:
}
