package acp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sync/atomic"
	"time"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/syntax"
)

// A Dialog is the principal's side of a dialog. It stays usable while connections come and go.
// Its methods may be called concurrently, and a context ends only the call that it was given to.
type Dialog struct {
	client   *Client
	actor    *clientActor
	isClosed atomic.Bool
}

// DialogOptions configure a new dialog. They may be nil.
type DialogOptions struct {
	// TTL is how long the server should keep the dialog while no client is attached.
	// It may grant less. Default: [DefaultTTL], or for an account's dialog the longest that the server grants.
	TTL time.Duration
	// Modalities lists the media types that the application supports, such as "image/*". Empty means all.
	Modalities []string
	// Parent is the dialog on whose behalf this one is opened. If the same server has it, the client must
	// be its owner or its agent, or else be given the context of its running [Turn].
	Parent ADID
	// Subject is the user that the dialog is for, as [Grant.Subject] names them. The [TokenSource] is told it,
	// and a token of another subject is refused. Default: the subject of the client's token.
	Subject string
}

// Initiate begins a dialog with the agent at an address, and returns once it is [Active].
// While the server cannot be reached it keeps trying, until ctx ends.
func (c *Client) Initiate(ctx context.Context, address string, opts *DialogOptions) (*Dialog, error) {
	d, err := c.Compose(ctx, address, opts)
	if err != nil {
		return nil, err
	}
	return d.activate(ctx, true)
}

// Compose is Initiate that does not wait: it works offline. The dialog is stored and
// takes events at once, and it is initiated when the server can be reached.
func (c *Client) Compose(ctx context.Context, address string, opts *DialogOptions) (*Dialog, error) {
	options := *cmp.Or(opts, &DialogOptions{})
	parsed, badAddress := parseClientAddress(address)
	modalities, badModalities := joinModalities(options.Modalities)
	switch err := cmp.Or(badAddress, badModalities, ctx.Err()); {
	case err != nil:
		return nil, err
	case options.TTL != 0 && options.TTL < time.Second:
		return nil, fmt.Errorf("acp: DialogOptions.TTL must be >= 1s, got %v", options.TTL)
	case len(options.Subject) > maxURI:
		return nil, fmt.Errorf("acp: DialogOptions.Subject has %d bytes, and the limit is %d", len(options.Subject), maxURI)
	}
	var proof string
	if turn, ok := ctx.Value(parentProverKey{}).(parentProver); ok {
		proof = turn.proveParent(options.Parent)
	}
	d, _, err := c.openDialog(ctx, NewADID(), true, func(a *clientActor, tx *clientTransaction) error {
		createReplica(tx, a.id, parsed)
		tx.record.opening.parentProof = proof
		tx.record.ttl, tx.record.modalities, tx.record.parent, tx.record.subject = options.TTL, modalities, options.Parent, options.Subject
		return nil
	})
	return d, err
}

func parseClientAddress(address string) (Address, error) {
	parsed, err := ParseAddress(address)
	if err == nil && max(len(parsed.URI), len(parsed.Agent)) > maxURI {
		err = fmt.Errorf("acp: the URI and the identity in an address may each have %d bytes", maxURI)
	}
	return parsed, err
}

// Resume continues a dialog, and returns once it has caught up: it is [Active], or [Terminated].
// The store need not have it, as on a new device. The agent may have moved to another host.
//
// If the dialog has expired the error matches [ErrNotFound]; [Client.Open] still reads its history.
func (c *Client) Resume(ctx context.Context, address string, id ADID) (*Dialog, error) {
	return c.resume(ctx, address, id, replicaOptions{})
}

