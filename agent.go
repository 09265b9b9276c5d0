package acp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/notice"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/stepjson"
	"github.com/acp/acp/internal/syntax"
)

// An Agent answers inputs.
//
// Respond is called once for each input of a dialog, one at a time and in order, whether or not the
// principal is connected. If the server crashes during the call, it is called again, up to three more times without a new step:
// an agent runs at least once, and its answer commits exactly once. See [Step] for side effects.
//
// Its context ends with the cause [ErrCancelled], [ErrTerminated], [ErrTurnTimeout], [ErrLeaseLost], or [ErrClosed] at shutdown.
// An error or a panic aborts the turn; the principal sees the Reason of an [*AbortError], and of nothing else.
type Agent interface {
	Respond(ctx context.Context, t *Turn) error
}

// AgentFunc makes a function an [Agent].
type AgentFunc func(ctx context.Context, t *Turn) error

// Respond calls f.
func (f AgentFunc) Respond(ctx context.Context, t *Turn) error { return f(ctx, t) }

// A Router is an [Agent] that answers only at some URIs. Elsewhere INITIATE gets 404. Of the turns that
// its server finds in a shared store, it runs only those at its URIs, or with a client attached to it.
type Router interface {
	Serves(uri string) bool
}

// A Mux serves several agents, each at its path, such as "/travel". Another path gets 404.
type Mux map[string]Agent

// Serves implements [Router].
func (m Mux) Serves(uri string) bool { return m[getURIPath(uri)] != nil }

// Respond passes the turn to the agent at its path.
func (m Mux) Respond(ctx context.Context, t *Turn) error {
	if agent := m[t.Path()]; agent != nil {
		return agent.Respond(ctx, t)
	}
	return &AbortError{Reason: "no agent is at the path " + t.Path()}
}

func (s *Server) servesURI(uri string) bool {
	router, ok := s.agent.(Router)
	return !ok || router.Serves(uri)
}

// A ServerDialog is the agent's side of a dialog. Its methods may be called from any goroutine.
type ServerDialog struct {
	server *Server
	id     ADID
	turn   *Turn // whose lease fences its writes, if any
}

// Dialog returns the agent's side of a dialog, to act outside a turn: a reminder, or a job that
// has finished overnight. If there is no such dialog, its methods return [ErrNotFound].
func (s *Server) Dialog(id ADID) *ServerDialog { return &ServerDialog{server: s, id: id} }

// ID returns the dialog's ADID.
func (d *ServerDialog) ID() ADID { return d.id }

// Info describes the dialog as it is stored.
func (d *ServerDialog) Info(ctx context.Context) (info DialogInfo, err error) {
	err = d.retry(ctx, func() (err error) {
		info, err = d.server.store.readInfo(ctx, d.id)
		return err
	})
	return info, err
}

// UpdateMetadata changes the dialog's metadata, also once it is terminated. Attached clients are told.
func (d *ServerDialog) UpdateMetadata(ctx context.Context, update MetadataUpdate) error {
	update.Values = maps.Clone(update.Values) // the actor may outlast the call
	return d.update(ctx, func(_ *serverActor, tx *serverTransaction) error { return updateMetadata(tx, metadata.Update(update)) })
}

// Fork copies the entries up to the Sequence through (none for 0) to a new dialog of the same owner, with the ADID id.
// They keep their Sequences, assets and keys; the title and the values of the metadata are copied too. The agent
// then vouches for them in a [System] entry, and aborts the turns that they leave open, so none runs again.
//
// The fork counts in the owner's quota, and appears only when it is complete. After an error or a crash, repeat
// the call: the same arguments make one fork. If id names any other dialog, the error has [StatusConflict].
func (d *ServerDialog) Fork(ctx context.Context, id ADID, through uint64) (*ServerDialog, error) {
	if _, err := ParseADID(id.String()); err != nil {
		return nil, fmt.Errorf("acp: %w", err)
	}
	for isComplete := false; !isComplete; {
		if err := d.retry(ctx, func() (err error) {
			isComplete, err = d.server.fork(ctx, d.id, id, Position{Seq: through}, time.Now().Add(forkResponseTimeout), func(*snapshot[serverRecord]) error { return nil })
			return err
		}); err != nil {
			return nil, err
		}
	}
	return d.server.Dialog(id), nil
}

