package acp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/progress"
	"github.com/acp/acp/internal/quota"
	"github.com/acp/acp/internal/relay"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wait"
)

// What a server transfers besides the delivery of entries: assets, pages of earlier entries, and
// the progress of a running turn, to clients and to readers inside the process.

// Attach stores what src yields as an asset of the dialog, for an entry to refer to with [Content.With].
// The ContentType and Name are those of a; Ref and Size are filled in.
func (d *ServerDialog) Attach(ctx context.Context, src io.Reader, a Asset) (Asset, error) {
	if err := d.update(ctx, func(_ *serverActor, tx *serverTransaction) error { return checkAcceptsAssets(&tx.record) }); err != nil {
		return Asset{}, err // before src is read
	}
	return d.server.store.attachAsset(ctx, d.id, src, a, d.server.opts.Limits.IdentityAssets, func(ref Digest, attached assetRecord) (unusedBlob string, err error) {
		err = d.update(context.WithoutCancel(ctx), func(actor *serverActor, tx *serverTransaction) error {
			old, err := actor.store.readAsset(d.id, ref)
			var record assetRecord
			if record, unusedBlob = attached.replace(old); err != nil || record == old {
				return err
			}
			if err := checkAcceptsAssets(&tx.record); err != nil {
				return err
			}
			return d.server.putAsset(tx, ref, old, record)
		})
		return unusedBlob, err
	})
}

// An uploadReader bounds the bytes of an owner's unfinished uploads. They have no offer, so the quota counts them only at their end.
type uploadReader struct {
	src    io.Reader
	server *Server
	owner  Identity
	size   int
}

func (r *uploadReader) Read(p []byte) (int, error) {
	n, err := r.src.Read(p)
	r.size += n
	// One asset that is too large by itself is refused as that.
	if total, limit := r.server.uploadBytes.Add(r.owner, n), r.server.opts.Limits.IdentityAssets; int64(total) > limit && total > r.size {
		return 0, newRefusal(StatusOverLimit, "an identity may have %d bytes of unfinished uploads", limit)
	}
	return n, err
}

func (r *uploadReader) release() { r.server.uploadBytes.Add(r.owner, -r.size) }

func checkAcceptsAssets(record *serverRecord) error {
	if record.log.terminated {
		return ErrTerminated
	}
	return nil
}

// putAsset replaces the record of an asset, within the owner's quota.
func (s *Server) putAsset(tx *serverTransaction, ref Digest, old, record assetRecord) error {
	growth := record.getCost() - old.getCost()
	if err := s.reserveQuota(tx, quota.Usage{AssetBytes: growth}); err != nil {
		return err
	}
	tx.record.assetBytes += growth
	tx.putItem(formatAssetItem(ref), &record)
	tx.markDurable()
	return nil
}

// OpenAsset reads an asset of the dialog. If it is still arriving, that is waited for.
// The error matches [ErrNotFound] if the principal has sent none of it for [T2].
// If the agent returns such an error, the principal is told which asset it was.
func (d *ServerDialog) OpenAsset(ctx context.Context, a Asset) (io.ReadCloser, error) {
	content, err := d.awaitAsset(ctx, a)
	if err != nil {
		return nil, describeAssetError(a, err)
	}
	return &describedAsset{content, a}, nil
}

// An assetError says why an asset cannot be read, in words that the principal may see.
type assetError struct {
	asset Asset
	cause string
	err   error
}

func (e *assetError) getReason() string {
	return fmt.Sprintf("the asset %s (%s) is unusable: %s", syntax.Quote(e.asset.Name), e.asset.Ref, e.cause)
}
func (e *assetError) Error() string { return "acp: " + e.getReason() }
func (e *assetError) Unwrap() error { return e.err }

func describeAssetError(a Asset, err error) error {
	if refusal := asRefusal(err); refusal != nil {
		return &assetError{a, refusal.Reason, err}
	} else if errors.Is(err, ErrDamaged) {
		return &assetError{a, "the server's copy is damaged", err}
	}
	return err
}

type describedAsset struct {
	io.ReadCloser
	asset Asset
}

func (a *describedAsset) Read(p []byte) (int, error) {
	n, err := a.ReadCloser.Read(p)
	return n, describeAssetError(a.asset, err)
}

// maxAssetPollInterval bounds the time between looks at an asset that is arriving, perhaps on another server.
const maxAssetPollInterval = 200 * time.Millisecond

