package acp

import (
	"bytes"
	"cmp"
	"crypto"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/signature"
	"github.com/acp/acp/internal/syntax"
)

// A log: its entries, the hash chain that links them, and their signatures.

// A Digest is a SHA-256 hash. The zero value is GENESIS, the digest before the first entry.
type Digest [sha256.Size]byte

var base64URL = syntax.Base64URL

// ParseDigest reads "sha256-" and 43 base64url characters.
func ParseDigest(s string) (d Digest, err error) {
	if !d.parse(s) {
		return Digest{}, fmt.Errorf("%s is not a digest", syntax.Quote(s))
	}
	return d, nil
}

func (d *Digest) parse(s string) bool { return d.parseBytes([]byte(s)) }

func (d *Digest) parseBytes(text []byte) bool {
	return syntax.ParseDigest((*[sha256.Size]byte)(d), text)
}

func (d Digest) appendText(b []byte) []byte { return syntax.AppendDigest(b, d) }

// String returns the text form of d.
func (d Digest) String() string { return string(d.appendText(nil)) }

// MarshalText implements [encoding.TextMarshaler].
func (d Digest) MarshalText() ([]byte, error) { return d.appendText(nil), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Digest) UnmarshalText(text []byte) (err error) {
	*d, err = ParseDigest(string(text))
	return err
}

// A Position is a Sequence in a log, with the digest of that entry. The zero value is the empty log.
type Position struct {
	Seq  uint64
	Hash Digest
}

func (p *Position) code(c *codec.Codec) {
	c.Number(&p.Seq)
	c.Fixed(p.Hash[:])
}

// A ForkPoint says where a fork came from. It is zero for any other dialog.
type ForkPoint struct {
	// Dialog is the source's ADID on the server.
	Dialog ADID
	// Last is the source's last entry that the fork has. Its Seq is the same in both.
	Last Position
}

// An EntryType says what kind of event an entry is.
type EntryType string

// The types of entry.
const (
	Input  EntryType = "input"  // from the principal; starts a turn
	Output EntryType = "output" // from the agent
	Meta   EntryType = "meta"   // from either; starts nothing
	Abort  EntryType = "abort"  // closes a turn that was cancelled or failed
	System EntryType = "system" // a checkpoint, or the end of the dialog
)

var entryTypes = [...]EntryType{Input, Output, Meta, Abort, System}

// An Entry is one whole event in a dialog's log. Do not change its Body: it may be shared.
type Entry struct {
	Seq         uint64
	Prev, Hash  Digest
	Type        EntryType
	Author      Identity
	Timestamp   string // RFC 3339, as its author wrote it; it orders nothing
	ContentType string
	Body        []byte

	// These three are outside Hash. Only a Signature protects the first two.
	Cursor    string // names the event, and survives renumbering
	Target    uint64 // the input whose turn this entry closes, or 0
	Signature string

	// Unverified marks an entry of a replica that lies before a [Gap], where the chain no longer reaches.
	Unverified bool

	// shown is what this device was shown of a turn that it cancelled, if the Abort entry has less.
	shown *Content
}

// Sum computes what e.Hash should be: the SHA-256 of
//
//	Prev-Hash LF Sequence LF Entry-Type LF Author LF Timestamp LF Content-Type LF body
func (e *Entry) Sum() (d Digest) {
	var buffer [512]byte
	b := append(e.Prev.appendText(buffer[:0]), '\n')
	b = append(strconv.AppendUint(b, e.Seq, 10), '\n')
	for _, s := range [...]string{string(e.Type), string(e.Author), e.Timestamp, e.ContentType} {
		b = append(append(b, s...), '\n')
	}
	h := sha256.New()
	h.Write(b)
	h.Write(e.Body)
	h.Sum(d[:0])
	return d
}

// Position returns the Sequence and the digest of e.
func (e Entry) Position() Position { return Position{e.Seq, e.Hash} }

// getPrevious returns the position that e claims to follow.
func (e *Entry) getPrevious() Position { return Position{e.Seq - 1, e.Prev} }

// Time returns e.Timestamp as a time.
func (e Entry) Time() time.Time {
	t, _ := syntax.ParseTimestamp(e.Timestamp) // checked when the entry was read
	return t
}

// Key returns the [Content.Key] that e was appended with, or "".
func (e Entry) Key() string {
	if key, ok := strings.CutPrefix(e.Cursor, keyPrefix); ok {
		return key
	}
	return ""
}

