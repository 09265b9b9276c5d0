// Package reconnect keeps one connection to each address that is in use, and dials again when that is lost.
package reconnect

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/wait"
)

const (
	// idleTimeout is how long a connection is kept when no dialog uses it.
	idleTimeout = 30 * time.Second
	// maxIdleDialDelay bounds the delay between dials while nothing is awaited from the server.
	maxIdleDialDelay = 30 * time.Second
)

// A Conn is a connection, or as the zero value none.
type Conn interface {
	comparable
	// SetAwaiting says whether anything is expected from the peer. It must not block.
	SetAwaiting(bool)
}

// A Host is the client that a Pool works for.
type Host[A comparable, C Conn] struct {
	// Context ends all links.
	Context context.Context
	// StartWorker runs a function on a goroutine, unless Context has ended.
	StartWorker func(func()) bool
	// Connect dials, passes the connection to SetStatus once it is usable, and returns when it has ended.
	Connect func(context.Context, *Link[A, C]) (wasDialed bool, cause error)
	// WakeDialog tells a registered dialog that the status of its link has changed.
	WakeDialog func(id [16]byte)
}

// A Pool holds a client's links, one for each address in use.
type Pool[A comparable, C Conn] struct {
	host      Host[A, C]
	mu        sync.Mutex
	byAddress map[A]*Link[A, C]
}

// NewPool returns a Pool without links.
func NewPool[A comparable, C Conn](host Host[A, C]) *Pool[A, C] {
	return &Pool[A, C]{host: host, byAddress: map[A]*Link[A, C]{}}
}

// StopTimers stops the idle timers, which would keep the host in memory. Call it after Host.Context has ended.
func (p *Pool[A, C]) StopTimers() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.byAddress {
		if l.idleTimer != nil {
			l.idleTimer.Stop()
		}
	}
}

// A Link keeps a connection to one address, and wakes its dialogs when that is established or lost.
type Link[A comparable, C Conn] struct {
	Address A
	host    *Host[A, C]
	cancel  context.CancelFunc

	highestCSeq atomic.Uint64

	userCount int // these two belong to Pool.mu
	idleTimer *time.Timer

	mu      sync.Mutex
	dialogs map[[16]byte][16]byte // from the ADID on the wire to the ID in the store
	conn    C
	err     error         // why there is no conn
	changed chan struct{} // closed when one of those two changes

	awaitingCount int           // of the dialogs and calls that expect something from the server
	awaitStarted  chan struct{} // cuts a long delay between dials short
}

// Acquire returns the link to an address, and keeps it dialling until Release.
func (p *Pool[A, C]) Acquire(address A) *Link[A, C] {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := p.byAddress[address]
	if l == nil {
		ctx, cancel := context.WithCancel(p.host.Context)
		l = &Link[A, C]{Address: address, host: &p.host, cancel: cancel, dialogs: map[[16]byte][16]byte{}, changed: make(chan struct{}), awaitStarted: make(chan struct{}, 1)}
		p.byAddress[address] = l
		p.host.StartWorker(func() { l.maintainConnection(ctx) })
	}
	l.userCount++
	if l.idleTimer != nil {
		l.idleTimer.Stop()
	}
	return l
}

// Release undoes Acquire. A connection that nobody uses is kept for idleTimeout.
func (p *Pool[A, C]) Release(l *Link[A, C]) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l.userCount--
	if l.userCount > 0 {
		return
	}
	if conn, _ := l.GetStatus(); conn == *new(C) {
		p.remove(l)
		return
	}
	l.idleTimer = time.AfterFunc(idleTimeout, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if l.userCount == 0 && p.byAddress[l.Address] == l {
			p.remove(l)
		}
	})
}

func (p *Pool[A, C]) remove(l *Link[A, C]) {
	l.cancel()
	delete(p.byAddress, l.Address)
}