// ResumeRecent is [Client.Resume] that fetches only the last count entries (1 to 10,000, and about 16 MiB at most) if the
// store has none of the dialog. So its cost does not grow with the log. The replica is then partial, and stays so:
// [Dialog.Events] starts with a [Gap], and [Dialog.ReadBefore] fetches earlier entries. A server without this extension sends all.
func (c *Client) ResumeRecent(ctx context.Context, address string, id ADID, count int) (*Dialog, error) {
	if count < 1 || count > maxRecentCount {
		return nil, fmt.Errorf("acp: the count of ResumeRecent must be 1 to %d, got %d", maxRecentCount, count)
	}
	return c.resume(ctx, address, id, replicaOptions{recentCount: uint64(count)})
}

// Open is Resume that does not wait: it works offline, for a dialog that is in the store.
func (c *Client) Open(ctx context.Context, id ADID) (*Dialog, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	d, _, err := c.openDialog(ctx, id, false, func(_ *clientActor, tx *clientTransaction) error {
		if tx.record.isDeleted() {
			return newNotStoredError(id)
		}
		return nil
	})
	return d, err
}

func (d *Dialog) awaitAligned(ctx context.Context) error {
	return d.waitUntil(ctx, func(a *clientActor) bool { return a.alignment.phase == phaseActive || a.record.log.terminated })
}

// activate waits for d to catch up. If it cannot, a replica that has just been created is removed again.
func (d *Dialog) activate(ctx context.Context, isNew bool) (*Dialog, error) {
	err := d.awaitAligned(ctx)
	if err == nil {
		return d, nil
	}
	if isNew {
		_, _ = d.storeRequest(ctx, func(a *clientActor) (struct{}, error) { a.removeIfUnused(); return struct{}{}, nil })
	}
	d.Close()
	return nil, err
}

// ID returns the dialog's name in the client's store.
func (d *Dialog) ID() ADID { return d.actor.id }

// State returns the dialog's current state. [Dialog.Events] reports each change.
func (d *Dialog) State() State { return d.actor.status.get().State }

// Info describes the dialog as it is stored.
func (d *Dialog) Info(ctx context.Context) (DialogInfo, error) {
	return Inspect(ctx, d.client.store.Store, d.ID())
}

// History yields the entries of the replica that lie in a range, as [History] does.
func (d *Dialog) History(ctx context.Context, r Range) iter.Seq2[Entry, error] {
	return History(ctx, d.client.store.Store, d.ID(), r)
}

// Question returns the question that the next input can answer, as far as this device knows.
// Any later input ends a question, from any device, and also one that is still queued.
func (d *Dialog) Question(ctx context.Context) (question Entry, ok bool, err error) {
	pending, err := d.Pending(ctx)
	if err != nil || slices.ContainsFunc(pending, func(o *Outgoing) bool { return o.Err == nil && !o.Content.Meta }) {
		return Entry{}, false, err
	}
	if question, ok, err = d.client.store.findOpenQuestion(ctx, d.ID(), syntax.MaxNumber); ok || question.Seq == 0 {
		return question, ok, err
	}
	if info, err := d.Info(ctx); err != nil || !info.Partial { // or else its input lies before the replica
		return Entry{}, false, err
	}
	return question, true, nil
}

// Waits asks the server for the open waits of the dialog's runs, the oldest run first. While that cannot be reached it keeps trying.
func (d *Dialog) Waits(ctx context.Context) ([]Wait, error) {
	switch response, err := d.roundTrip(ctx, Message{Method: MethodRetrieve, Entry: Entry{Cursor: waitsCursor}}); {
	case errors.Is(err, ErrTerminated), errors.Is(err, ErrNotFound) && d.State() != Terminated: // or a server without the extension
		return nil, nil
	case err != nil:
		return nil, err
	default:
		return parseWaits(&response.Entry), nil
	}
}

