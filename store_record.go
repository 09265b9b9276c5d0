package acp

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/lease"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/notice"
	"github.com/acp/acp/internal/quota"
	"github.com/acp/acp/internal/recency"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/succession"
	"github.com/acp/acp/internal/syntax"
)

// What a Store holds for a dialog: a role's record in its Head, a Record for each entry, and items.
// A new field goes at the end of its layout, where older data reads as zero.

type role uint8

const (
	serverRole role = iota + 1
	clientRole
)

// A dialogRecord is the part of a head that both roles have. The slices of a record are never changed in place.
type dialogRecord struct {
	role             role // 0 if the dialog does not exist
	uri              string
	principal, agent Identity
	subject          string  // of the tokens that may use the dialog, or ""
	account          Account // that owns the dialog, or zero
	succession       string  // of the agent's keys, if it has had several
	parent           ADID
	created, updated clock.Instant
	ttl              time.Duration
	modalities       string // a list; empty means all
	log              Log    // log.id is the ADID on the wire
	assetBytes       int64  // a client counts none
	summary          summary
}

// A summary is what a list shows of a dialog.
type summary struct {
	metadata string        // as package metadata encodes it
	revision uint64        // of the metadata on the server; it rises with each change
	preview  string        // as metadata.CutPreview returns it
	activity clock.Instant // 0 in format 1

	origin           *ForkPoint // nil unless the dialog is a fork
	isUnfinishedFork bool       // the server is still copying its prefix, and lists leave it out

	// The dialog's keys in the store's indexes. It has none while rank is 0.
	isArchived bool
	rank       int64
}

func (s *summary) getOrigin() ForkPoint {
	if s.origin == nil {
		return ForkPoint{}
	}
	return *s.origin
}

func (s *summary) setOrigin(origin ForkPoint) {
	s.origin = nil
	if !origin.Dialog.IsZero() {
		s.origin = new(origin)
	}
}

func (s *summary) formatPreview() string { return metadata.FormatPreview([]byte(s.preview)) }

func (r *dialogRecord) codeSummary(c *codec.Codec) {
	s := &r.summary
	c.Text(&s.metadata)
	c.Number(&s.revision)
	c.Text(&s.preview)
	c.Number(&s.activity)
	c.Number(&s.rank)
	c.Bool(&s.isArchived)
	isFork := s.origin != nil
	if c.Bool(&isFork); isFork {
		if c.IsReading() {
			s.origin = new(ForkPoint)
		}
		c.Fixed(s.origin.Dialog[:])
		s.origin.Last.code(c)
		c.Bool(&s.isUnfinishedFork)
	}
}

func (r *dialogRecord) getActivity() clock.Instant { return cmp.Or(r.summary.activity, r.updated) }

func toRank(t clock.Instant) int64 { return max(int64(t)*1000, 1) }

// getRank returns the dialog's position in its lists, also if it has no index keys yet.
func (r *dialogRecord) getRank() int64 { return cmp.Or(r.summary.rank, toRank(r.getActivity())) }

// formatListIndex returns the name of the index that lists an owner's dialogs, or for "" those of all.
func formatListIndex(owner Identity, isArchived bool) string {
	if isArchived {
		return "archived/" + string(owner)
	}
	return "current/" + string(owner)
}

// appendListKeys appends the keys that put a dialog in its owner's list and in that of all owners.
func appendListKeys(keys []IndexKey, owner Identity, isArchived bool, rank int64) []IndexKey {
	if owner != "" {
		keys = append(keys, IndexKey{formatListIndex(owner, isArchived), rank})
	}
	return append(keys, IndexKey{formatListIndex("", isArchived), rank})
}

// A headRecord is a *serverRecord or a *clientRecord.
type headRecord interface {
	codec.Value
	getDialog() *dialogRecord
	getRole() role
}

func (r *dialogRecord) getDialog() *dialogRecord { return r }

func (r *dialogRecord) getAddress() Address { return Address{r.uri, r.agent} }

// isAgent reports whether an author is the dialog's agent, under any of its keys.
func (r *dialogRecord) isAgent(author Identity) bool {
	return author == r.agent || succession.Contains(r.succession, author)
}

