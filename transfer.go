package acp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"iter"
	"strings"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wait"
)

// The bytes that both roles transfer outside the log: assets and live media.
// An asset is a blob in the store, and its assetRecord says whether that is complete.

const (
	// An asset is written in large chunks while its connection sends no entries, and otherwise in small ones with pauses.
	idleChunkSize = 256 << 10
	busyChunkSize = 32 << 10
	busyPeriod    = 100 * time.Millisecond
	maxChunkPause = time.Second

	// minAssetCost is the least that an asset counts for in a quota.
	minAssetCost = 4 << 10
)

var errNoAsset = newRefusal(StatusNotFound, "the dialog has no such asset")

// An assetRecord is the item of an asset. An empty asset needs no blob to exist.
type assetRecord struct {
	size       int64
	blob       string // "" if there is no such asset
	isComplete bool   // and verified
	refusal    Error  // of its last transfer to this side, unless Status is 0
}

// Code implements codec.Value.
func (a *assetRecord) Code(c *codec.Codec) {
	c.Number(&a.size)
	c.Text(&a.blob)
	c.Bool(&a.isComplete)
	c.Number(&a.refusal.Status)
	c.Text(&a.refusal.Reason)
}

func (a *assetRecord) getCost() int64 {
	if a.blob == "" {
		return 0
	}
	return max(a.size, minAssetCost)
}

// replace returns the record to keep when a has been attached over old, and the blob that is then unused.
func (a *assetRecord) replace(old assetRecord) (kept assetRecord, unusedBlob string) {
	switch {
	case old.blob == a.blob: // an earlier try has committed
		return old, ""
	case old.isComplete:
		return old, a.blob
	}
	return *a, old.blob
}

// applyTransferResult updates a for the way in which a transfer has ended, and reports whether that changed it.
func (a *assetRecord) applyTransferResult(result error) bool {
	refusal, isRefused := errors.AsType[*Error](result)
	switch {
	case a.isComplete || result != nil && !isRefused:
		return false
	case result == nil:
		a.isComplete = true
	case refusal.Status == StatusInvalid: // its bytes are gone, and a transfer elsewhere must not add to them
		*a = assetRecord{blob: newBlobName(), refusal: *refusal}
	default:
		a.refusal = *refusal
	}
	return true
}

func formatAssetItem(ref Digest) string { return assetItems + ref.String() }

func newBlobName() string { return strings.ToLower(rand.Text()) }

func (s *storage) readAsset(id ADID, ref Digest) (a assetRecord, err error) {
	_, err = s.readItem(id, formatAssetItem(ref), &a)
	return a, err
}

func (s *storage) getBlobStore() (BlobStore, error) {
	if blobs, ok := StoreAs[BlobStore](s.Store); ok {
		return blobs, nil
	}
	return nil, newRefusal(StatusNotImplemented, "the store holds no assets: it is no BlobStore, and has no Unwrap method that leads to one")
}

// attachAsset stores what src yields, and has save record it. save returns the blob that is then unused:
// the new one if the dialog already has those bytes, or the one that an unfinished transfer has left.
func (s *storage) attachAsset(ctx context.Context, id ADID, src io.Reader, a Asset, maxSize int64, save func(Digest, assetRecord) (unusedBlob string, err error)) (Asset, error) {
	a.ContentType = cmp.Or(syntax.TrimSpace(a.ContentType), "application/octet-stream")
	blobs, err := s.getBlobStore()
	if err = cmp.Or(err, checkContentType(a.ContentType)); err != nil {
		return Asset{}, err
	}
	record := assetRecord{blob: newBlobName(), isComplete: true}
	sum := sha256.New()
	record.size, err = blobs.WriteBlob(ctx, id, record.blob, 0, io.TeeReader(io.LimitReader(contextReader{ctx, src}, maxSize+1), sum))
	if err == nil && record.size > maxSize {
		err = newRefusal(StatusTooLarge, "an asset may have %d bytes", maxSize)
	}
	a.Ref, a.Size = Digest(sum.Sum(nil)), record.size
	var unusedBlob string
	if err == nil {
		unusedBlob, err = save(a.Ref, record)
	}
	if err != nil {
		unusedBlob = record.blob
	}
	if mayBeRecorded := isStoreError(err) || errors.Is(err, mailbox.ErrAbandoned); unusedBlob != "" && !mayBeRecorded {
		err = errors.Join(err, s.removeBlob(id, unusedBlob))
	}
	if err != nil {
		return Asset{}, fmt.Errorf("acp: attaching an asset: %w", err)
	}
	return a, nil
}

type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if r.ctx.Err() != nil {
		return 0, context.Cause(r.ctx)
	}
	return r.Reader.Read(p)
}

