package acp

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/scheduler"
	"github.com/acp/acp/internal/syntax"
)

// How committed entries reach clients.

const (
	// deliveryBatchSize is how many bytes of one dialog are sent before the next has its turn, and how many go in one write.
	deliveryBatchSize = 256 << 10
	// maxCachedBytes bounds the new entries that a connection keeps in memory. It reads others back from the store.
	maxCachedBytes = 4 << 20
	// maxLargeSends bounds the large entries that a connection sends beside the rest.
	maxLargeSends = 4
	// maxUnbudgetedSend is the largest batch that does not count against Limits.OutboundBytes.
	maxUnbudgetedSend = 1 << 20
)

// An attachment is a cursor over a dialog's log for one connection. Replay and live delivery both use it.
type attachment struct {
	conn       *serverConn
	id         ADID
	quotaOwner Identity

	// These belong to the actor.
	firstCSeq          uint64 // of the request that attached it
	recentCSeqs        [16]uint64
	oldestCSeqIndex    uint8
	isDetached         bool
	isLocal            bool // its reader takes progress from the actor, and needs no datagrams
	omitsEcho          bool
	observesQueue      bool
	observesMetadata   bool
	revision           uint64 // of the metadata that the client was last sent
	queuedInput        uint64 // that the client was last told waits for a slot
	ownEntry           *Entry // that the connection has just appended
	lastHoldExpiryTime clock.AtomicTime
	storedSeq          uint64 // the device has said that it holds the log up to here

	batchLength      uint32 // about how many entries make a batch, so that the store reads no more; belongs to the scheduler
	lastProgressTime clock.AtomicTime

	mu          sync.Mutex
	admission   admission   // that delivery depends on
	expiryTimer *time.Timer // of its token
	nextSeq     uint64      // the entry to send; 0 when delivery is off
	tailSeq     uint64
	cached      []*Entry // nextSeq and those after it, if they are in memory
	state       deliveryState
}

// A deliveryState says where an attachment is in its connection's deliveryScheduler.
type deliveryState uint8

const (
	deliveryIdle deliveryState = iota
	deliveryQueued
	deliverySending
)

// isRepeatedCSeq records a CSeq number, and reports whether it was among the recent ones.
func (a *attachment) isRepeatedCSeq(number uint64) bool {
	if slices.Contains(a.recentCSeqs[:], number) {
		return true
	}
	a.recentCSeqs[a.oldestCSeqIndex] = number
	a.oldestCSeqIndex = (a.oldestCSeqIndex + 1) % uint8(len(a.recentCSeqs))
	return false
}

func (a *attachment) getAdmission() admission {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.admission
}

// setAdmission makes delivery depend on a newer request. uri is the request's, in the copy that should be kept.
func (a *attachment) setAdmission(admitted admission, uri string) {
	admitted.Method, admitted.URI = MethodResume, uri
	a.mu.Lock()
	defer a.mu.Unlock()
	a.admission = admitted
	stopTimer(a.expiryTimer)
	if expires := admitted.Grant.Expires; !expires.IsZero() {
		a.expiryTimer = time.AfterFunc(time.Until(expires), func() { a.revoke(errTokenExpired) })
	}
}

// revoke stops delivery at once, and asks the client to resume with its current credentials.
func (a *attachment) revoke(cause *Error) {
	a.requestDetach(a.conn.server.toRefusal(cause).Reason, actionResume)
}

// requestDetach detaches from outside the actor. Delivery stops at once.
func (a *attachment) requestDetach(reason, action string) {
	a.seek(0)
	a.conn.server.dialogs.Notify(a.id, func(actor *serverActor) { actor.attachments.detach(a, reason, action) })
}

// seek moves the cursor to a Sequence, or for 0 stops delivery.
func (a *attachment) seek(seq uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.nextSeq = seq
	a.dropCache()
}

// rewind moves the cursor back to a Sequence, unless delivery is off or has moved before it.
func (a *attachment) rewind(seq uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.nextSeq = min(a.nextSeq, seq)
	a.dropCache()
}

// advance tells the cursor where the log now ends. added are its newest entries, if they are in memory.
func (a *attachment) advance(log *Log, added []*Entry) {
	ownEntry := a.ownEntry
	a.ownEntry = nil
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.nextSeq == 0 {
		return
	}
	a.tailSeq = log.tail.Seq
	if a.nextSeq < log.MinSeq() {
		a.nextSeq = log.MinSeq()
		a.dropCache()
	}
	cachedBytes := &a.conn.delivery.cachedBytes
	for _, e := range added {
		if e == ownEntry && a.omitsEcho && e.Seq == a.nextSeq {
			a.nextSeq++
		}
		if e.Seq == a.nextSeq+uint64(len(a.cached)) && cachedBytes.Load() < maxCachedBytes {
			a.cached = append(a.cached, e)
			cachedBytes.Add(int64(e.estimateSize()))
		}
	}
	a.schedule()
}

