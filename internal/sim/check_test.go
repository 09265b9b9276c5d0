package sim

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/lease"
)

// recordServerWrite records each write of a server, as the reference for all checks.
func (sim *simulation) recordServerWrite(write *journalEntry) {
	id := write.Head.ID
	if write.DropFrom != 0 {
		sim.fail("log", "a server truncates its log at %d", write.DropFrom)
	}
	if write.Head.Version == 0 {
		sim.recordEvent("disk", "purge", "%.4s is purged", id)
	}
	if n := len(write.Records); n > 0 {
		for _, d := range sim.dialogs {
			sim.getServerID(d) // while it can be learnt: the dialog may be deleted soon
		}
		for e, err := range acp.History(sim.ctx, sim.disk.store, id, acp.Range{From: write.Records[0].Seq, To: write.Records[n-1].Seq}) {
			write.entries = append(write.entries, must(e, err))
			sim.recordEvent("disk", "entry", "%.4s has %v", id, entrySummary(e))
			sim.committedEntries.Store(e.Hash, e)
			if callback, ok := sim.closingCallbacks.LoadAndDelete(turnID{id, e.Target}); ok {
				time.AfterFunc(lease.ConfirmationLifetime, callback.(func()))
			}
		}
	}
}

func (sim *simulation) wasCommitted(e acp.Entry) bool {
	there, ok := sim.committedEntries.Load(e.Hash)
	return ok && e.Sum() == e.Hash && there.(acp.Entry).Target == e.Target
}

func (sim *simulation) checkDiscardIsEnabled(processName string, what any) {
	if !sim.ServerDiscards && !sim.ClientDiscards {
		sim.fail("false report", "%s is told %+v, though nothing is discarded", processName, what)
	}
}

// findInput follows the chain back from an entry to the input whose turn it closed.
func (sim *simulation) findInput(answer acp.Entry) acp.Entry {
	input := answer
	for ok := sim.wasCommitted(answer); ok && input.Seq > answer.Target; {
		var before any
		if before, ok = sim.committedEntries.Load(input.Prev); ok {
			input = before.(acp.Entry)
		}
	}
	return input
}

// checkAnswer checks that an entry closed the turn of an event.
func (sim *simulation) checkAnswer(processName string, e *event, answer acp.Entry) {
	if !bytes.Equal(sim.findInput(answer).Body, e.Body) && !sim.isSharedAnswer(e, answer) {
		sim.fail("answer", "%s asked %q, and got %v", processName, e.Body, entrySummary(answer))
	}
}

// waitForQuiescence waits until all is done and nobody sends anything for longer than T1.
func (sim *simulation) waitForQuiescence() bool {
	timeout := 5 * time.Minute
	if sim.Net.Rate > 0 {
		timeout = time.Hour
	}
	var cause error
	for start := time.Now(); time.Since(start) < timeout; {
		if cause = sim.findUnfinishedWork(); cause != nil {
			time.Sleep(500*time.Millisecond + time.Since(start)/8)
			continue
		}
		sent := sim.messageCount.Load()
		time.Sleep(acp.T1 + time.Second)
		if cause = errors.New("messages never cease"); sent == sim.messageCount.Load() && sim.findUnfinishedWork() == nil {
			return true
		}
	}
	sim.fail("liveness", "after %v without faults: %v", timeout, cause)
	return false
}