// openBlob reads the blob of a complete asset from an offset.
func (s *storage) openBlob(ctx context.Context, id ADID, ref Digest, record assetRecord, offset int64) (io.ReadCloser, error) {
	blobs, err := s.getBlobStore()
	if err != nil || record.size == 0 {
		return io.NopCloser(io.MultiReader()), err
	}
	blob, err := blobs.OpenBlob(ctx, id, record.blob, offset)
	if err != nil {
		return nil, wrapBlobError(ref, err)
	}
	return blob, nil
}

// wrapBlobError distinguishes a blob that is missing or short from a store that may recover.
func wrapBlobError(ref Digest, err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: asset %s is missing or cut short", ErrDamaged, ref)
	}
	return fmt.Errorf("acp: reading asset %s: %w", ref, err)
}

// openAsset reads a complete asset, and verifies its digest again at the end.
func (s *storage) openAsset(ctx context.Context, id ADID, a Asset, record assetRecord) (io.ReadCloser, error) {
	if record.size != a.Size {
		return nil, newAssetSizeError(record.size, a.Size)
	}
	blob, err := s.openBlob(ctx, id, a.Ref, record, 0)
	if err != nil {
		return nil, err
	}
	return &verifyingReader{blob, sha256.New(), a.Ref}, nil
}

func newAssetSizeError(actual, declared int64) *Error {
	return newRefusal(StatusInvalid, "the asset has %d bytes, but Asset-Size is %d", actual, declared)
}

type verifyingReader struct {
	io.ReadCloser
	sum hash.Hash
	ref Digest
}

func (r *verifyingReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	r.sum.Write(p[:n])
	if errors.Is(err, io.EOF) && Digest(r.sum.Sum(nil)) != r.ref {
		err = fmt.Errorf("%w: asset %s", ErrDamaged, r.ref)
	}
	return n, err
}

// getResumeOffset returns where a transfer can continue. That is the size only for a verified asset.
func (s *storage) getResumeOffset(id ADID, a assetRecord) (int64, error) {
	if a.isComplete || a.blob == "" {
		return a.size, nil
	}
	n, err := s.getBlobSize(id, a.blob)
	return max(0, min(n, a.size-1)), err
}

func (s *storage) getBlobSize(id ADID, blob string) (int64, error) {
	blobs, err := s.getBlobStore()
	if err != nil {
		return 0, err
	}
	n, err := blobs.BlobSize(context.Background(), id, blob)
	return n, s.wrapError(err)
}

// removeBlob removes a blob that no record names.
func (s *storage) removeBlob(id ADID, blob string) error {
	blobs, err := s.getBlobStore()
	if err != nil {
		return err
	}
	return blobs.RemoveBlob(context.Background(), id, blob)
}

// An assetHeader is the fields that start an asset stream.
type assetHeader struct {
	wireID       ADID
	ref          Digest
	size, offset int64
}

func (h assetHeader) String() string {
	return fmt.Sprintf("%s: %s\r\n%s: %s\r\n%s: %d\r\n%s: %d\r\n\r\n", fieldADID, h.wireID, fieldAssetRef, h.ref, fieldAssetSize, h.size, fieldOffset, h.offset)
}

func (r *Reader) readAssetHeader() (h assetHeader, err error) {
	p := headParser{m: new(Message), last: &r.last}
	if err := r.readHead(&p, false); err != nil {
		return h, err
	}
	if p.err != nil {
		return h, p.err
	}
	size, hasSize := p.m.getNumber(fieldAssetSize)
	offset, _ := p.m.getNumber(fieldOffset)
	h = assetHeader{wireID: p.m.ADID, size: int64(size), offset: int64(offset)}
	if h.wireID.IsZero() || !hasSize || offset > size || !h.ref.parse(p.m.Get(fieldAssetRef)) {
		return h, newRefusal(StatusBadRequest, "an asset stream needs ADID, Asset-Ref, Asset-Size, and an Offset within that size")
	}
	return h, nil
}

// sendAsset writes the blob src, from h.offset, to a new stream. cseq numbers the RETRIEVE that led to it.
// onProgress gets the offset after each chunk, and ends the transfer with its error.
func (c *connection) sendAsset(ctx context.Context, src io.Reader, h assetHeader, cseq uint64, onProgress func(offset int64) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.ctx, cancel)()
	stallTimer := time.AfterFunc(T2, cancel)
	defer stallTimer.Stop()

	stream, err := c.conn.OpenAsset(ctx, h.wireID, cseq)
	if err != nil {
		return err
	}
	if _, err := io.WriteString(stream, h.String()); err != nil {
		return err
	}
	buffer := make([]byte, min(idleChunkSize, h.size))
	for offset := h.offset; offset < h.size; {
		isBusy := time.Since(c.lastLogSendTime.Load()) < busyPeriod
		chunk := buffer[:min(int64(len(buffer)), h.size-offset)]
		if isBusy {
			chunk = chunk[:min(len(chunk), busyChunkSize)]
		}
		start := time.Now()
		if _, err := io.ReadFull(src, chunk); err != nil {
			return wrapBlobError(h.ref, err)
		}
		if _, err := stream.Write(chunk); err != nil {
			return err
		}
		offset += int64(len(chunk))
		if err := onProgress(offset); err != nil {
			return err
		}
		stallTimer.Reset(T2)
		// Not every binding has stream priorities, so the asset leaves the path to messages most of the time.
		if isBusy && !wait.For(ctx, min(3*time.Since(start), maxChunkPause)) {
			return ctx.Err()
		}
	}
	return stream.Close()
}

