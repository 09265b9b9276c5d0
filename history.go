package acp

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/succession"
	"github.com/acp/acp/internal/syntax"
)

// Reading a store of either role, without a client or a server, and while others use it.

// DialogInfo describes a dialog.
type DialogInfo struct {
	// ID is the dialog's name in its store.
	ID ADID
	// ServerID is its ADID on the wire. It differs from ID only on a client whose first INITIATE was lost.
	ServerID ADID
	Address  Address
	// Principal is, on a server, the device or workload that began the dialog, and on a client its own identity.
	Principal Identity
	// Account owns the dialog, or is zero if Principal does.
	Account Account
	// Owner is the name for [Server.Disconnect] and [Server.Erase]. Only a server's store has it.
	Owner Identity
	// Subject is that of the tokens that may use the dialog, or "" if it has none or a client does not know it yet.
	Subject string
	Parent  ADID
	ForkOf  ForkPoint

	Metadata Metadata
	// Preview is the start of the last input or output with plain text or Markdown, as one line of up to 120 bytes.
	Preview string

	Created, Updated time.Time
	// LastActivity is the time of the last entry other than a checkpoint, and on a client also of a queued event. It orders lists.
	// A client takes it from its own clock for an entry that arrives live, and otherwise from the entry's Timestamp.
	LastActivity time.Time
	// TTL is how long the server keeps the dialog while no client is attached.
	TTL        time.Duration
	Modalities []string

	Tail   Position
	MinSeq uint64
	// Open lists the inputs whose turn is not closed.
	Open []uint64
	// Pending is how many events a client has yet to get into the log.
	Pending    int
	Terminated bool
	// Expired means that the server no longer knew the dialog when a client last asked.
	Expired bool
	// Partial means that a replica began at MinSeq: see [Client.ResumeRecent].
	Partial bool

	succession string
}

// decodeRecord reads the head of either role. isHidden is true for a fork that is not finished,
// and if a client has deleted the dialog and not yet told the server.
func decodeRecord(head Head) (_ headRecord, isHidden bool, err error) {
	if getStoredRole(head) == serverRole {
		record := new(serverRecord)
		err = decodeHead(head, record)
		return record, err == nil && record.summary.isUnfinishedFork, err
	}
	record := new(clientRecord)
	err = decodeHead(head, record)
	return record, err == nil && record.queued.ending == endingDelete, err
}

func decodeInfo(head Head) (info DialogInfo, isHidden bool, err error) {
	record, isHidden, err := decodeRecord(head)
	if err != nil {
		return DialogInfo{ID: head.ID}, false, err
	}
	return describeDialog(head, record), isHidden, nil
}

func describeDialog(head Head, record headRecord) DialogInfo {
	r := record.getDialog()
	info := DialogInfo{
		ID: head.ID, ServerID: r.log.id, Address: r.getAddress(), Principal: r.principal, Subject: r.subject, Parent: r.parent,
		Account: r.account, Owner: head.Owner, succession: r.succession, ForkOf: r.summary.getOrigin(),
		Metadata: Metadata(metadata.Decode(r.summary.metadata)), Preview: r.summary.formatPreview(), LastActivity: r.getActivity().Time(),
		Created: r.created.Time(), Updated: r.updated.Time(), TTL: r.ttl, Modalities: syntax.SplitList(r.modalities),
		Tail: r.log.Tail(), MinSeq: r.log.MinSeq(), Open: r.log.OpenInputs(), Terminated: r.log.Terminated(), Partial: r.log.isPartial,
	}
	if client, ok := record.(*clientRecord); ok {
		info.Owner, info.Pending, info.Expired = "", int(client.pendingCount), client.isExpired
	}
	return info
}

func newNotStoredError(id ADID) error {
	return newRefusal(StatusNotFound, "dialog %s is not in the store", id)
}

// Inspect describes a stored dialog. The error matches [ErrNotFound] if there is none.
func Inspect(ctx context.Context, store Store, id ADID) (DialogInfo, error) {
	return (&storage{Store: store}).readInfo(ctx, id)
}