// isOwnerDevice reports whether an author writes for the dialog's owner.
func (r *dialogRecord) isOwnerDevice(author Identity) bool {
	return author == r.principal || !r.account.IsZero() && !r.isAgent(author)
}

func (r *dialogRecord) codeParticipants(c *codec.Codec) {
	c.Text(&r.account.Issuer)
	c.Text(&r.account.Subject)
	c.Text(&r.succession)
}

// codeCommon codes the start of both layouts. The subject comes later in each.
// A field added here would shift all later ones: add it to the end of both Code methods.
func (r *dialogRecord) codeCommon(c *codec.Codec) {
	c.Number(&r.role)
	c.Text(&r.uri)
	c.Text(&r.principal)
	c.Text(&r.agent)
	c.Fixed(r.parent[:])
	c.Number(&r.created)
	c.Number(&r.updated)
	c.Number(&r.ttl)
	c.Text(&r.modalities)
	c.Number(&r.assetBytes)
	r.log.code(c)
}

// A serverRecord is the head of a dialog on a server.
type serverRecord struct {
	dialogRecord
	// owner is the account's identity. Without one it is the principal with its token's issuer and subject, or "" if any token of the principal is accepted.
	owner Identity

	sizes    logSizes
	presence presenceRecord

	turn         turnRecord
	hasTurnItems bool          // an open turn has items
	hold         lease.Lease   // for a connection that was told to rebase
	orphansDue   clock.Instant // when to terminate the children of aborted turns

	runs      runs.Table
	callbacks callbackQueue
	watchers  notice.Watchers
}

// logSizes are what a log takes of a quota, and of the memory for turns.
type logSizes struct {
	logBytes    int64        // of the retained entries
	keyBytes    int64        // of the index of keys, which outlasts a discard
	largeInputs []largeInput // those that are open
}

// A presenceRecord says whether a client is attached, for Session-TTL.
type presenceRecord struct {
	// ttlStart is when Session-TTL starts to run. While the dialog is attached, it is kept in the future.
	ttlStart   clock.Instant
	isAttached bool
}

// A callbackQueue says which closed turns ServerOptions.OnTurnClosed has yet to be told of.
type callbackQueue struct {
	from     uint64        // the first closing entry, or 0 if there is none
	due      clock.Instant // when a server may make the next call
	failures int           // in a row
}

// hasAgentTurn reports whether a server should run the turn of the first open input.
func (r *serverRecord) hasAgentTurn() bool { return len(r.log.open) > 0 && !r.runs.IsTakenOver() }

// listQueuedInputs returns the principal's inputs that are behind the running turn, and belong to no run yet.
func (r *serverRecord) listQueuedInputs() (inputs []uint64) {
	for _, input := range r.log.open[min(1, len(r.log.open)):] {
		if _, isListed := r.runs.FindByInput(input); !isListed {
			inputs = append(inputs, input)
		}
	}
	return inputs
}

// mayDiscardBefore reports whether no run and no callback needs an entry below a Sequence.
func (r *serverRecord) mayDiscardBefore(seq uint64) bool {
	return !r.runs.Needs(seq) && (r.callbacks.from == 0 || r.callbacks.from >= seq)
}

// getBackgroundTime returns when work that needs no open turn is next due, or 0 for never.
func (r *serverRecord) getBackgroundTime() clock.Instant {
	return clock.Earliest(r.orphansDue, r.runs.GetDueTime(), r.callbacks.due)
}

// A largeInput tells the scheduler what a turn will cost, before its input is read.
type largeInput struct {
	seq  uint64
	cost int64
}

// A turnRecord describes the turn of the first open input.
type turnRecord struct {
	lease    lease.Lease
	attempts int           // that count toward maxAttempts
	releases int           // further attempts, which a shutdown has ended
	resets   int           // further attempts, which crashed before a later one stored a step
	since    clock.Instant // when the input became the first
}

// recentEntryCount is how far back a client looks for an entry that has no index.
const recentEntryCount = 64

// keyIndexOverhead is about what the index item of a key takes, besides the author and the key.
const keyIndexOverhead = 80