func (d *ServerDialog) awaitAsset(ctx context.Context, a Asset) (io.ReadCloser, error) {
	store := d.server.store
	var lastOffset int64
	for lastProgress, polls := time.Now(), 0; ; polls++ {
		var record assetRecord
		var offset int64
		err := d.retry(ctx, func() (err error) {
			if record, err = store.readAsset(d.id, a.Ref); err == nil {
				offset, err = store.getResumeOffset(d.id, record)
			}
			return err
		})
		if offset != lastOffset {
			lastOffset, lastProgress = offset, time.Now()
		}
		switch isStalled := time.Since(lastProgress) > T2; {
		case err != nil:
			return nil, err
		case record.isComplete:
			return store.openAsset(ctx, d.id, a, record)
		case record.refusal.Status != 0:
			return nil, &record.refusal
		case isStalled && record.blob == "":
			return nil, errNoAsset
		case isStalled && !d.isReceiving(ctx, a.Ref):
			return nil, newRefusal(StatusNotFound, "the principal has stopped sending the asset, after %d of %d bytes", offset, record.size)
		case !wait.For(ctx, backoff.ComputeDelay(polls, maxAssetPollInterval)):
			return nil, context.Cause(ctx)
		}
	}
}

// isReceiving reports whether this server is receiving an asset, which its store may show only at the end.
func (d *ServerDialog) isReceiving(ctx context.Context, ref Digest) bool {
	isReceiving, _ := d.server.dialogs.Call(ctx, d.id, func(a *serverActor) (bool, error) { return a.uploads[ref] != nil, nil })
	return isReceiving
}

// handleRetrieveAsset responds to a RETRIEVE that asks for an asset (with Offset), offers one
// (with Asset-Size), or asks how much of one the server holds.
func (a *serverActor) handleRetrieveAsset(tx *serverTransaction, r *request) error {
	ref, _ := ParseDigest(r.Get(fieldAssetRef)) // the parser has checked it
	offset, isDownload := r.getNumber(fieldOffset)
	size, isOffer := r.getNumber(fieldAssetSize)
	record, err := a.store.readAsset(a.id, ref)
	switch {
	case err != nil:
	case isDownload:
		return a.startDownload(tx, r, record, assetHeader{a.id, ref, record.size, int64(offset)})
	case isOffer && !record.isComplete && a.uploads.isProgressing(ref):
		// Two senders that took over from each other might never finish.
		err = newRefusal(StatusConflict, "the asset is already arriving")
	case isOffer:
		record, err = a.reserveAsset(tx, ref, int64(size))
	case record.refusal.Status != 0:
		err = &record.refusal
	}
	if err != nil {
		return err
	}
	resumeOffset, err := a.store.getResumeOffset(a.id, record)
	r.response.setNumber(fieldOffset, uint64(resumeOffset))
	return err
}

// reserveAsset makes the record for an asset that the principal is about to send.
func (a *serverActor) reserveAsset(tx *serverTransaction, ref Digest, size int64) (assetRecord, error) {
	old, err := a.store.readAsset(a.id, ref)
	_, noBlobStore := a.store.getBlobStore()
	switch {
	case err != nil || noBlobStore != nil:
		return old, errors.Join(err, noBlobStore)
	case old.blob != "" && old.refusal.Status == 0 && old.size == size:
		return old, nil
	case old.isComplete:
		return old, newAssetSizeError(old.size, size)
	case size == 0 && ref != sha256.Sum256(nil):
		return old, newRefusal(StatusInvalid, "Asset-Size is 0, but Asset-Ref is not the digest of no bytes")
	case a.uploads[ref] != nil:
		return old, newRefusal(StatusConflict, "the asset is arriving with another Asset-Size")
	case tx.record.log.terminated:
		return old, ErrTerminated
	case old.blob != "":
		tx.afterCommit(func() {
			if err := a.store.removeBlob(a.id, old.blob); err != nil {
				a.server.logger.reportError(err) // it goes with the dialog
			}
		})
	}
	record := assetRecord{size: size, blob: newBlobName(), isComplete: size == 0}
	return record, a.server.putAsset(tx, ref, old, record)
}