func (s *storage) readInfo(ctx context.Context, id ADID) (DialogInfo, error) {
	head, err := s.Load(ctx, id)
	if err != nil {
		return DialogInfo{}, s.wrapReadError(ctx, err)
	}
	if head.Version == 0 || id.IsZero() {
		return DialogInfo{}, newNotStoredError(id)
	}
	info, isDeleted, err := decodeInfo(head)
	if isDeleted {
		return DialogInfo{}, newNotStoredError(id)
	}
	return info, err
}

// Dialogs yields the dialogs in a store. After an error that matches [ErrDamaged] it continues with the next.
func Dialogs(ctx context.Context, store Store) iter.Seq2[DialogInfo, error] {
	return listDialogs(ctx, store, Filter{})
}

// purgeDamaged erases a dialog that cannot be read.
func (s *storage) purgeDamaged(head Head) error {
	return s.commitBatch([]Write{{Expect: head.Version, Head: Head{ID: head.ID, Owner: head.Owner}, Purge: true}})[0]
}

func listDialogs(ctx context.Context, store Store, filter Filter) iter.Seq2[DialogInfo, error] {
	return func(yield func(DialogInfo, error) bool) {
		for head, err := range store.List(ctx, filter) {
			if err != nil {
				yield(DialogInfo{}, err)
				return
			}
			if info, isDeleted, err := decodeInfo(head); !isDeleted && !yield(info, err) {
				return
			}
		}
	}
}

// ListOptions select a page of a list of dialogs. They may be nil.
type ListOptions struct {
	// Archived lists the archived dialogs in place of the others.
	Archived bool
	// Limit is the most dialogs in the page. Default: 50; at most 200.
	Limit int
	// Cursor is the Next of the page before.
	Cursor string
}

// A DialogPage is part of a list of dialogs, the most recently active first. One that becomes active
// while the list is being read moves to its first page. A page may be short though more follow.
type DialogPage struct {
	Dialogs []DialogInfo
	// Next is the cursor of the next page, or "" if there is none. It is safe in a URL.
	Next string
}

const (
	defaultListLimit = 50
	maxListLimit     = 200
	// maxListReads bounds the reads of the index for one page, if the caller does not see most dialogs in it.
	maxListReads = 8
)

// A dialogQuery asks for a page.
type dialogQuery struct {
	archived bool
	limit    int
	below    IndexEntry // zero for the first page

	owners      []Identity               // "" stands for all
	isVisible   func(*serverRecord) bool // asked on a server
	startWorker func(work func(context.Context)) bool
}

func newDialogQuery(opts *ListOptions) (q dialogQuery, err error) {
	options := cmp.Or(opts, &ListOptions{})
	q = dialogQuery{archived: options.Archived, limit: cmp.Or(options.Limit, defaultListLimit)}
	if q.limit < 0 || q.limit > maxListLimit {
		return q, newRefusal(StatusBadRequest, "ListOptions.Limit must be 0 to %d, got %d", maxListLimit, q.limit)
	}
	if options.Cursor != "" {
		rankText, idText, _ := strings.Cut(options.Cursor, ".")
		rank, _ := syntax.ParseNumber(rankText)
		if q.below.ID, err = ParseADID(idText); err != nil || rank == 0 {
			return q, newRefusal(StatusBadRequest, "the cursor %s is not the Next of a page", syntax.Quote(options.Cursor))
		}
		q.below.Rank = int64(rank)
	}
	return q, nil
}

func formatPageCursor(below IndexEntry) string {
	if below.Rank == 0 {
		return ""
	}
	return strconv.FormatInt(below.Rank, 10) + "." + below.ID.String()
}

// indexTop lies above every entry of an index.
var indexTop = IndexEntry{Rank: syntax.MaxNumber + 1}

// compareListOrder sorts as an Indexer does.
func compareListOrder(a, b IndexEntry) int {
	return cmp.Or(cmp.Compare(b.Rank, a.Rank), bytes.Compare(b.ID[:], a.ID[:]))
}

type listedDialog struct {
	head     Head
	record   headRecord
	position IndexEntry
}

