package acp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/quota"
)

// How a server reads part of a log for a client, and copies a prefix of one to a fork.

// findRecentStart returns the log as it was before its last count entries, or before the last maxPageBytes of them.
func findRecentStart(s *snapshot[serverRecord], count uint64) (Log, error) {
	log, size := s.record.log, 0
	for e, err := range s.listEntries(Range{From: log.tail.Seq - count + 1, To: log.tail.Seq, Reverse: true}) {
		if err != nil {
			return log, err
		} else if e.Position() != log.tail {
			break
		}
		log.retract(&e.Entry)
		if size += e.estimateSize(); size >= maxPageBytes || log.tail.Seq+count == s.record.log.tail.Seq {
			return log, nil
		}
	}
	return log, s.newMismatchError(log.tail.Seq)
}

// formatEntryPage returns up to count entries as APPEND messages, from last backwards. It has largeBody bytes at most, or one entry.
func formatEntryPage(s *snapshot[serverRecord], last Position, count uint64) (page []byte, err error) {
	log := &s.record.log
	if last.Seq < log.MinSeq() {
		return nil, nil
	}
	if isStored, err := s.contains(last); !isStored {
		return nil, cmp.Or(err, newNotInLogError(last.Seq))
	}
	first := max(log.MinSeq(), last.Seq-min(last.Seq, count)+1)
	for e, err := range s.listEntries(Range{From: first, To: last.Seq, Reverse: true}) {
		if err != nil {
			return nil, err
		} else if e.Position() != last {
			break
		}
		size := len(page)
		page, err = (&Message{Method: MethodAppend, URI: s.record.uri, ADID: s.id, Entry: e.Entry}).AppendBinary(page)
		if size > 0 && len(page) > largeBody {
			return bytes.Clone(page[:size]), err
		} else if err != nil || e.Seq == first || len(page) > largeBody {
			return page, err
		}
		last = e.getPrevious()
	}
	return nil, s.newMismatchError(last.Seq)
}

func newNotInLogError(seq uint64) error {
	return newRefusal(StatusConflict, "the server's log does not have that entry at Sequence %d", seq)
}

const (
	// forkTTL is how long an unfinished fork is kept after its last step.
	forkTTL = 10 * time.Minute
	// One step copies so many entries or bytes of them, or so many bytes of an asset.
	forkStepLength    = 1024
	forkStepSize      = 1 << 20
	forkAssetStepSize = 16 << 20

	forkItem     = "fork" // forkProgress
	reasonForked = "forked"
)

// A forkHost is the server of a forkJob.
type forkHost interface {
	// transactFork commits a transaction on a dialog that need not exist. appendEntry adds an entry in the agent's name.
	transactFork(ctx context.Context, id ADID, fill func(tx *transaction[serverRecord], appendEntry func(Entry) error) error) error
	selectAuthor(*serverRecord) Identity
	reserveQuota(*transaction[serverRecord], quota.Usage) error
	checkLogQuota(record *serverRecord, size int, multiple int64) error
	putAsset(tx *transaction[serverRecord], ref Digest, old, record assetRecord) error
}

// A forkJob copies a prefix in steps, each one transaction. Until the last step the fork's head has an empty log, and nobody
// can use it. Any server can continue from the stored progress, and several may do so at once.
type forkJob struct {
	host       forkHost
	store      *storage
	signatures *Signatures
	source     *snapshot[serverRecord]
	id         ADID
	last       Position // of the prefix; begin fills in a zero Hash

	copiedAssets map[Digest]bool
}

// forkProgress is the item of an unfinished fork.
type forkProgress struct {
	log        Log    // of the copied entries
	sourceHash Digest // of its tail in the source
	// The digests of the last question in the source and in the fork, by which an answer names it.
	sourceQuestion, question Digest
}

// Code implements codec.Value.
func (p *forkProgress) Code(c *codec.Codec) {
	p.log.code(c)
	c.Fixed(p.sourceHash[:])
	c.Fixed(p.sourceQuestion[:])
	c.Fixed(p.question[:])
}

var (
	errForkComplete   = errors.New("acp: the fork is complete")
	errForkRemoved    = newRefusal(StatusUnavailable, "the unfinished fork was removed")
	errForkUnfinished = newRefusal(StatusUnavailable, "the dialog is a fork that is not finished")
	errSourceChanged  = newRefusal(StatusConflict, "the source was deleted, discarded or rolled back during the fork")
)