func (a *serverActor) startDownload(tx *serverTransaction, r *request, record assetRecord, h assetHeader) error {
	c := r.conn
	switch {
	case !record.isComplete:
		return errNoAsset
	case h.offset > record.size:
		return newRefusal(StatusInvalid, "Offset %d is past the %d bytes of the asset", h.offset, record.size)
	}
	// Looking at the blob now reports a damaged one in the response, where the stream could only stop.
	if size, err := a.store.getBlobSize(a.id, record.blob); err != nil || size < record.size {
		return cmp.Or(err, wrapBlobError(h.ref, io.EOF))
	}
	if !c.transferSlots.TryAcquire(1) {
		return c.server.refuseOverLimit("AssetTransfers", "a connection may move %d assets at once", maxServerTransfers)
	}
	tx.afterRollback(func() { c.transferSlots.Release(1) })
	tx.afterCommit(func() {
		c.server.startWorker(func() {
			defer c.transferSlots.Release(1)
			c.logTransferError(c.sendStoredAsset(r, record, h))
		})
	})
	r.response.setNumber(fieldAssetSize, uint64(record.size))
	return nil
}

func (c *serverConn) sendStoredAsset(r *request, record assetRecord, h assetHeader) error {
	src, err := c.server.store.openBlob(c.ctx, r.ADID, h.ref, record, h.offset)
	if err != nil {
		return err
	}
	defer src.Close()
	return c.sendAsset(c.ctx, src, h, r.CSeq.Number, c.newTransferCheck(r.admission))
}

// logTransferError logs how a transfer has failed. The client learns it by asking.
func (c *serverConn) logTransferError(err error) {
	if errors.Is(err, ErrDamaged) {
		c.server.logger.reportError(err)
	} else if err != nil {
		c.server.logger.Debug("an asset transfer ended early", "cause", err)
	}
}

// Asset implements Receiver. Only a connection that is attached to a dialog can add to it.
func (c *serverConn) Asset(stream io.ReadCloser) {
	defer stream.Close()
	if !c.credential.isAuthorized.Load() || !c.transferSlots.TryAcquire(1) {
		return
	}
	defer c.transferSlots.Release(1)
	if c.server.addWorker(func() {}) {
		defer c.server.workers.Done()
		c.logTransferError(c.receiveAsset(stream))
	}
}

func (c *serverConn) receiveAsset(stream io.ReadCloser) error {
	in, err := c.acceptAsset(stream)
	defer in.close()
	if err != nil {
		return err
	}
	in.onProgress = func(int64) {
		if _, err := c.checkCredential(); err != nil || c.attachments.Get(in.wireID) == nil {
			in.stop()
		}
	}
	// The bookkeeping must not be abandoned with the stream, so it has no deadline.
	dialogs, ctx := c.server.dialogs, context.Background()
	record, err := dialogs.Call(ctx, in.wireID, func(a *serverActor) (assetRecord, error) { return a.beginUpload(c, in) })
	if err != nil || record.isComplete {
		return err
	}
	result := in.writeBlob(c.server.store, in.wireID, record.blob)
	if isDiskFull(result) {
		result = errDiskFull
	}
	isUnused, err := dialogs.Call(ctx, in.wireID, func(a *serverActor) (bool, error) { return a.finishUpload(in, record.blob, result) })
	if isUnused {
		err = c.server.store.removeBlob(in.wireID, record.blob)
	}
	return errors.Join(result, err)
}

func (a *serverActor) beginUpload(c *serverConn, in *inboundAsset) (record assetRecord, err error) {
	err = a.update(func(tx *serverTransaction) (err error) {
		if a.attachments.find(c) == nil {
			return errNoDialog
		}
		record, err = a.reserveAsset(tx, in.ref, in.size)
		return err
	})
	if err == nil && !record.isComplete {
		a.uploads.add(in)
	}
	return record, err
}

// finishUpload records the result of a transfer, and reports whether no record names its blob any more.
func (a *serverActor) finishUpload(in *inboundAsset, blob string, result error) (isUnused bool, err error) {
	a.uploads.remove(in)
	err = a.update(func(tx *serverTransaction) error {
		old, err := a.store.readAsset(a.id, in.ref)
		isUnused = err == nil && old.blob != blob
		if record := old; err == nil && !isUnused && record.applyTransferResult(result) {
			return a.server.putAsset(tx, in.ref, old, record)
		}
		return err
	})
	return isUnused, err
}

// pageChunkCount is in how many responses a page with one large entry is sent, each of which reads that entry.
const pageChunkCount = 16