// An inboundAsset is an asset stream that is arriving. It is closed when it stalls, or when it is stopped.
type inboundAsset struct {
	assetHeader
	onProgress func(offset int64)

	ctx              context.Context
	stop             context.CancelFunc
	done             chan struct{}
	previous         <-chan struct{} // the done of the stream that it replaces, or nil
	src              *Reader
	remaining        int64
	stallTimer       *time.Timer
	lastProgressTime clock.AtomicTime
}

// acceptAsset reads the header of a stream. The caller closes the result in any case.
func (c *connection) acceptAsset(stream io.ReadCloser) (in *inboundAsset, err error) {
	in = &inboundAsset{src: NewReader(stream), done: make(chan struct{})}
	in.ctx, in.stop = context.WithCancel(c.ctx)
	context.AfterFunc(in.ctx, func() { stream.Close() })
	in.stallTimer = time.AfterFunc(T2, in.stop)
	in.assetHeader, err = in.src.readAssetHeader()
	in.remaining = in.size - in.offset
	in.lastProgressTime.SetNow()
	return in, err
}

func (in *inboundAsset) close() {
	in.stallTimer.Stop()
	in.stop()
	close(in.done)
}

// Read ends where the asset should, once it has seen that the stream does too.
func (in *inboundAsset) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	n, err := in.src.Read(p[:min(int64(len(p)), max(in.remaining, 1))])
	if in.remaining == 0 && n > 0 {
		return 0, newRefusal(StatusInvalid, "the asset is longer than its Asset-Size of %d", in.size)
	}
	in.remaining -= int64(n)
	in.recordProgress()
	in.onProgress(in.size - in.remaining)
	if errors.Is(err, io.EOF) && in.remaining > 0 {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

func (in *inboundAsset) recordProgress() {
	in.lastProgressTime.SetNow()
	in.stallTimer.Reset(T2)
}

// hashPrefix writes the stored bytes before the stream's offset to sum. That may take long, and counts as progress.
func (in *inboundAsset) hashPrefix(sum io.Writer, blobs BlobStore, id ADID, blob string) error {
	prefix, err := blobs.OpenBlob(in.ctx, id, blob, 0)
	if err != nil {
		return err
	}
	defer prefix.Close()
	for remaining := in.offset; remaining > 0 && err == nil; remaining -= idleChunkSize {
		_, err = io.CopyN(sum, contextReader{in.ctx, prefix}, min(remaining, idleChunkSize))
		in.recordProgress()
	}
	return err
}

var errTransferSuperseded = errors.New("acp: another transfer has completed or replaced the asset")

// writeBlob stores the stream, and verifies the whole asset.
// After a refusal the blob is gone; after any other error it keeps what has arrived.
func (in *inboundAsset) writeBlob(store *storage, id ADID, blob string) error {
	blobs, err := store.getBlobStore()
	if err != nil {
		return err
	}
	if in.previous != nil {
		<-in.previous
		// What that stream has verified must not be overwritten.
		if current, err := store.readAsset(id, in.ref); err != nil || current.isComplete || current.blob != blob {
			return cmp.Or(err, errTransferSuperseded)
		}
	}
	ctx := context.WithoutCancel(in.ctx) // what has arrived is kept
	sum := sha256.New()
	if in.offset > 0 {
		if err := in.hashPrefix(sum, blobs, id, blob); err != nil {
			return err
		}
	}
	_, err = blobs.WriteBlob(ctx, id, blob, in.offset, io.TeeReader(in, sum))
	if actual := Digest(sum.Sum(nil)); err == nil && actual != in.ref {
		err = newRefusal(StatusInvalid, "the asset's digest is %s, but Asset-Ref is %s", actual, in.ref)
	}
	if refusal, ok := errors.AsType[*Error](err); ok && refusal.Status == StatusInvalid {
		return cmp.Or(blobs.RemoveBlob(ctx, id, blob), error(refusal))
	}
	return err
}

// inboundAssets are the streams that a dialog is receiving.
type inboundAssets map[Digest]*inboundAsset

// isProgressing reports whether an asset is arriving now, and not from a peer that has gone silent.
func (all inboundAssets) isProgressing(ref Digest) bool {
	return all[ref] != nil && time.Since(all[ref].lastProgressTime.Load()) < 2*maxChunkPause
}

// add registers a stream, and stops the one that it replaces.
func (all *inboundAssets) add(in *inboundAsset) {
	if *all == nil {
		*all = inboundAssets{}
	}
	if old := (*all)[in.ref]; old != nil {
		old.stop()
		in.previous = old.done
	}
	(*all)[in.ref] = in
}

func (all inboundAssets) remove(in *inboundAsset) {
	if all[in.ref] == in {
		delete(all, in.ref)
	}
}

func (all inboundAssets) stopAll() {
	for _, in := range all {
		in.stop()
	}
}

// Live media is sent outside the log, which has only a meta entry for the start and the stop of a track.
const (
	trackType = "application/acp-track"
	// MaxFrame is the size of the largest frame of live media.
	MaxFrame     = 960
	maxTrackName = 64
)

// A Frame is one unit of live media.
type Frame struct {
	Track string
	// Number counts from 0. A number that is skipped was lost or late.
	Number uint64
	Data   []byte
}

// A Track sends live media. Frames are never retransmitted or stored, and late ones are dropped.
type Track struct {
	name        string
	stopContent Content
	appendEntry func(context.Context, Content) (Entry, error)
	// post passes a frame to the dialog, which calls onSent. It reports false if the dialog is not in memory.
	post func(frame datagram.Datagram, onSent func()) bool

	frameCount, queuedCount atomic.Int64
	isStopped, isStopLogged atomic.Bool
}

func (t *Track) start(ctx context.Context, name, contentType string) (*Track, error) {
	if !syntax.IsVisible(name) || len(name) > maxTrackName {
		return nil, newRefusal(StatusBadRequest, "the track name %s is not 1 to %d visible ASCII characters", syntax.Quote(name), maxTrackName)
	}
	if err := checkContentType(contentType); err != nil {
		return nil, err
	}
	if _, err := t.appendEntry(ctx, TrackChange{name, contentType, true}.toContent()); err != nil {
		return nil, err
	}
	t.name, t.stopContent = name, TrackChange{name, contentType, false}.toContent()
	t.stopContent.Key = "track/" + newCursor() // so that Stop can be repeated
	return t, nil
}

// Send sends a frame of at most [MaxFrame] bytes. It never blocks; while nobody is connected, frames are dropped.
func (t *Track) Send(frame []byte) error {
	switch {
	case t.isStopped.Load():
		return fs.ErrClosed
	case len(frame) > MaxFrame:
		return newRefusal(StatusTooLarge, "the frame has %d bytes, and the limit is %d", len(frame), MaxFrame)
	}
	d := datagram.Datagram{IsMedia: true, Name: t.name, Number: uint64(t.frameCount.Add(1) - 1), Data: bytes.Clone(frame), Time: time.Now()}
	onSent := func() { t.queuedCount.Add(-1) }
	if t.queuedCount.Add(1) > datagram.MaxQueuedFrames || !t.post(d, onSent) {
		onSent()
	}
	return nil
}

// Stop ends the track, and logs that once. After an error it may be called again.
func (t *Track) Stop(ctx context.Context) error {
	t.isStopped.Store(true)
	if t.isStopLogged.Load() {
		return nil
	}
	_, err := t.appendEntry(ctx, t.stopContent)
	if err == nil {
		t.isStopLogged.Store(true)
	}
	return err
}

// listFrames yields the frames of a dialog that are neither late nor out of order, until ctx ends or closed is closed.
func listFrames(ctx context.Context, hub *datagram.Hub, id ADID, closed <-chan struct{}) iter.Seq2[Frame, error] {
	const maxTracks = 256
	return func(yield func(Frame, error) bool) {
		frames, unsubscribe := hub.Subscribe(id)
		defer unsubscribe()
		newest := map[string]datagram.Datagram{}
		for {
			select {
			case f := <-frames:
				// After a second without frames a lower number is a restart of the track, not a reordered frame.
				last, isKnown := newest[f.Name]
				if f.IsLate() || isKnown && f.Number <= last.Number && f.Time.Sub(last.Time) < time.Second {
					continue
				}
				if len(newest) == maxTracks {
					clear(newest)
				}
				newest[f.Name] = f
				if !yield(Frame{f.Name, f.Number, bytes.Clone(f.Data)}, nil) {
					return
				}
			case <-ctx.Done():
				yield(Frame{}, context.Cause(ctx))
				return
			case <-closed:
				yield(Frame{}, ErrClosed)
				return
			}
		}
	}
}
