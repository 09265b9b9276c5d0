// Package workload takes X.509-SVIDs and trust bundles from the SPIFFE Workload API, as a SPIRE agent
// serves it. It is apart from package spiffe because it brings in gRPC.
package workload

import (
	"context"
	"crypto/tls"
	"fmt"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"

	"github.com/acp/acp"
	"github.com/acp/acp/auth/spiffe"
)

// A Source follows a workload's SVID, and the bundles of its own and of federated trust domains.
type Source struct {
	id   spiffeid.ID
	x509 *workloadapi.X509Source
}

// Connect waits for the workload's first SVID, until ctx ends. An address is like
// unix:///run/spire/agent.sock; "" means the one in $SPIFFE_ENDPOINT_SOCKET.
//
// To choose among several SVIDs, give [spiffe.TLS] a [workloadapi.X509Source] of your own.
func Connect(ctx context.Context, address string) (*Source, error) {
	var options []workloadapi.ClientOption
	if address != "" {
		options = append(options, workloadapi.WithAddr(address))
	}
	source, err := workloadapi.NewX509Source(ctx, workloadapi.WithClientOptions(options...))
	if err != nil {
		return nil, fmt.Errorf("workload: no SVID from the Workload API (does its agent run, and is this workload registered?): %w", err)
	}
	svid, err := source.GetX509SVID()
	if err != nil {
		_ = source.Close()
		return nil, fmt.Errorf("workload: %w", err)
	}
	return &Source{svid.ID, source}, nil
}

// Identity returns the workload's SPIFFE ID.
func (s *Source) Identity() acp.Identity { return acp.Identity(s.id.String()) }

// TLS returns a config for either role, as [spiffe.TLS] does.
func (s *Source) TLS() *tls.Config { return spiffe.TLS(s.x509, s.x509) }

// Close stops following. Handshakes fail from then on.
func (s *Source) Close() error { return s.x509.Close() }