func (*serverRecord) getRole() role { return serverRole }

// getUsage returns what the dialog counts for in its owner's quota. The log is rounded
// down, by less than 4 KiB or 1/16, so that most entries do not change the owner's total.
func (r *serverRecord) getUsage() quota.Usage {
	size := r.sizes.logBytes + r.sizes.keyBytes + r.runs.GetBytes()
	shift := max(12, bits.Len64(uint64(size))-5)
	return quota.Usage{Dialogs: 1, AssetBytes: r.assetBytes, LogBytes: size >> shift << shift}
}

// countEntry adds an entry to the size of the log.
func (r *serverRecord) countEntry(e *Entry) {
	r.sizes.logBytes += int64(e.estimateSize())
	if key := e.Key(); key != "" {
		r.sizes.keyBytes += int64(len(e.Author) + len(key) + keyIndexOverhead)
	}
}

// getOwner returns the dialog's Head.Owner.
func (r *serverRecord) getOwner() Identity { return cmp.Or(r.owner, r.principal) }

// getQuotaOwner returns whose share of the server's memory the dialog uses.
func (r *serverRecord) getQuotaOwner() Identity {
	if r.account.IsZero() {
		return r.principal
	}
	return r.owner
}

// Code implements codec.Value.
func (r *serverRecord) Code(c *codec.Codec) {
	r.codeCommon(c)
	c.Number(&r.presence.ttlStart)
	c.Bool(&r.presence.isAttached)
	c.Number(&r.turn.lease.Holder)
	c.Number(&r.turn.lease.Until)
	c.Number(&r.turn.attempts)
	c.Bool(&r.hasTurnItems)
	c.Number(&r.hold.Holder)
	c.Number(&r.hold.Until)
	// Format 2:
	c.Text(&r.subject)
	c.Text(&r.owner)
	c.Number(&r.turn.releases)
	c.Number(&r.orphansDue)
	c.Number(&r.turn.resets)
	c.Number(&r.sizes.logBytes)
	c.Number(&r.sizes.keyBytes)
	for i := range c.List(&r.sizes.largeInputs) {
		c.Number(&r.sizes.largeInputs[i].seq)
		c.Number(&r.sizes.largeInputs[i].cost)
	}
	r.codeParticipants(c)
	r.codeSummary(c)
	r.runs.Code(c)
	c.Number(&r.callbacks.from)
	c.Number(&r.callbacks.due)
	c.Number(&r.callbacks.failures)
	c.Number(&r.turn.since)
	r.watchers.Code(c)
}

// A clientRecord is the head of a dialog on a client.
type clientRecord struct {
	dialogRecord
	initiation   initiationState
	isExpired    bool // the server no longer knows the dialog
	pendingCount int32
	fingerprint  string // of the token that opened the dialog, while its subject is unknown
	user         string // of Client.ForUser, or ""

	acknowledgedCheckpoint uint64 // the last one that the server knows this device has
	partialBase            uint64 // the Sequence after which a partial replica began; no event that it queued lies at or below it

	queued    queuedRequests
	opening   openingFields
	rollbacks rollbackHistory
}

// queuedRequests are what the application has requested, until the server has done it.
type queuedRequests struct {
	uploadCount       int // assets that the server may lack
	cancels           []Position
	ending            endingState
	terminationReason string
	metadataSync      metadataSync
}

// openingFields go with the request that first attaches a replica.
type openingFields struct {
	recentCount uint64 // how many entries an empty replica asks for, or 0 for all
	parentProof string
}

// A metadataSync is a queued update. The summary has its result.
type metadataSync struct {
	pending   string // the update
	confirmed string // the metadata without it
}

// An initiationState says how far INITIATE has got.
type initiationState uint8

const (
	initiationUnsent     initiationState = iota // the ADID has never left this device
	initiationUnanswered                        // it may have
	initiationComplete
)

// An endingState says how the application has asked to end a dialog.
type endingState uint8

const (
	endingNone endingState = iota
	endingTerminate
	endingDelete
)

// A rollbackHistory tells other processes on the store, and readers that resume, that the replica was truncated.
type rollbackHistory struct {
	count    uint64
	lastKept uint64     // the tail that the last rollback left
	ranges   []Rollback // oldest first
}

