package acp

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/lease"
	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/progress"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/scheduler"
	"github.com/acp/acp/internal/syntax"
)

// A Turn is one call of an agent. The work for one input is a run, which takes more than one turn if it waits: see [Await].
// What a turn writes through its [ServerDialog] commits only while it is open and runs here. Its methods may be called concurrently.
type Turn struct {
	ServerDialog

	// Input is the entry to answer. Its Author is the principal, or the agent if the server has started the run.
	Input Entry
	// Attempt is 1, or more if a server died or shut down in this turn, or a wait was settled just as the run suspended.
	// What earlier attempts appended is in the history.
	Attempt int
	// Grant is what the token that came with the input said, if the server verifies tokens.
	Grant Grant
	// Account owns the dialog, or is zero if the principal does.
	Account Account
	// Parent is the dialog whose agent opened this one, as the principal has said; or zero.
	Parent ADID
	// TraceParent is the W3C trace context that came with the input, or "".
	TraceParent string

	inputSeq     uint64 // of the input that this turn closes
	runID        uint64 // the Sequence of Input
	inputName    string // names the input, whatever its Sequence
	uri          string
	modalities   string
	leaseID      uint64
	confirmation lease.Confirmation
	startError   error // aborts the turn before the agent is called
	ticket       *scheduler.Ticket

	timeoutTimer *time.Timer
	startTime    atomic.Pointer[time.Time] // set until Hooks.FirstOutput has been called

	ctx             context.Context
	cancel          context.CancelCauseFunc
	returned        chan struct{} // closed when the agent has returned
	isTimedOut      atomic.Bool
	isFinished      atomic.Bool // it will not try to commit anything more
	closingPosition Position    // of the entry with which it last tried to close; belongs to the actor

	journal             runs.Journal
	stage               runs.Stage
	steps, waits, takes runs.NameSet
	mayHaveItems        atomic.Bool  // that this attempt does not know; the first need not look for any
	closedStreamCount   atomic.Int32 // outside steps
	delegating          singleflight.Group

	mu                  sync.Mutex
	reply               *outputWriter
	hasAsked            bool      // the reply is a question
	streams             []*Stream // those that are open
	replayedStreamCount uint64    // still to come, of those that an earlier attempt has ended
	queued              chan struct{}
	children            []ADID // to which this attempt passes a cancel on
}

// Path returns the path of the URI at which the dialog began.
func (t *Turn) Path() string { return getURIPath(t.uri) }

// Modalities returns the media types that the dialog has agreed on, such as "image/*". None means all.
func (t *Turn) Modalities() []string { return syntax.SplitList(t.modalities) }

// Reply returns the writer for the reply. What is written reaches the principal at once as progress,
// and becomes the entry that closes the turn when the agent returns. If the agent never calls Reply,
// that entry is empty. Later calls must name the same type, and return the same writer.
func (t *Turn) Reply(contentType string) io.Writer {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.reply == nil:
		t.reply = t.newWriter(contentType, newCursor())
	case t.hasAsked:
		return failingWriter{errors.New("acp: Reply cannot follow AskPrincipal: the question is the turn's reply")}
	case t.reply.draft.ContentType != syntax.TrimSpace(contentType):
		t.reply.fail(newRefusal(StatusBadRequest, "the reply is %s, and cannot also be %s", syntax.Quote(t.reply.draft.ContentType), syntax.Quote(contentType)))
	}
	return t.reply
}

// ReplyWith writes content to the reply in one call: return t.ReplyWith(acp.Text("Done")). Its Key and Meta do not apply.
func (t *Turn) ReplyWith(content Content) error {
	_, err := t.Reply(content.ContentType).Write(content.Body)
	return err
}

type failingWriter struct{ err error }

func (w failingWriter) Write([]byte) (int, error) { return 0, w.err }

