package acp

import (
	"fmt"
	"slices"
	"strings"

	"github.com/acp/acp/internal/syntax"
)

// Alignment of two logs, as functions of positions. They read no clock, and reach entries only through a DigestSource.
//
// The client names its tail, and the server calls [Log.AnswerResume]. After [StatusConflict] the client
// calls [Log.BuildProof], and the server [Log.AnswerProbe]. The client then calls [Log.Truncate] down to the
// entry before Alignment.From, or [Log.Restart] after [StatusResync], and appends the server's entries from there.

const maxProofPositions = 16

// The values of the Action field.
const (
	actionReplay = "replay"
	actionProbe  = "probe"
	actionResync = "resync"
	actionRebase = "rebase"
	actionResume = "resume"
)

// A DigestSource returns the Hash of an entry that a [Log] retains.
type DigestSource func(seq uint64) (Digest, error)

// An Alignment is the server's answer to RESUME or PROBE.
type Alignment struct {
	// Status is StatusOK if the client has every entry, StatusReplay if it lacks some,
	// StatusResync if those were discarded, and StatusConflict if it must probe.
	Status int
	// From is the Sequence at which delivery starts, or 0 after StatusConflict.
	From uint64
}

// getDigest returns the digest at a Sequence, if the chain reaches there.
func (l *Log) getDigest(seq uint64, digests DigestSource) (d Digest, known bool, err error) {
	switch {
	case seq < l.base.Seq || seq > l.tail.Seq:
		return Digest{}, false, nil
	case seq == l.tail.Seq:
		return l.tail.Hash, true, nil
	case seq == l.base.Seq:
		return l.base.Hash, true, nil
	}
	d, err = digests(seq)
	return d, err == nil, err
}

// Contains reports whether p is on the chain of l.
func (l *Log) Contains(p Position, digests DigestSource) (bool, error) {
	d, known, err := l.getDigest(p.Seq, digests)
	return known && d == p.Hash, err
}

// AnswerResume compares the server's log l with a client's tail.
func (l *Log) AnswerResume(tail Position, digests DigestSource) (Alignment, error) {
	if tail.Seq+1 < l.MinSeq() {
		return Alignment{StatusResync, l.MinSeq()}, nil
	}
	if isShared, err := l.Contains(tail, digests); !isShared {
		return Alignment{Status: StatusConflict}, err
	}
	return l.replayAfter(tail.Seq), nil
}

// BuildProof returns the positions with which the client's log l probes: 1, 2, 4 and so on below its tail.
func (l *Log) BuildProof(digests DigestSource) (proof []Position, err error) {
	for _, seq := range computeLadder(l.tail.Seq, l.base.Seq) {
		hash, _, err := l.getDigest(seq, digests)
		if err != nil {
			return nil, err
		}
		proof = append(proof, Position{seq, hash})
	}
	return proof, nil
}

// AnswerProbe compares the server's log l with a client's tail and proof. The highest shared position is their ancestor.
func (l *Log) AnswerProbe(tail Position, proof []Position, digests DigestSource) (Alignment, error) {
	ancestor, found := uint64(0), false
	for _, p := range append(slices.Clip(proof), tail) {
		if isShared, err := l.Contains(p, digests); err != nil {
			return Alignment{}, err
		} else if isShared {
			ancestor, found = max(ancestor, p.Seq), true
		}
	}
	if !found && l.MinSeq() > 1 {
		return Alignment{StatusResync, l.MinSeq()}, nil
	}
	return l.replayAfter(ancestor), nil
}

func (l *Log) replayAfter(ancestor uint64) Alignment {
	if ancestor == l.tail.Seq {
		return Alignment{StatusOK, ancestor + 1}
	}
	return Alignment{StatusReplay, ancestor + 1}
}

// computeLadder returns tail-1, tail-2, tail-4 and so on. Those below lowest become one at lowest.
func computeLadder(tail, lowest uint64) (sequences []uint64) {
	for step := uint64(1); len(sequences) < maxProofPositions && tail > lowest; step *= 2 {
		if step >= tail-lowest {
			return append(sequences, lowest)
		}
		sequences = append(sequences, tail-step)
	}
	return sequences
}

func formatProof(proof []Position) string {
	items := make([]string, len(proof))
	for i, p := range proof {
		items[i] = fmt.Sprintf("%d=%s", p.Seq, p.Hash)
	}
	return strings.Join(items, ", ")
}

func parseProof(value string) ([]Position, error) {
	items := syntax.SplitList(value)
	if len(items) > maxProofPositions {
		return nil, newRefusal(StatusBadRequest, "Proof has %d pairs, and the limit is %d", len(items), maxProofPositions)
	}
	proof := make([]Position, len(items))
	for i, item := range items {
		seqText, hash, _ := strings.Cut(item, "=")
		seq, ok := syntax.ParseNumber(seqText)
		if !ok || !proof[i].Hash.parse(hash) {
			return nil, newBadValueError(fieldProof, item)
		}
		proof[i].Seq = seq
	}
	return proof, nil
}
