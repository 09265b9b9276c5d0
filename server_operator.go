package acp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/lease"
	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/syntax"
)

// How an operator finds turns and repairs them. Reading needs only the store, and acting needs any one of its servers.

// A TurnState says why a turn is not finished.
type TurnState string

// The states of a turn.
const (
	TurnStateRunning   TurnState = "running"          // a server has its lease
	TurnStateQueued    TurnState = "queued"           // behind another turn, or no server has started it
	TurnStateWaiting   TurnState = runs.WaitingIndex  // its run is suspended: see [Await]
	TurnStateFailed    TurnState = runs.FailedIndex   // aborted by an error, a timeout or crashes, and not retried or dismissed
	TurnStateTakenOver TurnState = runs.TakeoverIndex // a person answers it: see [OperatorDialog.TakeOver]
)

var turnStates = []TurnState{TurnStateRunning, TurnStateQueued, TurnStateWaiting, TurnStateFailed, TurnStateTakenOver}

// parseTurnState returns the state with a name.
func parseTurnState(name string) (TurnState, error) {
	if !slices.Contains(turnStates, TurnState(name)) {
		return "", newRefusal(StatusBadRequest, "the state of a turn must be one of %v, got %s", turnStates, syntax.Quote(name))
	}
	return TurnState(name), nil
}

// TurnInfo describes a turn that is not finished.
type TurnInfo struct {
	Dialog ADID
	Owner  Identity
	// Account owns the dialog, or is zero.
	Account Account
	Title   string
	State   TurnState
	// Input names the turn for an [OperatorDialog]. It is Run for a waiting turn, and 0 for a dialog that is taken over and has no open input.
	Input uint64
	// Run is the Sequence of the run's first input, and Preview the start of its text.
	Run     uint64
	Preview string
	// Attempt is the [Turn.Attempt] that runs, has failed or was interrupted, or 0 if there has been none.
	Attempt int
	// Since is when the turn failed, suspended or became the first of its dialog. Behind another, it is the input's Timestamp.
	Since time.Time
	// Cause says why the turn is in its state. For a failed one it is the agent's error, cut to 4 KiB, which the principal never receives.
	Cause string
	// Reason is what the principal was told of a failure.
	Reason string
	Waits  []Wait
}

// A TurnPage is part of a list of turns. It may be short though more follow.
type TurnPage struct {
	Turns []TurnInfo
	// Next is the cursor of the next page, or "" if there is none. It is safe in a URL.
	Next string
}

// A turnSource is a head from which turns are read.
type turnSource struct {
	id       ADID
	record   serverRecord
	position IndexEntry
}

// listTurns returns what the head says of the turns in a state.
func (s *turnSource) listTurns(state TurnState, now clock.Instant) (turns []TurnInfo) {
	r := &s.record
	add := func(input, run uint64, since clock.Instant, cause string) {
		turns = append(turns, TurnInfo{Dialog: s.id, Owner: r.getOwner(), Account: r.account, State: state, Input: input, Run: run, Since: since.Time(), Cause: cause})
	}
	for _, run := range r.runs.Runs {
		if state == TurnStateWaiting && run.IsWaiting() {
			add(run.ID, run.ID, run.Since, "")
		} else if state == TurnStateFailed && run.IsFailed {
			add(run.Inputs[0], run.ID, run.Since, "")
		}
	}
	if state == TurnStateTakenOver && r.runs.IsTakenOver() && len(r.log.open) == 0 {
		add(0, 0, r.runs.Takeover.Since, "taken over by "+r.runs.Takeover.Operator)
	}
	for i, input := range r.log.open {
		actual, cause := s.classifyOpenTurn(i, now)
		if actual != state {
			continue
		}
		run, _ := r.runs.FindByInput(input)
		if add(input, run.ID, 0, cause); i == 0 {
			turns[0].Since, turns[0].Attempt = cmp.Or(r.turn.since, r.updated).Time(), r.turn.attempts+r.turn.releases+r.turn.resets
		}
	}
	return turns
}

