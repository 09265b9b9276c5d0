package tlsid_test

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp/auth/spiffe"
	"github.com/acp/acp/internal/authtest"
	"github.com/acp/acp/internal/tlsid"
)

func TestTrustSurvivesOtherFields(t *testing.T) {
	a := authtest.NewDomain(t, "a.example")
	state := tls.ConnectionState{PeerCertificates: a.SVID(agentID, time.Hour).Certificates}
	for field := range reflect.TypeFor[tls.Config]().Fields() {
		if field.IsExported() && field.Name != "EncryptedClientHelloRejectionVerify" {
			conf := spiffe.Trust(nil, a.Bundle).Clone()
			reflect.ValueOf(conf).Elem().FieldByIndex(field.Index).SetZero()
			require.Equal(t, agentID, tlsid.Endpoints(conf, state).Peer, field.Name)
		}
	}

	conf := spiffe.TLS(a.SVID(agentID, time.Hour), a.Bundle)
	conf.Rand = rand.Reader //nolint:staticcheck // callers may still set the deprecated field
	conf.VerifyConnection = func(tls.ConnectionState) error { return nil }
	conf.VerifyPeerCertificate = func([][]byte, [][]*x509.Certificate) error { return nil }
	conf.RootCAs = x509.NewCertPool()
	client, server := runHandshake(t, newClientConfig(conf, agentID), tlsid.Server(conf))
	require.NoError(t, errors.Join(client.err, server.err))
	require.Equal(t, agentID, tlsid.Endpoints(conf, server.state).Peer)
}

func TestTrustFailsClosed(t *testing.T) {
	a, b := authtest.NewDomain(t, "a.example"), authtest.NewDomain(t, "b.example")
	state := tls.ConnectionState{PeerCertificates: a.SVID(agentID, time.Hour).Certificates}
	conf := spiffe.Trust(nil, a.Bundle)
	require.Empty(t, tlsid.Endpoints(spiffe.Trust(conf, b.Bundle), state).Peer, "the later bundles replace the earlier")

	conf.EncryptedClientHelloRejectionVerify = func(tls.ConnectionState) error { return nil }
	require.Empty(t, tlsid.Endpoints(conf, state).Peer)

	conf = spiffe.Trust(conf, a.Bundle)
	require.Equal(t, agentID, tlsid.Endpoints(conf, state).Peer)
	require.NoError(t, conf.EncryptedClientHelloRejectionVerify(tls.ConnectionState{Version: tls.VersionTLS13}), "the caller's hook still decides")
}