// forkCost is what a fork takes of Limits.OutboundBytes while it copies, which bounds how many do at once.
const forkCost = 8 << 20

// fork begins or continues a fork until a deadline, if checkAccess admits its source. last.Hash may be zero.
func (s *Server) fork(ctx context.Context, sourceID, id ADID, last Position, deadline time.Time, checkAccess func(*snapshot[serverRecord]) error) (isComplete bool, err error) {
	source, err := (&snapshot[serverRecord]{store: s.store, id: sourceID}).readLatest()
	switch {
	case err != nil:
		return false, err
	case !source.exists() || s.isExpired(&source.record, s.store.getTime()):
		return false, errNoDialog
	}
	if err := checkAccess(&source); err != nil {
		return false, err
	} else if source.record.summary.isUnfinishedFork {
		return false, errForkUnfinished
	}
	waitCtx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	ticket, err := s.acquireOutbound(waitCtx, source.record.getQuotaOwner(), forkCost, func() {})
	defer ticket.Cancel()
	if err != nil {
		return false, context.Cause(ctx)
	}
	job := forkJob{host: s, store: s.store, signatures: &s.opts.Signatures, source: &source, id: id, last: last}
	return job.run(ctx, deadline)
}

// transactFork implements forkHost.
func (s *Server) transactFork(ctx context.Context, id ADID, fill func(*serverTransaction, func(Entry) error) error) error {
	return s.Dialog(id).submit(ctx, func(a *serverActor, tx *serverTransaction) error {
		return fill(tx, func(e Entry) error { return a.appendAgentEntry(tx, agentRequester, &e) })
	})
}

// History yields the entries in a range, as [History] does. Inputs that were sent ahead
// come before the replies to earlier ones, so pair the two by [Entry.Target].
// When a run continues after a wait, each call that it has made before yields what it did then.
func (d *ServerDialog) History(ctx context.Context, r Range) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		remaining := r
		if d.turn != nil {
			end, err := d.turn.getHistoryEnd(ctx)
			if err != nil {
				yield(Entry{}, err)
				return
			}
			remaining.To = min(cmp.Or(r.To, end), end)
		}
		if err := d.retry(ctx, func() error { return d.server.store.readHistory(ctx, d.id, &remaining, yield) }); err != nil {
			yield(Entry{}, err)
		}
	}
}

// Append commits a whole event that closes no turn, such as a tool call with its result.
// The principal gets it now or when it returns. With a [Content.Key], appending it again changes nothing.
// The keys of a [Turn] are its run's own, and it needs none: what the run has appended before is not appended again.
func (d *ServerDialog) Append(ctx context.Context, content Content) (Entry, error) {
	e, err := content.toEntry(Output, d.server.opts.Limits.Body)
	if err = cmp.Or(err, checkUnmarked(e.ContentType)); err != nil {
		return Entry{}, err
	}
	return d.commitEvent(ctx, &e)
}

func (d *ServerDialog) commitEvent(ctx context.Context, e *Entry) (Entry, error) {
	commit := entryCommit{dialog: d, ctx: ctx, entry: e}
	switch t := d.turn; {
	case t == nil || e.ContentType == trackType && e.Key() == "": // each attempt starts its own tracks
	case e.Key() != "" && e.Type == Input: // the key is the dialog's, as the step keys of the new run derive from it
	case e.Key() != "":
		commit.turnIndex = runs.FormatItem(t.runID, "key/"+e.Key())
	default:
		commit.turnIndex = runs.FormatItem(t.runID, t.nameEvent("event", e.sumContent().String(), t.getStepName(ctx)))
	}
	return commit.run()
}