// AwaitResult waits for the entry that ends the run of a wait, however often that suspends again.
// If it is an [Abort] it comes with an [*AbortError].
func (d *Dialog) AwaitResult(ctx context.Context, w Wait) (Entry, error) {
	listings, inputs := map[string]bool{w.Entry.Hash.String(): true}, map[uint64]bool{}
	for event, err := range d.Events(ctx, max(w.Run, 1)-1) {
		if err != nil {
			return Entry{}, err
		}
		if gap, ok := event.(Gap); ok && gap.Next > w.Entry.Seq { // the result may lie in it
			waits, err := d.Waits(ctx)
			if err != nil || !slices.ContainsFunc(waits, func(open Wait) bool { return open.Run == w.Run }) {
				return Entry{}, cmp.Or(err, ErrOutcomeUnknown)
			}
		}
		e, ok := event.(Entry)
		switch link := e.Link(); {
		case !ok:
		case e.Seq == w.Entry.Seq && e.Hash != w.Entry.Hash:
			return Entry{}, ErrRolledBack
		case link.Kind == LinkWaiting && link.Run == w.Run:
			listings[e.Hash.String()] = true
		case e.Type == Input:
			inputs[e.Seq] = link.Run == w.Run || listings[mediatype.GetParam(e.ContentType, paramAnswers)]
		case e.Seq > w.Entry.Seq && inputs[e.Target] && link.Kind != LinkSharedReply:
			return e, e.Err()
		}
	}
	return Entry{}, ErrTerminated
}

// Close suspends the dialog, once what is queued has been sent. It can be opened again.
// It stops no turn: see [Dialog.Cancel] and [Dialog.Terminate].
func (d *Dialog) Close() error {
	if !d.isClosed.Swap(true) {
		d.client.dialogs.Notify(d.ID(), func(a *clientActor) { a.handleCount-- })
	}
	return nil
}

// newCall returns a call that fails if the dialog is closed now.
func (d *Dialog) newCall[T any](job func(*clientActor) (T, error)) *mailbox.Call[*clientActor, T] {
	wasClosed := d.isClosed.Load()
	return &mailbox.Call[*clientActor, T]{Job: func(a *clientActor) (result T, err error) {
		if wasClosed {
			return result, ErrClosed
		}
		return job(a)
	}}
}

// call runs a job in the actor.
func (d *Dialog) call[T any](ctx context.Context, job func(*clientActor) (T, error)) (T, error) {
	return d.client.dialogs.Submit(ctx, d.ID(), d.newCall(job))
}

// storeRequest is call for a job that runs even if ctx has ended, such as one that stores a cancel.
func (d *Dialog) storeRequest[T any](ctx context.Context, job func(*clientActor) (T, error)) (T, error) {
	call := d.newCall(job)
	call.IsMandatory = true
	result, err := d.client.dialogs.Submit(ctx, d.ID(), call)
	if errors.Is(err, mailbox.ErrAbandoned) {
		err = markQueued(err)
	}
	return result, err
}

// await runs first, unless it is nil, and waits for a condition. It fails once waiting
// is of no use, or when ctx ends: then the error says what has been failing.
func (d *Dialog) await[T any](ctx context.Context, first func(*clientActor), condition mailbox.Condition[*clientActor, T]) (T, error) {
	result, err := d.client.dialogs.Await(ctx, d.ID(), first, func(a *clientActor) (result T, done bool, err error) {
		if d.isClosed.Load() {
			return result, true, ErrClosed
		}
		if result, done, err = condition(a); !done && err == nil {
			err = a.getTerminalError()
		}
		return result, done, err
	})
	if err != nil && ctx.Err() != nil && errors.Is(err, context.Cause(ctx)) {
		err = withCause(err, d.actor.status.getCause())
	}
	return result, err
}

func (d *Dialog) waitUntil(ctx context.Context, isDone func(*clientActor) bool) error {
	_, err := d.await(ctx, nil, func(a *clientActor) (struct{}, bool, error) { return struct{}{}, isDone(a), nil })
	return err
}