const maxRollbackRanges = 16

// add records a rollback. Past the limit, the oldest two ranges become one that covers both.
func (h *rollbackHistory) add(rollback Rollback) {
	ranges := append(slices.Clone(h.ranges), rollback)
	if len(ranges) > maxRollbackRanges {
		ranges[1] = Rollback{min(ranges[0].First, ranges[1].First), max(ranges[0].Last, ranges[1].Last)}
		ranges = ranges[1:]
	}
	*h = rollbackHistory{h.count + 1, rollback.First - 1, ranges}
}

func (*clientRecord) getRole() role { return clientRole }

func (r *clientRecord) isDeleted() bool { return r.role == 0 || r.queued.ending == endingDelete }

// formatUserOwner returns the Head.Owner of a user's replicas.
func formatUserOwner(user string) Identity {
	if user == "" {
		return ""
	}
	return "user:" + Identity(Digest(sha256.Sum256([]byte(user))).String())
}

// replacedIDDue is the Head.Due, never reached, of a replica whose ADID on the wire is not its ID.
// It puts those few in an index, where Discover finds them.
var replacedIDDue = clock.FromTime(time.Date(9000, 1, 1, 0, 0, 0, 0, time.UTC))

// hasWork reports whether anything is queued for the server.
func (r *clientRecord) hasWork() bool {
	isQueued := r.pendingCount > 0 || r.queued.uploadCount > 0 || len(r.queued.cancels) > 0 || r.queued.ending == endingTerminate
	return r.queued.ending == endingDelete || !r.isExpired && (isQueued && !r.log.terminated || r.queued.metadataSync.pending != "")
}

// Code implements codec.Value.
func (r *clientRecord) Code(c *codec.Codec) {
	terminating, deleting := r.queued.ending == endingTerminate, r.queued.ending == endingDelete
	r.codeCommon(c)
	c.Number(&r.initiation)
	c.Bool(&r.isExpired)
	c.Number(&r.acknowledgedCheckpoint)
	c.Number(&r.pendingCount)
	c.Number(&r.queued.uploadCount)
	for i := range c.List(&r.queued.cancels) {
		r.queued.cancels[i].code(c)
	}
	c.Bool(&terminating)
	c.Text(&r.queued.terminationReason)
	c.Bool(&deleting)
	c.Number(&r.rollbacks.count)
	c.Number(&r.rollbacks.lastKept)
	// Format 2:
	c.Text(&r.subject)
	c.Text(&r.fingerprint)
	for i := range c.List(&r.rollbacks.ranges) {
		c.Number(&r.rollbacks.ranges[i].First)
		c.Number(&r.rollbacks.ranges[i].Last)
	}
	r.codeParticipants(c)
	c.Text(&r.user)
	r.codeSummary(c)
	c.Text(&r.queued.metadataSync.pending)
	c.Text(&r.queued.metadataSync.confirmed)
	c.Bool(&r.log.isPartial)
	c.Number(&r.opening.recentCount)
	c.Text(&r.opening.parentProof)
	c.Number(&r.partialBase)
	if deleting {
		r.queued.ending = endingDelete
	} else if terminating {
		r.queued.ending = endingTerminate
	}
}

func (id ADID) getSalt() uint64 { return binary.BigEndian.Uint64(id[8:]) }

// getStoredRole returns the first field of an encoded record.
func getStoredRole(head Head) (r role) {
	c := codec.NewDecoder(head.State, head.ID.getSalt())
	c.Number(&r)
	return r
}

func decodeHead(head Head, record headRecord) error {
	isIntact := codec.Decode(head.State, head.ID.getSalt(), record)
	switch stored := record.getDialog().role; {
	case stored != record.getRole() && (stored == serverRole || stored == clientRole):
		return fmt.Errorf("acp: dialog %s is stored for the other role: a client and a server each need their own store", head.ID)
	case !isIntact || stored != record.getRole():
		return fmt.Errorf("%w: the head of dialog %s", ErrDamaged, head.ID)
	}
	return nil
}