// handleRetrieveEntries responds to a RETRIEVE that asks for the entries up to a Sequence, or for the rest of such a page.
func (a *serverActor) handleRetrieveEntries(tx *serverTransaction, r *request) error {
	count, _ := r.getNumber(fieldCount)
	offset, _ := r.getNumber(fieldOffset)
	page, err := formatEntryPage(&a.snapshot, r.Position(), min(max(count, 1), maxPageLength))
	if err != nil {
		return err
	} else if offset > uint64(len(page)) {
		return newRefusal(StatusInvalid, "Offset %d is past the %d bytes of the page", offset, len(page))
	}
	chunk := page[offset:min(len(page), int(offset)+max(largeBody, len(page)/pageChunkCount+1))]
	if len(chunk) > largeBody {
		ticket, isGranted := a.server.outbound.Acquire(string(tx.record.getQuotaOwner()), int64(len(chunk)), nil)
		tx.afterRollback(ticket.Cancel)
		if !isGranted {
			return a.server.refuseOverLimit("IdentityOutboundBytes", "an identity may be receiving %d bytes of large entries at once", a.server.opts.Limits.IdentityOutboundBytes)
		}
		tx.afterCommit(func() { r.credit.onRelease = joinCallbacks(r.credit.onRelease, ticket.Cancel) })
	}
	r.response.Body = bytes.Clone(chunk)
	r.response.setNumber(fieldPageSize, uint64(len(page)))
	return nil
}

// joinCallbacks returns a function that calls first, unless that is nil, and then second.
func joinCallbacks(first, second func()) func() {
	return func() {
		if first != nil {
			first()
		}
		second()
	}
}

const (
	// cancelSyncTimeout is how long a CANCEL waits for what was shown of a turn that runs elsewhere.
	cancelSyncTimeout = 250 * time.Millisecond
	// maxRetrieveSize bounds the response to one RETRIEVE, which shares the control channel.
	maxRetrieveSize = 64 << 10
)

// removeCommittedDrafts forgets the drafts that another server has committed after a Sequence.
func (a *serverActor) removeCommittedDrafts(after uint64) {
	if len(a.progress.Drafts) > 0 {
		_, _ = a.findRecentEntry(after, func(e *Entry) bool { // any that is missed goes with its turn
			a.progress.Drafts.Finish(e.Cursor, e.Target)
			return false
		})
	}
}

// announceProgress tells a connection that has just aligned what is being written.
func (a *serverActor) announceProgress(attached *attachment) {
	for _, d := range a.progress.Drafts {
		attached.conn.queueDatagram(d.NewLengthFragment(a.id))
	}
}

// handleRetrieveProgress responds with the bytes of a draft from an offset.
func (a *serverActor) handleRetrieveProgress(r *request) error {
	d := a.progress.Drafts.Find(r.Cursor)
	if d == nil {
		return newRefusal(StatusNotFound, "no event with the Event-Cursor %s is being written", syntax.Quote(r.Cursor))
	}
	d.Refresh()
	offset, _ := r.getNumber(fieldOffset)
	offset = min(offset, uint64(len(d.Data)))
	r.response.setNumber(fieldOffset, offset)
	r.response.Cursor, r.response.ContentType = d.Cursor, d.ContentType
	r.response.Body = d.Data[offset:min(uint64(len(d.Data)), offset+maxRetrieveSize)]
	return nil
}

// isTurnRemote reports whether another server, which the bus reaches, has the lease.
func (a *serverActor) isTurnRemote() bool {
	return a.server.bus != nil && a.record.turn.lease.Holder != 0 && !a.turns.ownsLease(a.record.turn.lease)
}

// sendProgress sends what is due, subscribes to a remote turn, and returns when to do so again, or zero.
func (a *serverActor) sendProgress(now time.Time) time.Time {
	next := a.progress.SendDue(now, a.id, a.server.bus, a.attachments.sendDatagram)
	if len(a.attachments)+len(a.feeds) == 0 || !a.isTurnRemote() {
		return next
	}
	if now.Sub(a.progress.LastSubscribeTime) >= relay.SubscribeInterval {
		a.progress.Subscribe(a.server.bus, a.id)
	}
	return clock.EarlierTime(next, a.progress.LastSubscribeTime.Add(relay.SubscribeInterval))
}

// sendLocalProgress is all of Reconcile that a write by the running turn needs. It never blocks.
func (a *serverActor) sendLocalProgress() {
	now := time.Now()
	isDue := slices.ContainsFunc(a.progress.Drafts, func(d *progress.Draft) bool { return !now.Before(d.GetSendTime()) })
	if isDue && a.isLoaded {
		a.feeds.publishChanges(&a.snapshot, a.progress.Drafts)
	}
	if deadline := clock.EarlierTime(a.sendProgress(now), a.maintenanceTime); !deadline.IsZero() {
		a.timer.Move(deadline, a)
	}
}

