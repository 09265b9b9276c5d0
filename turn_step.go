package acp

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json/v2"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/codec"
	"github.com/acp/acp/internal/mediatype"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/stepjson"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wait"
)

// The named points of a run, which give the same result whenever it is replayed: steps, waits and taken inputs.

// Step runs do once for a run, however often the agent is called: its result is stored under a name, as
// JSON, and a later call gets that back. An error is not stored, so the step may be called again.
//
// If the server crashes after do has acted and before its result is stored, do does run again, with the
// same key. Pass the key to whatever it acts on, as an idempotency key. The key depends only on the
// dialog, the input and the name, so it also survives a restore from a backup.
//
// Each step of a run needs its own name: it is an error to use one that is running or has succeeded in this attempt.
// It is also an error if JSON would lose part of the result, such as an unexported field or invalid UTF-8.
// Inside an interface, values come back in JSON's generic form, except []byte and integers that a float64 would round.
// State and timers that do writes with its ctx are stored with the result.
//
// A name has up to 128 visible ASCII characters, a result up to [Limits.Body] bytes, and a run up to 10,000 steps.
func Step[T any](ctx context.Context, t *Turn, name string, do func(ctx context.Context, key string) (T, error), opts ...StepOption) (T, error) {
	return StreamStep(ctx, t, name, func(ctx context.Context, key string, _ *StepOutput) (T, error) { return do(ctx, key) }, opts...)
}

// StreamStep is [Step] for work that the principal watches, such as a call to a model. What do writes to out
// streams at once, and commits together with the result. If do fails, it is discarded; a stored step writes nothing.
func StreamStep[T any](ctx context.Context, t *Turn, name string, do func(ctx context.Context, key string, out *StepOutput) (T, error), opts ...StepOption) (result T, err error) {
	if err := stepjson.CheckType(reflect.TypeFor[T]()); err != nil {
		return result, fmt.Errorf("acp: step %s cannot store its result: %w", syntax.Quote(name), err)
	}
	if err := t.steps.Begin(name); err != nil {
		return result, toRunRefusal(err)
	}
	succeeded := false
	defer func() { t.endName(ctx, &t.steps, name, succeeded) }()
	var options stepOptions
	for _, apply := range opts {
		apply(&options)
	}
	result, err = runStep(ctx, t, name, options.retry, do)
	succeeded = err == nil
	return result, err
}

// endName ends the use of the name of a step, a wait or a take.
func (t *Turn) endName(ctx context.Context, set *runs.NameSet, name string, succeeded bool) {
	set.End(name, succeeded)
	switch scope := t.findStep(ctx); {
	case succeeded && scope != nil:
		scope.names.Add(set, name)
	case succeeded && set != &t.takes && t.journal.Takes.Advance():
		t.notifyQueued()
	}
}

// A StepOption configures a step: see [WithRetry].
type StepOption func(*stepOptions)

type stepOptions struct{ retry RetryPolicy }

// A RetryPolicy says how a step is tried again, with the same key, when it fails. The turn keeps its slot meanwhile.
// If an error has the method RetryAfter() time.Duration, the next try waits at least that long.
type RetryPolicy struct {
	// MaxAttempts is the number of tries. Default: 5.
	MaxAttempts int
	// InitialDelay is the longest wait before the second try. It doubles up to MaxDelay, with jitter. Defaults: 500 ms and 30 s.
	InitialDelay, MaxDelay time.Duration
	// IsRetryable reports whether an error is retried. Default: all but an [*AbortError].
	IsRetryable func(error) bool
}

// WithRetry repeats a step that fails. The zero policy makes five tries, with exponential backoff.
func WithRetry(policy RetryPolicy) StepOption {
	policy.MaxAttempts = cmp.Or(policy.MaxAttempts, 5)
	return func(o *stepOptions) { o.retry = policy }
}

// waitToRetry reports whether to try again after a number of failures, once that is due.
func (p *RetryPolicy) waitToRetry(ctx context.Context, err error, failures int) bool {
	_, isAbort := errors.AsType[*AbortError](err)
	if failures >= p.MaxAttempts || isAbort || errors.Is(err, ErrSuspended) || p.IsRetryable != nil && !p.IsRetryable(err) {
		return false
	}
	delay := backoff.ComputeDelayFrom(cmp.Or(p.InitialDelay, 500*time.Millisecond), failures-1, cmp.Or(p.MaxDelay, 30*time.Second))
	if hint, ok := errors.AsType[interface {
		error
		RetryAfter() time.Duration
	}](err); ok {
		delay = max(delay, hint.RetryAfter())
	}
	return wait.For(ctx, delay)
}

