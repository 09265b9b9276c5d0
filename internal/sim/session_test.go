package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/internal/mailbox"
)

// A session is an application with a dialog open. It notes what it asks for and what it is told.
type session struct {
	*acp.Dialog
	*process
	device *device
	dialog *dialog
	ctx    context.Context
	end    context.CancelFunc
	view   view
	sent   []*acp.Outgoing
}

func (s *session) hasEnded() bool { return s.isDead() || s.ctx.Err() != nil }

// An event is content that the principal appends.
type event struct {
	acp.Content
	dialog   *dialog
	behavior string
	variant  int      // of one of runBehaviors
	reminder *timer   // that its run sets
	wait     acp.Wait // that it answers or cancels

	sends                 []*send
	entries               []acp.Entry // as Wait returned it
	reports               []error
	cancelling, cancelled bool // somebody has tried; and was told that it will happen
	runs                  int
	stepCounts            map[acp.Digest]int // of stored steps, by the digest of the input
}

// A send is a call of Send. Its end is 0 unless the event was accepted.
type send struct {
	device     *device
	begin, end int
}

// keepDialogOpen keeps a dialog open for as long as a process lives.
func (sim *simulation) keepDialogOpen(p *process, client *acp.Client, dev *device, d *dialog) {
	for pause := time.Duration(0); sleep(p.ctx, pause); pause = sim.random.pickDuration(time.Second) {
		id := sim.getLocalID(dev, d)
		handle, err := client.Open(p.ctx, id)
		switch {
		case !errors.Is(err, acp.ErrNotFound) || !sim.mayJoin(d):
		case sim.RecentCount == 0:
			handle, err = client.Resume(p.ctx, acptest.Address, id)
		case sim.faultsDisabled.Load() || sim.getServerTail(d) > uint64(sim.RecentCount):
			handle, err = client.ResumeRecent(p.ctx, acptest.Address, id, sim.RecentCount)
		}
		if err != nil {
			continue
		}
		s := &session{Dialog: handle, process: p, device: dev, dialog: d}
		s.ctx, s.end = context.WithCancel(p.ctx)
		sim.withLock(func() { sim.sessions = append(sim.sessions, s) })
		for s.readEvents(); s.waitForRevival(); {
			s.readEvents()
		}
		handle.Close()
	}
}

// waitForRevival waits, once the reader has ended, for the session to end or the replica to change.
// Another process may find that a restore has undone the end, and then an application reads anew.
func (s *session) waitForRevival() bool {
	var last acp.Position
	s.sim.withLock(func() {
		if n := len(s.view.entries); n > 0 && s.view.entries[n-1].ContentType == "application/acp-terminate" {
			last = s.view.entries[n-1].Position()
		}
	})
	for sleep(s.ctx, acp.T1) {
		if last.Seq == 0 || !s.sim.restored.Load() {
			continue
		}
		replica, _ := s.device.disk.getSnapshot()
		if info, err := acp.Inspect(s.ctx, replica, s.ID()); err == nil && info.Tail != last {
			s.recordEvent("", "reads anew")
			return true
		}
	}
	return false
}

// mayJoin reports whether a device that lacks a dialog should fetch it.
func (sim *simulation) mayJoin(d *dialog) (may bool) {
	store, _ := sim.disk.getSnapshot()
	may = must(store.Load(sim.ctx, sim.getServerID(d))).Version != 0
	sim.withLock(func() { may = may && !d.deleting })
	return may
}

func (sim *simulation) getServerTail(d *dialog) uint64 {
	store, _ := sim.disk.getSnapshot()
	info, _ := acp.Inspect(sim.ctx, store, sim.getServerID(d))
	return info.Tail.Seq
}

func (sim *simulation) getOpenSessions() (open []*session) {
	sim.withLock(func() {
		sim.sessions = slices.DeleteFunc(sim.sessions, func(s *session) bool { return s.hasEnded() })
		open = slices.Clone(sim.sessions)
	})
	return open
}

func (sim *simulation) newEvent(d *dialog, behavior string, c acp.Content) *event {
	sim.mu.Lock()
	defer sim.mu.Unlock()
	c.Body = fmt.Appendf(nil, "e%d %s", len(sim.events), behavior)
	e := &event{Content: c, dialog: d, behavior: behavior}
	sim.events[string(c.Body)], d.events = e, append(d.events, e)
	return e
}