// roundTrip sends m when the dialog is active, as often as it takes to get a final response.
// A request that reads history also works on a terminated dialog, which is not attached.
func (d *Dialog) roundTrip(ctx context.Context, m Message) (*Message, error) {
	readsHistory := m.Method == MethodFork || m.Method == MethodRetrieve && m.Seq != 0
	if readsHistory {
		defer d.holdLink()()
	}
	for retry := (backoff.Backoff{}); ; {
		var received *Message // these three belong to the actor
		var isSent, isFinished bool
		response, err := d.await(ctx, nil, func(a *clientActor) (*Message, bool, error) {
			isTerminated := a.record.log.terminated
			if !isSent && isTerminated && !readsHistory {
				return nil, true, ErrTerminated
			}
			if !isSent && (a.alignment.phase == phaseActive || isTerminated && a.session.isConnected()) {
				isSent = true
				a.sendRequest(new(m), func(response *Message) { received, isFinished = response, true })
			}
			return received, isFinished, nil
		})
		switch {
		case err != nil:
			return nil, err
		case response != nil && response.isSuccess():
			return response, nil
		case response != nil && (d.client.isPermanent(response.getRefusal(), &retry) || m.Method == MethodFork && response.Status == StatusOverLimit):
			return nil, response.getRefusal()
		case response != nil && response.Status == StatusInternalError && readsHistory: // the server's copy is damaged
			return nil, response.getRefusal()
		case !retry.Wait(ctx):
			return nil, withCause(context.Cause(ctx), d.actor.status.getCause())
		}
	}
}

// markQueued marks an error as one after which the work continues.
func markQueued(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", ErrQueued, err)
}

// Send stores an event and returns at once, online or not. Events enter the log in the order
// in which they were given, each exactly once, and also after a restart.
//
// If ctx ends while the store is still writing the event, the event is withdrawn. A crash, or another
// process on the store, can prevent that, so repeat such a call with the same [Content.Key].
func (d *Dialog) Send(ctx context.Context, content Content) (*Outgoing, error) {
	s, err := d.newSubmission(ctx, content)
	if err != nil {
		return nil, err
	}
	if _, err := s.reportIfNotRun(d.client.dialogs.Submit(ctx, d.ID(), &s.call)); err != nil {
		return nil, err
	}
	return &s.outgoing, nil
}

// Append is [Dialog.Send] and [Outgoing.Wait]: it returns the entry once the server has committed it.
// If ctx ends first the event stays queued, and the error matches [ErrQueued].
func (d *Dialog) Append(ctx context.Context, content Content) (Entry, error) {
	s, err := d.newSubmission(ctx, content)
	if err != nil {
		return Entry{}, err
	}
	return s.outgoing.awaitEntry(ctx, s, false)
}

// Ask is [Dialog.Send] and [Outgoing.Answer]: it returns the agent's reply.
// If ctx ends first the turn continues, and the error matches [ErrQueued].
func (d *Dialog) Ask(ctx context.Context, content Content) (Entry, error) {
	if content.Meta {
		return Entry{}, errNoTurn
	}
	s, err := d.newSubmission(ctx, content)
	if err != nil {
		return Entry{}, err
	}
	return s.outgoing.awaitEntry(ctx, s, true)
}

// Pending returns the events that are not in the log, in order: those that wait,
// and those that failed and whose error nobody has taken yet.
func (d *Dialog) Pending(ctx context.Context) ([]*Outgoing, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return d.call(ctx, func(a *clientActor) (list []*Outgoing, err error) {
		a.invalidate()
		if err := a.load(a); err != nil {
			return nil, err
		}
		all := slices.Concat(a.queue.failed, a.queue.pending)
		slices.SortFunc(all, func(p, q *pendingEvent) int { return cmp.Compare(p.order, q.order) })
		for _, p := range all {
			out := &Outgoing{Cursor: p.Cursor, Content: p.getContent(), Err: p.failure, dialog: d}
			switch {
			case p.isWithdrawn && (p.failure == nil || errors.Is(p.failure, ErrWithdrawn)):
				continue
			case p.failure == nil:
				out.outcome = a.outcomes.track(&p.Entry)
			default:
				out.outcome = &outcome{entry: &p.Entry, err: p.failure}
			}
			list = append(list, out)
		}
		return list, nil
	})
}