// findUnfinishedWork returns something that is yet to happen, or nil.
func (sim *simulation) findUnfinishedWork() error {
	store, _ := sim.disk.getSnapshot()
	sessions := sim.getOpenSessions()
	for _, d := range sim.dialogs {
		server, err := acp.Inspect(sim.ctx, store, sim.getServerID(d))
		exists := err == nil
		if len(server.Open) > 0 {
			return fmt.Errorf("the turns %v are open", server.Open)
		}
		if err := sim.findUnfinishedRunWork(d); err != nil {
			return err
		}
		var deleting, deleted, terminated bool
		sim.withLock(func() { deleting, deleted, terminated = d.deleting, d.deleted, d.terminated })
		if exists && !sim.restored.Load() && (deleted || terminated && !deleting && !server.Terminated) {
			return errors.New("the dialog has not ended at the server")
		}
		var keys []string
		sim.withLock(func() { keys = slices.Clone(d.metadataKeys) })
		for _, key := range keys {
			if exists && !deleting && !sim.restored.Load() && server.Metadata.Values[key] == "" {
				return fmt.Errorf("the server lacks the metadata %s", key)
			}
		}
		for _, dev := range sim.devices {
			replica, _ := dev.disk.getSnapshot()
			info, err := acp.Inspect(sim.ctx, replica, sim.getLocalID(dev, d))
			switch {
			case err != nil && (deleting || !exists && dev != sim.devices[0]):
				continue
			case err != nil:
				return fmt.Errorf("%s: %w", dev.name, err)
			case sim.hasStoppedFollowing(info, exists):
			case !exists:
				return fmt.Errorf("%s does not know that the dialog is gone", dev.name)
			case info.Tail != server.Tail || info.Pending > 0:
				return fmt.Errorf("%s is at %d with %d pending, and the server at %d", dev.name, info.Tail.Seq, info.Pending, server.Tail.Seq)
			case len(info.Open) > 0:
				return fmt.Errorf("%s takes the turns %v for open", dev.name, info.Open)
			case !info.Terminated && !reflect.DeepEqual(info.Metadata, server.Metadata): // a terminated replica is not told
				return fmt.Errorf("%s has the metadata %v, and the server %v", dev.name, info.Metadata, server.Metadata)
			}
			open := 0
			for _, s := range sessions {
				if s.device != dev || s.dialog != d {
					continue
				}
				open++
				var next uint64
				var gone bool
				sim.withLock(func() { next, gone = s.view.next, s.view.isDialogGone })
				gone = gone && (info.Expired || sim.restored.Load()) // a restore may have brought it back
				if state := s.State(); state != acp.Active && state != acp.Terminated || next != info.Tail.Seq+1 && !gone && !deleting {
					return fmt.Errorf("%s is %v, and waits to read %d of %d", s.name, state, next, info.Tail.Seq)
				}
			}
			if open < sim.Processes {
				return fmt.Errorf("%s does not have the dialog open", dev.name)
			}
		}
	}
	if n := sim.pendingCallCount.Load(); n > 0 {
		return fmt.Errorf("%d calls have not returned", n)
	}
	return nil
}

// hasStoppedFollowing reports whether a replica has rightly stopped following the server.
// One that has seen the end does not learn that a restore has undone it.
func (sim *simulation) hasStoppedFollowing(replica acp.DialogInfo, exists bool) bool {
	return (replica.Expired || replica.Terminated) && (!exists || sim.restored.Load())
}

// checkInvariants checks a quiescent simulation.
func (sim *simulation) checkInvariants() {
	_, journal := sim.disk.getSnapshot()
	for _, d := range sim.dialogs {
		log, exists := journal.getLog(sim.getServerID(d))
		sim.checkLog(d, log)
		sim.checkExpiry(d, journal)
		kept := sim.checkReplicas(d, log, exists)
		sim.withLock(func() {
			sim.checkEvents(d, log, kept)
			sim.checkOrder(d, log)
		})
	}
	if sim.Runs { // last, as it lets time pass
		for _, d := range sim.dialogs {
			sim.checkRuns(d)
		}
	}
}

// checkLog checks the server's log by itself: one chain, nothing twice, and each turn closed once.
func (sim *simulation) checkLog(d *dialog, log []acp.Entry) {
	chain := acp.NewLog(sim.getServerID(d))
	cursors, bodies := map[string]bool{}, map[string]bool{}
	var open []uint64
	for _, e := range log {
		if err := chain.Append(e); err != nil {
			sim.fail("log", "%v", err)
			return
		}
		unique := e.Type != acp.Abort && e.Type != acp.System && !isBookkeeping(e)
		if cursors[e.Cursor] && e.Key() != turnKey || unique && bodies[string(e.Body)] && !bytes.Contains(e.Body, []byte("thought")) {
			sim.fail("twice", "%v is in the log again", entrySummary(e))
		}
		cursors[e.Cursor], bodies[string(e.Body)] = true, true
		switch i := slices.Index(open, e.Target); {
		case e.Type == acp.Input:
			open = append(open, e.Seq)
		case e.Target == 0:
		case i < 0 || i > 0 && e.Type != acp.Abort && !isBookkeeping(e):
			sim.fail("turn", "%v closes a turn while %v are open", entrySummary(e), open)
		case e.Link().Kind != acp.LinkNone || log[e.Target-1].Link().Kind != acp.LinkNone: // checkRuns has these
			open = slices.Delete(open, i, i+1)
		case e.Type == acp.Output && !bytes.HasPrefix(e.Body, log[e.Target-1].Body):
			sim.fail("turn", "%v does not answer %v", entrySummary(e), entrySummary(log[e.Target-1]))
		case !sim.hasLiveRestore && !hasIntermediateOutputs(bodies, log[e.Target-1], e):
			sim.fail("lost", "%v closes a turn that lacks its keyed or its streamed entry", entrySummary(e))
		default:
			open = slices.Delete(open, i, i+1)
		}
	}
	if chain.Terminated() && (len(open) > 0 || !d.terminating) {
		sim.fail("turn", "the dialog ended unasked, or with the turns %v open", open)
	}
	for _, e := range d.acknowledgedAppends {
		if !sim.wasCommitted(e) || !sim.restored.Load() && !containsEntry(log, e) {
			sim.fail("lost", "the agent was told of %v", entrySummary(e))
		}
	}
}

