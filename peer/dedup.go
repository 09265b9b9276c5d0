package peer

import (
	"fmt"
	"slices"
	"time"

	"github.com/acp/acp/peer/identity"
)

// A message ID identifies one message for dedupWindow, and may then be reused. Three cases
// outlast the window: a retransmission, a replayed signed frame, and a message of a task.

var errReplay = fmt.Errorf("%w: the frame may have been received before", identity.ErrStale)

// findSentDuplicate returns the record of the earlier message that f repeats, if there is one.
func (r *remote) findSentDuplicate(f *frame, now time.Time) (previous idRecord, isDuplicate bool, _ error) {
	previous, ok := r.sent.get(f.MessageID)
	switch {
	case !ok:
		return previous, false, nil
	case previous.isInWindow(now):
		return previous, true, nil
	}
	isQueued := slices.ContainsFunc(r.outbox.frames, func(out outgoing) bool { return out.id == f.MessageID })
	switch {
	case !isQueued && !r.isSameTask(previous, f):
		return previous, false, nil
	case previous.content == newIDRecord(f, now).content:
		return previous, true, nil
	case isQueued:
		return previous, false, invalid("message_id %q belongs to a different message that is not yet acknowledged", f.MessageID)
	}
	return previous, false, errIDReusedInTask(f)
}

// isReceivedDuplicate reports whether f, with the record current, repeats the frame with the record previous.
func (s *session) isReceivedDuplicate(f *frame, previous, current idRecord) (bool, error) {
	sameContent := previous.content == current.content
	inWindow := previous.isInWindow(s.node.now())
	switch {
	case f.Type == frameUpdate || f.Type == frameReply || s.isReplay(previous, current.signedAt):
		return true, nil
	case s.remote.isSameTask(previous, f):
		if sameContent || inWindow || previous.usedAt == 0 {
			return true, nil
		}
		return false, errIDReusedInTask(f)
	case s.peer.Card.reliable:
		// Its sender enforces the window, which starts later here if delivery was delayed.
		return sameContent && (inWindow || previous.seq == current.seq), nil
	}
	return inWindow, nil
}

func (r *remote) isSameTask(previous idRecord, f *frame) bool {
	return f.TaskID != "" && previous.task == hashID(f.TaskID) && r.tasks.byID[f.TaskID] != nil
}

func errIDReusedInTask(f *frame) error {
	return invalid("task %q already has a different message with message_id %q", f.TaskID, f.MessageID)
}

// needsReplayCheck reports whether a third party could send copies of the peer's signed frames.
func (s *session) needsReplayCheck() bool { return s.peer.Key != nil && !s.peer.Encrypted }

func (s *session) isReplay(previous idRecord, signedAt int64) bool {
	return s.needsReplayCheck() && signedAt <= previous.signedAt
}

// checkFresh refuses a frame that was signed so early that its ID may have been evicted from seen.
func (s *session) checkFresh(seen *idCache, signed time.Time) error {
	if !s.needsReplayCheck() {
		return nil
	}
	// Refusing every frame that an earlier run may have received also affects a peer
	// whose clock is behind, so it applies only where a key grants access.
	if signed.UnixNano() <= seen.maxEvictedSignedAt || s.node.keysGrantAccess() && signed.Before(s.node.forgotten) {
		return errReplay
	}
	return nil
}
