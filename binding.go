package acp

import (
	"context"
	"crypto"
	"fmt"
	"io"
	"iter"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/syntax"
)

// A Binding connects a client to servers. Package acptest has a kit that proves one right.
type Binding interface {
	// Dial connects to address.URI. The context bounds only the dialling.
	//
	// It must authenticate the server: as address.Agent, or else as the URI's origin.
	// If that fails, the error matches [ErrIdentity].
	Dial(ctx context.Context, address Address) (Conn, error)
}

// A Listener gives a server its connections.
type Listener interface {
	// Accept returns the next connection. Any error ends [Server.Serve].
	Accept(ctx context.Context) (Conn, error)
	// Close stops listening. It may end the connections that were accepted.
	Close() error
}

// A Channel is a class of traffic that shares no queue with the others.
type Channel string

// The channels that every binding has.
const (
	// ControlChannel carries responses, and all requests but APPEND: reliably and in order.
	ControlChannel Channel = "control"
	// LogChannel carries APPENDs: reliably, but they may be reordered.
	LogChannel Channel = "log"
	// AssetChannel carries one stream of bytes for each asset.
	AssetChannel Channel = "asset"
)

// Preamble returns the line that starts a stream of the channel.
func (c Channel) Preamble() string { return version + " " + string(c) + "\r\n" }

// MaxDatagram is the size of the largest datagram that a [Conn] is given: 1,100 bytes.
const MaxDatagram = datagram.MaxSize

// A Conn is a confidential, authenticated connection that carries many dialogs.
// It moves messages and knows no rule of the protocol. Its methods may be called concurrently.
type Conn interface {
	// Endpoints says who is at the two ends.
	Endpoints() Endpoints
	// Receive passes what arrives to r until the connection is lost, and returns the cause.
	// It is called once. Sending must work before and while it runs.
	Receive(r Receiver) error
	// Send writes messages to the control or the log channel, in as few writes as it can, and
	// returns once their last byte is written. It neither changes nor keeps them. A long call on
	// the log channel should not hold up other calls. After an error the connection is closed.
	Send(ch Channel, messages ...*Message) error
	// SendDatagram sends progress or media of a dialog. It may drop, delay or reorder
	// the datagram, and may block. It neither changes nor keeps it.
	SendDatagram(id ADID, datagram []byte) error
	// OpenAsset opens a stream to the peer's [Receiver.Asset]. request is the CSeq number of
	// the client's RETRIEVE that led to it. Close ends the stream after what was written;
	// if ctx ends first, the stream is reset.
	OpenAsset(ctx context.Context, id ADID, request uint64) (io.WriteCloser, error)
	// Close ends the connection and every call that is blocked on it. It gives what was
	// sent on the control channel a short time to arrive, and tells the peer if it can.
	Close() error
}

// Endpoints are the identities that a connection has proved.
type Endpoints struct {
	// Local is what this end proved, or "" if the channel carries no identity for it.
	Local Identity
	// Peer is what the other end proved. If it is "", a client must authenticate in band,
	// and a server was verified by its origin.
	Peer Identity
	// Expires is when the peer's credential ends, or zero for never.
	Expires time.Time
	// Signer, unless nil, is the Ed25519 key of Local. A server proves its identity with it
	// in band, to a client that was shown a certificate without that identity.
	Signer crypto.Signer
	// PeerSuccession is the Key-Succession in the peer's certificate, or "". With it a client accepts a server at an earlier address.
	PeerSuccession string
}

// A Receiver takes what arrives on a [Conn]. The client and the server implement it.
// Its methods may be called concurrently, but for the control channel in order.
type Receiver interface {
	// Message takes a message. It keeps only a copy of m, so the caller may overwrite that
	// afterwards, but it owns the Body and the Fields. It blocks to slow the peer down.
	Message(ch Channel, m *Message)
	// Malformed takes a message that could not be read, and answers it if it can.
	// After a Fatal error on the control channel it closes the connection itself.
	Malformed(ch Channel, err *MessageError)
	// Arriving reports that more bytes of an incomplete log message have arrived. It is cheap.
	Arriving()
	// Datagram takes a datagram, and owns it from then on. It never blocks.
	Datagram(datagram []byte)
	// Asset takes an asset stream, after its preamble. It returns when it is done with the
	// stream, so give it a goroutine. Closing the stream refuses the rest and ends a blocked Read.
	Asset(stream io.ReadCloser)
	// MaxBody returns the size of the largest body to accept at present.
	MaxBody() int
}

