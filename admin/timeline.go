package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/mediatype"
)

const (
	timelineLength = 100
	// Each refresh of a page reads and verifies at most this much, unless the operator asks for the whole log.
	maxVerifiedEntries = 2000
	maxVerifiedBytes   = 16 << 20
)

type dialogView struct {
	Info  acp.DialogInfo
	Runs  acp.RunReport
	Chain chainStatus

	Items      []timelineItem `json:"-"`
	Before     uint64         `json:"-"` // the first entry shown, if there are earlier ones
	IsLatest   bool           `json:"-"`
	ReplyInput uint64         `json:"-"` // that an operator's reply closes, or 0
}

// A chainStatus says which entries have the right digest, and link to the next.
type chainStatus struct {
	First, Last uint64
	IsComplete  bool   // those are all that the store retains
	Error       string // with the entry before First
}

// A timelineItem is an entry or, if Step is set, a step.
type timelineItem struct {
	Step *acp.StepInfo

	Seq    uint64
	Time   time.Time
	Author acp.Identity
	Role   string // "principal", "agent" or "operator"
	Name   string // of the operator
	Kind   string // "message", "event" or "abort"
	Note   string
	Parts  []partView

	entryType     acp.EntryType
	isServerInput bool // it has a mark that a principal cannot set
}

type partView struct {
	Type string // or "" for plain text
	Text string
}

func (h *Handler) serveDialog(r *request) error {
	ctx, store, query := r.Context(), h.server.Store(), r.URL.Query()
	id, badID := parseDialogID(r)
	before, badBefore := parseSequence("before", query.Get("before"))
	if err := cmp.Or(badID, badBefore); err != nil {
		return err
	}
	// The runs are read first, so that a reply never closes an input that the page does not show.
	runs, err := acp.InspectRuns(ctx, store, id)
	if err != nil {
		return err
	}
	view := &dialogView{Runs: runs, IsLatest: before == 0}
	if view.Info, err = acp.Inspect(ctx, store, id); err != nil {
		return err
	}
	last, verifiesAll := min(view.Info.Tail.Seq, before-1), query.Has("verify") // before-1 wraps if it is absent
	if err := view.readEntries(ctx, store, last, verifiesAll); err != nil {
		return err
	}
	view.assignRoles()
	view.insertSteps(last)
	for _, turn := range runs.Turns {
		if turn.State == acp.TurnStateTakenOver {
			view.ReplyInput = turn.Input
		}
	}
	return h.writePage(r, http.StatusOK, "dialog", page{Title: cmp.Or(view.Info.Metadata.Title, "Dialog "+id.String()[:8]), Section: "dialogs", IsLive: view.IsLatest && !verifiesAll, Data: view})
}

// readEntries verifies the chain backwards from a Sequence, and keeps the entries that the page shows.
func (v *dialogView) readEntries(ctx context.Context, store acp.Store, last uint64, verifiesAll bool) error {
	defer func() { slices.Reverse(v.Items) }()
	if last < v.Info.MinSeq {
		v.Chain.IsComplete = v.Info.Tail.Seq == 0
		return nil
	}
	v.Chain = chainStatus{First: last + 1, Last: last}
	expected, size := v.Info.Tail, 0
	for e, err := range acp.History(ctx, store, v.Info.ID, acp.Range{From: v.Info.MinSeq, To: last, Reverse: true}) {
		if errors.Is(err, acp.ErrDamaged) {
			v.Chain.Error = cmp.Or(v.Chain.Error, err.Error())
			break
		} else if err != nil {
			return err
		}
		if v.Chain.Error = cmp.Or(v.Chain.Error, checkLink(&e, expected)); v.Chain.Error == "" {
			v.Chain.First = e.Seq
		}
		expected = acp.Position{Seq: e.Seq - 1, Hash: e.Prev}
		if len(v.Items) < timelineLength && size < maxVerifiedBytes {
			v.Items = append(v.Items, describeEntry(&e))
		}
		if size += len(e.Body); !verifiesAll && (last-e.Seq+1 >= maxVerifiedEntries || size >= maxVerifiedBytes) {
			break
		}
	}
	v.Chain.IsComplete = v.Chain.First == v.Info.MinSeq && last == v.Info.Tail.Seq
	if first := last + 1 - uint64(max(1, len(v.Items))); first > v.Info.MinSeq {
		v.Before = first
	}
	return nil
}

// checkLink says what is wrong with an entry, or returns "". expected counts only if it has the entry's Sequence.
func checkLink(e *acp.Entry, expected acp.Position) string {
	switch sum := e.Sum(); {
	case sum != e.Hash:
		return fmt.Sprintf("Entry-Hash mismatch at entry %d: expected %s, got %s", e.Seq, sum, e.Hash)
	case e.Seq == expected.Seq && e.Hash != expected.Hash:
		return fmt.Sprintf("the chain expects the digest %s at entry %d, got %s", expected.Hash, e.Seq, e.Hash)
	case e.Seq == 1 && e.Prev != acp.Digest{}:
		return fmt.Sprintf("Prev-Hash of entry 1 must be GENESIS, got %s", e.Prev)
	}
	return ""
}