// A stepResult is the item of a step that has succeeded.
type stepResult struct {
	stepjson.Result
	writes runs.Writes
	reply  runs.Content  // that the step has made the reply
	time   clock.Instant // when it was stored
	after  uint64        // the Sequence of the tail by then
}

// stepItems, after the prefix of a run's items, starts the key of a stepResult.
const stepItems = "step/"

// Code implements codec.Value.
func (r *stepResult) Code(c *codec.Codec) {
	c.Bytes(&r.JSON)
	c.Bytes(&r.Types)
	r.writes.Code(c)
	r.reply.Code(c)
	c.Number(&r.time)
	c.Number(&r.after)
}

// runStep returns the stored result of a step, after running do if there is none.
func runStep[T any](ctx context.Context, t *Turn, name string, policy RetryPolicy, do func(context.Context, string, *StepOutput) (T, error)) (result T, err error) {
	if err := checkName("step name", name); err != nil {
		return result, err
	}
	item := runs.FormatItem(t.runID, stepItems+name)
	for failures := 1; ; failures++ {
		stored, err := t.prepareStep(ctx, item)
		if err != nil {
			return result, err
		} else if stored != nil {
			return replayStep[T](ctx, t, name, stored)
		}
		out := &StepOutput{turn: t, scope: stepScope{turn: t, name: name, stage: runs.Stage{Parent: t.getStage(ctx)}}}
		value, err := tryStep(context.WithValue(ctx, stepScopeKey{}, &out.scope), out, do)
		isFailedTry := err != nil
		if err == nil {
			if result, err = commitStep(out, item, value); err == nil {
				if parent := t.findStep(ctx); parent != nil {
					parent.names.Adopt(&out.scope.names)
				}
				return result, nil
			}
		}
		t.mayHaveItems.Store(true) // the outcome of the commit may be unknown
		out.scope.names.Release()  // the next try uses them again
		out.discard()
		if !isFailedTry || !policy.waitToRetry(ctx, err, failures) {
			return *new(T), err
		}
	}
}

// prepareStep returns the stored result of a step. If there is none, it checks that this server still has the lease, before any side effect.
func (t *Turn) prepareStep(ctx context.Context, item string) (*stepResult, error) {
	if t.mayHaveItems.Load() {
		stored := new(stepResult)
		if found, err := t.readItem(ctx, item, stored); !found || err != nil {
			return nil, err
		}
		return stored, nil
	}
	if ctx.Err() == nil && t.ctx.Err() == nil && t.confirmation.IsValid(t.server.store.getTime()) {
		return nil, nil
	}
	return nil, t.checkLease(ctx)
}

var errStepPanicked = errors.New("acp: the step panicked")

// tryStep calls do once, inside Hooks.Step.
func tryStep[T any](ctx context.Context, out *StepOutput, do func(context.Context, string, *StepOutput) (T, error)) (_ T, err error) {
	t, name := out.turn, out.scope.name
	if hook := t.server.opts.Hooks.Step; hook != nil {
		var done func(error)
		if ctx, done = hook(ctx, t.id, name); done != nil {
			err = errStepPanicked // unless do returns
			defer func() { done(err) }()
		}
	}
	return do(ctx, t.computeStepKey(name), out)
}

func decodeStep[T any](name string, stored *stepResult) (result T, err error) {
	if err := stored.Decode(&result); err != nil {
		return *new(T), fmt.Errorf("acp: decoding the result of step %s: %w", syntax.Quote(name), err)
	}
	return result, nil
}

func replayStep[T any](ctx context.Context, t *Turn, name string, stored *stepResult) (T, error) {
	result, err := decodeStep[T](name, stored)
	if err == nil && stored.reply.Type != "" {
		err = t.ReplyWith(Content{ContentType: stored.reply.Type, Body: stored.reply.Body})
	}
	if err == nil {
		t.getStage(ctx).Add(stored.writes...)
	}
	return result, err
}

