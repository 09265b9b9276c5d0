//go:build js

package main

import (
	"errors"
	"strings"
	"syscall/js"

	"github.com/acp/acp"
	"github.com/acp/acp/web/internal/browser"
	"github.com/acp/acp/web/internal/idb"
)

// What the page gets. web/src/types.ts describes it.

func mapSlice[T, U any](values []T, encode func(T) U) []any {
	encoded := make([]any, len(values))
	for i, value := range values {
		encoded[i] = encode(value)
	}
	return encoded
}

func returnUnchanged[T any](value T) T { return value }

var codes = []struct {
	err  error
	code string
}{
	{errSignal, "signal"},
	{idb.ErrBlocked, "database-blocked"},
	{idb.ErrReplaced, "database-replaced"},
	{acp.ErrClosed, "closed"},
	{acp.ErrIdentity, "identity"},
	{acp.ErrWithdrawn, "withdrawn"},
	{acp.ErrOutcomeUnknown, "outcome-unknown"},
	{acp.ErrRolledBack, "rolled-back"},
	{acp.ErrRewritten, "rewritten"},
	{acp.ErrBrokenChain, "broken-chain"},
	{acp.ErrDamaged, "damaged"},
}

// An entryError is an error that comes with the entry that closed a turn.
type entryError struct {
	error
	entry acp.Entry
}

func (e entryError) Unwrap() error { return e.error }

func encodeEntryResult(e acp.Entry, err error) (any, error) {
	switch {
	case err == nil:
		return encodeEntry(e), nil
	case e.Seq != 0:
		return nil, entryError{err, e}
	}
	return nil, err
}

func encodeError(err error) any {
	if err == nil {
		return nil
	}
	o := browser.Object{"message": err.Error(), "code": "failed", "queued": errors.Is(err, acp.ErrQueued)}
	if refusal, ok := errors.AsType[*acp.Error](err); ok {
		o["code"], o["status"] = "refused", refusal.Status
	}
	if _, ok := errors.AsType[*acp.AbortError](err); ok {
		o["code"] = "turn-aborted"
	}
	if _, ok := errors.AsType[badArgument](err); ok {
		o["code"] = "argument"
	}
	if with, ok := errors.AsType[entryError](err); ok {
		o["entry"] = encodeEntry(with.entry)
	}
	for _, known := range codes {
		if errors.Is(err, known.err) {
			o["code"] = known.code
			break
		}
	}
	return o
}

// encodeContent gives a body, and its parts. A malformed multipart body has none.
func encodeContent(contentType string, body []byte) browser.Object {
	bodyArray := browser.FromBytes(body)
	parts, _ := (&acp.Entry{ContentType: contentType, Body: body}).Parts()
	return browser.Object{"contentType": contentType, "body": bodyArray, "parts": mapSlice(parts, func(p acp.Part) browser.Object {
		part := browser.Object{"contentType": p.ContentType, "body": bodyArray}
		if len(p.Body) != len(body) {
			part["body"] = browser.FromBytes(p.Body)
		}
		if p.Asset != nil {
			part["asset"] = encodeAsset(*p.Asset)
		}
		return part
	})}
}

func encodeEntry(e acp.Entry) browser.Object {
	o := encodeContent(e.ContentType, e.Body)
	o["seq"], o["type"], o["author"], o["timestamp"] = e.Seq, string(e.Type), string(e.Author), e.Timestamp
	o["prev"], o["hash"], o["signature"], o["unverified"] = e.Prev.String(), e.Hash.String(), e.Signature, e.Unverified
	o["cursor"], o["key"], o["target"] = e.Cursor, e.Key(), e.Target
	o["isQuestion"], o["isVoidQuestion"] = e.IsQuestion(), e.IsVoidQuestion()
	o["link"], o["waits"] = encodeLink(e.Link()), mapSlice(e.Waits(), encodeWait)
	if abort, ok := errors.AsType[*acp.AbortError](e.Err()); ok {
		o["reason"], o["parts"] = abort.Reason, encodeContent(abort.Shown.ContentType, abort.Shown.Body)["parts"]
	}
	return o
}

var linkKindNames = map[acp.LinkKind]string{
	acp.LinkNone: "none", acp.LinkWaiting: "waiting", acp.LinkAnswer: "answer", acp.LinkResume: "resume", acp.LinkStarted: "started",
	acp.LinkCancel: "cancel", acp.LinkRetry: "retry", acp.LinkSharedReply: "sharedReply", acp.LinkDiscard: "discard",
}

func encodeLink(l acp.Link) browser.Object {
	return browser.Object{"kind": linkKindNames[l.Kind], "run": l.Run, "wait": l.Wait, "seq": l.Seq}
}