// assignRoles tells the agent's entries from the principal's. The agent may have had several keys, or have the principal's.
func (v *dialogView) assignRoles() {
	agents := map[acp.Identity]bool{v.Info.Address.Agent: true}
	for _, item := range v.Items {
		if item.entryType != acp.Input && item.entryType != acp.Meta {
			agents[item.Author] = true
		}
	}
	for i := range v.Items {
		switch item := &v.Items[i]; {
		case !agents[item.Author], item.Author == v.Info.Principal && item.entryType == acp.Input && !item.isServerInput:
			item.Role, item.Name = "principal", cmp.Or(v.Info.Account.Subject, "Principal")
		case item.Name != "":
			item.Role = "operator"
		default:
			item.Role, item.Name = "agent", "Agent"
		}
	}
}

func (v *dialogView) insertSteps(last uint64) {
	for _, step := range v.Runs.Steps {
		if step.After >= v.Before && step.After <= last {
			v.Items = append(v.Items, timelineItem{Step: &step, Seq: step.After})
		}
	}
	slices.SortStableFunc(v.Items, func(a, b timelineItem) int { return cmp.Compare(a.Seq, b.Seq) })
}

func describeEntry(e *acp.Entry) timelineItem {
	item := timelineItem{Seq: e.Seq, Time: e.Time(), Author: e.Author, Name: e.Operator(), Kind: "event", entryType: e.Type}
	link := e.Link()
	item.isServerInput = item.Name != "" || link.Kind == acp.LinkResume || link.Kind == acp.LinkStarted
	if abort, ok := errors.AsType[*acp.AbortError](e.Err()); ok {
		item.Kind, item.Note = "abort", fmt.Sprintf("aborted the turn of #%d: %s", e.Target, abort.Reason)
		if len(abort.Shown.Body) > 0 {
			item.Parts = []partView{{Text: formatBody(abort.Shown.ContentType, abort.Shown.Body)}}
		}
		return item
	}
	switch base := mediatype.GetBase(e.ContentType); {
	case base == "application/acp-takeover" && e.Operator() != "":
		item.Note = "handed the dialog back to the agent"
		if strings.Contains(string(e.Body), "taken-over") {
			item.Note = "took the dialog over"
		}
	case link.Kind == acp.LinkRetry:
		item.Note = fmt.Sprintf("retried the run that #%d aborted", link.Seq)
	case link.Kind == acp.LinkCancel:
		item.Note = fmt.Sprintf("cancelled the run of #%d", link.Run)
	case link.Kind == acp.LinkResume:
		item.Note = fmt.Sprintf("resumed the run of #%d after the wait %s", link.Run, link.Wait)
	case link.Kind == acp.LinkSharedReply:
		item.Note = fmt.Sprintf("answered #%d with #%d", e.Target, link.Seq)
	case link.Kind == acp.LinkDiscard:
		item.Note = "discarded a stream"
	case e.Type == acp.System && base == "application/acp-checkpoint":
		item.Note = "wrote a checkpoint"
	default:
		item.Kind, item.Note, item.Parts = "message", describeMessage(e, link), describeParts(e)
	}
	return item
}

func describeMessage(e *acp.Entry, link acp.Link) string {
	switch {
	case link.Kind == acp.LinkWaiting:
		return fmt.Sprintf("suspended the run of #%d", link.Run)
	case link.Kind == acp.LinkAnswer:
		return "answered " + cmp.Or(link.Wait, "a question")
	case link.Kind == acp.LinkStarted:
		return "started a turn"
	case e.Target != 0:
		return fmt.Sprintf("replied to #%d", e.Target)
	case e.Type == acp.Input:
		return ""
	}
	return string(e.Type)
}

func describeParts(e *acp.Entry) (views []partView) {
	parts, err := e.Parts()
	if err != nil {
		parts = []acp.Part{{ContentType: e.ContentType, Body: e.Body}}
	}
	size := 0
	for i, part := range parts {
		if size >= maxShownBytes {
			return append(views, partView{Text: fmt.Sprintf("[truncated: the export has %d more parts]", len(parts)-i)})
		}
		view := partView{Type: mediatype.GetBase(part.ContentType), Text: formatBody(part.ContentType, part.Body)}
		if asset := part.Asset; asset != nil {
			view = partView{asset.ContentType, fmt.Sprintf("[asset %s, %s]", cmp.Or(asset.Name, asset.Ref.String()), humanize.IBytes(uint64(asset.Size)))}
		} else if view.Type == "text/plain" || view.Type == "text/markdown" {
			view.Type = ""
		}
		const markupBytes = 64
		views, size = append(views, view), size+len(view.Type)+len(view.Text)+markupBytes
	}
	return views
}
