package acp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wait"
)

// transferReportInterval is how often subscribers are told how far a transfer has got.
const transferReportInterval = 50 * time.Millisecond

// clientTransfers are a dialog's assets on the move.
type clientTransfers struct {
	cancelUpload context.CancelFunc // while one runs
	uploadRetry  backoff.Backoff
	offers       offerResults

	downloadCount int // of OpenAsset calls that wait
	inbound       inboundAssets
	downloads     map[Digest]*downloadResult
}

// offerResults are the server's responses to the assets that it was offered: nil if it has one, or else its refusal.
// They hold for one connection and one history, as a server that was restored from a backup may have lost some.
type offerResults struct {
	conn          *clientConn
	rollbackCount uint64
	byRef         map[Digest]error
}

// A downloadResult is how the last stream of an asset that is being fetched has ended.
type downloadResult struct {
	streamCount int
	err         error
}

func (t *clientTransfers) stopAll() {
	if t.cancelUpload != nil {
		t.cancelUpload()
	}
	t.inbound.stopAll()
}

func (t *clientTransfers) getOffers(conn *clientConn, rollbackCount uint64) map[Digest]error {
	if o := &t.offers; o.byRef == nil || o.conn != conn || o.rollbackCount != rollbackCount {
		*o = offerResults{conn, rollbackCount, map[Digest]error{}}
	}
	return t.offers.byRef
}

func (t *clientTransfers) finishDownload() {
	t.downloadCount--
	if t.downloadCount == 0 {
		t.inbound.stopAll()
		t.downloads = nil
	}
}

// Attach stores what src yields as an asset of the dialog, for an event to refer to with [Content.With].
// The ContentType and Name are those of a; Ref and Size are filled in.
//
// It works offline. The asset is sent in the background, and resumes at its offset after a lost connection or
// a restart. An event that refers to it waits for it, and fails if the server refuses it.
func (d *Dialog) Attach(ctx context.Context, src io.Reader, a Asset) (Asset, error) {
	if _, err := d.call(ctx, func(actor *clientActor) (struct{}, error) {
		return struct{}{}, actor.update(checkReplicaAcceptsAssets)
	}); err != nil {
		return Asset{}, err // before src is read
	}
	return d.client.store.attachAsset(ctx, d.ID(), src, a, syntax.MaxNumber, func(ref Digest, attached assetRecord) (string, error) {
		return d.call(ctx, func(actor *clientActor) (string, error) { return actor.saveAttached(ref, attached) })
	})
}

func checkReplicaAcceptsAssets(tx *clientTransaction) error {
	switch {
	case tx.record.isDeleted():
		return errDeleted
	case tx.record.log.terminated:
		return ErrTerminated
	}
	return nil
}

func (a *clientActor) saveAttached(ref Digest, attached assetRecord) (unusedBlob string, err error) {
	delete(a.transfers.offers.byRef, ref)
	err = a.update(func(tx *clientTransaction) error {
		old, err := a.store.readAsset(a.id, ref)
		if err = cmp.Or(err, checkReplicaAcceptsAssets(tx)); err != nil {
			return err
		}
		var record assetRecord
		record, unusedBlob = attached.replace(old)
		tx.putItem(formatAssetItem(ref), &record)
		tx.markDurable()
		return a.setUploadNeeded(tx, ref, true)
	})
	return unusedBlob, err
}

// An uploadMarker is an item with no content.
type uploadMarker struct{}

// Code implements codec.Value.
func (uploadMarker) Code(*codec.Codec) {}

func (a *clientActor) setUploadNeeded(tx *clientTransaction, ref Digest, isNeeded bool) error {
	key := uploadItems + ref.String()
	switch isMarked, err := a.store.readItem(a.id, key, uploadMarker{}); {
	case err != nil || isMarked == isNeeded:
		return err
	case isNeeded:
		tx.record.queued.uploadCount++
		tx.putItem(key, uploadMarker{})
	default:
		tx.record.queued.uploadCount--
		tx.deleteItem(key)
	}
	return nil
}