// classifyOpenTurn returns the state of the open input at an index, with its cause. One that the running turn has taken has no state.
func (s *turnSource) classifyOpenTurn(index int, now clock.Instant) (_ TurnState, cause string) {
	r := &s.record
	switch first, _ := r.runs.FindByInput(r.log.open[0]); {
	case r.runs.IsTakenOver():
		return TurnStateTakenOver, "taken over by " + r.runs.Takeover.Operator
	case index > 0 && slices.Contains(first.Inputs, r.log.open[index]):
		return "", ""
	case index > 0:
		return TurnStateQueued, fmt.Sprintf("behind the turn of input %d", r.log.open[0])
	case r.turn.lease.Excludes(0, now):
		return TurnStateRunning, ""
	case r.turn.lease.Holder != 0:
		return TurnStateQueued, "its server has stopped renewing the lease"
	}
	return TurnStateQueued, "no server has a free slot, or none serves the path " + getURIPath(r.uri)
}

// getRank returns the dialog's position in the list of a state.
func (s *turnSource) getRank(state TurnState) int64 {
	switch r := &s.record; state {
	case TurnStateWaiting:
		return r.runs.GetWaitingRank()
	case TurnStateFailed:
		return r.runs.GetFailedRank()
	case TurnStateTakenOver:
		return runs.RankOldestFirst(r.runs.Takeover.Since)
	default:
		return runs.RankOldestFirst(cmp.Or(r.turn.since, r.updated))
	}
}

// readTurns is listTurns with what the log and the items add.
func (s *turnSource) readTurns(store *storage, state TurnState) ([]TurnInfo, error) {
	turns, editor := s.listTurns(state, store.getTime()), s.newReader(store)
	for i := range turns {
		turn := &turns[i]
		turn.Title = metadata.Decode(s.record.summary.metadata).Title
		err := s.readInput(store, turn)
		if err == nil && state == TurnStateFailed {
			var failure runs.Failure
			failure, err = editor.ReadFailure(turn.Run)
			turn.Attempt, turn.Cause, turn.Reason = failure.Attempt, failure.Cause, failure.Reason
		} else if err == nil && state == TurnStateWaiting {
			var open runs.OpenWaits
			open, err = editor.ReadWaits(turn.Run)
			turn.Waits, turn.Cause = listWaits(turn.Run, open), "waits for "+open.FormatNames()
		}
		if errors.Is(err, ErrDamaged) { // an operator needs to see this turn most of all
			turn.Cause = err.Error()
		} else if err != nil {
			return nil, err
		}
	}
	return turns, nil
}

// readInput adds the preview to turn, and the time if the head has none. The input may have been discarded.
func (s *turnSource) readInput(store *storage, turn *TurnInfo) error {
	if turn.Run == 0 {
		turn.Preview = s.record.summary.formatPreview()
		return nil
	}
	find := func(seq uint64) (Entry, error) {
		return store.findEntry(s.id, Range{From: seq, To: seq}, func(*Entry) bool { return true })
	}
	input, err := find(turn.Run)
	turn.Preview = metadata.FormatPreview([]byte(input.getPreview()))
	if !turn.Since.IsZero() {
		return err
	}
	if err == nil && turn.Input != turn.Run {
		input, err = find(turn.Input)
	}
	// A principal's clock may be wrong.
	turn.Since = min(max(clock.FromTime(input.Time()), s.record.created), s.record.updated).Time()
	return err
}

// newReader returns an editor for reading only: its transaction has no record, and never commits.
func (s *turnSource) newReader(store *storage) runs.Editor {
	return runs.Editor{Table: &s.record.runs, Items: transactionItems{store, &serverTransaction{id: s.id}}}
}

// scanTurnSources yields the heads that match a filter, except those that are damaged.
func (s *storage) scanTurnSources(ctx context.Context, filter Filter) iter.Seq2[*turnSource, error] {
	return func(yield func(*turnSource, error) bool) {
		seen := map[ADID]bool{} // a head whose lease is renewed moves in the order of Head.Due
		for head, err := range s.List(ctx, filter) {
			source := &turnSource{id: head.ID}
			if err != nil {
				yield(nil, s.wrapReadError(ctx, err))
				return
			} else if getStoredRole(head) == clientRole {
				yield(nil, decodeHead(head, &source.record))
				return
			} else if decodeHead(head, &source.record) != nil || seen[head.ID] {
				continue
			}
			if !filter.DueBy.IsZero() && len(source.record.log.open) > 0 {
				seen[head.ID] = true
			}
			if !yield(source, nil) {
				return
			}
		}
	}
}

