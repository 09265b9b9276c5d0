package tlsid_test

import (
	"crypto/tls"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp/auth/spiffe"
	"github.com/acp/acp/internal/authtest"
	"github.com/acp/acp/internal/tlsid"
)

func TestRemovedRootClosesStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := authtest.NewDomain(t, "a.example")
		conf := spiffe.Trust(nil, a.Bundle)
		newState := func(lifetime time.Duration) tls.ConnectionState {
			return tls.ConnectionState{PeerCertificates: a.SVID(agentID, lifetime).Certificates}
		}
		tlsid.MonitorTrust(conf, newState(45*time.Second), func() { t.Error("expiry was reported as a revocation") })
		tlsid.MonitorTrust(conf, newState(time.Hour), func() { t.Error("a stopped monitor reported a revocation") })()
		local, remote := net.Pipe()
		defer remote.Close()
		stream := tlsid.MonitorStream(conf, newState(time.Hour), local)
		defer stream.Close()

		start := time.Now()
		time.AfterFunc(301*time.Second, func() { a.Bundle.RemoveX509Authority(a.Root) })
		_, err := stream.Read(make([]byte, 1))
		require.ErrorIs(t, err, io.ErrClosedPipe)
		require.Equal(t, 330*time.Second, time.Since(start))
	})
}