func (e *Entry) hasSameContent(o *Entry) bool {
	return e.Type == o.Type && e.ContentType == o.ContentType && bytes.Equal(e.Body, o.Body)
}

// sumContent returns a digest of the fields that hasSameContent compares, for use after the entry is discarded.
func (e *Entry) sumContent() Digest {
	return (&Entry{Type: e.Type, ContentType: e.ContentType, Body: e.Body}).Sum()
}

// estimateSize returns the approximate size of e in bytes.
func (e *Entry) estimateSize() int {
	return 104 + len(e.Body) + len(e.Author) + len(e.Timestamp) + len(e.ContentType) + len(e.Cursor) + len(e.Signature)
}

func newEntry(t EntryType, contentType string, body []byte) Entry {
	return Entry{Type: t, ContentType: contentType, Body: body, Cursor: newCursor(), Timestamp: syntax.FormatNow()}
}

// newCursor returns 96 random bits. A cursor must be unique, but is no secret.
func newCursor() string {
	random := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(make([]byte, 0, 12), rand.Uint64()), rand.Uint32())
	return string(base64URL.AppendEncode(make([]byte, 0, 16), random))
}

// The entries that the server writes itself. Their bodies are "Name: value" lines.
const (
	checkpointType = "application/acp-checkpoint"
	terminateType  = "application/acp-terminate"
	abortType      = "application/acp-abort"
	forkType       = "application/acp-fork"
)

func formatCheckpoint(id ADID, prefix Position, previous uint64) []byte {
	return fmt.Appendf(nil, "ADID: %s\nPrefix-Seq: %d\nPrefix-Hash: %s\nPrevious-Checkpoint: %d\n", id, prefix.Seq, prefix.Hash, previous)
}

func (e *Entry) isCheckpoint() bool  { return e.Type == System && e.ContentType == checkpointType }
func (e *Entry) isTermination() bool { return e.Type == System && e.ContentType == terminateType }

func (e *Entry) getPreviousCheckpoint() uint64 {
	n, _ := syntax.ParseNumber(syntax.GetBodyField(e.Body, "Previous-Checkpoint"))
	return n
}

func newTerminationEntry(from Identity, reason string) Entry {
	return newEntry(System, terminateType, fmt.Appendf(nil, "From: %s\nReason: %s\n", from, syntax.FormatReason(reason)))
}

// An abortCause says who ended a turn. An Abort entry names it only where its Reason would suggest the other.
type abortCause string

const (
	causeCancel abortCause = "cancel" // the principal
	causeOther  abortCause = "other"

	fieldCause      = "Cause"
	reasonCancelled = "cancelled"
)

func getDefaultCause(reason string) abortCause {
	if reason == reasonCancelled {
		return causeCancel
	}
	return causeOther
}

// newAbortEntry closes the turn of an input. It keeps as much of what was shown as fits in maxBody.
func newAbortEntry(input uint64, cause abortCause, reason string, shown Content, maxBody int) Entry {
	reason = syntax.FormatReason(reason)
	body := fmt.Appendf(nil, "Target-Seq: %d\nReason: %s\n", input, reason)
	if cause != getDefaultCause(reason) {
		body = fmt.Appendf(body, "%s: %s\n", fieldCause, cause)
	}
	if len(shown.Body) > 0 {
		body = fmt.Appendf(body, "Content-Type: %s\n\n", shown.ContentType)
		body = append(body, mediatype.TrimPartialCharacter(shown.ContentType, shown.Body[:min(len(shown.Body), max(0, maxBody-len(body)))])...)
	}
	e := newEntry(Abort, abortType, body)
	e.Target = input
	return e
}

// An AbortError says that a turn ended without a reply.
//
// An agent returns one to give the principal a Reason; the text of any other error stays on the server.
type AbortError struct {
	Reason string
	// Shown is the part of the reply that had been streamed. The server fills it in. If a server lost
	// it in a crash, the device that cancelled the turn still has what it was shown, unverified.
	Shown Content

	isCancelled bool
}

// Error returns the reason.
func (e *AbortError) Error() string { return "acp: the turn was aborted: " + e.Reason }

// Is matches [ErrCancelled] if the principal cancelled the turn.
func (e *AbortError) Is(target error) bool {
	return target == ErrCancelled && e.isCancelled
}