// handleRemoteFragment takes progress or media from the server that runs the turn.
func (a *serverActor) handleRemoteFragment(payload []byte) {
	switch f, ok := datagram.Parse(payload); {
	case ok && f.IsMedia:
		a.attachments.sendDatagram(f)
	case !a.isTurnRemote():
	case !ok:
		a.progress.IsSynced = true
	case f.Input == a.record.log.open[0]:
		d := a.progress.Drafts.AddFragment(f, a.server.opts.Limits.Body)
		if d != nil && d.HasGap() && time.Since(a.progress.LastSubscribeTime) > progress.PauseTimeout {
			a.progress.Subscribe(a.server.bus, a.id)
		}
	}
}

// deferCancel reports whether r is a CANCEL that first waits for what another server has shown. It is then handled again.
func (a *serverActor) deferCancel(r *request) bool {
	if r.Method != MethodCancel || r.hasWaited || a.load(a) != nil {
		return false
	}
	if !a.isTurnRemote() || r.Target != a.record.log.open[0] || !r.isFromOwner(&a.record) {
		return false
	}
	r.hasWaited = true
	a.progress.FollowLease(a.record.turn.lease.Holder)
	a.progress.Subscribe(a.server.bus, a.id)
	deadline := time.Now().Add(cancelSyncTimeout)
	timer := time.AfterFunc(cancelSyncTimeout, a.Wake)
	a.waiters = append(a.waiters, mailbox.WaiterFunc[*serverActor](func(a *serverActor) bool {
		if !a.progress.IsSynced && time.Now().Before(deadline) {
			return false
		}
		timer.Stop()
		if !r.dispatch() {
			r.respondError(errDraining)
		}
		return true
	}))
	return true
}

// newAbortEntry closes a turn from outside, and keeps what the principal may have seen.
func (a *serverActor) newAbortEntry(input uint64, cause abortCause, reason string) *Entry {
	shown := getShownContent(a.progress.Drafts, input)
	if t := a.turns.current; t != nil && t.inputSeq == input {
		shown = t.getShown()
	}
	return new(newAbortEntry(input, cause, reason, shown, a.server.opts.Limits.Body))
}

// A dialogView is the state of a dialog, as its actor last published it.
type dialogView struct {
	version  uint64 // of the head that the next four fields are from
	exists   bool
	log      Log
	owner    Identity // for the quota
	metadata string   // encoded
	drafts   progress.Set
}

// A viewFeed passes an actor's newest view to one reader, without waiting for it.
// The two swap their views, so that a token allocates none.
type viewFeed struct {
	wakeUp chan struct{}

	mu       sync.Mutex
	view     *dialogView
	isUnread bool

	// These belong to the actor.
	version      uint64
	draftLengths int
}

func (feed *viewFeed) wakeReader() {
	select {
	case feed.wakeUp <- struct{}{}:
	default:
	}
}

func (feed *viewFeed) publish(s *snapshot[serverRecord], drafts progress.Set) {
	defer feed.wakeReader()
	feed.mu.Lock()
	defer feed.mu.Unlock()
	if view := feed.view; view.version != s.version || !s.exists() {
		*view = dialogView{s.version, s.exists(), s.record.log, s.record.getQuotaOwner(), s.record.summary.metadata, view.drafts}
	}
	feed.view.drafts.CopyFrom(drafts)
	feed.isUnread = true
}

// swapView gives the reader the newest view in place of its own, and reports whether that is unread.
func (feed *viewFeed) swapView(view **dialogView) (isUnread bool) {
	feed.mu.Lock()
	defer feed.mu.Unlock()
	if isUnread = feed.isUnread; isUnread {
		*view, feed.view, feed.isUnread = feed.view, *view, false
		for _, d := range feed.view.drafts {
			d.Data = nil // or an idle reader would retain the last reply
		}
	}
	return isUnread
}

// A feedSet is the readers of a dialog inside the process.
type feedSet []*viewFeed

// publishChanges gives a view to each reader that lacks a commit or progress.
func (feeds feedSet) publishChanges(s *snapshot[serverRecord], drafts progress.Set) {
	for _, feed := range feeds {
		draftLengths := 0
		for _, d := range drafts {
			d.Refresh()
			draftLengths += len(d.Data)
		}
		if feed.version != s.version || feed.draftLengths != draftLengths {
			feed.version, feed.draftLengths = s.version, draftLengths
			feed.publish(s, drafts)
		}
	}
}