// checkAssetsUploaded reports whether the server has the assets of this device that p refers to, or has refused one.
// If it may lack one, that is queued for upload.
func (a *clientActor) checkAssetsUploaded(p *pendingEvent) (isUploaded bool, refusal, err error) {
	if !mediatype.IsMultipart(p.ContentType) || p.isWithdrawn {
		return true, nil, nil
	}
	if p.assetWaitVersion == a.version {
		return false, nil, nil
	}
	offers := a.transfers.getOffers(a.session.conn, a.record.rollbacks.count)
	var missing []Digest
	parts, _ := p.Parts() // what cannot be parsed refers to nothing
	for _, part := range parts {
		if part.Asset == nil {
			continue
		}
		ref := part.Asset.Ref
		if refusal, isOffered := offers[ref]; refusal != nil {
			delete(offers, ref) // the next event offers it again
			return false, refusal, nil
		} else if isOffered {
			continue
		}
		if record, err := a.store.readAsset(a.id, ref); err != nil {
			return false, nil, err
		} else if record.isComplete {
			missing = append(missing, ref)
		}
	}
	if len(missing) == 0 {
		return true, nil, nil
	}
	defer a.Wake()
	err = a.update(func(tx *clientTransaction) error { return a.setUploadNeeded(tx, missing[0], true) })
	p.assetWaitVersion = a.version
	return false, nil, err
}

// startUpload sends the next asset that the server may lack, on a goroutine.
func (a *clientActor) startUpload() {
	t := &a.transfers
	if a.record.queued.uploadCount == 0 || t.cancelUpload != nil || !t.uploadRetry.IsDue(a.now) {
		return
	}
	ctx, cancel := context.WithCancel(a.session.conn.ctx)
	t.cancelUpload = cancel
	transfer, offers := a.newTransfer(), t.getOffers(a.session.conn, a.record.rollbacks.count)
	a.client.workers.Go(func() {
		ref, result := transfer.uploadNext(ctx)
		transfer.client.dialogs.Notify(transfer.id, func(current *clientActor) {
			if current == a {
				a.finishUpload(ref, result, offers)
			}
		})
	})
}

// isUploadRefused reports whether an upload has failed for good. A 404 concerns the dialog,
// and a 409 means that another device is sending the asset. A 429 is the quota, which waiting seldom frees.
func isUploadRefused(result error) bool {
	refusal := asRefusal(result)
	if refusal == nil || refusal.Status == StatusNotFound || refusal.Status == StatusConflict {
		return false
	}
	return refusal.Status == StatusOverLimit || !isRetryableStatus(refusal.Status)
}

func (a *clientActor) finishUpload(ref Digest, result error, offers map[Digest]error) {
	t := &a.transfers
	t.cancelUpload()
	t.cancelUpload = nil
	if errors.Is(result, ErrDamaged) {
		result = newRefusal(StatusInvalid, "%v", result)
	}
	if result != nil && !isUploadRefused(result) {
		if !errors.Is(result, &Error{Status: StatusConflict}) {
			a.slots.log.refusal = result
		}
		t.uploadRetry.Fail()
		return
	}
	a.slots.log.refusal = nil
	t.uploadRetry.Reset()
	if result == nil || len(a.queue.pending) > 0 { // a refusal would be stale for an event that comes later
		offers[ref] = result
	}
	if err := a.update(func(tx *clientTransaction) error { return a.setUploadNeeded(tx, ref, false) }); err != nil {
		a.handleLocalError(err)
	}
}

// An assetTransfer moves the assets of one dialog on one connection, from outside the actor.
type assetTransfer struct {
	client     *Client
	conn       *clientConn
	id, wireID ADID
}

func (a *clientActor) newTransfer() assetTransfer {
	return assetTransfer{a.client, a.session.conn, a.id, a.session.wireID}
}