// Err returns an [*AbortError] if e is an [Abort] entry, and otherwise nil.
func (e Entry) Err() error {
	if e.Type != Abort {
		return nil
	}
	cause, reason := e.getAbortCause()
	return &AbortError{reason, e.getShown(), cause == causeCancel}
}

func (e *Entry) getAbortCause() (cause abortCause, reason string) {
	reason = syntax.FormatReason(syntax.GetBodyField(e.Body, fieldReason))
	return cmp.Or(abortCause(syntax.GetBodyField(e.Body, fieldCause)), getDefaultCause(reason)), reason
}

// getShown returns the part of the reply that an Abort entry keeps.
func (e *Entry) getShown() Content {
	if e.shown != nil {
		return Content{ContentType: e.shown.ContentType, Body: bytes.Clone(e.shown.Body)}
	}
	contentType := syntax.GetBodyField(e.Body, fieldContentType)
	_, body, _ := bytes.Cut(e.Body, []byte("\n\n"))
	return Content{ContentType: contentType, Body: mediatype.TrimPartialCharacter(contentType, body)}
}

// maxOpenInputs bounds the open turns that a Log tracks.
const maxOpenInputs = 4096

// A Log is the head of a dialog's hash chain: all that is needed to extend the chain and to check it.
// It holds no entries, so its size does not grow with the dialog. A copy is independent of the original.
type Log struct {
	id         ADID
	base       Position // just before Min-Seq
	tail       Position
	checkpoint uint64
	open       []uint64 // inputs whose turn is not closed, in order; copied on write
	terminated bool
	isPartial  bool // it began after base with the inputs that were open there, so open may have lower ones
}

// NewLog returns the empty log of a dialog.
func NewLog(id ADID) *Log { return &Log{id: id} }

// Tail returns the position of the last entry.
func (l *Log) Tail() Position { return l.tail }

// MinSeq returns the Sequence from which the chain is unbroken.
func (l *Log) MinSeq() uint64 { return l.base.Seq + 1 }

// Terminated reports whether the log ends in the end-of-dialog entry.
func (l *Log) Terminated() bool { return l.terminated }

// OpenInputs returns the Sequences of the inputs whose turn is not closed, in order.
func (l *Log) OpenInputs() []uint64 { return append([]uint64(nil), l.open...) }

// MarshalBinary returns l in a form that [Log.UnmarshalBinary] restores. It has a checksum, and no entries.
func (l *Log) MarshalBinary() ([]byte, error) {
	var c codec.Codec
	l.code(&c)
	return c.Seal(0, 0), nil
}

// UnmarshalBinary restores a saved log. The error matches [ErrDamaged].
func (l *Log) UnmarshalBinary(data []byte) error {
	var restored Log
	c := codec.NewDecoder(data, 0)
	isEmpty := !c.HasMore()
	restored.code(&c)
	if isEmpty || c.IsDamaged() {
		return fmt.Errorf("%w: the %d bytes are not a saved Log", ErrDamaged, len(data))
	}
	*l = restored
	return nil
}

func (l *Log) code(c *codec.Codec) {
	c.Fixed(l.id[:])
	l.base.code(c)
	l.tail.code(c)
	c.Number(&l.checkpoint)
	c.Bool(&l.terminated)
	for i := range c.List(&l.open) {
		c.Number(&l.open[i])
	}
}

// Next returns e numbered and hashed as the next entry. It does not append it.
func (l *Log) Next(e Entry) Entry {
	l.link(&e)
	return e
}

// link is Next in place.
func (l *Log) link(e *Entry) {
	e.Seq, e.Prev = l.tail.Seq+1, l.tail.Hash
	e.Hash = e.Sum()
}

// Checkpoint returns a checkpoint of the log so far, which the server passes to Next.
func (l *Log) Checkpoint(author Identity) Entry {
	e := newEntry(System, checkpointType, formatCheckpoint(l.id, l.tail, l.checkpoint))
	e.Author = author
	return e
}

// Append checks that e is well formed and follows the tail, and makes it the tail. The error is a [*ChainError].
func (l *Log) Append(e Entry) error {
	_, timestampErr := syntax.ParseTimestamp(e.Timestamp)
	switch digestErr := e.checkDigest(); {
	case digestErr != nil:
		return digestErr
	case !slices.Contains(entryTypes[:], e.Type):
		return newChainError(e.Seq, "Entry-Type must be one of %v, got %s", entryTypes, syntax.Quote(e.Type))
	case e.Author == "":
		return newChainError(e.Seq, "Author is missing")
	case timestampErr != nil:
		return newChainError(e.Seq, "Timestamp must be RFC 3339, got %s", syntax.Quote(e.Timestamp))
	case e.Seq == l.tail.Seq+1 && e.Target != 0 && (e.Type != Output && e.Type != Abort || !l.mayBeOpen(e.Target)):
		return newChainError(e.Seq, "it cannot close the turn of entry %d", e.Target)
	}
	return l.appendVerified(&e)
}