func (a *attachment) schedule() {
	if a.state == deliveryIdle && a.nextSeq != 0 && a.nextSeq <= a.tailSeq {
		a.state = deliveryQueued
		a.conn.delivery.queue.Put(a)
	}
}

func (a *attachment) dropCache() {
	for _, e := range a.cached {
		a.conn.delivery.cachedBytes.Add(-int64(e.estimateSize()))
	}
	a.cached = nil
}

// getLastProgressTime returns when delivery last advanced.
func (a *attachment) getLastProgressTime() time.Time {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.state == deliverySending {
		return time.Now()
	}
	return a.lastProgressTime.Load()
}

// takeBatch appends the next deliveries to messages, and moves the cursor past them.
func (a *attachment) takeBatch(messages []Message) ([]Message, error) {
	a.mu.Lock()
	from, to, cached := a.nextSeq, a.tailSeq, a.cached
	m := Message{Method: MethodAppend, URI: a.admission.URI, ADID: a.id}
	a.nextSeq += uint64(len(cached))
	a.dropCache()
	a.state = deliverySending
	a.mu.Unlock()

	for _, e := range cached {
		m.Entry = *e
		messages = append(messages, m)
	}
	if len(cached) > 0 || from == 0 || from > to {
		return messages, nil
	}
	return a.readBatch(messages, m, from, to)
}

// readBatch is takeBatch for entries that are not in memory. m has what all the messages share.
func (a *attachment) readBatch(messages []Message, m Message, from, to uint64) ([]Message, error) {
	start, size := len(messages), 0
	for e, err := range a.conn.server.store.listEntries(a.conn.ctx, a.id, Range{From: from, To: min(to, from+uint64(a.batchLength))}) {
		if err != nil && size == 0 {
			return messages, err
		} else if err != nil || e.Seq != from+uint64(len(messages)-start) {
			break
		}
		m.Entry = e.Entry
		messages = append(messages, m)
		size += e.estimateSize()
		if size >= deliveryBatchSize {
			break
		}
	}
	if size > 0 {
		a.batchLength = uint32((len(messages) - start) * deliveryBatchSize / size)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.nextSeq != from: // moved or stopped meanwhile
		return messages[:start], nil
	case size == 0:
		return messages, newRefusal(StatusResync, "entry %d is no longer in the server's log", from)
	}
	a.nextSeq += uint64(len(messages) - start)
	a.dropCache()
	return messages, nil
}

// finishBatch returns the attachment from the scheduler.
func (a *attachment) finishBatch() {
	a.lastProgressTime.SetNow()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.state = deliveryIdle
	a.schedule()
}

// An attachmentSet is the attachments of one dialog. It belongs to the actor.
type attachmentSet []*attachment

func (s attachmentSet) find(c *serverConn) *attachment {
	for _, a := range s {
		if a.conn == c {
			return a
		}
	}
	return nil
}

// mayNeed reports whether an attachment may yet need the entry at a Sequence.
func (s attachmentSet) mayNeed(seq uint64) bool {
	return slices.ContainsFunc(s, func(a *attachment) bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		return a.storedSeq < seq && a.nextSeq <= seq
	})
}

func (s attachmentSet) checkCapacity(r *request, record *serverRecord) error {
	switch server := r.conn.server; {
	case s.find(r.conn) != nil:
	case len(s) >= server.opts.Limits.DialogDevices:
		return server.refuseOverLimit("DialogDevices", "a dialog may have %d connections attached", server.opts.Limits.DialogDevices)
	case server.attachmentCounts.Get(record.getQuotaOwner()) >= server.opts.Limits.IdentityAttachments:
		return server.refuseOverLimit("IdentityAttachments", "an identity may have %d dialogs attached", server.opts.Limits.IdentityAttachments)
	}
	return nil
}

