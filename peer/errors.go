package peer

import (
	"context"
	"errors"
	"fmt"

	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/transport"
)

// What went wrong, for errors.Is. The errors of [identity] and [transport] pass through too.
var (
	ErrInvalid      = errors.New("invalid request")
	ErrTooLarge     = errors.New("too large")
	ErrNotFound     = errors.New("not found")
	ErrNotConnected = errors.New("not connected")
	ErrAmbiguous    = errors.New("more than one peer could be meant")
	ErrTransition   = errors.New("illegal task transition")
	ErrLimit        = errors.New("limit reached")
	ErrEventsLost   = errors.New("events are no longer kept")
	ErrClosed       = errors.New("node is closed")
)

// codes are the names of errors on the wire. The first with a name is what it is read as.
var codes = []struct {
	name string
	err  error
}{
	{"ERR_INVALID_SIGNATURE", identity.ErrSignature},
	{"ERR_REPLAY_DETECTED", identity.ErrStale},
	{"ERR_UNTRUSTED", identity.ErrUntrusted},
	{"ERR_UNTRUSTED", transport.ErrWrongKey},
	{"ERR_UNTRUSTED", transport.ErrPlaintext},
	{"ERR_INVALID_TOKEN", transport.ErrBadToken},
	{"ERR_INVALID_REQUEST", ErrInvalid},
	{"ERR_MSG_TOO_LARGE", ErrTooLarge},
	{"ERR_NOT_FOUND", ErrNotFound},
	{"ERR_NOT_CONNECTED", ErrNotConnected},
	{"ERR_NOT_CONNECTED", ErrClosed},
	{"ERR_AMBIGUOUS_PEER", ErrAmbiguous},
	{"ERR_ILLEGAL_TRANSITION", ErrTransition},
	{"ERR_LIMIT", ErrLimit},
	{"ERR_EVENTS_LOST", ErrEventsLost},
	{"ERR_TIMEOUT", context.DeadlineExceeded},
}

// Code returns the protocol's name for err, such as ERR_NOT_CONNECTED.
func Code(err error) string {
	for _, c := range codes {
		if errors.Is(err, c.err) {
			return c.name
		}
	}
	return "ERR_INTERNAL"
}

// A refusal is an error that a peer sent.
type refusal struct{ code, text string }

func (r refusal) Error() string { return fmt.Sprintf("the peer refused: %.300q", r.text) }

func (r refusal) Unwrap() error {
	for _, c := range codes {
		if c.name == r.code {
			return c.err
		}
	}
	return nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}