// newOpenTurnFilter selects the dialogs with a running or queued turn, which are due when its lease ends, among a few others.
func (s *storage) newOpenTurnFilter() Filter {
	return Filter{DueBy: s.Now().Add(3 * lease.TurnDuration)}
}

// listTurnSources returns up to limit dialogs with turns in a state, in order, and where to continue, or zero.
func (s *storage) listTurnSources(ctx context.Context, state TurnState, below IndexEntry, limit int) (sources []*turnSource, next IndexEntry, _ error) {
	var filter Filter
	if state == TurnStateRunning || state == TurnStateQueued {
		filter = s.newOpenTurnFilter()
	} else if indexer, ok := StoreAs[Indexer](s.Store); ok {
		entries, err := indexer.ListIndex(ctx, string(state), below, limit+1)
		if err != nil {
			return nil, next, s.wrapReadError(ctx, err)
		}
		if len(entries) > limit {
			entries, next = entries[:limit], entries[limit-1]
		}
		filter.IDs = listIndexedIDs(entries)
	}
	truncate := func() {
		slices.SortFunc(sources, func(a, b *turnSource) int { return compareListOrder(a.position, b.position) })
		if len(sources) > limit {
			sources, next = sources[:limit], sources[limit-1].position
		}
	}
	now := s.getTime()
	for source, err := range s.scanTurnSources(ctx, filter) {
		if err != nil {
			return nil, next, err
		}
		source.position = IndexEntry{source.id, source.getRank(state)}
		if compareListOrder(source.position, below) > 0 && len(source.listTurns(state, now)) > 0 {
			sources = append(sources, source)
		}
		if len(sources) > 4*limit {
			truncate()
		}
	}
	truncate()
	return sources, next, nil
}

// ListTurns returns a page of the turns in a state, of all servers that share a store. Failed turns come newest first, and
// others oldest first. The turns of a dialog stay together, so a page may exceed its limit by those of its last dialog.
//
// It reads an index. For running and queued turns it also reads the head of each dialog that has one.
// For the other states, it reads every head if store is not an [Indexer].
func ListTurns(ctx context.Context, store Store, state TurnState, opts *ListOptions) (page TurnPage, _ error) {
	_, badState := parseTurnState(string(state))
	query, err := newDialogQuery(opts)
	if err = cmp.Or(badState, err); err != nil {
		return page, err
	}
	s := &storage{Store: store}
	sources, next, err := s.listTurnSources(ctx, state, cmp.Or(query.below, indexTop), query.limit)
	for i := 0; i < len(sources) && err == nil; i++ {
		if len(page.Turns) >= query.limit {
			next = sources[i-1].position
			break
		}
		turns, readErr := sources[i].readTurns(s, state)
		page.Turns, err = append(page.Turns, turns...), cmp.Or(readErr, ctx.Err())
	}
	if err != nil {
		return TurnPage{}, err
	}
	page.Next = formatPageCursor(next)
	return page, nil
}

// MaxCountedDialogs is in how many dialogs [CountTurns] counts the waiting turns, and likewise those that are failed or taken over.
const MaxCountedDialogs = 1000

// CountTurns returns the number of turns in each state, of all servers that share a store. It reads heads as [ListTurns] does.
func CountTurns(ctx context.Context, store Store) (map[TurnState]int, error) {
	s, counts := &storage{Store: store}, map[TurnState]int{TurnStateRunning: 0, TurnStateQueued: 0, TurnStateWaiting: 0, TurnStateFailed: 0, TurnStateTakenOver: 0}
	now := s.getTime()
	for source, err := range s.scanTurnSources(ctx, s.newOpenTurnFilter()) {
		if err != nil {
			return nil, err
		}
		counts[TurnStateRunning] += len(source.listTurns(TurnStateRunning, now))
		counts[TurnStateQueued] += len(source.listTurns(TurnStateQueued, now))
	}
	for _, state := range []TurnState{TurnStateWaiting, TurnStateFailed, TurnStateTakenOver} {
		sources, _, err := s.listTurnSources(ctx, state, indexTop, MaxCountedDialogs)
		if err != nil {
			return nil, err
		}
		for _, source := range sources {
			counts[state] += len(source.listTurns(state, now))
		}
	}
	return counts, nil
}

