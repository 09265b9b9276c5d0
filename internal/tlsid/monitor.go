package tlsid

import (
	"context"
	"crypto/tls"
	"io"
	"strings"
	"time"
)

// recheckInterval is how long a connection may outlive the trust in its peer's SVID.
const recheckInterval = 30 * time.Second

// MonitorTrust calls onRevoked once if the peer's SVID stops passing the bundles of conf before it
// expires, as when its root is removed. Call stop when the connection ends.
func MonitorTrust(conf *tls.Config, state tls.ConnectionState, onRevoked func()) (stop func()) {
	chain := state.PeerCertificates
	if !strings.HasPrefix(string(getClaimedIdentity(chain)), "spiffe:") {
		return func() {}
	}
	expires, err := verifySVID(conf, chain)
	if err != nil { // the peer has proved no identity, so there is none to revoke
		return func() {}
	}
	ctx, stop := context.WithDeadline(context.Background(), expires)
	go func() {
		for ticks := time.Tick(recheckInterval); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
			if _, err := verifySVID(conf, chain); err != nil && ctx.Err() == nil {
				onRevoked()
				return
			}
		}
	}()
	return stop
}

// MonitorStream returns a stream that [MonitorTrust] closes.
func MonitorStream(conf *tls.Config, state tls.ConnectionState, stream io.ReadWriteCloser) io.ReadWriteCloser {
	return &monitoredStream{stream, MonitorTrust(conf, state, func() { _ = stream.Close() })}
}

type monitoredStream struct {
	io.ReadWriteCloser
	stop func()
}

func (s *monitoredStream) Close() error {
	s.stop()
	return s.ReadWriteCloser.Close()
}