// Terminate aborts the open turns and ends the dialog. It stays readable until it expires.
func (d *ServerDialog) Terminate(ctx context.Context, reason string) error {
	return d.update(ctx, func(a *serverActor, tx *serverTransaction) error {
		return a.terminate(tx, agentRequester, tx.record.agent, reason)
	})
}

// Cancel aborts the turn of an input for a reason that the principal sees, unless the turn is closed already.
func (d *ServerDialog) Cancel(ctx context.Context, input uint64, reason string) error {
	return d.update(ctx, func(a *serverActor, tx *serverTransaction) error {
		r := &request{conn: &serverConn{id: agentRequester}, response: new(Message)}
		r.Target = input
		r.Set(fieldReason, syntax.FormatReason(reason))
		return a.handleCancel(tx, r)
	})
}

// Delete erases the dialog with its assets, and stops its turns.
func (d *ServerDialog) Delete(ctx context.Context) error {
	return d.update(ctx, func(a *serverActor, tx *serverTransaction) error {
		tx.removeDialog()
		return a.terminateChildrenAfterDelete(tx)
	})
}

// StartTrack logs the start of a track of live media to the principal, and returns it.
func (d *ServerDialog) StartTrack(ctx context.Context, name, contentType string) (*Track, error) {
	t := &Track{appendEntry: d.Append, post: func(frame datagram.Datagram, onSent func()) bool {
		frame.ID = d.id
		if bus := d.server.bus; bus != nil {
			bus.Publish(d.id, notice.Fragment, frame.Encode())
		}
		return d.server.dialogs.Notify(d.id, func(a *serverActor) {
			onSent()
			a.attachments.sendDatagram(frame)
		})
	}}
	return t.start(ctx, name, contentType)
}

// Frames yields the principal's live media, from now until ctx ends.
func (d *ServerDialog) Frames(ctx context.Context) iter.Seq2[Frame, error] {
	return func(yield func(Frame, error) bool) {
		if d.server.bus.IsAddressed() { // the frames may arrive at another server
			d.server.dialogs.Post(d.id, func(a *serverActor) { a.frameReaderCount++ })
			defer d.server.dialogs.Post(d.id, func(a *serverActor) { a.frameReaderCount-- })
		}
		listFrames(ctx, &d.server.frames, d.id, d.server.ctx.Done())(yield)
	}
}

// What an agent keeps in a dialog besides its log: private state, timers and signals.

// checkName refuses the name of a step, a wait, a timer or a value, if an item's key cannot hold it.
func checkName(kind, name string) error {
	if !syntax.IsVisible(name) || len(name) > runs.MaxName {
		return newRefusal(StatusBadRequest, "the %s %s is not 1 to %d visible ASCII characters", kind, syntax.Quote(name), runs.MaxName)
	}
	return nil
}

// encodeState returns the stored form of a value. Its Type is the value's stepjson.Result.Types, and its Body is never empty.
func encodeState[T any](key string, value T) (runs.Content, error) {
	result, err := stepjson.Encode(&value)
	if t := reflect.TypeOf(value); t != nil && err == nil {
		err = stepjson.CheckType(t)
	}
	if err != nil {
		return runs.Content{}, fmt.Errorf("acp: the state key %s cannot store its value: %w", syntax.Quote(key), err)
	}
	return runs.Content{Type: string(result.Types), Body: result.JSON}, nil
}

func decodeState[T any](key string, stored runs.Content) (value T, err error) {
	if stored.IsZero() {
		return value, nil
	}
	result := stepjson.Result{JSON: stored.Body}
	if stored.Type != "" {
		result.Types = []byte(stored.Type)
	}
	if err := result.Decode(&value); err != nil {
		return value, fmt.Errorf("acp: decoding the state key %s: %w", syntax.Quote(key), err)
	}
	return value, nil
}