func (s *session) sendNew(random *lockedRand) {
	c := acp.Content{ContentType: "text/plain", Meta: random.chance(0.15)}
	if random.chance(0.04) {
		c.ContentType = "image/png" // which the server refuses
	}
	if s.sim.Keys && random.chance(0.5) {
		c.Key = fmt.Sprint("k", random.nextInt(60)) // now and then one that is in use
	}
	s.sendAndCheck(s.sim.newEvent(s.dialog, pickOne(random, behaviors...), c))
}

// sendAgain repeats an event that has a key, perhaps from another device.
func (s *session) sendAgain(random *lockedRand) {
	var keyed []*event
	s.sim.withLock(func() {
		keyed = slices.DeleteFunc(slices.Clone(s.dialog.events), func(e *event) bool { return e.Key == "" })
	})
	if len(keyed) > 0 {
		s.sendAndCheck(pickOne(random, keyed[max(0, len(keyed)-3):]...))
	}
}

func (s *session) send(e *event) *acp.Outgoing {
	sim, call := s.sim, &send{device: s.device}
	sim.withLock(func() {
		sim.clock++
		call.begin, e.sends = sim.clock, append(e.sends, call)
	})
	out, err := s.Send(s.ctx, e.Content)
	s.recordEvent("", "was given %q (key %q): %v", e.Body, e.Key, err)
	sim.withLock(func() {
		if sim.clock++; err == nil || errors.Is(err, acp.ErrQueued) {
			call.end = sim.clock
		}
		if out != nil {
			s.sent = append(s.sent, out)
		}
	})
	return out
}

// sendAndCheck sends an event, and checks what it is told of it.
func (s *session) sendAndCheck(e *event) {
	out := s.send(e)
	if out == nil {
		return
	}
	entry, err := out.Wait(s.ctx)
	if err != nil {
		s.recordFailure(e, err)
		return
	}
	s.sim.withLock(func() { e.entries = append(e.entries, entry) })
	if e.Meta {
		return
	}
	var streamed bytes.Buffer
	answer, err := out.Stream(s.ctx, &streamed)
	_, aborted := errors.AsType[*acp.AbortError](err)
	// The reply may be another input's, or a list of waits.
	isIndirect := s.sim.Runs && (e.isLinked() || e.hasRunBehavior() || s.sim.isSharedAnswer(e, answer))
	if !isIndirect && !bytes.HasPrefix(streamed.Bytes(), e.Body) && !bytes.HasPrefix(e.Body, streamed.Bytes()) {
		s.sim.fail("progress", "%s streamed %q for %q", s.name, streamed.Bytes(), e.Body)
	}
	switch {
	case errors.Is(err, acp.ErrRewritten):
		s.recordEvent("rewritten answer", "has another answer to %q", e.Body)
		if e.behavior != "vary" && !isIndirect {
			s.sim.fail("progress", "%s streamed %q of %q", s.name, streamed.Bytes(), answer.Body)
		}
	case err == nil && answer.Link().Kind != acp.LinkWaiting && !bytes.Equal(streamed.Bytes(), answer.Body):
		s.sim.fail("progress", "%s streamed %q of %q", s.name, streamed.Bytes(), answer.Body)
	case errors.Is(err, acp.ErrOutcomeUnknown) && !s.sim.restored.Load():
		s.sim.checkDiscardIsEnabled(s.name, err) // of the answer, and not of the event
		return
	case err != nil && !aborted:
		s.recordFailure(e, err)
		return
	}
	s.sim.checkAnswer(s.name, e, answer)
	if s.sim.Runs && bytes.Equal(s.sim.findInput(answer).Body, e.Body) {
		s.followRun(e, answer)
	}
}

// recordFailure takes an error about an event. Unless the event is still queued, that is a report.
func (s *session) recordFailure(e *event, err error) {
	if errors.Is(err, acp.ErrQueued) {
		return
	}
	for kind, report := range reportedErrors {
		if errors.Is(err, report) {
			s.recordEvent(kind, "is told of %q: %v", e.Body, err)
			s.sim.withLock(func() { e.reports = append(e.reports, err) })
			return
		}
	}
	if !s.hasEnded() {
		s.sim.fail("false report", "%s is told of %q: %v", s.name, e.Body, err)
	}
}

var reportedErrors = map[string]error{
	"withdrawn": acp.ErrWithdrawn, "outcome unknown": acp.ErrOutcomeUnknown, "rolled back for good": acp.ErrRolledBack,
	"refused by the end": acp.ErrTerminated, "refused": acp.ErrModality, "key reused": acp.ErrInvalid, "deleted": acp.ErrNotFound,
}

