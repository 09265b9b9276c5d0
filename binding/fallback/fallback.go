// Package fallback makes one binding of several, for networks that block the first choice:
//
//	fallback.New(webtransport.New(conf), websocket.New(conf))
package fallback

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/race"
)

// fallbackDelay is how long a binding has to itself.
const fallbackDelay = 300 * time.Millisecond

// New returns a binding that dials with first. If that fails, or has not connected in 300 ms,
// it also dials with the next, and so on; the first connection wins. A QUIC server that responds
// but is slow gets 5 s, so that its load is not doubled. Each dial begins with first again.
// A failure that matches [acp.ErrIdentity] ends the dial, and nothing else is tried.
func New(first acp.Binding, others ...acp.Binding) acp.Binding {
	return bindings(slices.Concat([]acp.Binding{first}, others))
}

type bindings []acp.Binding

func (b bindings) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	isIdentity := func(err error) bool { return errors.Is(err, acp.ErrIdentity) }
	return race.First(ctx, len(b), fallbackDelay, isIdentity, func(ctx context.Context, i int) (acp.Conn, error) {
		return b[i].Dial(ctx, address)
	})
}