// attach starts or moves delivery to the connection of r. It returns nil if that connection can no longer read.
func (s *attachmentSet) attach(r *request, record *serverRecord, from uint64) *attachment {
	c := r.conn
	a := s.find(c)
	if a == nil {
		a = &attachment{conn: c, id: r.ADID, quotaOwner: record.getQuotaOwner(), firstCSeq: r.CSeq.Number, isLocal: r.admission.isLocal}
		a.isRepeatedCSeq(r.CSeq.Number)
		*s = append(*s, a)
		c.server.attachmentCounts.Add(a.quotaOwner, 1)
	}
	uri := record.uri // one copy serves the record and its attachments
	if r.URI != uri {
		uri = r.URI
	}
	a.setAdmission(r.admission, uri)
	c.attachments.Add(a.id, a, reauthorizationInterval, c.reauthorizeAll)
	// The connection may have ended or expired before it could see this attachment.
	if _, err := c.checkCredential(); err != nil || c.isClosed() {
		a.requestDetach(errCredentialExpired.Reason, "") // a later job, so that SUSPEND follows the response
		return nil
	}
	if refusal := asRefusal(c.server.disconnections.check(&r.admission)); refusal != nil {
		a.revoke(refusal)
		return nil
	}
	extensions := syntax.SplitList(r.Get(fieldExtensions))
	a.storedSeq, a.queuedInput = from-1, 0
	a.omitsEcho, a.observesQueue = slices.Contains(extensions, noEcho), slices.Contains(extensions, turnQueue)
	a.observesMetadata, a.revision = slices.Contains(extensions, metadataExtension), record.summary.revision
	if follower, ok := c.conn.(Follower); ok && !follower.Attached(a.id, from) {
		from = 0
	}
	a.seek(from)
	a.advance(&record.log, nil)
	return a
}

// detach ends an attachment, if it is in the set. If there is a reason, the client gets it in a SUSPEND.
func (s *attachmentSet) detach(a *attachment, reason, action string) {
	i := slices.Index(*s, a)
	if i < 0 {
		return
	}
	*s = slices.Delete(*s, i, i+1)
	a.isDetached = true
	a.seek(0)
	stopTimer(a.expiryTimer)
	c := a.conn
	c.attachments.Remove(a.id)
	c.server.attachmentCounts.Add(a.quotaOwner, -1)
	if follower, ok := c.conn.(Follower); ok {
		follower.Detached(a.id)
	}
	if reason != "" && !c.isClosed() {
		m := &Message{Method: MethodSuspend}
		m.Set(fieldReason, reason)
		m.Set(fieldAction, action)
		c.sendRequest(a, m)
	}
}

// reportQueuedInput tells the clients which input's turn waits for a slot, or for 0 that none does.
func (s attachmentSet) reportQueuedInput(input uint64) {
	for _, a := range s {
		if a.observesQueue && a.queuedInput != input {
			a.queuedInput = input
			a.conn.sendRequest(a, &Message{Method: MethodNotify, Entry: Entry{Target: input}})
		}
	}
}

// reportMetadata sends UPDATE to the clients that have not seen the dialog's metadata.
func (s attachmentSet) reportMetadata(record *serverRecord) {
	for _, a := range s {
		if a.observesMetadata && a.revision != record.summary.revision {
			a.revision = record.summary.revision
			m := &Message{Method: MethodUpdate}
			m.setState(&record.dialogRecord, nil)
			a.conn.sendRequest(a, m)
		}
	}
}

func (s *attachmentSet) detachAll(reason string) {
	for len(*s) > 0 {
		s.detach((*s)[0], reason, "")
	}
}

func (s attachmentSet) closeConnections(cause error) {
	for _, a := range s {
		a.conn.close(cause)
	}
}

func (s attachmentSet) advance(log *Log, added []*Entry) {
	for _, a := range s {
		a.advance(log, added)
	}
}

func (s attachmentSet) sendDatagram(d datagram.Datagram) {
	for _, a := range s {
		if !a.isLocal {
			a.conn.queueDatagram(d)
		}
	}
}

const (
	// reauthorizationInterval is how often the server asks again whether an attached principal may read.
	reauthorizationInterval = 20 * time.Second
	// minReauthorizationInterval bounds how often refusals bring that forward.
	minReauthorizationInterval = time.Second
	// reauthorizationTimeout bounds one pass over a connection. What it has not confirmed by then is revoked.
	reauthorizationTimeout = 2 * T1
	reauthorizationWidth   = 16 // concurrent calls of the authorizer
)

// reauthorize stops the delivery of those attachments whose requests would no longer be admitted.
func (c *serverConn) reauthorize(attachments []*attachment) {
	ctx, cancel := context.WithTimeout(c.ctx, reauthorizationTimeout)
	defer cancel()
	verifiers := map[string]func() (Grant, error){} // many dialogs share a token
	var checks errgroup.Group
	checks.SetLimit(reauthorizationWidth)
	for _, a := range attachments {
		admitted := a.getAdmission()
		verify := verifiers[admitted.token]
		if verify == nil {
			verified := admitted
			verify = sync.OnceValues(func() (Grant, error) {
				err := c.server.verifyToken(ctx, &verified)
				return verified.Grant, err
			})
			verifiers[admitted.token] = verify
		}
		check := func() error {
			grant, err := verify()
			admitted.Grant, err = grant, cmp.Or(err, ctx.Err())
			if err == nil {
				err = c.server.authorize(ctx, &admitted)
			}
			if err != nil {
				a.revoke(withDefaultStatus(StatusUnavailable, err))
			}
			return nil
		}
		if len(attachments) == 1 || !checks.TryGo(check) {
			_ = check()
		}
	}
	_ = checks.Wait()
}