// mayBeOpen is isOpen, and also true for an input that is too old for l to know.
func (l *Log) mayBeOpen(input uint64) bool {
	return l.isOpen(input) || input < l.MinSeq() || len(l.open) > maxOpenInputs/2
}

// appendVerified is Append for an entry that has been parsed or made by Next, and whose digest is already verified.
func (l *Log) appendVerified(e *Entry) error {
	switch {
	case e.Seq != l.tail.Seq+1:
		return newChainError(e.Seq, "Sequence mismatch: expected %d", l.tail.Seq+1)
	case e.Prev != l.tail.Hash:
		return newLinkError(e, l.tail.Hash)
	case l.terminated:
		return newChainError(e.Seq, "it follows the end of the dialog")
	case e.isCheckpoint() && !bytes.Equal(e.Body, formatCheckpoint(l.id, l.tail, l.checkpoint)):
		return newChainError(e.Seq, "the checkpoint does not describe the log of dialog %s", l.id)
	}
	l.extend(e)
	return nil
}

func (l *Log) extend(e *Entry) {
	l.tail = e.Position()
	switch {
	case e.Type == Input:
		kept := l.open[max(0, len(l.open)+1-maxOpenInputs):]
		l.open = append(slices.Clip(kept), e.Seq)
	case e.Target != 0:
		if i, found := slices.BinarySearch(l.open, e.Target); found {
			l.open = append(l.open[:i:i], l.open[i+1:]...)
		}
	case e.isCheckpoint():
		l.checkpoint = e.Seq
	case e.isTermination():
		l.terminated = true
	}
}

// Truncate undoes Append for the last entries of the log, which are given in order.
// If they are not those, it changes nothing and returns a [*ChainError].
func (l *Log) Truncate(last ...Entry) error {
	truncated := *l
	for _, e := range slices.Backward(last) {
		if e.Position() != truncated.tail || e.Seq < truncated.MinSeq() {
			return newChainError(e.Seq, "it is not the last entry of the retained range [%d, %d]", truncated.MinSeq(), truncated.tail.Seq)
		}
		if err := e.checkDigest(); err != nil {
			return err
		}
		truncated.retract(&e)
	}
	*l = truncated
	return nil
}

// retract undoes extend for the tail e.
func (l *Log) retract(e *Entry) {
	l.tail, l.terminated = e.getPrevious(), false
	switch {
	case e.Type == Input:
		i, _ := slices.BinarySearch(l.open, e.Seq)
		l.open = l.open[:i:i]
	case e.Target > l.base.Seq || e.Target != 0 && l.isPartial:
		if i, found := slices.BinarySearch(l.open, e.Target); !found {
			l.open = slices.Insert(slices.Clip(l.open), i, e.Target)
		}
	case e.isCheckpoint():
		l.checkpoint = e.getPreviousCheckpoint()
	}
}

// Restart starts the chain again at a checkpoint, for a reader that lacks the entries before it.
func (l *Log) Restart(checkpoint Entry) error {
	if !checkpoint.isCheckpoint() || checkpoint.getPreviousCheckpoint() >= checkpoint.Seq {
		return &ChainError{checkpoint.Seq, "a log starts at entry 1 or at a checkpoint"}
	}
	restarted := Log{id: l.id, base: checkpoint.getPrevious(), tail: checkpoint.getPrevious(), checkpoint: checkpoint.getPreviousCheckpoint()}
	if err := restarted.Append(checkpoint); err != nil {
		return err
	}
	*l = restarted
	return nil
}

// Discard raises Min-Seq to a checkpoint of this log that both sides have stored.
// It does nothing, and reports false, unless the entry is such a checkpoint and lies below every open input.
func (l *Log) Discard(checkpoint Entry) bool {
	seq := checkpoint.Seq
	if seq <= l.MinSeq() || seq > l.checkpoint || len(l.open) > 0 && l.open[0] < seq {
		return false
	}
	body := formatCheckpoint(l.id, checkpoint.getPrevious(), checkpoint.getPreviousCheckpoint())
	if !checkpoint.isCheckpoint() || !bytes.Equal(checkpoint.Body, body) || checkpoint.checkDigest() != nil || seq == l.tail.Seq && checkpoint.Hash != l.tail.Hash {
		return false
	}
	l.base = checkpoint.getPrevious()
	return true
}

