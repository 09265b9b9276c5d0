package main

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
)

// noticeDelay is how long a command waits before it reports the wait.
const noticeDelay = 1500 * time.Millisecond

// A dialer connects to a command's one server, and says when that cannot be reached.
// The store may have work queued for other servers; it waits for a command that has their flags.
type dialer struct {
	binding     acp.Binding
	address     acp.Address
	via         string // names the relay, if there is one
	printNotice func(format string, args ...any)

	connected, failing atomic.Bool
}

var errOtherServer = errors.New("this command talks to another server")

func (d *dialer) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	if address != d.address {
		return nil, errOtherServer
	}
	if d.connected.Swap(false) {
		d.reportDialError("the connection was lost")
	}
	slow := time.AfterFunc(noticeDelay, func() { d.reportDialError("no answer") })
	conn, err := d.binding.Dial(ctx, address)
	slow.Stop()
	switch d.connected.Store(err == nil); {
	case err == nil && d.failing.Swap(false):
		d.printNotice("connected to %s", address.URI)
	case err != nil && ctx.Err() == nil && !errors.Is(err, acp.ErrIdentity):
		d.reportDialError(err)
	}
	return conn, err
}

func (d *dialer) reportDialError(why any) {
	if !d.failing.Swap(true) {
		d.printNotice("cannot reach %s%s (%v); still trying", d.address.URI, d.via, why)
	}
}