// hasIntermediateOutputs reports false if a "vary" turn has a reply, and bodies lacks an entry that the agent wrote before it.
func hasIntermediateOutputs(bodies map[string]bool, input, closingEntry acp.Entry) bool {
	text := string(input.Body)
	return closingEntry.Type != acp.Output || !strings.HasSuffix(text, " vary") || bodies[text+keyedSuffix] && bodies[text+streamedSuffix]
}

func containsEntry(log []acp.Entry, e acp.Entry) bool {
	if e.Seq == 0 || e.Seq > uint64(len(log)) {
		return false
	}
	there := log[e.Seq-1]
	isPlaceholder := e.Unverified && e.Hash == acp.Digest{} // for a keyed entry that was discarded
	return (isPlaceholder || there.Hash == e.Hash) && there.Cursor == e.Cursor && bytes.Equal(there.Body, e.Body)
}

// checkExpiry checks that a dialog that nobody deleted was purged with no open turn, and at least its TTL after its last entry.
func (sim *simulation) checkExpiry(d *dialog, j journal) {
	var last time.Time
	openTurnCount := 0
	for _, write := range j {
		switch {
		case write.Head.ID != sim.getServerID(d) || d.deleting:
		case last.IsZero() || len(write.entries) > 0:
			last = write.at
			for _, e := range write.entries {
				if e.Type == acp.Input {
					openTurnCount++
				} else if e.Target != 0 {
					openTurnCount--
				}
			}
		case write.Head.Version == 0:
			sim.recordEvent("sim", "expiry", "saw the dialog expire")
			if idle := write.at.Sub(last); openTurnCount > 0 || idle < sim.TTL-time.Second && sim.ServerDisk.Stall == 0 {
				sim.fail("expiry", "the dialog expired %v after its last entry, with %d open turns", idle, openTurnCount)
			}
		}
	}
}

// checkReplicas compares each replica and each view with the log. It returns the bodies
// of the events that are with a device that can no longer get them to the server.
func (sim *simulation) checkReplicas(d *dialog, log []acp.Entry, exists bool) (kept map[string]bool) {
	kept = map[string]bool{}
	for _, s := range sim.getOpenSessions() {
		store, _ := s.device.disk.getSnapshot()
		info, err := acp.Inspect(sim.ctx, store, s.ID())
		if s.dialog != d || err != nil {
			continue
		}
		left := sim.hasStoppedFollowing(info, exists)
		stale := left && sim.restored.Load()
		for e, err := range acp.History(sim.ctx, store, s.ID(), acp.Range{}) {
			switch {
			case err != nil:
				sim.fail("replica", "%s: %v", s.name, err)
			case stale:
				kept[string(e.Body)] = true
			case !containsEntry(log, e) && (!e.Unverified || !sim.restored.Load()):
				sim.fail("replica", "%s has %v", s.name, entrySummary(e))
			}
		}
		for _, out := range must(s.Pending(sim.ctx)) {
			if kept[string(out.Content.Body)] = left || out.Err != nil; !left && out.Err == nil {
				sim.fail("liveness", "%s has %q pending", s.name, out.Content.Body)
			}
		}
		sim.withLock(func() {
			for i, e := range s.view.entries {
				mayBeStale := sim.restored.Load() && (stale || s.view.isDialogGone || d.deleting || i < s.view.chainStartIndex || e.Seq < info.MinSeq)
				if !mayBeStale && !containsEntry(log, e) {
					sim.fail("events", "%s shows %v", s.name, entrySummary(e))
				}
			}
		})
	}
	return kept
}

