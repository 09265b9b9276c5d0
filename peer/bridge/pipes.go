package bridge

import (
	"context"
	"io"
	"net"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/stream"
	"github.com/acp/acp/internal/accept"
)

// The dialogs never leave the process, so their names are from a domain that cannot exist.
const (
	trustDomain = "spiffe://peer.invalid/"
	agentName   = trustDomain + "agent"
	address     = "https://peer.invalid/#" + agentName
)

// pipes is an [acp.Listener] for clients in the same process.
type pipes struct{ *accept.Queue }

func newPipes() *pipes { return &pipes{accept.NewQueue()} }

// as returns the binding of a principal.
func (p *pipes) as(principal acp.Identity) acp.Binding {
	return stream.Dialer(func(_ context.Context, _ acp.Address) (io.ReadWriteCloser, acp.Endpoints, error) {
		near, far := net.Pipe()
		go p.Offer(stream.Server(far, acp.Endpoints{Local: agentName, Peer: principal}))
		return near, acp.Endpoints{Local: principal, Peer: agentName}, nil
	})
}