// A BodyReserver is a [Receiver] that bounds the memory for bodies across connections. Give it to each [Reader].
type BodyReserver interface {
	// ReserveBody is called before a body is read, and release, unless it is nil, after that.
	// An error refuses the message. It does not block.
	ReserveBody(size int) (release func(), err *Error)
}

// reserveBody also tells a server the dialog, so that a connection with many accounts charges the right one.
func reserveBody(reserver BodyReserver, id ADID, size int) (release func(), err *Error) {
	if server, ok := reserver.(interface {
		reserveDialogBody(ADID, int) (func(), *Error)
	}); ok {
		return server.reserveDialogBody(id, size)
	}
	return reserver.ReserveBody(size)
}

// An AwaitObserver is a client's [Conn] that probes its peer less often while nothing is expected from it.
type AwaitObserver interface {
	// SetAwaiting is called with true while a request or a turn of any dialog is open, and otherwise with false.
	// It must not block.
	SetAwaiting(awaiting bool)
}

// LogRun is the extension that lets one log stream carry many entries.
const LogRun = "log-run"

// An Extender is a [Conn] that has extensions, which are used once both sides have listed them.
type Extender interface {
	// Extensions lists what this end supports. It must be ready to receive them from the start.
	Extensions() []string
	// Agree is called, perhaps many times, with those that the peer supports too.
	Agree(extensions []string)
}

// These interfaces are for bindings on which the reader pulls the log, as with Media over QUIC.

// A LogPublisher is a [Listener] that serves logs itself. [Server.Serve] calls Bind before Accept.
type LogPublisher interface {
	Bind(source LogSource)
}

// A LogSource gives the committed entries of any dialog, as APPEND messages that are the same every time.
// It checks no access: the binding serves only those that a [Follower] has seen attached.
type LogSource interface {
	// Range returns the Sequences of the first and the last entry. The error may match [ErrNotFound].
	Range(ctx context.Context, id ADID) (Range, error)
	// Entries yields those in a range that the log has.
	Entries(ctx context.Context, id ADID, r Range) iter.Seq2[*Message, error]
	// Follow yields those after a Sequence, and waits for more. It fails
	// with [ErrRolledBack] if the server finds that it has lost entries.
	Follow(ctx context.Context, id ADID, after uint64) iter.Seq2[*Message, error]
}

// A Follower is a server's [Conn] that is told which dialogs are attached to it. Its methods must not block.
type Follower interface {
	// Attached is called at each alignment, with the Sequence at which delivery starts.
	// If it returns false, the server sends that dialog's entries no further.
	Attached(id ADID, from uint64) (push bool)
	// Detached is called when the connection may no longer read the dialog.
	Detached(id ADID)
}

// What both roles do with a Conn.

const (
	// largeBody is the size from which an entry is sent on its own goroutine, so that it delays no other dialog.
	largeBody = 64 << 10
	// maxQueuedDatagrams bounds those that wait to be sent on a connection. More are dropped.
	maxQueuedDatagrams = 256

	// The bytes that a connection may have received and not yet handled. Past them, reading pauses.
	controlBudget = 1 << 20
	logBudget     = 16 << 20
	messageCost   = 1 << 10 // counted for each message, besides its body

	// noEcho is the extension that omits the delivery of an entry to the client that has just got its 200.
	noEcho = "no-echo"
	// turnQueue is the extension with which a server sends NOTIFY when a turn starts or stops waiting for a slot.
	turnQueue = "turn-queue"
	// accountsExtension lets a dialog belong to an account, and have entries of all its devices.
	accountsExtension = "accounts"
	// successionExtension lets a dialog have entries under several keys of the agent.
	successionExtension = "key-succession"
	// metadataExtension has the server report a dialog's metadata: in the response that attaches, and then with UPDATE.
	metadataExtension = "metadata"
)

// engineExtensions are those that every binding has.
var (
	engineExtensions    = []string{noEcho, turnQueue, accountsExtension, successionExtension, metadataExtension}
	engineExtensionList = strings.Join(engineExtensions, ", ")
)

// A connection is a Conn with its lifetime and flow control.
type connection struct {
	conn       Conn
	pool       *mailbox.Pool
	ctx        context.Context // ends with the connection
	close      context.CancelCauseFunc
	extensions string // ours, as a field value

	controlBudget, logBudget *semaphore.Weighted
	transferSlots            *semaphore.Weighted // for assets
	datagrams                mailbox.Outbox[datagram.Datagram]
	queuesDatagrams          bool        // the Conn has its own queue, and never blocks, so datagrams is not used
	writeTimer               *time.Timer // runs while control is being written, which one goroutine does at a time

	lastLogReceiveTime, lastLogSendTime clock.AtomicTime
}