// Cancel stops the turn of an input, and returns the entry that closed it: an [Abort], or the reply if that came first.
// If ctx ends first the request stays queued, and the error matches [ErrQueued].
func (d *Dialog) Cancel(ctx context.Context, input uint64) (Entry, error) {
	target, err := d.storeRequest(ctx, func(a *clientActor) (target Position, err error) {
		a.failure.cancelRefusal = nil
		if !a.record.log.isOpen(input) {
			a.invalidate() // another process may have just stored it
		}
		err = a.update(func(tx *clientTransaction) (err error) {
			e := Entry{Seq: input} // a partial replica lacks the entry of an open input before it
			if log := &tx.record.log; input >= log.MinSeq() || !log.isOpen(input) {
				e, err = a.readInput(input)
			}
			target = e.Position()
			if err == nil {
				requestCancel(tx, target, a.drafts)
			}
			return err
		})
		return target, err
	})
	if err != nil {
		return Entry{}, err
	}
	result, err := d.await(ctx, nil, func(a *clientActor) (result entryResult, done bool, _ error) {
		if a.record.log.isOpen(input) && slices.Contains(a.record.queued.cancels, target) {
			return result, false, nil
		}
		closing, err := a.findCancelResult(target)
		if isTransientReadError(err) {
			a.handleLocalError(err)
			return result, false, nil
		}
		return entryResult{&closing, err}, true, nil
	})
	if err != nil {
		return Entry{}, markQueued(err)
	}
	return *result.entry, result.err
}

// findCancelResult returns the entry that has closed the turn of an input.
func (a *clientActor) findCancelResult(input Position) (Entry, error) {
	if isKept, err := a.contains(input); err != nil || !isKept && input.Seq >= a.record.log.MinSeq() {
		return Entry{}, cmp.Or(err, ErrRolledBack)
	}
	closing, err := a.findClosingEntry(input.Seq)
	if err == nil && closing.Seq == 0 {
		err = cmp.Or(a.failure.cancelRefusal, ErrOutcomeUnknown)
	}
	return closing, err
}

// Checkpoint asks the server for a checkpoint now, and returns its position once the replica has it.
func (d *Dialog) Checkpoint(ctx context.Context) (Position, error) {
	response, err := d.roundTrip(ctx, Message{Method: MethodCheckpoint})
	if err != nil {
		return Position{}, err
	}
	checkpoint, ok := response.getCheckpoint()
	if !ok {
		return Position{}, errors.New("acp: the response to CHECKPOINT lacks CP-Seq or CP-Hash")
	}
	return checkpoint, d.waitUntil(ctx, func(a *clientActor) bool {
		log := &a.record.log
		return log.tail.Seq >= min(checkpoint.Seq, a.alignment.highestSeq) && a.alignment.phase == phaseActive || log.terminated
	})
}

// UpdateMetadata changes the dialog's metadata here at once, and returns when the server has it. That also works on a
// terminated dialog. If ctx ends first the update stays queued, and the error matches [ErrQueued].
func (d *Dialog) UpdateMetadata(ctx context.Context, update MetadataUpdate) error {
	if _, err := d.storeRequest(ctx, func(a *clientActor) (struct{}, error) {
		a.invalidate() // an update that changes nothing in a stale snapshot may still change the store
		return struct{}{}, a.update(func(tx *clientTransaction) error { return a.queueMetadataUpdate(tx, metadata.Update(update)) })
	}); err != nil {
		return err
	}
	refusal, err := d.await(ctx, nil, func(a *clientActor) (error, bool, error) {
		return a.failure.updateRefusal, a.record.queued.metadataSync.pending == "" && !a.record.isDeleted(), nil
	})
	return cmp.Or(markQueued(err), refusal)
}