// GetState returns a value of the dialog's private state, or the zero value if the key has none.
// The principal never receives that state. It survives [ServerOptions.Discard], and is erased with the dialog.
//
// A [Turn] sees its run's own writes, and otherwise the value as the run first read it.
func (d *ServerDialog) GetState[T any](ctx context.Context, key string) (value T, err error) {
	if err := checkName("state key", key); err != nil {
		return value, err
	}
	item := runs.FormatStateItem(key)
	if d.turn != nil {
		if w, found, _ := d.turn.getStage(ctx).Find(item); found {
			return decodeState[T](key, w.Value)
		}
	}
	stored, err := d.readState(ctx, item)
	if err != nil {
		return value, err
	}
	return decodeState[T](key, stored)
}

// readState returns a committed value, or for a turn that which its run has first read.
func (d *ServerDialog) readState(ctx context.Context, item string) (value runs.Content, err error) {
	t := d.turn
	if t == nil {
		return d.query(ctx, func(a *serverActor, tx *serverTransaction) (runs.Content, error) { return a.editRuns(tx).Read(item) })
	}
	value, found, err := t.findRead(ctx, item)
	if found || err != nil {
		return value, err
	}
	if _, err := t.readItem(ctx, item, &value); err != nil {
		return value, err
	}
	return t.journal.AddRead(item, value, false), nil
}

// checkLease reads the head, and fails if the turn is over or ctx has ended.
func (t *Turn) checkLease(ctx context.Context) error {
	return t.update(ctx, func(*serverActor, *serverTransaction) error { return nil })
}

// readItem takes one read for an item that exists. For a missing one it then checks the lease, as the run may have been erased.
func (t *Turn) readItem(ctx context.Context, key string, v codec.Value) (found bool, err error) {
	if ctx.Err() == nil && t.ctx.Err() == nil {
		if err := t.retry(ctx, func() (err error) {
			found, err = t.server.store.readItem(t.id, key, v)
			return err
		}); found || err != nil {
			return found, err
		}
	}
	return false, t.checkLease(ctx)
}

// findRead returns what the run has read under a name, in this attempt or an earlier one.
func (t *Turn) findRead(ctx context.Context, name string) (value runs.Content, found bool, err error) {
	if value, found = t.journal.FindRead(name); found || !t.mayHaveItems.Load() {
		return value, found, nil
	}
	err = t.retry(ctx, func() (err error) {
		found, err = t.server.store.readItem(t.id, runs.FormatReadItem(t.runID, name), &value)
		return err
	})
	if found && err == nil {
		value = t.journal.AddRead(name, value, true)
	}
	return value, found, err
}

// readOnce returns the result of read, or what that has returned when the run first used the name.
func (t *Turn) readOnce(ctx context.Context, name string, read func(*serverActor, *serverTransaction) (runs.Content, error)) (runs.Content, error) {
	if value, found := t.journal.FindRead(name); found {
		return value, nil
	}
	var isSaved bool
	value, err := t.query(ctx, func(a *serverActor, tx *serverTransaction) (value runs.Content, err error) {
		if t.mayHaveItems.Load() {
			if isSaved, err = a.store.readItem(a.id, runs.FormatReadItem(t.runID, name), &value); isSaved || err != nil {
				return value, err
			}
		}
		return read(a, tx)
	})
	if err != nil {
		return value, err
	}
	return t.journal.AddRead(name, value, isSaved), nil
}

// saveReads stores what the attempt has read, along with a write that may depend on it.
func (t *Turn) saveReads(a *serverActor, tx *serverTransaction) {
	if markSaved := t.journal.Save(t.runID, transactionItems{a.store, tx}); markSaved != nil {
		tx.record.hasTurnItems = true
		tx.afterCommit(markSaved)
	}
}