// withdraw cancels one of the last events, wherever it has got to.
func (s *session) withdraw(random *lockedRand) {
	var out *acp.Outgoing
	var e *event
	s.sim.withLock(func() {
		if len(s.sent) > 0 {
			out = pickOne(random, s.sent[max(0, len(s.sent)-2):]...)
			e = s.sim.events[string(out.Content.Body)]
			e.cancelling = true
		}
	})
	if out != nil {
		err := out.Cancel(s.ctx)
		s.recordEvent("", "cancels %q: %v", e.Body, err)
		s.sim.withLock(func() { e.cancelled = e.cancelled || err == nil })
	}
}

// cancelTurn cancels an open input by its Sequence.
func (s *session) cancelTurn(random *lockedRand) {
	info, err := s.Info(s.ctx)
	if err != nil || len(info.Open) == 0 {
		return
	}
	input := pickOne(random, info.Open...)
	s.sim.withLock(func() { s.dialog.cancelling = true })
	closingEntry, err := s.Cancel(s.ctx, input)
	s.recordEvent("cancel", "cancelled turn %d: %v, %v", input, entrySummary(closingEntry), err)
	if err == nil && (closingEntry.Target != input || !s.sim.wasCommitted(closingEntry)) {
		s.sim.fail("answer", "%s cancelled %d, and was told of %v", s.name, input, entrySummary(closingEntry))
	}
}

// readEarlierEntries pages back from the first entry that the session shows.
func (s *session) readEarlierEntries(random *lockedRand) {
	var next acp.Entry
	s.sim.withLock(func() {
		if len(s.view.entries) > 0 {
			next = s.view.entries[0]
		}
	})
	for next.Seq > 1 {
		page, err := s.ReadBefore(s.ctx, next, 1+random.nextInt(8))
		switch {
		case errors.Is(err, acp.ErrBrokenChain) || errors.Is(err, acp.ErrRolledBack) && !s.sim.restored.Load():
			s.sim.fail("page", "%s reads before %d: %v", s.name, next.Seq, err)
		case err == nil && len(page) == 0:
			s.sim.checkDiscardIsEnabled(s.name, "that the log begins here")
		}
		if len(page) == 0 {
			return
		}
		s.recordEvent("page", "reads %d entries before %d", len(page), next.Seq)
		for _, e := range slices.Backward(page) {
			if e.Hash != next.Prev || !s.sim.wasCommitted(e) {
				s.sim.fail("page", "%s reads %v before %v", s.name, entrySummary(e), entrySummary(next))
			}
			next = e
		}
	}
}

// updateMetadata sets the title, which devices compete for, and a key of its own.
func (s *session) updateMetadata(random *lockedRand) {
	key := fmt.Sprint("m", random.nextInt(30))
	err := s.UpdateMetadata(s.ctx, acp.MetadataUpdate{Title: &key, Values: map[string]string{key: "set"}})
	s.recordEvent("metadata", "sets %s: %v", key, err)
	if err == nil || errors.Is(err, acp.ErrQueued) && !errors.Is(err, mailbox.ErrAbandoned) { // a stalled store leaves the outcome unknown
		s.sim.withLock(func() { s.dialog.metadataKeys = append(s.dialog.metadataKeys, key) })
	}
}

func (s *session) checkpoint(*lockedRand) { _, _ = s.Checkpoint(s.ctx) }

func (s *session) reopen(*lockedRand) {
	s.recordEvent("", "closes the dialog")
	s.end()
}

func (s *session) terminate(*lockedRand) {
	s.requestEnd("terminates", &s.dialog.terminating, &s.dialog.terminated, func() error { return s.Terminate(s.ctx, "enough") })
}

func (s *session) delete(*lockedRand) {
	s.sim.getServerID(s.dialog) // while the first device still knows it
	s.requestEnd("deletes", &s.dialog.deleting, &s.dialog.deleted, func() error { return s.Delete(s.ctx) })
}

func (s *session) requestEnd(verb string, isRequested, isAcknowledged *bool, call func() error) {
	s.sim.withLock(func() { *isRequested = true })
	s.recordEvent("", "%s", verb)
	err := call()
	s.recordEvent("", "%s: %v", verb, err)
	s.sim.withLock(func() { *isAcknowledged = *isAcknowledged || err == nil || errors.Is(err, acp.ErrQueued) })
}