// A RunReport is what a server keeps of a dialog's runs, besides the log.
type RunReport struct {
	Turns []TurnInfo
	// Steps are up to 1,000 stored steps of the runs that are open, waiting or aborted, in the order of time. A run's steps are erased when it finishes.
	Steps  []StepInfo
	Timers []TimerInfo
	// Operator has taken the dialog over, at the time TakenOver, or is "".
	Operator  string
	TakenOver time.Time
}

// StepInfo describes a [Step] that has succeeded.
type StepInfo struct {
	Run  uint64
	Name string
	// Time is when it was stored, and After the Sequence of the log's tail by then.
	Time  time.Time
	After uint64
	// Result is its result as JSON, cut to 4 KiB, or says that it is damaged.
	Result string
}

// TimerInfo describes a timer: see [ServerDialog.Schedule].
type TimerInfo struct {
	Key string
	Due time.Time
}

const maxReportedSteps = 1000

// InspectRuns describes the turns, steps, waits and timers of a dialog in a server's store. The error matches [ErrNotFound] if there is none.
func InspectRuns(ctx context.Context, store Store, id ADID) (report RunReport, _ error) {
	s, source := &storage{Store: store}, &turnSource{id: id}
	head, err := s.Load(ctx, id)
	if err != nil {
		return report, s.wrapReadError(ctx, err)
	} else if head.Version == 0 || id.IsZero() {
		return report, newNotStoredError(id)
	} else if err := decodeHead(head, &source.record); err != nil {
		return report, err
	}
	report.Operator, report.TakenOver = source.record.runs.Takeover.Operator, source.record.runs.Takeover.Since.Time()
	for _, state := range turnStates {
		turns, err := source.readTurns(s, state)
		if err != nil {
			return RunReport{}, err
		}
		report.Turns = append(report.Turns, turns...)
	}
	// A turn that starts meanwhile would be listed twice, as its state depends on the time.
	slices.SortStableFunc(report.Turns, func(a, b TurnInfo) int { return cmp.Compare(a.Input, b.Input) })
	report.Turns = slices.CompactFunc(report.Turns, func(a, b TurnInfo) bool { return a.Input == b.Input })
	if err := source.newReader(s).VisitTimers(func(key string, due clock.Instant) { report.Timers = append(report.Timers, TimerInfo{key, due.Time()}) }); err != nil {
		return RunReport{}, err
	}
	report.Steps, err = s.readSteps(id)
	return report, err
}

func (s *storage) readSteps(id ADID) (steps []StepInfo, _ error) {
	for item, err := range s.listItems(id, runs.RunItems) {
		if err != nil {
			return nil, err
		}
		runText, name, _ := strings.Cut(strings.TrimPrefix(item.Key, runs.RunItems), "/")
		name, isStep := strings.CutPrefix(name, stepItems)
		if !isStep {
			continue
		}
		var stored stepResult
		if err := decodeItem(id, item, &stored); err != nil { // the rest of the report is still of use
			stored = stepResult{}
			stored.JSON = []byte(err.Error())
		}
		run, _ := syntax.ParseNumber(runText)
		result := runs.TruncateText(string(stored.JSON[:min(len(stored.JSON), runs.MaxText+1)]))
		if steps = append(steps, StepInfo{run, name, stored.time.Time(), stored.after, result}); len(steps) == maxReportedSteps {
			break
		}
	}
	slices.SortStableFunc(steps, func(a, b StepInfo) int { return cmp.Or(cmp.Compare(a.After, b.After), a.Time.Compare(b.Time)) })
	return steps, nil
}

// Store returns [ServerOptions.Store], for [ListTurns], [InspectRuns] and [WriteTranscript].
func (s *Server) Store() Store { return s.opts.Store }

// ServerStats are the counts of one server. [CountTurns] has those of all.
type ServerStats struct {
	// RunningTurns have a slot, and QueuedTurns wait for one.
	RunningTurns, QueuedTurns int
	// Connections includes each call or stream of a [CallerDialog].
	Connections int
	// These are totals since the server started. TurnTime sums over ClosedTurns, each from when it became the first of its dialog.
	ClosedTurns, FailedTurns int64
	TurnTime                 time.Duration
}

// Stats returns the server's counts. It does no I/O.
func (s *Server) Stats() ServerStats {
	stats := ServerStats{ClosedTurns: s.totals.Closed.Load(), FailedTurns: s.totals.Failed.Load(), TurnTime: time.Duration(s.totals.Duration.Load())}
	stats.RunningTurns, stats.QueuedTurns = s.scheduler.CountTickets()
	s.mu.Lock()
	defer s.mu.Unlock()
	stats.Connections = len(s.conns)
	return stats
}