// commitStep stores the result of a step with its output, and returns it as every later attempt will get it.
func commitStep[T any](out *StepOutput, item string, value T) (result T, err error) {
	t, name := out.turn, out.scope.name
	stored := &stepResult{writes: out.scope.stage.List()}
	if stored.Result, err = stepjson.Encode(&value); err != nil {
		return result, fmt.Errorf("acp: step %s cannot store its result: %w", syntax.Quote(name), err)
	}
	if size, limit := len(stored.JSON)+len(stored.Types), t.server.opts.Limits.Body; size > limit {
		return result, newRefusal(StatusTooLarge, "the result of step %s has %d bytes as JSON, and Limits.Body is %d", syntax.Quote(name), size, limit)
	}
	if result, err = decodeStep[T](name, stored); err != nil {
		return result, err
	}
	entries, err := out.finish(stored)
	if err == nil {
		err = t.storeStep(item, stored, entries)
	}
	if err == nil {
		t.confirmation.RecordResume()
		out.scope.stage.Parent.Add(stored.writes...)
		out.release()
	}
	return result, err
}

// storeStep stores a result with its entries. That is progress, so the crashes before it no longer count as a crash loop.
func (t *Turn) storeStep(item string, result *stepResult, entries []Entry) error {
	var mayBeStored bool // belongs to the actor
	return t.update(t.ctx, func(a *serverActor, tx *serverTransaction) error {
		tx.afterRollback(func() { mayBeStored = mayBeStored || tx.isSubmitted })
		tx.afterCommit(func() {
			for _, e := range entries {
				a.progress.Drafts.Finish(e.Cursor, 0)
			}
		})
		if mayBeStored {
			if found, err := a.store.readItem(a.id, item, new(stepResult)); found || err != nil {
				return err
			}
		}
		for _, e := range entries {
			if err := cmp.Or(checkModality(tx.record.modalities, &e), a.appendAgentEntry(tx, agentRequester, &e)); err != nil {
				return err
			}
		}
		turn := &tx.record.turn
		turn.attempts, turn.resets = 1, turn.resets+turn.attempts-1
		stored := *result // the caller may have stopped waiting
		stored.time, stored.after = tx.now, tx.record.log.tail.Seq
		putTurnItem(tx, item, &stored)
		t.saveReads(a, tx)
		return nil
	})
}

func (t *Turn) computeStepKey(name string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s step\n%s\n%s\n%s", version, t.id, t.inputName, name))
	return base64URL.EncodeToString(sum[:24])
}

// maxStepEvents bounds the whole events of one step, which are in memory until it commits.
const maxStepEvents = 1000

// A StepOutput collects the events of one try of a [StreamStep]. Its methods may be called concurrently.
type StepOutput struct {
	turn  *Turn
	scope stepScope

	mu      sync.Mutex
	streams []*Stream
	events  []Entry
	size    int // of events
}

// Stream returns the step's stream of a type: each call with that type returns the same one.
// It need not be closed. Its entry commits with the step, unless it is discarded or made the reply.
func (o *StepOutput) Stream(contentType string) *Stream {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, s := range o.streams {
		if s.writer.draft.ContentType == syntax.TrimSpace(contentType) {
			return s
		}
	}
	s := o.turn.openStream(contentType, true)
	o.streams = append(o.streams, s)
	return s
}

// Append adds a whole event, such as a tool call. It commits with the step, after the streams, so its Key is not needed, and is ignored.
// A step's whole events together may have [Limits.Body] bytes.
func (o *StepOutput) Append(content Content) error {
	limit := o.turn.server.opts.Limits.Body
	content.Key = ""
	e, err := content.toEntry(Output, limit)
	if err = cmp.Or(err, checkUnmarked(e.ContentType)); err != nil {
		return err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.events) == maxStepEvents || o.size+len(e.Body) > limit {
		return newRefusal(StatusOverLimit, "a step may have %d events, with %d bytes in all", maxStepEvents, limit)
	}
	o.events, o.size = append(o.events, e), o.size+len(e.Body)
	return nil
}

func (o *StepOutput) listStreams() []*Stream {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.streams)
}