// retrieve sends a RETRIEVE, with a number in one field if that is named, and returns its 2xx.
func (t assetTransfer) retrieve(ctx context.Context, ref Digest, field string, n int64) (*Message, error) {
	request := &Message{Method: MethodRetrieve}
	request.Set(fieldAssetRef, ref.String())
	if field != "" {
		request.setNumber(field, uint64(n))
	}
	responses := make(chan *Message, 1)
	if !t.client.dialogs.Notify(t.id, func(a *clientActor) {
		if a.newTransfer() == t {
			a.sendRequest(request, func(response *Message) { responses <- response })
		} else {
			responses <- nil
		}
	}) {
		return nil, ErrClosed
	}
	select {
	case response := <-responses:
		if response == nil {
			return nil, errResponseTimeout
		} else if !response.isSuccess() {
			return nil, response.getRefusal()
		}
		return response, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// newReporter returns a function that tells the dialog's subscribers how far a transfer has got.
func (t assetTransfer) newReporter(ref Digest, size int64) func(offset int64) {
	var lastReport time.Time
	return func(offset int64) {
		if offset == size || time.Since(lastReport) >= transferReportInterval {
			lastReport = time.Now()
			t.client.dialogs.Notify(t.id, func(a *clientActor) { a.subscribers.notify(Transfer{ref, offset, size}) })
		}
	}
}

func (t assetTransfer) uploadNext(ctx context.Context) (ref Digest, err error) {
	for item, err := range t.client.store.listItems(t.id, uploadItems) {
		if err != nil {
			return ref, err
		}
		ref.parse(strings.TrimPrefix(item.Key, uploadItems))
		return ref, t.upload(ctx, ref)
	}
	return ref, errors.New("acp: another process has sent the asset")
}

func (t assetTransfer) upload(ctx context.Context, ref Digest) error {
	record, err := t.client.store.readAsset(t.id, ref)
	if err != nil {
		return err
	}
	if err := t.conn.transferSlots.Acquire(ctx, 1); err != nil {
		return err
	}
	defer t.conn.transferSlots.Release(1)
	offer, err := t.retrieve(ctx, ref, fieldAssetSize, record.size)
	if err != nil {
		return err
	}
	offset, _ := offer.getNumber(fieldOffset)
	report := t.newReporter(ref, record.size)
	report(min(int64(offset), record.size))
	if int64(offset) >= record.size {
		return nil
	}
	src, sendErr := t.client.store.openBlob(ctx, t.id, ref, record, int64(offset))
	if sendErr == nil {
		header := assetHeader{t.wireID, ref, record.size, int64(offset)}
		sendErr = t.conn.sendAsset(ctx, src, header, offer.CSeq.Number, func(offset int64) error { report(offset); return nil })
		src.Close()
	}
	return t.awaitVerification(ctx, ref, record.size, offset, sendErr)
}

// awaitVerification polls the server, since only that can say that it has verified an asset, or why it has not.
func (t assetTransfer) awaitVerification(ctx context.Context, ref Digest, size int64, lastOffset uint64, sendErr error) error {
	const maxPollInterval = 50 * time.Millisecond
	for interval, lastProgress := time.Millisecond, time.Now(); time.Since(lastProgress) < T1 && wait.For(ctx, interval); interval = min(2*interval, maxPollInterval) {
		response, err := t.retrieve(ctx, ref, "", 0)
		if err != nil {
			return err
		}
		if offset, _ := response.getNumber(fieldOffset); int64(offset) == size {
			return nil
		} else if sendErr != nil {
			return sendErr
		} else if offset != lastOffset {
			lastOffset, lastProgress = offset, time.Now()
		}
	}
	return fmt.Errorf("acp: the server did not confirm the asset %s", ref)
}

// OpenAsset reads an asset of the dialog. If the store lacks it, it is fetched and verified first;
// the download resumes at its offset after a lost connection or a restart.
func (d *Dialog) OpenAsset(ctx context.Context, a Asset) (io.ReadCloser, error) {
	store := d.client.store
	record, err := store.readAsset(d.ID(), a.Ref)
	if err == nil && !record.isComplete {
		record, err = d.downloadAsset(ctx, a)
	}
	if err != nil {
		return nil, err
	}
	return store.openAsset(ctx, d.ID(), a, record)
}

// A permanentError is a failure of a download that a retry would not fix.
type permanentError struct{ error }

func (e *permanentError) Unwrap() error { return e.error }

// holdLink keeps a connection for the dialog, also if it is terminated, until release is called.
func (d *Dialog) holdLink() (release func()) {
	// If the dialog was closed and opened again, it has another actor.
	notifyActor := func(job func()) {
		d.client.dialogs.Notify(d.ID(), func(actor *clientActor) {
			if actor == d.actor {
				job()
			}
		})
	}
	notifyActor(func() { d.actor.transfers.downloadCount++ })
	return func() { notifyActor(d.actor.transfers.finishDownload) }
}

func (d *Dialog) downloadAsset(ctx context.Context, a Asset) (assetRecord, error) {
	defer d.holdLink()()
	for retry := (backoff.Backoff{}); ; {
		if err := d.tryDownload(ctx, a); err != nil {
			if ctx.Err() != nil || errors.As(err, new(*permanentError)) || d.client.isPermanent(err, &retry) {
				return assetRecord{}, err
			} else if !retry.Wait(ctx) {
				return assetRecord{}, withCause(context.Cause(ctx), err)
			}
		}
		if record, err := d.client.store.readAsset(d.ID(), a.Ref); err != nil || record.isComplete {
			return record, err
		}
	}
}

// A downloadAttempt is one request for the rest of an asset.
type downloadAttempt struct {
	assetTransfer
	record      assetRecord
	result      *downloadResult // belongs to the actor
	streamCount int             // of result, before the attempt
}

// tryDownload asks for the rest of an asset once, and waits for that stream to end.
func (d *Dialog) tryDownload(ctx context.Context, a Asset) error {
	attempt, err := d.await(ctx, nil, func(actor *clientActor) (downloadAttempt, bool, error) { return actor.prepareDownload(a) })
	if err != nil {
		return &permanentError{err}
	}
	offset, err := d.client.store.getResumeOffset(d.ID(), attempt.record)
	if err != nil || attempt.record.isComplete {
		return err
	}
	if err := attempt.conn.transferSlots.Acquire(ctx, 1); err != nil {
		return context.Cause(ctx)
	}
	defer attempt.conn.transferSlots.Release(1)
	response, err := attempt.retrieve(ctx, a.Ref, fieldOffset, offset)
	if errors.Is(err, &Error{Status: StatusInternalError}) {
		return &permanentError{err} // the server's copy is damaged
	} else if err != nil {
		return err
	}
	if size, _ := response.getNumber(fieldAssetSize); int64(size) != a.Size {
		return newAssetSizeError(int64(size), a.Size)
	}
	deadline := time.Now().Add(T1)
	defer time.AfterFunc(T1, d.actor.Wake).Stop()
	_, err = d.await(ctx, nil, func(actor *clientActor) (_ struct{}, done bool, err error) {
		switch {
		case actor.transfers.inbound[a.Ref] != nil:
		case attempt.result.streamCount != attempt.streamCount:
			done, err = true, attempt.result.err
		case actor.session.conn != attempt.conn || !time.Now().Before(deadline):
			err = fmt.Errorf("acp: the asset %s did not begin to arrive", a.Ref)
		}
		return struct{}{}, done, err
	})
	return err
}

// prepareDownload makes the record that lets a stream of an asset in, once the dialog can ask for it.
func (a *clientActor) prepareDownload(asset Asset) (attempt downloadAttempt, isReady bool, err error) {
	t := &a.transfers
	if a.record.queued.ending == endingDelete {
		return attempt, true, errDeleted
	}
	if !a.session.isConnected() || t.inbound[asset.Ref] != nil || a.alignment.phase != phaseActive && !a.record.log.terminated {
		return attempt, false, nil
	}
	if _, err := a.store.getBlobStore(); err != nil {
		return attempt, true, err
	}
	if t.downloads == nil {
		t.downloads = map[Digest]*downloadResult{}
	}
	result := cmp.Or(t.downloads[asset.Ref], new(downloadResult))
	t.downloads[asset.Ref] = result
	attempt = downloadAttempt{assetTransfer: a.newTransfer(), result: result, streamCount: result.streamCount}
	err = a.update(func(tx *clientTransaction) (err error) {
		if tx.record.isDeleted() {
			return errDeleted
		}
		record := &attempt.record
		if *record, err = a.store.readAsset(a.id, asset.Ref); err == nil && !record.isComplete && (record.blob == "" || record.size != asset.Size) {
			*record = assetRecord{size: asset.Size, blob: newBlobName()}
			tx.putItem(formatAssetItem(asset.Ref), record)
		}
		return err
	})
	return attempt, true, err
}

// Asset implements Receiver. It takes only what was requested.
func (c *clientConn) Asset(stream io.ReadCloser) {
	client := c.client
	if !client.addWorker() {
		stream.Close()
		return
	}
	defer client.workers.Done()
	in, err := c.acceptAsset(stream)
	defer in.close()
	id, isKnown := c.link.LookUpDialog(in.wireID)
	if err != nil || !isKnown {
		return
	}
	// The bookkeeping must not be abandoned with the stream, so it has no deadline.
	ctx := context.Background()
	attempt, err := client.dialogs.Call(ctx, id, func(a *clientActor) (downloadAttempt, error) { return a.beginDownload(in) })
	if err != nil {
		return
	}
	in.onProgress = assetTransfer{client, c, id, in.wireID}.newReporter(in.ref, in.size)
	result := in.writeBlob(client.store, id, attempt.record.blob)
	// If the client is closed, the next OpenAsset resumes at this offset.
	isUnused, _ := client.dialogs.Call(ctx, id, func(a *clientActor) (bool, error) { return a.finishDownload(in, attempt, result), nil })
	if isUnused {
		if err := client.store.removeBlob(id, attempt.record.blob); err != nil {
			client.logger.reportError(err)
		}
	}
}

func (a *clientActor) beginDownload(in *inboundAsset) (downloadAttempt, error) {
	record, err := a.store.readAsset(a.id, in.ref)
	result := a.transfers.downloads[in.ref]
	if err != nil || result == nil || record.blob == "" || record.size != in.size {
		return downloadAttempt{}, errNoAsset
	}
	if record.isComplete {
		*result = downloadResult{streamCount: result.streamCount + 1}
		return downloadAttempt{}, errNoAsset
	}
	a.transfers.inbound.add(in)
	return downloadAttempt{record: record, result: result}, nil
}

// finishDownload records the result of a stream, and reports whether no record names its blob any more.
func (a *clientActor) finishDownload(in *inboundAsset, attempt downloadAttempt, result error) (isUnused bool) {
	a.transfers.inbound.remove(in)
	err := errors.Join(result, a.update(func(tx *clientTransaction) error {
		record, err := a.store.readAsset(a.id, in.ref)
		isUnused = err == nil && record.blob != attempt.record.blob
		if err == nil && !isUnused && record.applyTransferResult(result) {
			tx.putItem(formatAssetItem(in.ref), &record)
			tx.markDurable()
		}
		return err
	}))
	if isDiskFull(err) {
		err = &permanentError{fmt.Errorf("acp: storing an asset: %w", err)}
	}
	*attempt.result = downloadResult{attempt.result.streamCount + 1, err}
	return isUnused
}