// Fork has the server copy the entries up to the Sequence through, with their assets, to a new dialog with the ADID id, and opens that.
// To edit or regenerate the input at Sequence n, fork through n-1 and send it there. See [ServerDialog.Fork].
//
// It waits for the server. After an error, repeat it with the same arguments: they make one fork.
func (d *Dialog) Fork(ctx context.Context, id ADID, through uint64) (*Dialog, error) {
	if _, err := ParseADID(id.String()); err != nil {
		return nil, fmt.Errorf("acp: %w", err)
	}
	m := Message{Method: MethodFork, Entry: Entry{Seq: min(through, syntax.MaxNumber)}}
	m.Set(fieldFork, id.String())
	var hash Digest
	record, err := d.call(ctx, func(a *clientActor) (clientRecord, error) {
		err := a.update(func(*clientTransaction) (err error) {
			hash, _, err = a.record.log.getDigest(through, a.readDigest) // if it is known, a rollback cannot change the prefix
			return err
		})
		return a.record, err
	})
	if err != nil {
		return nil, err
	}
	m.Hash = hash
	for status := StatusReplay; status == StatusReplay; {
		response, err := d.roundTrip(ctx, m)
		if err != nil {
			return nil, err
		}
		status = response.Status
	}
	client := d.client
	if record.user != "" {
		client = client.ForUser(record.user)
	}
	return client.resume(ctx, record.getAddress().String(), id, replicaOptions{record.opening.recentCount, record.subject})
}

// Terminate ends the dialog, after the events that are queued. Open turns are aborted. The history stays.
// If ctx ends first the request stays queued, and the error matches [ErrQueued].
func (d *Dialog) Terminate(ctx context.Context, reason string) error {
	// Another process on the store may see the dialog end, and a restore undo that, before this one looks.
	for {
		if _, err := d.storeRequest(ctx, func(a *clientActor) (struct{}, error) { return struct{}{}, a.requestTermination(reason) }); err != nil {
			return err
		}
		isTerminated, err := d.await(ctx, nil, func(a *clientActor) (bool, bool, error) {
			isTerminated := a.record.log.terminated
			return isTerminated, isTerminated || a.exists() && a.record.queued.ending == endingNone, nil
		})
		if err != nil || isTerminated {
			return markQueued(err)
		}
	}
}

// Delete erases the dialog with its assets: here at once, and on the server as soon as that can be reached.
// If ctx ends before that the request stays queued, and the error matches [ErrQueued].
func (d *Dialog) Delete(ctx context.Context) error {
	if _, err := d.storeRequest(ctx, func(a *clientActor) (struct{}, error) { return struct{}{}, a.requestDeletion() }); err != nil {
		return err
	}
	// The request goes with the replica. Another process may have created a new one by the time that this one looks.
	return markQueued(d.waitUntil(ctx, func(a *clientActor) bool { return a.record.queued.ending != endingDelete }))
}

// StartTrack logs the start of a track of live media to the agent, and returns it.
func (d *Dialog) StartTrack(ctx context.Context, name, contentType string) (*Track, error) {
	t := &Track{appendEntry: d.Append, post: func(frame datagram.Datagram, onSent func()) bool {
		return d.client.dialogs.Notify(d.ID(), func(a *clientActor) {
			onSent()
			if a.alignment.isAttached() {
				frame.ID = a.session.wireID
				a.session.conn.queueDatagram(frame)
			}
		})
	}}
	return t.start(ctx, name, contentType)
}

// Frames yields the agent's live media, from now until ctx ends.
func (d *Dialog) Frames(ctx context.Context) iter.Seq2[Frame, error] {
	return listFrames(ctx, &d.client.frames, d.ID(), d.client.ctx.Done())
}