// match decodes a head, and reports whether it belongs in the list. A damaged one does not.
func (q *dialogQuery) match(head Head) (listedDialog, bool) {
	record, isHidden, err := decodeRecord(head)
	server, isServer := record.(*serverRecord)
	r := record.getDialog()
	return listedDialog{head, record, IndexEntry{head.ID, r.getRank()}}, err == nil && !isHidden && r.summary.isArchived == q.archived &&
		(q.owners[0] == "" || slices.Contains(q.owners, head.Owner)) && (!isServer || q.isVisible == nil || q.isVisible(server))
}

type dialogList struct {
	dialogs []listedDialog
	next    IndexEntry // zero after the last page
}

// truncate sorts l, and ends it after limit dialogs.
func (l *dialogList) truncate(limit int) {
	slices.SortFunc(l.dialogs, func(a, b listedDialog) int { return compareListOrder(a.position, b.position) })
	if len(l.dialogs) > limit {
		l.dialogs, l.next = l.dialogs[:limit], l.dialogs[limit-1].position
	}
}

func (l *dialogList) toPage() DialogPage {
	page := DialogPage{Next: formatPageCursor(l.next)}
	for _, dialog := range l.dialogs {
		page.Dialogs = append(page.Dialogs, describeDialog(dialog.head, dialog.record))
	}
	return page
}

// listByActivity reads a page from the store's indexes or, if it has none that are complete, from all the owners' heads.
func (s *storage) listByActivity(ctx context.Context, q dialogQuery) (list dialogList, err error) {
	q.below = cmp.Or(q.below, indexTop)
	indexer, isIndexed := StoreAs[Indexer](s.Store)
	if isIndexed {
		isIndexed, err = s.prepareIndexes(ctx, indexer, q.startWorker)
	}
	if err == nil && isIndexed {
		list, err = s.readIndexes(ctx, indexer, q)
	} else if err == nil {
		list, err = s.scanHeads(ctx, q)
	}
	if err != nil {
		return dialogList{}, s.wrapReadError(ctx, err)
	}
	list.truncate(q.limit)
	return list, nil
}

func (s *storage) scanHeads(ctx context.Context, q dialogQuery) (list dialogList, _ error) {
	for _, owner := range q.owners {
		for head, err := range s.List(ctx, Filter{Owner: owner}) {
			if err != nil {
				return list, err
			}
			if dialog, ok := q.match(head); ok && compareListOrder(dialog.position, q.below) > 0 {
				list.dialogs = append(list.dialogs, dialog)
			}
			if len(list.dialogs) > 4*maxListLimit {
				list.truncate(q.limit + 1)
			}
		}
	}
	return list, nil
}

func (s *storage) readIndexes(ctx context.Context, indexer Indexer, q dialogQuery) (list dialogList, _ error) {
	for range maxListReads {
		var entries []IndexEntry
		for _, owner := range q.owners {
			page, err := indexer.ListIndex(ctx, formatListIndex(owner, q.archived), q.below, q.limit+1)
			if err != nil {
				return list, err
			}
			entries = append(entries, page...)
		}
		slices.SortFunc(entries, compareListOrder)
		entries = entries[:min(len(entries), q.limit+1)]
		ids := listIndexedIDs(entries)
		for head, err := range s.List(ctx, Filter{IDs: ids}) {
			if err != nil {
				return list, err
			}
			if dialog, ok := q.match(head); ok {
				dialog.position = entries[slices.Index(ids, head.ID)] // it may have moved since
				list.dialogs = append(list.dialogs, dialog)
			}
		}
		if len(entries) <= q.limit || len(list.dialogs) > q.limit {
			return list, nil
		}
		q.below = entries[q.limit]
	}
	list.next = q.below
	return list, nil
}

func listIndexedIDs(entries []IndexEntry) []ADID {
	ids := make([]ADID, len(entries)) // never nil, which would be no filter
	for i, entry := range entries {
		ids[i] = entry.ID
	}
	return ids
}

// History yields the stored entries of a dialog that lie in a range, up to the tail as it is at the start.
// A zero r.To means the tail, so Range{} is the whole log, and Range{Reverse: true} is that backwards.
func History(ctx context.Context, store Store, id ADID, r Range) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		if err := (&storage{Store: store}).readHistory(ctx, id, new(r), yield); err != nil {
			yield(Entry{}, err)
		}
	}
}