// SetState stores a value as JSON, as [Step] stores a result. A nil value removes the key.
// A key has up to 128 visible ASCII characters, and [Limits.DialogStateBytes] bounds all values.
//
// A [Turn]'s writes commit with the entry that finishes its run, or not at all. If the run has read the key and another
// writer has changed it by then, the run is aborted: use [ServerDialog.UpdateState] for a value that others write.
func (d *ServerDialog) SetState(ctx context.Context, key string, value any) (err error) {
	w := runs.Write{Item: runs.FormatStateItem(key)}
	if value != nil {
		w.Value, err = encodeState(key, value)
	}
	if err := cmp.Or(checkName("state key", key), err); err != nil {
		return err
	}
	if d.turn != nil {
		if w.Base, w.HasBase, err = d.turn.findRead(ctx, w.Item); err != nil {
			return err
		}
	}
	return d.write(ctx, w)
}

// UpdateState atomically replaces a value with the result of update. After a concurrent write update is called again,
// so it must have no side effects. In a [Turn] it cannot be called inside a step, whose code does not run again.
func (d *ServerDialog) UpdateState[T any](ctx context.Context, key string, update func(T) T) error {
	if err := checkName("state key", key); err != nil {
		return err
	}
	item := runs.FormatStateItem(key)
	apply := func(stored runs.Content) (runs.Content, error) {
		value, err := decodeState[T](key, stored)
		if err != nil {
			return stored, err
		}
		return encodeState(key, update(value))
	}
	if d.turn != nil {
		return d.turn.stageUpdate(ctx, item, apply)
	}
	current, err := d.readState(ctx, item)
	if err != nil {
		return err
	}
	w, err := runs.Write{Item: item, Updates: []runs.Update{apply}}.Rebase(current)
	if err != nil {
		return err
	}
	return runs.RetryConflicts(func() error { return d.write(ctx, w) }, func(rebased runs.Write) { w = rebased })
}

func (t *Turn) stageUpdate(ctx context.Context, item string, update runs.Update) (err error) {
	if t.getStage(ctx) != &t.stage {
		return errors.New("acp: UpdateState cannot be called inside a step: call it with the step's result, or use SetState")
	}
	for {
		w, found, version := t.stage.Find(item)
		if !found {
			if w.Base, err = t.readState(ctx, item); err != nil {
				return err
			}
			w.Item, w.Value, w.HasBase = item, w.Base, true
		}
		if !found || w.Updates != nil {
			w.Updates = append(slices.Clip(w.Updates), update)
		}
		if w.Value, err = update(w.Value); err != nil {
			return err
		}
		if err := t.checkSize(w); err != nil || t.stage.Swap(version, w) {
			return err
		}
	}
}

func (d *ServerDialog) checkSize(w runs.Write) error {
	if limit := d.server.opts.Limits.DialogStateBytes; int64(len(w.Value.Body)) > limit {
		return newRefusal(StatusTooLarge, "the value has %d bytes, and Limits.DialogStateBytes is %d", len(w.Value.Body), limit)
	}
	return nil
}

// checkTimerModality refuses a write that sets a timer whose input the dialog would not accept.
func checkTimerModality(modalities string, w runs.Write) error {
	if w.Due == 0 {
		return nil
	}
	return checkModality(modalities, &Entry{Type: Input, ContentType: w.Value.Type, Body: w.Value.Body})
}

// write stages a write in a turn, and commits it outside one.
func (d *ServerDialog) write(ctx context.Context, w runs.Write) error {
	if err := d.checkSize(w); err != nil {
		return err
	}
	if t := d.turn; t != nil {
		if t.ctx.Err() != nil {
			return fmt.Errorf("%w: %w", errTurnOver, context.Cause(t.ctx))
		}
		if err := checkTimerModality(t.modalities, w); err != nil {
			return err
		}
		t.getStage(ctx).Add(w)
		return nil
	}
	var id uint64 // of the write, if it must not be repeated
	if w.HasBase {
		id = newRandomID()
	}
	return d.update(ctx, func(a *serverActor, tx *serverTransaction) error {
		if err := checkTimerModality(tx.record.modalities, w); err != nil {
			return err
		}
		if isRepeated, err := a.editRuns(tx).MarkUpdate(id); isRepeated || err != nil {
			return err
		}
		return a.applyWrites(tx, runs.Writes{w}, 1)
	})
}