// checkEvents checks that each accepted event is in the log or was reported, and that what was said of it is true.
func (sim *simulation) checkEvents(d *dialog, log []acp.Entry, kept map[string]bool) {
	restored, discards := sim.restored.Load(), sim.ServerDiscards || sim.ClientDiscards
	serversNeverFailed := (!sim.ClockJumps || sim.Servers == 1) && !restored && !sim.ServerCrashes && sim.ServerDisk.Fail+sim.ServerDisk.Unknown+sim.ServerDisk.Stall == 0
	for _, e := range d.events {
		inLog := slices.ContainsFunc(log, func(o acp.Entry) bool { return bytes.Equal(o.Body, e.Body) })
		accepted := slices.ContainsFunc(e.sends, func(s *send) bool { return s.end != 0 })
		switch {
		case inLog || !accepted || len(e.reports) > 0 || kept[string(e.Body)] || sim.mayWithdraw(e) || d.deleting:
		case restored && discards && sim.wasBodyCommitted(e.Body): // the backup is older than what the client has kept
		default:
			sim.fail("lost", "%q was accepted, and is neither in the log nor reported", e.Body)
		}
		for _, entry := range e.entries {
			if !bytes.Equal(entry.Body, e.Body) || !restored && !containsEntry(log, entry) {
				sim.fail("lost", "Wait returned %v for %q", entrySummary(entry), e.Body)
			}
		}
		for _, err := range e.reports {
			if !sim.mayReport(e, err, inLog) {
				sim.fail("false report", "%q (in the log: %v) was reported as %v", e.Body, inLog, err)
			}
		}
		if serversNeverFailed && e.runs > 1 && !e.hasRunBehavior() {
			sim.fail("twice", "%q ran %d times on servers that never failed", e.Body, e.runs)
		}
	}
}

func (sim *simulation) wasBodyCommitted(body []byte) (had bool) {
	for _, e := range sim.committedEntries.Range {
		had = had || bytes.Equal(e.(acp.Entry).Body, body)
	}
	return had
}

func (sim *simulation) wasEverAborted(e *event) bool {
	for _, v := range sim.committedEntries.Range {
		if entry := v.(acp.Entry); entry.Type == acp.Abort && bytes.Equal(sim.findInput(entry).Body, e.Body) {
			return true
		}
	}
	return false
}

// mayWithdraw reports whether an event may have been cancelled: by itself, or by its Sequence before a rollback.
func (sim *simulation) mayWithdraw(e *event) bool {
	return e.cancelling || e.dialog.cancelling && sim.restored.Load()
}

// mayReport says whether there was a reason for a report.
func (sim *simulation) mayReport(e *event, err error, inLog bool) bool {
	restored := sim.restored.Load()
	absent := !inLog || restored || len(e.sends) > 1
	switch {
	case errors.Is(err, acp.ErrWithdrawn):
		return absent && (sim.mayWithdraw(e) || e.Key != "" && sim.Processes > 1)
	case errors.Is(err, acp.ErrOutcomeUnknown):
		// A lone process sees each entry before it acknowledges the checkpoint after it.
		alone := sim.Devices == 1 && sim.Processes == 1 && !restored && !e.cancelling
		return !alone && (sim.ServerDiscards || sim.ClientDiscards)
	case errors.Is(err, acp.ErrRolledBack):
		return restored
	case errors.Is(err, acp.ErrTerminated):
		return e.dialog.terminating && absent
	case errors.Is(err, acp.ErrModality):
		return e.ContentType != "text/plain" && !inLog
	case errors.Is(err, acp.ErrInvalid):
		return (e.Key != "" || e.isLinked()) && absent
	}
	return e.dialog.deleting
}

// checkOrder checks that an event that a device had accepted comes before one that it was given later.
func (sim *simulation) checkOrder(d *dialog, log []acp.Entry) {
	var earlier []*event
	for _, entry := range log {
		if entry.Type != acp.Input && entry.Type != acp.Meta || isBookkeeping(entry) || entry.Link().Kind == acp.LinkStarted {
			continue
		}
		e := sim.events[string(entry.Body)]
		if e == nil || e.dialog != d {
			sim.fail("invention", "nobody sent %v", entrySummary(entry))
			continue
		}
		// An event that its device had given up can be revived, after later ones have gone ahead.
		if len(e.sends) > 1 || sim.hasRevivedWrites && (len(e.reports) > 0 || sim.mayWithdraw(e) || sim.wasEverAborted(e)) {
			continue
		}
		for _, before := range earlier {
			if a, b := before.sends[0], e.sends[0]; a.device == b.device && b.end != 0 && b.end < a.begin {
				sim.fail("order", "%q comes before %q", before.Body, e.Body)
			}
		}
		earlier = append(earlier, e)
	}
}