// RegisterDialog routes the messages with an ADID to a replica. If another replica has that ADID, it returns that one and false.
func (l *Link[A, C]) RegisterDialog(wireID, id [16]byte) (other [16]byte, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if other, isTaken := l.dialogs[wireID]; isTaken && other != id {
		return other, false
	}
	l.dialogs[wireID] = id
	return id, true
}

// UnregisterDialog undoes RegisterDialog. cseq is the last CSeq number that the dialog has used.
func (l *Link[A, C]) UnregisterDialog(wireID [16]byte, cseq uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.dialogs, wireID)
	l.highestCSeq.Store(max(l.highestCSeq.Load(), cseq))
}

// LookUpDialog returns the ID in the store for an ADID on the wire.
func (l *Link[A, C]) LookUpDialog(wireID [16]byte) (id [16]byte, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	id, ok = l.dialogs[wireID]
	return id, ok
}

// GetStatus returns the connection, or else why there is none.
func (l *Link[A, C]) GetStatus() (C, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.conn, l.err
}

// SetStatus publishes a connection or an error, and wakes the dialogs.
func (l *Link[A, C]) SetStatus(conn C, err error) {
	l.mu.Lock()
	if conn == *new(C) && l.err != nil && l.err.Error() == err.Error() { // the dialogs would report nothing new
		l.mu.Unlock()
		return
	}
	l.conn, l.err = conn, err
	l.reportAwaiting()
	close(l.changed)
	l.changed = make(chan struct{})
	ids := slices.Collect(maps.Values(l.dialogs))
	l.mu.Unlock()
	for _, id := range ids {
		l.host.WakeDialog(id)
	}
}

// AddAwaiting changes the number of those who expect something from the server.
func (l *Link[A, C]) AddAwaiting(delta int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.awaitingCount += delta
	if l.awaitingCount == 0 || l.awaitingCount == delta {
		l.reportAwaiting()
	}
}

// reportAwaiting tells the connection, or else the dial loop. The caller holds l.mu.
func (l *Link[A, C]) reportAwaiting() {
	if l.conn != *new(C) {
		l.conn.SetAwaiting(l.awaitingCount > 0)
	} else if l.awaitingCount > 0 {
		select {
		case l.awaitStarted <- struct{}{}:
		default:
		}
	}
}

// waitToDial waits until the next attempt is due. The delay runs from the start of the last one, so there
// is none after a long connection or a long dial. It stays short only while something is awaited.
func (l *Link[A, C]) waitToDial(ctx context.Context, lastAttempt time.Time, failures int) {
	short, long := backoff.ComputeDelay(failures, backoff.MaxDelay), backoff.ComputeDelay(failures, maxIdleDialDelay)
	wait.For(ctx, short-time.Since(lastAttempt))
	for deadline := time.After(long - time.Since(lastAttempt)); !l.isAwaited(); {
		select {
		case <-l.awaitStarted:
		case <-deadline:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (l *Link[A, C]) isAwaited() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.awaitingCount > 0
}

// GetHighestCSeq returns the highest CSeq number given to UnregisterDialog. A dialog that
// registers again continues from it, so that a late response cannot match a new request.
func (l *Link[A, C]) GetHighestCSeq() uint64 { return l.highestCSeq.Load() }

// WatchStatus is GetStatus with a channel that is closed when the status next changes.
func (l *Link[A, C]) WatchStatus() (conn C, changed <-chan struct{}, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.conn, l.changed, l.err
}

// maintainConnection dials, one attempt at a time, until ctx ends.
func (l *Link[A, C]) maintainConnection(ctx context.Context) {
	for failures := 0; ctx.Err() == nil; failures++ {
		start := time.Now()
		wasDialed, err := l.host.Connect(ctx, l)
		l.SetStatus(*new(C), err)
		if wasDialed && time.Since(start) > time.Second {
			failures = 0
		}
		l.waitToDial(ctx, start, failures)
	}
}
