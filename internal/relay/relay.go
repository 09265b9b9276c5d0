// Package relay passes the progress of a running turn to clients, and to the other servers that have subscribed to it.
package relay

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/notice"
	"github.com/acp/acp/internal/progress"
)

const (
	// SubscribeInterval is how often a server subscribes again while it has a use for the progress.
	SubscribeInterval    = time.Second
	subscriptionLifetime = 3 * SubscribeInterval

	noticeFragmentSize = notice.MaxSize - datagram.MaxSize
	// maxNoticeBurst and maxDatagramBurst bound the fragments that are sent at once. A receiver asks for the rest.
	maxNoticeBurst   = 88
	maxDatagramBurst = 12
)

func getSalt(id [16]byte) uint64 { return binary.BigEndian.Uint64(id[8:]) }

// receivedOffsets says how much of each draft a subscribing server has.
type receivedOffsets []receivedOffset

type receivedOffset struct {
	cursor string
	length int
}

// Code implements codec.Value.
func (offsets *receivedOffsets) Code(c *codec.Codec) {
	for i := range c.List(offsets) {
		c.Text(&(*offsets)[i].cursor)
		c.Number(&(*offsets)[i].length)
	}
}

// A Relay holds the drafts of a dialog's running turn, whichever server runs it.
type Relay struct {
	Drafts  progress.Set
	leaseID uint64 // of the turn that they belong to
	// LastSubscribeTime is when another server last subscribed, if the turn runs here, and otherwise when this one did.
	LastSubscribeTime time.Time
	IsSynced          bool // the other server has responded to the last subscription
}

// FollowLease forgets the progress of a turn that is over.
func (r *Relay) FollowLease(leaseID uint64) {
	if r.leaseID != leaseID {
		*r = Relay{leaseID: leaseID}
	}
}

// SendDue sends the fragments that are due at now, and returns when more will be, or zero.
func (r *Relay) SendDue(now time.Time, id [16]byte, bus *notice.Bus, sendDatagram func(datagram.Datagram)) (next time.Time) {
	for _, d := range r.Drafts {
		if !now.Before(d.GetSendTime()) {
			start := d.MarkSent(now)
			if d.Read != nil && now.Sub(r.LastSubscribeTime) < subscriptionLifetime {
				d.Split(id, start, noticeFragmentSize, maxNoticeBurst, func(f datagram.Datagram) { bus.Publish(id, notice.Fragment, f.Encode()) })
			}
			d.Split(id, start, datagram.MaxSize-d.NewLengthFragment(id).GetMaxHeaderSize(), maxDatagramBurst, sendDatagram)
		}
		next = clock.EarlierTime(next, d.GetSendTime())
	}
	return next
}

// Subscribe asks the server that runs the turn for what r lacks.
func (r *Relay) Subscribe(bus *notice.Bus, id [16]byte) {
	var offsets receivedOffsets
	for _, d := range r.Drafts {
		offsets = append(offsets, receivedOffset{d.Cursor, len(d.Data)})
	}
	r.LastSubscribeTime, r.IsSynced = time.Now(), false
	bus.Publish(id, notice.Subscribe, new(codec.Codec).Encode(getSalt(id), &offsets))
}

// HandleSubscribe responds to a Subscribe, and has later progress published for a time.
func (r *Relay) HandleSubscribe(bus *notice.Bus, request notice.Notice) {
	id := request.Dialog
	var offsets receivedOffsets
	if !codec.Decode(request.Payload, getSalt(id), &offsets) {
		return
	}
	r.LastSubscribeTime = time.Now()
	for _, d := range r.Drafts {
		d.Refresh()
		start := 0
		if i := slices.IndexFunc(offsets, func(o receivedOffset) bool { return o.cursor == d.Cursor }); i >= 0 {
			start = min(max(offsets[i].length, 0), len(d.Data))
		}
		d.Split(id, start, noticeFragmentSize, maxNoticeBurst, func(f datagram.Datagram) { bus.Respond(request, notice.Fragment, f.Encode()) })
	}
	bus.Respond(request, notice.Fragment, nil)
}