// Stream opens a stream for an event such as reasoning. It becomes an entry when it is closed or the agent returns nil.
// Eight may be open at once. If an earlier attempt or turn of the run has committed the same content, it is not committed again.
func (t *Turn) Stream(contentType string) *Stream { return t.openStream(contentType, false) }

// AskPrincipal makes a question the turn's reply. Return its result: the question closes the turn,
// so nothing waits while the person thinks. The turn that brings the answer finds it with [Turn.Question].
// A turn asks once, and not after [Turn.Reply]: stream what leads up to a question with [Turn.Stream].
// If another input is queued by then, the question is void: see [Entry.IsVoidQuestion].
func (t *Turn) AskPrincipal(question Content) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case t.hasAsked:
		return errors.New("acp: AskPrincipal was already called in this turn: a turn asks one question")
	case t.reply != nil:
		return errors.New("acp: AskPrincipal cannot follow Reply: use Stream for what leads up to a question")
	}
	t.reply, t.hasAsked = t.newWriter(mediatype.SetParam(question.ContentType, paramQuestion, "1"), newCursor()), true
	_, err := t.reply.Write(question.Body)
	return err
}

// Question returns the question that the turn's input answers. ok is true only if the input was
// bound to it with [Content.Answering] and it closed the turn just before this one. So a question is
// answered at most once, and a "yes" that was queued, repeated or meant for another approves nothing.
func (t *Turn) Question(ctx context.Context) (question Entry, ok bool, err error) {
	answers := mediatype.GetParam(t.Input.ContentType, paramAnswers)
	if answers == "" {
		return Entry{}, false, nil
	}
	err = t.retry(ctx, func() (err error) {
		question, ok, err = t.server.store.findOpenQuestion(ctx, t.id, t.runID-1)
		return err
	})
	if err != nil || !ok || question.Hash.String() != answers {
		return Entry{}, false, err
	}
	return question, true, nil
}

// An outputWriter collects an event that a turn is writing.
type outputWriter struct {
	turn    *Turn
	draft   progress.Draft // its mutable fields belong to the actor
	isMuted bool           // it repeats an event of an earlier attempt, so it sends no progress

	isStreaming atomic.Bool // the actor has been notified before

	mu          sync.Mutex
	data        []byte // only ever appended to
	reserved    int    // bytes of Limits.TurnBytes
	err         *Error
	isFinished  bool
	isDiscarded bool
	isNotified  bool // the actor knows that there is unread data
}

func (t *Turn) newWriter(contentType, cursor string) *outputWriter {
	contentType = syntax.TrimSpace(contentType)
	w := &outputWriter{turn: t, draft: progress.Draft{Cursor: progress.MarkAttempt(cursor, t.Attempt), Input: t.inputSeq, ContentType: contentType}}
	err := cmp.Or(checkContentType(contentType), checkUnmarked(contentType))
	if err == nil && !mediatype.IsMultipart(contentType) {
		err = checkModality(t.modalities, &Entry{ContentType: contentType})
	}
	if err != nil {
		w.err = withDefaultStatus(StatusBadRequest, err)
	}
	return w
}

// Write never waits for the principal, only for memory.
func (w *outputWriter) Write(p []byte) (int, error) {
	t := w.turn
	for t.ctx.Err() == nil {
		w.mu.Lock()
		shortfall, isUnannounced, err := w.tryWrite(p)
		w.mu.Unlock()
		if err != nil {
			return 0, err
		} else if isUnannounced {
			w.notifyActor()
		}
		if shortfall == 0 {
			return len(p), nil
		}
		w.reserve(shortfall)
	}
	return 0, context.Cause(t.ctx)
}