const (
	maxOperatorName = 128
	takeoverType    = "application/acp-takeover"
)

// Operator returns the person who has written an entry in the agent's name, or "". The name is inside the digest, and a server refuses it from a principal.
func (e Entry) Operator() string { return mediatype.GetParam(e.ContentType, paramOperator) }

// An OperatorDialog has an operator's actions on a dialog. Its methods work on any server of the store, and may be called from any goroutine.
type OperatorDialog struct {
	dialog   ServerDialog
	operator string
}

// DialogForOperator returns a dialog for a person whom the application has authenticated. The name has 1 to 128 bytes of UTF-8, and the principal can read it in the log.
func (s *Server) DialogForOperator(operator string, id ADID) *OperatorDialog {
	return &OperatorDialog{*s.Dialog(id), operator}
}

// transact is ServerDialog.query for an operator with a valid name.
func (d *OperatorDialog) transact(ctx context.Context, fill func(*serverActor, *serverTransaction) (Entry, error)) (Entry, error) {
	if name := d.operator; name == "" || len(name) > maxOperatorName || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return Entry{}, newRefusal(StatusBadRequest, "an operator's name must be 1 to %d bytes of UTF-8 without control characters, got %s", maxOperatorName, syntax.Quote(name))
	}
	return d.dialog.query(ctx, fill)
}

// commitOnce is transact for a fill that appends the entry with a cursor. If a try with an unknown outcome has done so, it returns that entry.
func (d *OperatorDialog) commitOnce(ctx context.Context, cursor string, fill func(*serverActor, *serverTransaction) (Entry, error)) (Entry, error) {
	var submittedTail *uint64 // belongs to the actor
	return d.transact(ctx, func(a *serverActor, tx *serverTransaction) (Entry, error) {
		tail := tx.record.log.tail.Seq
		if submittedTail != nil {
			if e, err := a.findEntry(Range{From: *submittedTail + 1, To: tail}, func(e *Entry) bool { return e.Cursor == cursor }); e.Seq != 0 || err != nil {
				return e.cloneForUser(0), err
			}
		}
		tx.afterRollback(func() {
			if tx.isSubmitted {
				submittedTail = cmp.Or(submittedTail, &tail)
			}
		})
		return fill(a, tx)
	})
}

// appendContent appends an entry that names the operator.
func (d *OperatorDialog) appendContent(a *serverActor, tx *serverTransaction, t EntryType, cursor string, content Content) (Entry, error) {
	e := newEntry(t, content.withParams(paramOperator, d.operator).ContentType, content.Body)
	e.Cursor = cursor
	err := a.appendAgentEntry(tx, agentRequester, &e)
	return e.cloneForUser(0), err
}

// Cancel aborts an open turn for a reason that the principal sees, or cancels a waiting run, where the reason is not used.
// The error matches [ErrInvalid] if input names neither.
func (d *OperatorDialog) Cancel(ctx context.Context, input uint64, reason string) error {
	cursor := newCursor()
	_, err := d.commitOnce(ctx, cursor, func(a *serverActor, tx *serverTransaction) (Entry, error) {
		if tx.record.log.isOpen(input) {
			abort := a.newAbortEntry(input, causeCancel, cmp.Or(reason, reasonCancelled))
			abort.Cursor = cursor
			return Entry{}, a.endTurn(tx, agentRequester, abort)
		}
		if !slices.ContainsFunc(tx.record.runs.Runs, func(run runs.Run) bool { return run.ID == input && run.IsWaiting() }) {
			return Entry{}, newRefusal(StatusInvalid, "input %d has no open turn and no waiting run", input)
		}
		open, err := a.editRuns(tx).ReadWaits(input)
		if err != nil {
			return Entry{}, err
		}
		return d.appendContent(a, tx, Input, cursor, CancelRun(Wait{Run: input, Entry: Position{open.Seq, open.Hash}}))
	})
	return err
}