// run makes at least one step, and continues until the deadline. A fork that cannot succeed is removed.
func (f *forkJob) run(ctx context.Context, deadline time.Time) (isComplete bool, err error) {
	if err = f.begin(ctx); err != nil {
		if errors.Is(err, errForkComplete) {
			return true, nil
		}
		return false, err
	}
	f.copiedAssets = map[Digest]bool{}
	for err = f.step(ctx); err == nil && time.Now().Before(deadline); {
		err = cmp.Or(context.Cause(ctx), f.step(ctx))
	}
	if errors.Is(err, errStaleSnapshot) {
		err = errSourceChanged
	}
	if refusal := asRefusal(err); refusal != nil && refusal.Status != StatusUnavailable || errors.Is(err, ErrDamaged) {
		if removal := f.update(ctx, func(tx *transaction[serverRecord]) error { tx.removeDialog(); return nil }); errors.Is(removal, errForkComplete) {
			err = removal // another server has finished it
		}
	}
	if errors.Is(err, errForkComplete) {
		return true, nil
	}
	return false, err
}

// begin creates the fork's head, unless an earlier call has.
func (f *forkJob) begin(ctx context.Context) error {
	source := &f.source.record
	if source.log.terminated && f.last.Seq == source.log.tail.Seq {
		f.last = Position{Seq: f.last.Seq - 1} // the fork does not end with its source
	}
	var stored Digest
	if err := f.host.transactFork(ctx, f.id, func(tx *transaction[serverRecord], _ func(Entry) error) (err error) {
		if tx.record.role == 0 {
			err = f.create(tx)
		}
		stored = tx.record.summary.getOrigin().Last.Hash
		switch {
		case err != nil:
			return err
		case !f.isTarget(&tx.record):
			return newRefusal(StatusConflict, "the ADID of the fork is in use")
		case !tx.record.summary.isUnfinishedFork:
			return errForkComplete
		}
		return nil
	}); err != nil {
		return err
	}
	f.last.Hash = stored
	return nil
}

func (f *forkJob) isTarget(record *serverRecord) bool {
	origin := record.summary.getOrigin()
	return origin.Dialog == f.source.id && origin.Last.Seq == f.last.Seq && (f.last.Hash == Digest{} || f.last.Hash == origin.Last.Hash) &&
		record.getOwner() == f.source.record.getOwner()
}

func (f *forkJob) create(tx *transaction[serverRecord]) error {
	source, progress := &f.source.record, forkProgress{log: *NewLog(f.id)}
	last := Position{Seq: f.last.Seq}
	if last.Seq != 0 {
		if last.Seq < source.log.MinSeq() || last.Seq > source.log.tail.Seq {
			return newRefusal(StatusInvalid, "the last entry of the prefix, %d, is not in the retained range [%d, %d]", last.Seq, source.log.MinSeq(), source.log.tail.Seq)
		}
		first, err := f.source.readEntry(source.log.MinSeq())
		if err == nil {
			last.Hash, err = f.source.readDigest(last.Seq)
		}
		if errors.Is(err, errStaleSnapshot) {
			return errSourceChanged
		} else if err != nil {
			return err
		} else if f.last.Hash != (Digest{}) && f.last != last {
			return newNotInLogError(last.Seq)
		}
		if base := source.log.base; base.Seq > 0 { // the log begins at a checkpoint
			progress.log, progress.sourceHash = Log{id: f.id, base: base, tail: base, checkpoint: first.getPreviousCheckpoint()}, base.Hash
		}
	}
	tx.record = serverRecord{owner: source.owner, presence: presenceRecord{ttlStart: tx.now}, dialogRecord: dialogRecord{
		role: serverRole, uri: source.uri, principal: source.principal, agent: source.agent, subject: source.subject,
		account: source.account, succession: source.succession, parent: source.parent, modalities: source.modalities,
		created: tx.now, updated: tx.now, ttl: forkTTL, log: *NewLog(f.id),
		summary: summary{origin: &ForkPoint{f.source.id, last}, isUnfinishedFork: true},
	}}
	tx.putItem(forkItem, &progress)
	tx.markDurable() // no blob may outlast the head
	return f.host.reserveQuota(tx, quota.Usage{Dialogs: 1})
}

// update commits a transaction, if the fork is still unfinished.
func (f *forkJob) update(ctx context.Context, fill func(*transaction[serverRecord]) error) error {
	return f.host.transactFork(ctx, f.id, func(tx *transaction[serverRecord], _ func(Entry) error) error {
		if err := f.checkUnfinished(tx); err != nil {
			return err
		}
		return fill(tx)
	})
}