func (l *Log) isOpen(input uint64) bool {
	_, found := slices.BinarySearch(l.open, input)
	return found
}

// A ChainError names the first entry that fails a check. It matches [ErrBrokenChain].
type ChainError struct {
	Seq    uint64
	Reason string
}

func newChainError(seq uint64, format string, args ...any) *ChainError {
	return &ChainError{seq, fmt.Sprintf(format, args...)}
}

func newLinkError(e *Entry, expected Digest) *ChainError {
	return newChainError(e.Seq, "Prev-Hash mismatch: expected %s, got %s", expected, e.Prev)
}

func (e *Entry) checkDigest() *ChainError {
	if e.Sum() != e.Hash {
		return &ChainError{e.Seq, "Entry-Hash is not the digest of the entry"}
	}
	return nil
}

// Error returns the Sequence and the reason.
func (e *ChainError) Error() string { return fmt.Sprintf("acp: entry %d: %s", e.Seq, e.Reason) }

// Unwrap returns [ErrBrokenChain].
func (e *ChainError) Unwrap() error { return ErrBrokenChain }

// Signatures says how a client or server signs its entries and checks its peer's.
// A digest shows that two replicas agree; only a signature shows who wrote an entry.
type Signatures struct {
	// Signer, an Ed25519 key, signs every entry that this side writes.
	Signer crypto.Signer
	// Keys returns the keys that an author may have signed with. If it is set, every signature
	// that arrives is checked. For an author that has none, return no keys or an error that matches
	// [ErrInvalid] or [ErrNotFound]. Any other error is temporary: the entry is checked again later.
	Keys func(author Identity) ([]ed25519.PublicKey, error)
	// Require refuses entries without a signature. It needs Keys.
	Require bool
}

func (s *Signatures) validate() error {
	if s.Require && s.Keys == nil {
		return errors.New("acp: Signatures.Require needs Signatures.Keys")
	}
	return checkEd25519("Signatures.Signer", s.Signer)
}

// checkEd25519 refuses an option that is set to another kind of key.
func checkEd25519(option string, signer crypto.Signer) error {
	if signer == nil {
		return nil
	}
	if _, ok := signer.Public().(ed25519.PublicKey); !ok {
		return fmt.Errorf("acp: %s is not an Ed25519 key", option)
	}
	return nil
}

// signEntry signs e, which has its position in the log, if there is a Signer.
func (s *Signatures) signEntry(id ADID, e *Entry) error {
	e.Signature = ""
	if s.Signer == nil {
		return nil
	}
	field, err := signText(s.Signer, signature.FormatEntryBase(id, e.Hash, e.Cursor, e.Target))
	e.Signature = field
	return err
}

// signText returns the Signature field for a text.
func signText(signer crypto.Signer, text []byte) (string, error) {
	field, err := signature.Sign(signer, text)
	if err != nil {
		return "", &keyError{fmt.Errorf("acp: the signer failed: %w", err)}
	}
	return field, nil
}

// verifyEntry checks the signature of e, as far as s asks for that. The error is a *ChainError, or else a *keyError.
func (s *Signatures) verifyEntry(id ADID, e *Entry) error {
	if e.Signature == "" && s.Require {
		return &ChainError{e.Seq, "it has no signature, and one is required"}
	}
	if e.Signature == "" || s.Keys == nil {
		return nil
	}
	if _, ok := signature.Parse(e.Signature); !ok {
		return &ChainError{e.Seq, `its Signature is not "ed25519" and base64url`}
	}
	keys, err := s.Keys(e.Author)
	switch {
	case errors.Is(err, ErrInvalid) || errors.Is(err, ErrNotFound):
		return newChainError(e.Seq, "there is no key to check its signature: %v", err)
	case err != nil:
		return &keyError{fmt.Errorf("acp: entry %d: Signatures.Keys failed: %w", e.Seq, err)}
	case !signature.Verify(keys, signature.FormatEntryBase(id, e.Hash, e.Cursor, e.Target), e.Signature):
		return &ChainError{e.Seq, "its signature is not its author's"}
	}
	return nil
}
