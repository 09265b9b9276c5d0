package auth_test

import (
	"context"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/internal/authtest"
)

func TestForwardedTransactionToken(t *testing.T) {
	runWithTokenServer(t, func(f *tokenFixture) {
		const gateway, planner acp.Identity = "spiffe://a.example/gateway", "spiffe://a.example/planner"
		service := f.services[authtest.IssuerName]
		verify, err := jwt.TokenVerifier(jwt.Issuer{
			JWKS: authtest.IssuerName + "/jwks", Name: authtest.IssuerName, Client: &http.Client{Transport: service},
			TrustDomain: "a.example", Audience: string(acptest.Agent), Forwarders: []acp.Identity{planner, "spiffe://b.example"},
		})
		require.NoError(f, err)
		f.restartServer(func(o *acp.ServerOptions) { o.VerifyToken = verify })
		initiateAs := func(sender acp.Identity, token string) (*acp.Dialog, error) {
			client, err := acp.NewClient(f.network.Binding(sender), &acp.ClientOptions{
				Store: acp.NewMemoryStore(), Token: func(context.Context, acp.Address) (string, error) { return token, nil },
			})
			require.NoError(f, err)
			f.Cleanup(func() { _ = client.Close() })
			return client.Initiate(f.Context(), acptest.Address, nil)
		}

		token := service.Sign("txntoken+jwt", authtest.TransactionClaims(gateway, "a.example"))
		for _, sender := range []acp.Identity{planner, gateway, "spiffe://b.example/any/workload"} {
			d, err := initiateAs(sender, token)
			require.NoError(f, err, sender)
			require.Equal(f, "x as "+authtest.Subject, askText(f.T, d, "x"))
		}
		for _, sender := range []acp.Identity{"spiffe://a.example/other", planner + "/child", "spiffe://b.example.org/x"} {
			_, err := initiateAs(sender, token)
			require.ErrorIs(f, err, acp.ErrForbidden, sender)
		}
		_, err = initiateAs(planner, service.Sign("at+jwt", authtest.ExchangedClaims(gateway, string(acptest.Agent))))
		require.ErrorIs(f, err, acp.ErrForbidden, "only Transaction Tokens are forwarded")
	})
}