// finish returns the entries to commit, and puts a stream that was made the reply in result.
func (o *StepOutput) finish(result *stepResult) (entries []Entry, err error) {
	for _, s := range o.listStreams() {
		switch data, refusal := s.writer.getState(); {
		case refusal != nil:
			return nil, refusal
		case s.isReply():
			result.reply = runs.Content{Type: cmp.Or(s.writer.draft.ContentType, "text/plain"), Body: data}
		case len(data) > 0:
			if e, err := s.writer.finish(); err == nil { // or else it was discarded
				entries = append(entries, e)
			}
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return append(entries, o.events...), nil
}

func (o *StepOutput) release() {
	for _, s := range o.listStreams() {
		if !s.isReply() {
			s.remove()
		}
	}
}

func (o *StepOutput) discard() {
	for _, s := range o.listStreams() {
		_ = s.Discard() // it fails only when the turn is over, which ends the stream too
	}
}

// WaitOptions describe a wait: see [Await].
type WaitOptions struct {
	// Question is what the principal is asked. Without it, only [ServerDialog.Signal] or the timeout settles the wait.
	Question Content
	// Timeout is how long the wait stays open, from when the run first suspends on it. Default: no limit.
	Timeout time.Duration
	// OnDevice lets only the device that sent the run's input answer, as for a tool that runs there.
	OnDevice bool
}

// Await returns what has settled the wait with a name: the principal's answer, or a signal. After the timeout it returns [ErrWaitTimeout].
//
// While the wait is open it returns [ErrSuspended], which the agent returns. That closes the turn with an entry that lists the
// open waits, and the run then holds no goroutine and no memory. Once one is settled, the agent is called again from the top.
// To open several waits at once, call Await for each before returning.
//
// The answer is decoded into T: by its method UnmarshalContent(Content) error if it has one, as it is for [Content], as
// text for a string, as yes or no for a bool, and otherwise as JSON. One that does not decode opens the wait again.
//
// Names follow the rules of steps. A run may have 64 open waits with 128 KiB of questions, and a dialog 64 runs that wait.
func Await[T any](ctx context.Context, t *Turn, name string, opts WaitOptions) (value T, err error) {
	w, err := t.newWait(name, opts)
	if err != nil {
		return value, err
	}
	if err := t.waits.Begin(name); err != nil {
		return value, toRunRefusal(err)
	}
	defer func() { t.endName(ctx, &t.waits, name, err == nil || errors.Is(err, ErrWaitTimeout)) }()
	// The wait must be listed even if ctx has ended, as in an errgroup after the first ErrSuspended.
	answer, err := t.findAnswer(context.WithoutCancel(ctx), name)
	switch {
	case err != nil:
		return value, err
	case answer == nil:
		err = ErrSuspended
	case answer.IsTimeout:
		err = ErrWaitTimeout
	default:
		if problem := decodeAnswer(Content{ContentType: answer.Type, Body: bytes.Clone(answer.Body)}, &value); problem != nil {
			w.Problem, w.Rejected, value, err = syntax.FormatReason(problem.Error()), answer, *new(T), ErrSuspended
		}
	}
	t.journal.SetWait(w, errors.Is(err, ErrSuspended))
	return value, err
}

// findAnswer returns what has settled a wait, or nil.
func (t *Turn) findAnswer(ctx context.Context, name string) (*runs.Answer, error) {
	if t.isContinuation() { // most of its waits are settled
		answer := new(runs.Answer)
		if found, err := t.readItem(ctx, runs.FormatAnswerItem(t.runID, name), answer); found || err != nil {
			return answer, err
		}
	}
	return t.query(ctx, func(a *serverActor, tx *serverTransaction) (*runs.Answer, error) {
		answer, err := a.editRuns(tx).FindAnswer(t.runID, name)
		tx.record.hasTurnItems = tx.record.hasTurnItems || tx.isDirty
		return answer, err
	})
}

func (t *Turn) newWait(name string, opts WaitOptions) (runs.Wait, error) {
	w := runs.Wait{Name: name, Timeout: opts.Timeout}
	if opts.OnDevice && t.Input.Link().Kind != LinkStarted {
		w.Device = string(t.Input.Author)
	}
	if opts.Timeout < 0 {
		return w, fmt.Errorf("acp: WaitOptions.Timeout must be >= 0, got %v", opts.Timeout)
	}
	if err := checkName("wait name", name); err != nil || opts.Question.ContentType == "" && len(opts.Question.Body) == 0 {
		return w, err
	}
	e, err := opts.Question.toEntry(Output, runs.MaxQuestionBytes)
	w.Question = runs.Content{Type: cmp.Or(e.ContentType, "text/plain"), Body: e.Body}
	return w, cmp.Or(err, checkModality(t.modalities, &e))
}

func decodeAnswer(answer Content, target any) error {
	isJSON := strings.HasSuffix(mediatype.GetBase(answer.ContentType), "json")
	switch target := target.(type) {
	case interface{ UnmarshalContent(Content) error }:
		return target.UnmarshalContent(answer)
	case *Content:
		*target = answer
		return nil
	case *string:
		if !isJSON && utf8.Valid(answer.Body) {
			*target = string(answer.Body)
			return nil
		}
	case *bool:
		word := strings.ToLower(strings.Trim(string(answer.Body), " \t\r\n.!\""))
		if *target = word == "yes" || word == "y" || word == "true"; !*target && word != "no" && word != "n" && word != "false" {
			return errors.New("expected yes or no")
		}
		return nil
	}
	return json.Unmarshal(answer.Body, target, json.MatchCaseInsensitiveNames(true))
}

// Sleep suspends the run for a duration, as [Await] does for a wait that has only a timeout. A signal with its name ends it early.
func Sleep(ctx context.Context, t *Turn, name string, duration time.Duration) error {
	if duration <= 0 {
		return nil
	}
	if _, err := Await[Content](ctx, t, name, WaitOptions{Timeout: duration}); !errors.Is(err, ErrWaitTimeout) {
		return err
	}
	return nil
}

// TakeInputs returns the principal's inputs that are queued behind this turn, which may be none, and makes them part of its run.
// They get no run of their own: the reply answers them too, an abort aborts them, and cancelling one cancels the run.
//
// Every attempt gets the same inputs under the same name, which follows the rules of steps. See [Turn.InputQueued] to learn of them at once.
func (t *Turn) TakeInputs(ctx context.Context, name string) (inputs []Entry, err error) {
	if err := checkName("name of a take", name); err != nil {
		return nil, err
	}
	if err := t.takes.Begin(name); err != nil {
		return nil, toRunRefusal(err)
	}
	defer func() { t.endName(ctx, &t.takes, name, err == nil) }()
	taken, err := t.readOnce(ctx, "take/"+name, func(a *serverActor, tx *serverTransaction) (runs.Content, error) {
		seqs, err := t.take(a, tx)
		if err != nil || len(seqs) == 0 {
			return runs.Content{}, err
		}
		taken := runs.Content{Type: "sequences", Body: new(codec.Codec).Encode(0, &seqs)}
		t.mayHaveItems.Store(true) // the outcome of this commit may be unknown
		putTurnItem(tx, runs.FormatReadItem(t.runID, "take/"+name), &taken)
		t.saveReads(a, tx)
		return taken, t.journal.Takes.Store(t.runID, name, transactionItems{a.store, tx})
	})
	var seqs runs.Sequences
	if err != nil || taken.Type == "" || !codec.Decode(taken.Body, 0, &seqs) {
		return nil, err
	}
	return t.query(ctx, func(a *serverActor, _ *serverTransaction) (inputs []Entry, err error) {
		select { // a notice of these inputs is spent, and Reconcile gives another if more are queued
		case <-t.getQueuedChannel():
		default:
		}
		if a.turns.lastQueuedInput = 0; t.journal.Takes.Finish(name) {
			t.notifyQueued()
		}
		for _, seq := range seqs {
			input, err := a.readEntry(seq)
			if err != nil {
				return nil, err
			}
			inputs = append(inputs, input.cloneForUser(0))
		}
		return inputs, nil
	})
}

// take adds the queued inputs to the run. It stops at one whose token had another scope, as the run acts with its own.
func (t *Turn) take(a *serverActor, tx *serverTransaction) (taken runs.Sequences, err error) {
	for _, input := range tx.record.listQueuedInputs() {
		var origin inputOrigin
		if _, err := a.store.readItem(a.id, runs.FormatItem(input, originItem), &origin); err != nil {
			return nil, err
		}
		if t.Input.Link().Kind != LinkStarted && (origin.grant.Subject != t.Grant.Subject || origin.grant.Scope != t.Grant.Scope) {
			break
		}
		taken = append(taken, input)
	}
	if run, _ := tx.record.runs.FindByInput(t.inputSeq); len(taken) > 0 {
		tx.record.runs.AddInputs(run, taken...)
	}
	return taken, nil
}