// Schedule starts a turn with content at a time, once, on any server, as [ServerDialog.Start] does.
// It replaces the timer with the same key. A key that has fired at a time does not fire at that time again.
// A dialog may have 256 timers, and does not expire while it has one.
//
// A [Turn]'s timers commit with the entry that finishes its run, or not at all.
func (d *ServerDialog) Schedule(ctx context.Context, key string, at time.Time, content Content) error {
	e, err := d.newStartEntry(content)
	switch err = cmp.Or(checkName("timer key", key), err); {
	case err != nil:
		return err
	case at.UnixMilli() <= 0 || at.Year() > 9000:
		return newRefusal(StatusBadRequest, "the time of the timer %s must be between 1970 and 9000, got %v", syntax.Quote(key), at)
	case e.Link().Kind != LinkStarted:
		return newRefusal(StatusInvalid, "the timer %s cannot answer, cancel or retry a run", syntax.Quote(key))
	}
	return d.write(ctx, runs.Write{Item: runs.FormatTimerItem(key), Value: runs.Content{Type: e.ContentType, Body: e.Body}, Due: clock.FromTime(at)})
}

// Unschedule removes the timer with a key, if there is one.
func (d *ServerDialog) Unschedule(ctx context.Context, key string) error {
	if err := checkName("timer key", key); err != nil {
		return err
	}
	return d.write(ctx, runs.Write{Item: runs.FormatTimerItem(key)})
}

func (d *ServerDialog) newStartEntry(content Content) (Entry, error) {
	if content.Meta {
		return Entry{}, errNoTurn
	}
	if (&Entry{Type: Input, ContentType: content.ContentType}).Link().Kind == LinkNone {
		content = content.withParams(paramStarted, "1")
	}
	e, err := content.toEntry(Input, d.server.opts.Limits.Body)
	return e, cmp.Or(err, checkUnmarked(e.ContentType))
}

// Start begins a turn now, with an input whose Author is the agent, and returns that entry. With a [Content.Key], starting
// it again changes nothing. With content from [RetryRun], [CancelRun] or [Content.Settling], it continues that run instead.
func (d *ServerDialog) Start(ctx context.Context, content Content) (Entry, error) {
	e, err := d.newStartEntry(content)
	if err != nil {
		return Entry{}, err
	}
	return d.commitEvent(ctx, &e)
}

// Signal settles the wait with a name, on whichever server its run continues. The principal does not receive the content.
// If no run has reached such a wait, the signal is kept for the first that does; so give each wait a name of its own, as with an
// order's number. The error matches [ErrInvalid] if the wait is settled already. With a [Content.Key], a repetition changes nothing.
//
// A signal that no wait takes expires after seven days, or later once the runs that began before it have ended.
func (d *ServerDialog) Signal(ctx context.Context, name string, content Content) error {
	e, err := content.toEntry(Input, d.server.opts.Limits.Body)
	if err = cmp.Or(checkName("wait name", name), err); err != nil {
		return err
	}
	return d.update(ctx, func(a *serverActor, tx *serverTransaction) error {
		if tx.record.log.terminated {
			return ErrTerminated
		}
		run, err := a.editRuns(tx).Signal(name, e.Cursor, runs.Content{Type: cmp.Or(e.ContentType, "text/plain"), Body: e.Body})
		if err == nil && tx.isDirty {
			err = a.server.checkLogQuota(&tx.record, len(e.Body), 1)
		}
		if err != nil {
			return a.confirmRefusal(err)
		}
		return a.resumeRun(tx, run, name, "A signal has settled "+name+".")
	})
}

// Waits returns the open waits of the dialog's runs, the oldest run first.
func (d *ServerDialog) Waits(ctx context.Context) ([]Wait, error) {
	return d.query(ctx, (*serverActor).readWaits)
}