// A storedEntry is an entry as a store has it.
type storedEntry struct {
	Entry
	// lowestSeq is 0 unless this device made the entry. Then it was never sent with a lower Sequence.
	lowestSeq uint64
}

func codeEntry(c *codec.Codec, e *Entry, lowestSeq *uint64) {
	c.Bytes(&e.Body)
	c.Fixed(e.Prev[:])
	c.Fixed(e.Hash[:])
	c.Number(&e.Target)
	c.Number(lowestSeq)
	c.Text(&e.Type)
	c.Text(&e.Author)
	c.Text(&e.Timestamp)
	c.Text(&e.ContentType)
	c.Text(&e.Cursor)
	c.Text(&e.Signature)
}

func encodeEntry(c *codec.Codec, id ADID, e *Entry, lowestSeq uint64) Record {
	start := c.Begin()
	codeEntry(c, e, &lowestSeq)
	if e.shown != nil {
		(*storedContent)(e.shown).Code(c)
	}
	return Record{e.Seq, c.Seal(id.getSalt()+e.Seq, start)}
}

func (e *storedEntry) decode(id ADID, r Record) error {
	c := codec.NewDecoder(r.Data, id.getSalt()+r.Seq)
	e.Seq, e.shown = r.Seq, nil
	codeEntry(&c, &e.Entry, &e.lowestSeq)
	if c.HasMore() {
		e.shown = new(Content)
		(*storedContent)(e.shown).Code(&c)
	}
	if c.IsDamaged() {
		return fmt.Errorf("%w: entry %d of dialog %s", ErrDamaged, r.Seq, id)
	}
	return nil
}

type storedContent Content

// Code implements codec.Value.
func (s *storedContent) Code(c *codec.Codec) {
	c.Text(&s.ContentType)
	c.Bytes(&s.Body)
}

// The prefixes of item keys. Package runs has more.
const (
	assetItems   = "a/" // assetRecord
	keyItems     = "k/" // keyIndex
	orphanItems  = "o/" // on a server: childRecord
	pendingItems = "p/" // on a client: pendingEvent
	shownItems   = "s/" // on a client: storedContent that had been shown when a turn was stopped
	uploadItems  = "u/" // on a client: marks an asset that the server may lack
)

func decodeItem(id ADID, item Item, v codec.Value) error {
	if !codec.Decode(item.Value, id.getSalt(), v) {
		return fmt.Errorf("%w: item %s of dialog %s", ErrDamaged, syntax.Quote(item.Key), id)
	}
	return nil
}

// A keyIndex is the item that finds the entry with a "key:" cursor, even after it was discarded.
type keyIndex struct {
	seq     uint64
	content Digest
}

// Code implements codec.Value.
func (k *keyIndex) Code(c *codec.Codec) {
	c.Number(&k.seq)
	c.Fixed(k.content[:])
}

func newKeyReusedError(e *Entry) *Error {
	return newRefusal(StatusInvalid, "the Event-Cursor %s already names an event with other content", syntax.Quote(e.Cursor))
}

// formatKeyItem returns the item key of the keyIndex for e, or "" if e has no key.
// All devices of an account share one scope, and so do all keys of the agent.
func (r *dialogRecord) formatKeyItem(e *Entry) string {
	key, scope := e.Key(), e.Author
	switch {
	case key == "":
		return ""
	case r.isAgent(e.Author):
		scope = r.agent
	case !r.account.IsZero():
		scope = accountScheme
	}
	return keyItems + string(scope) + " " + key
}

// checkpointRequests lists the last CHECKPOINTs that asked for a new checkpoint, with their results.
type checkpointRequests []checkpointRequest

type checkpointRequest struct {
	cseq   uint64
	result Position
}

const (
	checkpointRequestsItem = "checkpoints"
	maxCheckpointRequests  = 16
)

// Code implements codec.Value.
func (list *checkpointRequests) Code(c *codec.Codec) {
	for i := range c.List(list) {
		c.Number(&(*list)[i].cseq)
		(*list)[i].result.code(c)
	}
}

// A listState is what a process keeps for its lists.
type listState struct {
	ranker                 recency.Ranker
	isMigrating, isIndexed atomic.Bool
}