// readHistory yields the entries in *r. After an error, *r is the range that remains.
func (s *storage) readHistory(ctx context.Context, id ADID, r *Range, yield func(Entry, error) bool) error {
	info, err := s.readInfo(ctx, id)
	if err != nil {
		return err
	}
	if r.To == 0 || r.To > info.Tail.Seq {
		r.To = info.Tail.Seq
	}
	// From Min-Seq to the tail no entry may be missing.
	getExpectedSeq := func() uint64 {
		if r.Reverse {
			return r.To
		}
		return max(r.From, info.MinSeq)
	}
	for e, err := range s.listEntries(ctx, id, *r) {
		if err != nil {
			return err
		}
		if e.Seq >= info.MinSeq && e.Seq != getExpectedSeq() || r.Reverse && e.Seq < info.MinSeq && r.To >= info.MinSeq {
			break
		}
		if r.Reverse {
			r.To = e.Seq - 1
		} else {
			r.From = e.Seq + 1
		}
		if !yield(e.cloneForUser(info.MinSeq), nil) || r.To == 0 {
			return nil
		}
	}
	if max(r.From, info.MinSeq) <= r.To {
		return s.explainMissingEntry(ctx, id, getExpectedSeq())
	}
	return nil
}

func (s *storage) explainMissingEntry(ctx context.Context, id ADID, seq uint64) error {
	switch info, err := s.readInfo(ctx, id); {
	case err != nil:
		return err
	case seq < info.MinSeq:
		return fmt.Errorf("acp: entry %d was discarded while the log was being read", seq)
	case seq > info.Tail.Seq:
		return ErrRolledBack
	}
	return newMissingEntryError(id, seq)
}

// findOpenQuestion returns the entry up to a Sequence that closes the last input's turn, if that is a question.
// If the store has no input, ok is false, and question is the last one that it has, if any.
func (s *storage) findOpenQuestion(ctx context.Context, id ADID, upTo uint64) (question Entry, ok bool, err error) {
	sharedReplies := map[uint64]uint64{} // by input
	for e, err := range s.listEntries(ctx, id, Range{From: 1, To: upTo, Reverse: true}) {
		switch {
		case err != nil:
			return Entry{}, false, err
		case e.Link().Kind == LinkSharedReply:
			sharedReplies[e.Target] = e.Link().Seq
		case question.Seq != 0 && sharedReplies[e.Seq] == question.Seq: // the asking turn has taken this input
		case e.Type == Input && question.Target == e.Seq:
			return question, true, nil
		case e.Type == Input:
			return Entry{}, false, nil
		case e.IsQuestion() && question.Seq == 0:
			question = e.cloneForUser(0)
		}
	}
	return question, false, nil
}

// cloneForUser returns the entry with a body of its own.
func (e *Entry) cloneForUser(minSeq uint64) Entry {
	clone := *e
	clone.Body, clone.Unverified = bytes.Clone(e.Body), e.Seq < minSeq
	return clone
}

// WriteTranscript writes the unbroken chain of a stored dialog as APPEND messages, one after another.
func WriteTranscript(ctx context.Context, w io.Writer, store Store, id ADID) error {
	info, err := Inspect(ctx, store, id)
	if err != nil {
		return err
	} else if info.Partial {
		return fmt.Errorf("acp: the replica of dialog %s is partial: it lacks the entries before %d, which a transcript needs", id, info.MinSeq)
	}
	out := bufio.NewWriter(w)
	for e, err := range History(ctx, store, id, Range{From: info.MinSeq}) {
		if err != nil {
			return errors.Join(err, out.Flush())
		}
		m := Message{Method: MethodAppend, URI: info.Address.URI, ADID: info.ServerID, Entry: e}
		if e.Seq == info.MinSeq {
			m.setAccount(info.Account)
			m.Set(fieldSuccession, info.succession)
		}
		b, err := m.AppendBinary(out.AvailableBuffer())
		if err == nil {
			_, err = out.Write(b)
		}
		if err != nil {
			return err
		}
	}
	return out.Flush()
}