func (c *serverConn) reauthorizeAll() {
	attachments := c.attachments.StartPass(reauthorizationInterval, c.reauthorizeAll)
	c.reauthorize(attachments)
}

// handleRefusal checks the dialog of a refused request now, and the connection's other dialogs soon.
func (c *serverConn) handleRefusal(id ADID) {
	c.attachments.SchedulePass(minReauthorizationInterval, c.reauthorizeAll)
	if a := c.attachments.Get(id); a != nil {
		c.reauthorize([]*attachment{a})
	}
}

// A deliveryScheduler serves the attachments of one connection in turn, and packs their entries into few writes.
type deliveryScheduler struct {
	conn        *serverConn
	queue       mailbox.Outbox[*attachment]
	cachedBytes atomic.Int64
	largeSends  *semaphore.Weighted
}

func (d *deliveryScheduler) init(c *serverConn) {
	d.conn, d.largeSends = c, semaphore.NewWeighted(maxLargeSends)
	d.queue.Init(c.pool, 0, d.serve)
}

var messagePool = sync.Pool{New: func() any { return new([]Message) }}

func (d *deliveryScheduler) serve(queued []*attachment) {
	pooled := messagePool.Get().(*[]Message)
	messages := *pooled
	var served []*attachment
	size := 0
	for i, a := range queued {
		start := len(messages)
		messages = d.appendBatch(messages, a)
		batchSize, largest := 0, 0
		for j := range messages[start:] {
			n := messages[start+j].estimateSize()
			batchSize, largest = batchSize+n, max(largest, n)
		}
		if largest > largeBody && d.sendSeparately(a, messages[start:], batchSize) {
			clear(messages[start:])
			messages = messages[:start]
		} else {
			served, size = append(served, a), size+batchSize
		}
		if size >= deliveryBatchSize || i == len(queued)-1 {
			d.send(messages, served...)
			messages, served, size = clearSlice(messages), served[:0], 0
		}
	}
	*pooled = messages
	messagePool.Put(pooled)
}

func (d *deliveryScheduler) appendBatch(messages []Message, a *attachment) []Message {
	messages, err := a.takeBatch(messages)
	if d.conn.isClosed() {
		a.seek(0)
	} else if err != nil {
		a.requestDetach(d.conn.server.toRefusal(err).Reason, "")
	}
	return messages
}

// sendSeparately sends a batch of size bytes on a goroutine of its own, and reports false if too many do.
func (d *deliveryScheduler) sendSeparately(a *attachment, messages []Message, size int) bool {
	if size > maxUnbudgetedSend {
		go d.sendBudgeted(a, slices.Clone(messages), size)
		return true
	}
	if !d.largeSends.TryAcquire(1) {
		return false
	}
	messages = slices.Clone(messages)
	go func() {
		defer d.largeSends.Release(1)
		d.send(messages, a)
	}()
	return true
}

// sendBudgeted sends a batch of size bytes that counts against Limits.OutboundBytes.
func (d *deliveryScheduler) sendBudgeted(a *attachment, messages []Message, size int) {
	c := d.conn
	ticket, err := c.server.acquireOutbound(c.ctx, a.quotaOwner, size, func() {
		a.rewind(messages[0].Seq)
		messages = clearSlice(messages)
	})
	defer ticket.Cancel()
	if err != nil || d.largeSends.Acquire(c.ctx, 1) != nil {
		return
	}
	defer d.largeSends.Release(1)
	if len(messages) == 0 {
		messages = d.appendBatch(messages, a)
	}
	defer time.AfterFunc(memoryTimeout, func() { c.close(errSendTimeout) }).Stop()
	d.send(messages, a)
}

var errSendTimeout = fmt.Errorf("acp: the client has not received an entry within %v", memoryTimeout)

// acquireOutbound waits for size bytes of Limits.OutboundBytes. The caller cancels the ticket, also after an error.
// No entry stays in memory during a wait: dropEntries is called before it, and the caller reads them again.
func (s *Server) acquireOutbound(ctx context.Context, quotaOwner Identity, size int, dropEntries func()) (*scheduler.Ticket, error) {
	ticket, isGranted := s.outbound.Acquire(string(quotaOwner), int64(size), nil)
	if !isGranted {
		dropEntries()
	}
	return ticket, ticket.Wait(ctx)
}

func (d *deliveryScheduler) send(messages []Message, served ...*attachment) {
	pointers := make([]*Message, len(messages))
	for i := range messages {
		pointers[i] = &messages[i]
	}
	d.conn.sendMessages(LogChannel, pointers...)
	for _, a := range served {
		a.finishBatch()
	}
}
