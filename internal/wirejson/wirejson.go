// Package wirejson has the JSON bodies of the extensions for metadata, partial replicas, forks and lists.
package wirejson

import (
	"fmt"
	"slices"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/syntax"
)

// The content types of the bodies.
const (
	StateType  = "application/acp-state+json"   // State
	UpdateType = "application/acp-update+json"  // metadata.Update
	ListType   = "application/acp-dialogs+json" // List
)

// An ID is an ADID, or zero.
type ID [16]byte

// MarshalText implements encoding.TextMarshaler.
func (id ID) MarshalText() ([]byte, error) { return syntax.AppendUUID(nil, id), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *ID) UnmarshalText(text []byte) error {
	parsed, ok := syntax.ParseUUID(text)
	if !ok && !slices.Equal(text, syntax.AppendUUID(nil, ID{})) {
		return fmt.Errorf("%s is not an ADID", syntax.Quote(string(text)))
	}
	*id = parsed
	return nil
}

// A Digest is a SHA-256 hash.
type Digest [32]byte

// MarshalText implements encoding.TextMarshaler.
func (d Digest) MarshalText() ([]byte, error) { return syntax.AppendDigest(nil, d), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Digest) UnmarshalText(text []byte) error {
	if !syntax.ParseDigest((*[32]byte)(d), text) {
		return fmt.Errorf("%s is not a digest", syntax.Quote(string(text)))
	}
	return nil
}

// A Position is a Sequence with the digest of that entry.
type Position struct {
	Seq  uint64 `json:"seq"`
	Hash Digest `json:"hash"`
}

// An Origin names the source of a fork, and the last entry that they share.
type Origin struct {
	ADID ID       `json:"adid"`
	Last Position `json:"last"`
}

// A Start is the log as it was before the first entry of a partial replica.
type Start struct {
	Tail       Position `json:"tail"`
	Checkpoint uint64   `json:"checkpoint"`
	Open       []uint64 `json:"open"`
}

// IsValid reports whether a log with at most maxOpenInputs open inputs can be in the state s.
func (s *Start) IsValid(maxOpenInputs int) bool {
	bounded := slices.Concat([]uint64{0}, s.Open, []uint64{s.Tail.Seq + 1})
	return s.Tail.Seq > 0 && s.Tail.Seq < syntax.MaxNumber && s.Checkpoint <= s.Tail.Seq && len(s.Open) <= maxOpenInputs &&
		slices.IsSorted(bounded) && len(slices.Compact(bounded)) == len(s.Open)+2
}

// A State is what a server knows of a dialog beyond its entries.
type State struct {
	Metadata metadata.Value `json:"metadata,omitzero"`
	Revision uint64         `json:"revision,omitzero"`
	Origin   Origin         `json:"origin,omitzero"`
	Start    *Start         `json:"start,omitzero"`
}

// EncodeMetadata returns the metadata in its stored form, without what exceeds the limits.
func (s *State) EncodeMetadata() string {
	text, _ := metadata.Encode(s.Metadata)
	return text
}

// A List is a page of dialogs.
type List struct {
	Dialogs []Dialog `json:"dialogs"`
	Next    string   `json:"next,omitempty"`
}

// A Dialog is a member of a List. It has its times in Unix milliseconds.
type Dialog struct {
	ADID       ID            `json:"adid"`
	URI        string        `json:"uri"`
	Tail       Position      `json:"tail"`
	MinSeq     uint64        `json:"minSeq"`
	Open       []uint64      `json:"open,omitempty"`
	Terminated bool          `json:"terminated,omitzero"`
	Parent     ID            `json:"parent,omitzero"`
	Created    clock.Instant `json:"created"`
	Updated    clock.Instant `json:"updated"`
	Activity   clock.Instant `json:"activity"`
	Preview    string        `json:"preview,omitempty"`
	State
}