func (f *forkJob) checkUnfinished(tx *transaction[serverRecord]) error {
	switch {
	case !f.isTarget(&tx.record):
		return errForkRemoved
	case !tx.record.summary.isUnfinishedFork:
		return errForkComplete
	}
	tx.record.presence.ttlStart = tx.now
	tx.markDirty()
	return nil
}

func (f *forkJob) readProgress() (progress forkProgress, err error) {
	found, err := f.store.readItem(f.id, forkItem, &progress)
	if err == nil && !found {
		err = errForkRemoved
	}
	return progress, err
}

// step copies some entries or part of an asset, or finishes the fork: then it returns errForkComplete.
func (f *forkJob) step(ctx context.Context) error {
	progress, err := f.readProgress()
	switch {
	case err != nil:
		return f.update(ctx, func(*transaction[serverRecord]) error { return err }) // it may be complete
	case progress.log.tail.Seq == f.last.Seq:
		if latest, err := f.source.readLatest(); err != nil || !latest.exists() { // its assets would have seemed to be missing
			return cmp.Or(err, error(errSourceChanged))
		}
		return cmp.Or(f.host.transactFork(ctx, f.id, f.finish), errForkComplete)
	}
	entries, assets, err := f.readEntries(&progress)
	if err != nil {
		return err
	}
	for _, ref := range assets {
		if !f.copiedAssets[ref] {
			return f.copyAsset(ctx, ref)
		}
	}
	return f.commitEntries(ctx, progress, entries)
}

// readEntries returns the source's next entries, and the assets of the last: the others have none.
func (f *forkJob) readEntries(progress *forkProgress) (entries []Entry, assets []Digest, err error) {
	previous, size := Position{progress.log.tail.Seq, progress.sourceHash}, 0
	to := min(f.last.Seq, previous.Seq+forkStepLength)
	for e, err := range f.source.listEntries(Range{From: previous.Seq + 1, To: to}) {
		if err != nil {
			return nil, nil, err
		} else if e.getPrevious() != previous || e.Seq == f.last.Seq && e.Hash != f.last.Hash {
			return nil, nil, errSourceChanged
		}
		entries, previous, size = append(entries, e.Entry), e.Position(), size+e.estimateSize()
		if mediatype.IsMultipart(e.ContentType) {
			parts, _ := e.Parts() // a malformed body refers to no asset
			for _, part := range parts {
				if part.Asset != nil {
					assets = append(assets, part.Asset.Ref)
				}
			}
		}
		if e.Seq == to || size >= forkStepSize || len(assets) > 0 {
			return entries, assets, nil
		}
	}
	return nil, nil, f.source.newMismatchError(previous.Seq + 1)
}

// relink makes e the next entry of the fork. A checkpoint names its dialog, so the digests differ from the first one on.
// A signature names it too. The agent signs its entries again, and vouches for the principal's with the entry after the prefix.
func (f *forkJob) relink(progress *forkProgress, e *Entry, agent Identity) error {
	log, isAgent := &progress.log, f.source.record.isAgent(e.Author)
	progress.sourceHash, e.Signature = e.Hash, ""
	if isAgent {
		e.Author = agent
	}
	if e.isCheckpoint() {
		e.Body = formatCheckpoint(log.id, log.tail, log.checkpoint)
	} else if progress.question != progress.sourceQuestion && e.Type == Input {
		e.ContentType = strings.Replace(e.ContentType, progress.sourceQuestion.String(), progress.question.String(), 1)
	}
	*e = log.Next(*e)
	log.extend(e)
	if e.IsQuestion() {
		progress.sourceQuestion, progress.question = progress.sourceHash, e.Hash
	}
	if isAgent {
		return f.signatures.signEntry(f.id, e)
	}
	return nil
}

