package tracks

import (
	"context"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
	"github.com/acp/acp/internal/quicnet"
)

const (
	// MaxSessions is how many sessions a port serves. More are closed.
	MaxSessions = 20_000
	// MaxLinks is how many links a client may have on one session.
	MaxLinks = 256
	// MaxRelayedLinks is how many a relay may bring to one server. Each holds two of the
	// 4,096 unidirectional streams that QUIC allows there, and entries and assets need the rest.
	MaxRelayedLinks = 1500

	// ClientStreams and RelayStreams bound the streams that are served at once on those two kinds of session.
	ClientStreams, RelayStreams = 2048, 8192

	// RelayStreamWindow is the flow-control window of every stream to a relay, and from it to an agent.
	// It is what one unread stream takes from the window of a connection that many clients share.
	RelayStreamWindow = 256 << 10

	// CacheFor is how long an entry may stay in a cache.
	CacheFor = 10 * time.Minute
)

// Start begins MOQT on a QUIC session.
func Start(ctx context.Context, s *quicnet.Session, config moqt.Config) (*moqt.Session, error) {
	if s.Web != nil {
		return moqt.Start(ctx, moqt.WebTransport(s.Web, s.QUIC), config)
	}
	return moqt.Start(ctx, moqt.QUIC(s.QUIC), config)
}

// Expire closes a session to or from a relay when the peer's credential ends, since no ACP endpoint watches it.
func Expire(s *moqt.Session, peer acp.Endpoints) {
	if !peer.Expires.IsZero() {
		timer := time.AfterFunc(time.Until(peer.Expires), s.Close)
		context.AfterFunc(s.Context(), func() { timer.Stop() })
	}
}

// Subgroup returns the header of a group that has one stream.
func Subgroup(k Kind, group uint64) wire.Subgroup {
	return wire.Subgroup{Group: group, Priority: k.Priority(), FirstObject: true, EndsGroup: true}
}

// Sequences returns the entries that a fetch of [Log] covers. Each is object 0 of its group.
func Sequences(f *moqt.Fetch) (first, last uint64) {
	if first = f.First.Group; f.First.Object > 0 {
		first++
	}
	return max(first, 1), f.Last.Group
}
