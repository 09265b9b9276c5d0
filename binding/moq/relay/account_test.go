package relay

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/internal/moqtest"
	bt "github.com/acp/acp/internal/bindingtest"
)

func TestTracksAreOpenToTheAccountAlone(t *testing.T) {
	t.Parallel()
	secondDevice := auth.Generate()
	r := newFixture(t, func(r *fixture) {
		r.serverOptions.ResolveAccount = func(_ context.Context, request acp.Request) (acp.Account, error) {
			if request.From == r.alice.Identity() || request.From == secondDevice.Identity() {
				return acp.Account{Subject: "alice"}, nil
			}
			return acp.Account{Subject: "bob"}, nil
		}
	})
	d := r.initiate(r.client(nil))
	bt.RequireEcho(t, d, "secret")
	ln, err := moq.Listen("127.0.0.1:0", r.agent.TLS())
	require.NoError(t, err)
	go func() { _ = r.server.Serve(ln) }()
	direct := ln.Address("/travel")
	for name, path := range map[string][2]acp.Address{"relay": {r.relay.Address(), r.address}, "direct": {direct, direct}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			moqtest.CheckUnauthorizedReads(t, path[0], path[1], secondDevice, d.ID())
		})
	}
}