func (f *forkJob) commitEntries(ctx context.Context, progress forkProgress, entries []Entry) error {
	start, source := progress.log.tail, f.source.record
	agent, keyItems, size := f.host.selectAuthor(&source), make([]string, len(entries)), 0
	for i := range entries {
		e := &entries[i]
		if item := source.formatKeyItem(e); item != "" {
			var index keyIndex
			if _, err := f.store.readItem(f.source.id, item, &index); err != nil {
				return err
			} else if index.seq == e.Seq { // or else the key was a turn's
				keyItems[i] = item
			}
		}
		if err := f.relink(&progress, e, agent); err != nil {
			return err
		}
		size += e.estimateSize()
	}
	return f.update(ctx, func(tx *transaction[serverRecord]) error {
		if stored, err := f.readProgress(); err != nil || stored.log.tail != start {
			return err // another call has made this step
		}
		if err := f.host.checkLogQuota(&tx.record, size, 1); err != nil {
			return err
		}
		for i := range entries {
			tx.record.countEntry(&entries[i])
			tx.putEntry(&entries[i], 0)
			tx.putIndex(keyItems[i], &entries[i], entries[i].Seq)
		}
		tx.record.succession = source.succession
		tx.updatePreview()
		tx.putItem(forkItem, &progress)
		return nil
	})
}

// copyAsset copies the next part of an asset. One that the source does not have in full is left out.
func (f *forkJob) copyAsset(ctx context.Context, ref Digest) error {
	source, err := f.store.readAsset(f.source.id, ref)
	if err != nil || !source.isComplete {
		f.copiedAssets[ref] = true
		return err
	}
	var record assetRecord
	if err := f.update(ctx, func(tx *transaction[serverRecord]) (err error) {
		if record, err = f.store.readAsset(f.id, ref); err != nil || record.blob != "" {
			return err
		}
		record = assetRecord{size: source.size, blob: newBlobName(), isComplete: source.size == 0}
		return f.host.putAsset(tx, ref, assetRecord{}, record)
	}); err != nil {
		return err
	}
	if f.copiedAssets[ref] = record.isComplete; record.isComplete {
		return nil
	}
	end, copyErr := f.copyBlob(ctx, ref, source, record)
	err = f.update(context.WithoutCancel(ctx), func(tx *transaction[serverRecord]) error {
		stored, err := f.store.readAsset(f.id, ref)
		if err == nil && stored.blob != record.blob {
			err = errForkRemoved // and begun again
		} else if err == nil && end == record.size {
			stored.isComplete = true
			tx.putItem(formatAssetItem(ref), &stored)
		}
		return err
	})
	if err == error(errForkRemoved) { //nolint:errorlint // errors.Is would match any 503
		_ = f.store.removeBlob(f.id, record.blob) // it may have been written after the purge
	}
	f.copiedAssets[ref] = end == record.size
	return cmp.Or(err, copyErr)
}

// copyBlob continues the blob of a record, and returns how far it then reaches.
func (f *forkJob) copyBlob(ctx context.Context, ref Digest, source, record assetRecord) (end int64, err error) {
	offset, err := f.store.getResumeOffset(f.id, record)
	if err != nil {
		return 0, err
	}
	src, err := f.store.openBlob(ctx, f.source.id, ref, source, offset)
	if err == nil {
		defer src.Close()
		blobs, _ := f.store.getBlobStore() // it has just been read from
		size := min(record.size-offset, forkAssetStepSize)
		if end, err = blobs.WriteBlob(ctx, f.id, record.blob, offset, io.LimitReader(src, size)); err == nil && end < size {
			err = wrapBlobError(ref, io.EOF)
		}
	}
	if err != nil {
		return 0, f.source.classifyError(f.store.wrapReadError(ctx, err))
	}
	return offset + end, nil
}

// finish gives the fork its log, and closes the turns that the prefix leaves open, so that none runs again.
func (f *forkJob) finish(tx *transaction[serverRecord], appendEntry func(Entry) error) error {
	if err := f.checkUnfinished(tx); err != nil {
		return err
	}
	progress, err := f.readProgress()
	if err != nil || progress.log.tail.Seq != f.last.Seq {
		return cmp.Or(err, error(errForkRemoved))
	}
	record := &tx.record
	record.log, record.ttl, record.summary.isUnfinishedFork = progress.log, f.source.record.ttl, false
	tx.deleteItem(forkItem)
	copied, err := metadata.Apply(f.source.record.summary.metadata, metadata.Update{Archived: new(false)})
	setMetadata(tx, copied)
	body := fmt.Appendf(nil, "ADID: %s\nPrefix-Seq: %d\nPrefix-Hash: %s\n", f.source.id, f.last.Seq, f.last.Hash)
	if err := cmp.Or(err, appendEntry(newEntry(System, forkType, body))); err != nil {
		return err
	}
	for _, input := range record.log.OpenInputs() {
		if err := appendEntry(newAbortEntry(input, causeOther, reasonForked, Content{}, 0)); err != nil {
			return err
		}
	}
	record.callbacks = callbackQueue{} // those turns were never the fork's
	return nil
}