func encodeWait(w acp.Wait) browser.Object {
	o := browser.Object{"run": w.Run, "name": w.Name, "device": string(w.Device), "problem": w.Problem, "entry": encodePosition(w.Entry)}
	if w.Question.ContentType != "" {
		o["question"] = encodeContent(w.Question.ContentType, w.Question.Body)
	}
	if !w.Deadline.IsZero() {
		o["deadline"] = w.Deadline.UnixMilli()
	}
	return o
}

func encodeAsset(a acp.Asset) browser.Object {
	return browser.Object{"ref": a.Ref.String(), "size": a.Size, "contentType": a.ContentType, "name": a.Name, "location": a.Location}
}

func encodePosition(p acp.Position) browser.Object {
	return browser.Object{"seq": p.Seq, "hash": p.Hash.String()}
}

func encodeOutgoing(o *acp.Outgoing) browser.Object {
	return browser.Object{
		"handle": objects.add(o), "cursor": o.Cursor, "error": encodeError(o.Err),
		"content": encodeContent(o.Content.ContentType, o.Content.Body),
		"link":    encodeLink((&acp.Entry{Type: acp.Input, ContentType: o.Content.ContentType}).Link()),
	}
}

func encodeInfo(i acp.DialogInfo) browser.Object {
	o := browser.Object{
		"id": i.ID.String(), "serverId": i.ServerID.String(), "address": i.Address.String(), "subject": i.Subject,
		"created": i.Created.UnixMilli(), "updated": i.Updated.UnixMilli(), "ttl": i.TTL.Milliseconds(),
		"modalities": mapSlice(i.Modalities, returnUnchanged), "tail": encodePosition(i.Tail), "minSeq": i.MinSeq,
		"open": mapSlice(i.Open, returnUnchanged), "pending": i.Pending, "terminated": i.Terminated, "expired": i.Expired,
		"partial": i.Partial, "metadata": encodeMetadata(i.Metadata), "preview": i.Preview, "lastActivity": i.LastActivity.UnixMilli(),
	}
	if !i.Account.IsZero() {
		o["account"] = browser.Object{"issuer": i.Account.Issuer, "subject": i.Account.Subject}
	}
	if !i.ForkOf.Dialog.IsZero() {
		o["forkOf"] = browser.Object{"dialog": i.ForkOf.Dialog.String(), "last": encodePosition(i.ForkOf.Last)}
	}
	return o
}

func encodeMetadata(m acp.Metadata) browser.Object {
	var pairs []any
	for key, value := range m.Values {
		pairs = append(pairs, []any{key, value})
	}
	// An assignment would drop the key "__proto__".
	return browser.Object{"title": m.Title, "archived": m.Archived, "values": js.Global().Get("Object").Call("fromEntries", pairs)}
}

func encodePage(p acp.DialogPage) browser.Object {
	return browser.Object{"dialogs": mapSlice(p.Dialogs, encodeInfo), "next": p.Next}
}

func encodeFrame(f acp.Frame) browser.Object {
	return browser.Object{"track": f.Track, "number": f.Number, "data": browser.FromBytes(f.Data)}
}

func (d *dialog) encodeEvent(event acp.Event) browser.Object {
	switch e := event.(type) {
	case acp.Entry:
		return browser.Object{"kind": "entry", "entry": encodeEntry(e)}
	case acp.Progress:
		return browser.Object{
			"kind": "progress", "cursor": e.Cursor, "input": e.Input, "reply": e.Reply,
			"contentType": e.ContentType, "offset": e.Offset, "data": browser.FromBytes(e.Data),
		}
	case acp.Discard:
		return browser.Object{"kind": "discard", "cursor": e.Cursor, "input": e.Input}
	case acp.Metadata:
		return browser.Object{"kind": "metadata", "metadata": encodeMetadata(e)}
	case acp.StateChange:
		o := browser.Object{"kind": "state", "state": strings.ToLower(e.State.String()), "error": encodeError(e.Err)}
		if e.State == acp.Active {
			o["transport"] = d.client.transports.getActiveName(d.address)
		}
		return o
	case acp.Refusal:
		return browser.Object{
			"kind": "refusal", "cursor": e.Cursor, "error": encodeError(e.Err),
			"content": encodeContent(e.Content.ContentType, e.Content.Body),
		}
	case acp.Transfer:
		return browser.Object{"kind": "transfer", "ref": e.Ref.String(), "done": e.Done, "size": e.Size}
	case acp.TurnQueued:
		return browser.Object{"kind": "turnQueued", "input": e.Input, "isQueued": e.IsQueued}
	case acp.Rollback:
		return browser.Object{"kind": "rollback", "first": e.First, "last": e.Last}
	case acp.Gap:
		return browser.Object{"kind": "gap", "after": e.After, "next": e.Next}
	}
	panic("an event of an unknown type")
}