// tryWrite appends p, or else returns how many more bytes to reserve first. The caller holds w.mu, and if isUnannounced, notifies the actor.
func (w *outputWriter) tryWrite(p []byte) (shortfall int, isUnannounced bool, err error) {
	switch size, capacity, limit := len(w.data)+len(p), freeTurnBytes+w.reserved, w.turn.server.opts.Limits.Body; {
	case w.err != nil:
		return 0, false, w.err
	case w.isFinished:
		return 0, false, fs.ErrClosed
	case size > limit:
		w.err = newRefusal(StatusTooLarge, "an entry may have %d bytes", limit)
		return 0, false, w.err
	case size > capacity:
		return min(max(size, 2*capacity), limit) - capacity, false, nil
	case size > cap(w.data) && w.reserved > 0: // append would grow it in small steps, each a copy
		w.data = append(make([]byte, 0, capacity), w.data...)
	}
	w.data = append(w.data, p...)
	if isUnannounced = !w.isNotified && !w.isMuted && len(p) > 0; isUnannounced {
		w.isNotified = true
	}
	return 0, isUnannounced, nil
}

// notifyActor has unread data sent. The first write only posts a job, since a short reply commits before that runs, and then needs no progress.
func (w *outputWriter) notifyActor() {
	t := w.turn
	isStreaming := w.isStreaming.Swap(true)
	if isStreaming && t.server.dialogs.RunIfIdle(t.id, func(a *serverActor) { w.announce(a); a.sendLocalProgress() }) {
		return
	}
	t.server.dialogs.Notify(t.id, w.announce)
	if start := t.startTime.Load(); start != nil && t.startTime.CompareAndSwap(start, nil) {
		t.server.opts.Hooks.FirstOutput(time.Since(*start))
	}
}

// memoryTimeout bounds a wait for memory, since the turn that has it may be waiting for this one.
const memoryTimeout = 10 * T2