var errPeerNotReading = fmt.Errorf("acp: the peer has read nothing from the control channel for %v", T2)

func (c *connection) init(conn Conn, pool *mailbox.Pool, maxTransfers int64) {
	c.conn, c.pool = conn, pool
	c.ctx, c.close = context.WithCancelCause(context.Background())
	c.writeTimer = time.AfterFunc(T2, func() { c.close(errPeerNotReading) })
	c.writeTimer.Stop()
	c.controlBudget, c.logBudget = semaphore.NewWeighted(controlBudget), semaphore.NewWeighted(logBudget)
	c.transferSlots = semaphore.NewWeighted(maxTransfers)
	c.datagrams.Init(pool, maxQueuedDatagrams, c.sendDatagrams)
	if queuer, ok := conn.(interface{ QueuesDatagrams() bool }); ok {
		c.queuesDatagrams = queuer.QueuesDatagrams()
	}
	c.extensions = engineExtensionList
	if extender, ok := conn.(Extender); ok {
		c.extensions = strings.Join(append(slices.Clip(extender.Extensions()), c.extensions), ", ")
	}
}

// receiveAll passes what arrives to r until the connection ends, and returns the cause.
func (c *connection) receiveAll(r Receiver) error {
	closed := make(chan struct{})
	context.AfterFunc(c.ctx, func() {
		c.conn.Close()
		close(closed)
	})
	c.close(c.conn.Receive(r))
	<-closed
	return context.Cause(c.ctx)
}

func (c *connection) isClosed() bool { return c.ctx.Err() != nil }

// Arriving implements Receiver.
func (c *connection) Arriving() { c.lastLogReceiveTime.SetNow() }

// A credit is a share of a connection's budget, held while a message is handled. The zero value holds none.
type credit struct {
	budget    *semaphore.Weighted
	cost      int64
	onRelease func() // unless nil
}

// acquireCredit waits until the budget has capacity for m, and reports false if the connection ends first.
func (c *connection) acquireCredit(ch Channel, m *Message) (credit, bool) {
	c.pool.YieldIfBacklogged()
	cost := messageCost + len(m.Body)
	for _, f := range m.Fields {
		cost += len(f.Value)
	}
	share := credit{budget: c.controlBudget, cost: int64(min(cost, controlBudget))}
	if ch == LogChannel {
		share = credit{budget: c.logBudget, cost: int64(min(cost, logBudget))}
	}
	if share.budget.TryAcquire(share.cost) || share.budget.Acquire(c.ctx, share.cost) == nil {
		return share, true
	}
	return credit{}, false
}

func (c credit) release() {
	if c.budget != nil {
		c.budget.Release(c.cost)
	}
	if c.onRelease != nil {
		c.onRelease()
	}
}

// sendMessages writes messages, and closes the connection if it cannot.
func (c *connection) sendMessages(ch Channel, messages ...*Message) {
	if len(messages) == 0 || c.isClosed() {
		return
	}
	if ch == ControlChannel {
		c.writeTimer.Reset(T2)
		defer c.writeTimer.Stop()
	}
	if err := c.conn.Send(ch, messages...); err != nil {
		c.close(err)
	}
	if ch == LogChannel {
		c.lastLogSendTime.SetNow()
	}
}

// queueDatagram has d sent, or drops it. It never blocks.
func (c *connection) queueDatagram(d datagram.Datagram) {
	if c.queuesDatagrams {
		c.sendDatagrams([]datagram.Datagram{d})
	} else {
		c.datagrams.Put(d)
	}
}

func (c *connection) sendDatagrams(batch []datagram.Datagram) {
	for i := range batch {
		if d := &batch[i]; !d.IsLate() {
			_ = c.conn.SendDatagram(d.ID, d.Encode()) // losing one is no error
		}
	}
}

// negotiateExtensions enables the extensions that the peer's message shares with us, and returns them.
func (c *connection) negotiateExtensions(m *Message) string {
	offered := syntax.SplitList(m.Get(fieldExtensions))
	shared := slices.DeleteFunc(syntax.SplitList(c.extensions), func(name string) bool { return !slices.Contains(offered, name) })
	agreed := strings.Join(shared, ", ")
	shared = slices.DeleteFunc(shared, func(name string) bool { return slices.Contains(engineExtensions, name) })
	if extender, ok := c.conn.(Extender); ok && len(shared) > 0 {
		extender.Agree(shared)
	}
	return agreed
}