// A Transcript is what [VerifyTranscript] found.
type Transcript struct {
	ID ADID
	// First is the Sequence of the first entry: 1, or that of a checkpoint.
	First      uint64
	Tail       Position
	Terminated bool
	// Authors are the participants who wrote in it. A signature proves nothing unless these are the expected identities.
	Authors []Identity
	// Account is the one that the transcript declares, which lets any number of devices write in it. The declaration is
	// not signed: only a later signed entry of the agent shows that the server accepted a device as the account's.
	Account Account
	// Signed is how many entries have a signature that was checked. Unless that is all
	// of them, the transcript is only consistent: anyone could have written it.
	Signed uint64
}

// maxTranscriptBody is above any limit that a server is likely to be given.
const maxTranscriptBody = 1 << 30

// VerifyTranscript checks every digest, link and checkpoint in a transcript, that it is one dialog between
// an agent and a principal or an account's devices, and its signatures as s asks. For the first invalid entry it returns a [*ChainError].
func VerifyTranscript(r io.Reader, s Signatures) (Transcript, error) {
	if err := s.validate(); err != nil {
		return Transcript{}, err
	}
	in := NewReader(r)
	in.MaxBody = func() int { return maxTranscriptBody }
	v := transcriptVerifier{signatures: s, authors: map[Identity]bool{}, participants: map[Identity]bool{}}
	for m := new(Message); ; {
		err := in.ReadInto(m)
		next := v.Tail.Seq + 1
		switch messageErr, isMalformed := errors.AsType[*MessageError](err); {
		case isMalformed:
			return v.Transcript, &ChainError{next, messageErr.Err.Reason}
		case errors.Is(err, io.ErrUnexpectedEOF):
			return v.Transcript, &ChainError{next, "the transcript ends in the middle of it"}
		case errors.Is(err, io.EOF) && v.First == 0:
			return v.Transcript, errors.New("acp: the transcript has no entries")
		case errors.Is(err, io.EOF):
			return v.Transcript, nil
		case err != nil:
			return v.Transcript, err
		case m.Method != MethodAppend:
			return v.Transcript, &ChainError{next, "the message is not an APPEND"}
		}
		if err := v.verifyMessage(m); err != nil {
			return v.Transcript, err
		}
	}
}

type transcriptVerifier struct {
	Transcript
	signatures            Signatures
	log                   Log
	agent                 Identity
	succession            string
	authors, participants map[Identity]bool // the keys of a succession are one participant
}

func (v *transcriptVerifier) verifyMessage(m *Message) error {
	appendEntry := v.log.Append
	if v.First == 0 {
		v.ID, v.First, v.log = m.ADID, m.Seq, *NewLog(m.ADID)
		v.Account, v.succession = m.getAccount(), m.Get(fieldSuccession)
		if v.succession != "" {
			if err := succession.Verify(v.succession); err != nil {
				return newChainError(m.Seq, "%v", err)
			}
		}
		if m.Seq > 1 {
			appendEntry = v.log.Restart
		}
	}
	if m.ADID != v.ID {
		return &ChainError{m.Seq, "it belongs to another dialog"}
	}
	if err := appendEntry(m.Entry); err != nil {
		return err
	}
	if err := v.checkAuthor(&m.Entry); err != nil {
		return err
	}
	if err := v.signatures.verifyEntry(v.ID, &m.Entry); err != nil {
		return err
	}
	if m.Signature != "" && v.signatures.Keys != nil {
		v.Signed++
	}
	v.Tail, v.Terminated = v.log.tail, v.log.terminated
	return nil
}

// checkAuthor allows an input from either side, since the server can start a turn.
func (v *transcriptVerifier) checkAuthor(e *Entry) error {
	if !v.authors[e.Author] {
		v.authors[e.Author], v.Authors = true, append(v.Authors, e.Author)
	}
	participant := e.Author
	if succession.Contains(v.succession, participant) {
		participant = getLastIdentity(v.succession)
	}
	v.participants[participant] = true
	needsAgent := e.Type != Input && e.Type != Meta
	if needsAgent && v.agent == "" {
		v.agent = participant
	}
	if len(v.participants) > 2 && v.Account.IsZero() || needsAgent && participant != v.agent {
		return newAuthorError(e)
	}
	return nil
}

func newAuthorError(e *Entry) *ChainError {
	return newChainError(e.Seq, "its author %s does not have that role in the dialog", syntax.Quote(e.Author))
}