func (w *outputWriter) reserve(bytes int) {
	ctx, cancel := context.WithTimeout(w.turn.ctx, memoryTimeout)
	defer cancel()
	if w.turn.ticket.Grow(ctx, int64(bytes)) != nil {
		if w.turn.ctx.Err() != nil { // Write returns the cause
			return
		}
		limits := &w.turn.server.opts.Limits
		w.fail(w.turn.server.refuseOverLimit("TurnBytes", "running turns may use %d bytes, and %d for an identity", limits.TurnBytes, limits.IdentityTurnBytes))
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reserved += bytes
}

// releaseMemory returns what has been reserved, when the event is in the log.
func (w *outputWriter) releaseMemory() {
	w.mu.Lock()
	reserved := w.reserved
	w.reserved = 0
	w.mu.Unlock()
	w.turn.ticket.Shrink(int64(reserved))
}

// announce is the job that tells the actor of unread data.
func (w *outputWriter) announce(a *serverActor) {
	w.mu.Lock()
	isFinished := w.isFinished
	w.mu.Unlock()
	if isFinished || a.turns.current != w.turn {
		return
	}
	if w.draft.Read == nil {
		w.draft.Read = w.read
		a.progress.Drafts = append(a.progress.Drafts, &w.draft)
	}
	w.draft.HasUnread = true
}

func (w *outputWriter) read() []byte {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.isNotified = false
	return slices.Clip(w.data)
}

// fail makes every later write fail. The first error stays.
func (w *outputWriter) fail(err *Error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.err = cmp.Or(w.err, err)
}

func (w *outputWriter) getState() (data []byte, err *Error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clip(w.data), w.err
}

// finish ends the writing, and returns the event.
func (w *outputWriter) finish() (Entry, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err != nil {
		return Entry{}, w.err
	}
	if w.isFinished {
		return Entry{}, fs.ErrClosed
	}
	w.isFinished = true
	return Entry{Type: Output, ContentType: w.draft.ContentType, Body: slices.Clip(w.data), Cursor: w.draft.Cursor, Timestamp: syntax.FormatNow()}, nil
}

// A Stream is an event that the agent is writing. It reaches the principal at once as progress. The
// agent decides later what it is: an event before the reply, the reply, or nothing. An empty one commits nothing.
type Stream struct {
	writer   *outputWriter
	isInStep bool
}

func (t *Turn) openStream(contentType string, isInStep bool) *Stream {
	w := t.newWriter(contentType, progress.IntermediatePrefix+newCursor())
	t.mu.Lock()
	defer t.mu.Unlock()
	if !isInStep && t.replayedStreamCount > 0 && t.steps.FormatRunning() == "" {
		w.isMuted = true
		t.replayedStreamCount--
	}
	s := &Stream{w, isInStep}
	if len(t.streams) >= progress.MaxStreams {
		w.fail(t.server.refuseOverLimit("Streams", "a turn may have %d streams open", progress.MaxStreams))
	} else {
		t.streams = append(t.streams, s)
	}
	return s
}

// Write adds to the event. It never waits for the principal, only for memory.
func (s *Stream) Write(p []byte) (int, error) { return s.writer.Write(p) }

// Close commits the stream as an event before the reply. It does nothing to the reply, or to a stream of a [StepOutput].
func (s *Stream) Close() error {
	if s.isInStep || s.isReply() {
		return nil
	}
	t, w := s.writer.turn, s.writer
	defer s.remove()
	e, err := w.finish()
	steps := t.steps.FormatRunning()
	if steps == "" && !errors.Is(err, fs.ErrClosed) {
		t.closedStreamCount.Add(1)
	}
	if err != nil || len(e.Body) == 0 {
		return err
	}
	index := runs.FormatItem(t.runID, t.nameEvent("stream", e.sumContent().String(), steps))
	committed, err := (&entryCommit{dialog: &t.ServerDialog, ctx: t.ctx, entry: &e, turnIndex: index}).run()
	if err == nil && committed.Cursor != w.draft.Cursor { // an earlier attempt has committed it
		return s.logDiscard()
	}
	return err
}

// Discard ends the stream without an event, and tells every client to remove what it has shown: see [Discard].
func (s *Stream) Discard() error {
	t, w := s.writer.turn, s.writer
	t.mu.Lock()
	if t.reply == w {
		t.reply = nil
	}
	t.mu.Unlock()
	w.mu.Lock()
	isShown := !w.isFinished && len(w.data) > 0 || w.isFinished && s.isInStep && !w.isDiscarded && len(w.data) > 0
	if !w.isFinished && !s.isInStep && t.steps.FormatRunning() == "" {
		t.closedStreamCount.Add(1)
	}
	w.isFinished, w.isDiscarded = true, true
	w.mu.Unlock()
	s.remove()
	if !isShown {
		return nil
	}
	return s.logDiscard()
}

// saveStreamCount stores how many streams a later attempt will repeat, and so must not show again.
func (t *Turn) saveStreamCount(tx *serverTransaction) {
	if count := t.closedStreamCount.Load(); count > 0 {
		putTurnItem(tx, runs.FormatItem(t.runID, streamCountItem), &runs.Sequences{uint64(count)})
	}
}

// logDiscard commits an empty entry with the stream's cursor. That ends its progress in a client without the extension too.
func (s *Stream) logDiscard() error {
	if s.writer.isMuted {
		return nil
	}
	t, e := s.writer.turn, newEntry(Meta, discardType, nil)
	e.Cursor = s.writer.draft.Cursor
	_, err := (&entryCommit{dialog: &t.ServerDialog, ctx: t.ctx, entry: &e}).run()
	return err
}

// MakeReply makes the stream the turn's reply, as if it came from [Turn.Reply]. It fails if there is a reply already.
func (s *Stream) MakeReply() error {
	t, w := s.writer.turn, s.writer
	t.mu.Lock()
	defer t.mu.Unlock()
	switch i := slices.Index(t.streams, s); {
	case t.reply == w:
	case i < 0:
		return fs.ErrClosed
	case t.reply != nil:
		return errors.New("acp: MakeReply was called in a turn that has a reply already")
	default:
		t.reply, t.streams = w, slices.Delete(t.streams, i, i+1)
	}
	return nil
}

func (s *Stream) isReply() bool {
	t := s.writer.turn
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.reply == s.writer
}

// remove returns what the stream takes of the turn's limits.
func (s *Stream) remove() {
	t := s.writer.turn
	s.writer.releaseMemory()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.streams = slices.DeleteFunc(t.streams, func(other *Stream) bool { return other == s })
}

// getShown returns what the principal may have seen of an event that is not finished.
func (t *Turn) getShown() Content {
	t.mu.Lock()
	defer t.mu.Unlock()
	var drafts progress.Set
	writers := make([]*outputWriter, 0, len(t.streams)+1)
	for _, s := range t.streams {
		writers = append(writers, s.writer)
	}
	for _, w := range append(writers, t.reply) {
		if w != nil {
			data, _ := w.getState()
			drafts = append(drafts, &progress.Draft{Cursor: w.draft.Cursor, Input: t.inputSeq, ContentType: w.draft.ContentType, Data: data})
		}
	}
	return getShownContent(drafts, t.inputSeq)
}

// putTurnItem durably stores an item that lasts as long as its run.
func putTurnItem(tx *serverTransaction, key string, value codec.Value) {
	tx.record.hasTurnItems = true
	tx.putItem(key, value)
	tx.markDurable()
}

// A stepScope is the step that a context belongs to.
type stepScope struct {
	turn  *Turn
	name  string
	stage runs.Stage
	names runs.UsedNames // of the steps, waits and takes inside it
}

type stepScopeKey struct{}

// findStep returns the step of this turn that ctx belongs to, or nil.
func (t *Turn) findStep(ctx context.Context) *stepScope {
	if scope, ok := ctx.Value(stepScopeKey{}).(*stepScope); ok && scope.turn == t {
		return scope
	}
	return nil
}

func (t *Turn) getStage(ctx context.Context) *runs.Stage {
	if scope := t.findStep(ctx); scope != nil {
		return &scope.stage
	}
	return &t.stage
}

// nameEvent returns what names an event in every attempt: what it is, how often that has come before,
// and the steps around it, since a later attempt skips what a stored step has done.
func (t *Turn) nameEvent(kind, description, steps string) string {
	return t.journal.NumberOccurrence(kind + "/" + Digest(sha256.Sum256([]byte(description+steps))).String())
}

func (t *Turn) getStepName(ctx context.Context) string {
	if scope := t.findStep(ctx); scope != nil {
		return scope.name
	}
	return ""
}

// getHistoryEnd returns the tail that a call of History reads up to. When a run continues, that is the tail of the call's first time.
func (t *Turn) getHistoryEnd(ctx context.Context) (uint64, error) {
	name := t.nameEvent("history", "", t.getStepName(ctx))
	if t.isContinuation() {
		if tail, found, err := t.findRead(ctx, name); found || err != nil {
			seq, _ := syntax.ParseNumber(tail.Type)
			return seq, err
		}
	}
	var info DialogInfo
	err := t.retry(ctx, func() (err error) {
		info, err = t.server.store.readInfo(ctx, t.id)
		return err
	})
	if err == nil {
		t.journal.AddRead(name, runs.Content{Type: formatNumber(info.Tail.Seq)}, false)
	}
	return info.Tail.Seq, err
}

// isContinuation reports whether an earlier turn of the run has closed.
func (t *Turn) isContinuation() bool { return t.runID != t.inputSeq }

// InputQueued returns a channel that receives a value when inputs of the principal are queued behind this turn. See [Turn.TakeInputs].
// When the run is replayed, it also receives one where the run has taken inputs before.
func (t *Turn) InputQueued() <-chan struct{} { return t.getQueuedChannel() }

func (t *Turn) notifyQueued() {
	select {
	case t.getQueuedChannel() <- struct{}{}:
	default:
	}
}

func (t *Turn) getQueuedChannel() chan struct{} {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.queued == nil {
		t.queued = make(chan struct{}, 1)
	}
	return t.queued
}