// Retry continues the run of an aborted turn, as [RetryRun] does, and returns the input that does so. The error matches [ErrInvalid] if it cannot be retried.
func (d *OperatorDialog) Retry(ctx context.Context, input uint64) (Entry, error) {
	cursor := newCursor()
	return d.commitOnce(ctx, cursor, func(a *serverActor, tx *serverTransaction) (Entry, error) {
		abort, err := a.findClosingEntry(min(input, syntax.MaxNumber))
		if err == nil && abort.Type != Abort {
			err = newRefusal(StatusInvalid, "the retained log has no abort entry for input %d", input)
		}
		if err = cmp.Or(err, a.checkOpenTurns(&Entry{Type: Input})); err != nil {
			return Entry{}, err
		}
		return d.appendContent(a, tx, Input, cursor, RetryRun(abort))
	})
}

// Dismiss removes a turn from the failed ones, if it is among them. The log does not change, and the turn can still be retried.
func (d *OperatorDialog) Dismiss(ctx context.Context, input uint64) error {
	_, err := d.transact(ctx, func(_ *serverActor, tx *serverTransaction) (Entry, error) {
		if tx.record.runs.Dismiss(input) {
			tx.markDurable()
		}
		return Entry{}, nil
	})
	return err
}

// TakeOver stops the agent in this dialog, on every server and across restarts, until [OperatorDialog.HandBack]. A running turn ends with
// [ErrLeaseLost] and stays open, as do new inputs. A meta entry tells the principal. If another operator has the dialog, it passes to this one.
func (d *OperatorDialog) TakeOver(ctx context.Context) error { return d.setTakeover(ctx, d.operator) }

// HandBack lets the agent run the turns that are still open, whoever has taken the dialog over. It does nothing if nobody has.
func (d *OperatorDialog) HandBack(ctx context.Context) error { return d.setTakeover(ctx, "") }

func (d *OperatorDialog) setTakeover(ctx context.Context, operator string) error {
	_, err := d.transact(ctx, func(a *serverActor, tx *serverTransaction) (Entry, error) {
		record, state := &tx.record, "taken-over"
		if record.runs.Takeover.Operator == operator {
			return Entry{}, nil
		}
		if record.runs.Takeover = (runs.Takeover{Operator: operator, Since: cmp.Or(record.runs.Takeover.Since, tx.now)}); operator == "" {
			record.runs.Takeover, state = runs.Takeover{}, "handed-back"
		}
		if record.turn.lease.Holder != 0 {
			releaseLease(tx)
		}
		return d.appendContent(a, tx, Meta, newCursor(), Content{ContentType: takeoverType, Body: []byte("State: " + state + "\n")})
	})
	return err
}

// Reply closes the turn of an input with the operator's content, in a dialog that is taken over, and returns that entry: see [Entry.Operator].
// The open inputs before it share the reply, except those that continue a run or that the server has started. With input 0 it closes
// no turn. The error matches [ErrInvalid] if the dialog is not taken over or the turn is closed. Content.Key and Meta do not apply.
func (d *OperatorDialog) Reply(ctx context.Context, input uint64, content Content) (Entry, error) {
	invalid := checkUnmarked(content.ContentType)
	content.Key, content.Meta = "", false
	reply, err := content.withParams(paramOperator, d.operator).toEntry(Output, d.dialog.server.opts.Limits.Body)
	return d.commitOnce(ctx, reply.Cursor, func(a *serverActor, tx *serverTransaction) (Entry, error) {
		record, e := &tx.record, new(reply)
		switch err := cmp.Or(invalid, err, checkModality(record.modalities, e)); {
		case err != nil:
			return Entry{}, err
		case !record.runs.IsTakenOver():
			return Entry{}, newRefusal(StatusInvalid, "the dialog is not taken over")
		case input == 0:
			err = a.appendAgentEntry(tx, agentRequester, e)
			return e.cloneForUser(0), err
		case !record.log.isOpen(input):
			return Entry{}, newRefusal(StatusInvalid, "input %d has no open turn", input)
		}
		targets := slices.DeleteFunc(record.log.OpenInputs(), func(other uint64) bool {
			_, isListed := record.runs.FindByInput(other)
			return other > input || other < input && isListed
		})
		e.Target = targets[0]
		err := a.endTurn(tx, agentRequester, e)
		for i := 1; i < len(targets) && err == nil; i++ {
			err = a.endTurn(tx, agentRequester, newSharedReply(targets[i], e.Seq))
		}
		return e.cloneForUser(0), err
	})
}
