//go:build js

package main

import (
	"context"
	"slices"
	"syscall/js"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/web/internal/browser"
)

// maxBatchLength is the most events in one update of a conversation.
const maxBatchLength = 1024

// A conversation feeds a dialog's events to a chat.Conversation, and sends the page the messages that change.
// All fields but the channels belong to the goroutine of followConversation.
type conversation struct {
	dialog       *dialog
	earlierPages chan earlierPage
	done         <-chan struct{}

	state      *chat.Conversation
	entries    []acp.Entry
	progress   []acp.Progress // of the streams that have no entry yet, to apply again after chat.NewConversation
	isAtStart  bool           // the server has no entry before entries[0]
	changedIDs map[string]bool
	isReset    bool // any message may have changed
}

// An earlierPage is the result of ReadBefore for the entry next.
type earlierPage struct {
	next    acp.Digest
	entries []acp.Entry
}

func (d *dialog) followConversation(c *call) (any, error) {
	info, err := d.Info(c.ctx)
	if err != nil {
		return nil, err
	}
	after := info.Tail.Seq - min(info.Tail.Seq, c.getUint("count"))
	v := &conversation{dialog: d, earlierPages: make(chan earlierPage), done: c.ctx.Done(), state: new(chat.Conversation), changedIDs: map[string]bool{}}
	handle := objects.add(v)
	defer objects.remove(handle)

	// Events that arrive while the page is busy share one update.
	events := make(chan acp.Event, maxBatchLength)
	var eventsErr error
	go func() {
		defer close(events)
		for event, err := range d.Events(c.ctx, after) {
			if eventsErr = err; err != nil {
				return
			}
			select {
			case events <- event:
			case <-c.ctx.Done():
			}
		}
	}()
	for {
		var batch []acp.Event
		select {
		case event, ok := <-events:
			if !ok {
				return nil, eventsErr
			}
			batch = append(batch, event)
			for range len(events) {
				batch = append(batch, <-events)
			}
			v.applyEvents(batch)
		case page := <-v.earlierPages:
			v.prependPage(page)
		}
		update := v.encodeUpdate()
		update["handle"], update["events"] = handle, mapSlice(batch, d.encodeEvent)
		if err := c.yield(update); err != nil {
			return nil, err
		}
	}
}

func (v *conversation) applyEvents(events []acp.Event) {
	wasEmpty := len(v.entries) == 0
	for _, event := range events {
		switch event := event.(type) {
		case acp.Entry:
			v.entries = append(v.entries, event)
			v.progress = slices.DeleteFunc(v.progress, func(p acp.Progress) bool { return p.Cursor == event.Cursor || p.Input == event.Target })
		case acp.Progress:
			v.progress = append(v.progress, event)
		case acp.Discard:
			v.progress = slices.DeleteFunc(v.progress, func(p acp.Progress) bool { return p.Cursor == event.Cursor })
		case acp.Rollback:
			v.entries, v.progress = slices.DeleteFunc(v.entries, func(e acp.Entry) bool { return e.Seq >= event.First }), nil
		}
		for _, delta := range v.state.Apply(event) {
			v.markChanged(delta)
		}
	}
	if wasEmpty && len(v.entries) > 0 { // only NewConversation finds the turns that were open before the first entry
		v.foldEntries()
	}
}

func (v *conversation) markChanged(delta chat.Delta) {
	switch delta := delta.(type) {
	case chat.TextDelta:
		v.changedIDs[delta.MessageID] = true
	case chat.PartUpdate:
		v.changedIDs[delta.MessageID] = true
	case chat.PartRemove:
		v.changedIDs[delta.MessageID] = true
	case chat.TurnEnd:
		v.changedIDs[delta.MessageID] = true
	case chat.MessageStart:
		v.changedIDs[delta.MessageID] = true
	default:
		v.isReset = true
	}
}

func (v *conversation) foldEntries() {
	v.state, v.isReset = chat.NewConversation(v.entries), true
	for _, p := range v.progress {
		v.state.Apply(p)
	}
}

func (v *conversation) prependPage(page earlierPage) {
	if len(v.entries) > 0 && v.entries[0].Hash == page.next { // or else the page was already prepended
		v.entries, v.isAtStart = slices.Concat(page.entries, v.entries), len(page.entries) == 0
		v.foldEntries()
	}
}

// readEarlier runs in the goroutine of its own call.
func (v *conversation) readEarlier(c *call) error {
	next := c.getObject("next")
	first := next.getPageStart()
	entries, err := v.dialog.ReadBefore(c.ctx, first, int(c.getUint("count")))
	if err != nil {
		return err
	}
	select {
	case v.earlierPages <- earlierPage{getParsed(next, "hash", acp.ParseDigest), entries}:
		return nil
	case <-v.done:
		return acp.ErrClosed
	case <-c.ctx.Done():
		return context.Cause(c.ctx)
	}
}

// encodeUpdate returns all messages in order. One that has not changed since the last update is only its ID.
func (v *conversation) encodeUpdate() browser.Object {
	update := browser.Object{"messages": mapSlice(v.state.Messages(), func(m chat.UIMessage) any {
		// An input that continues a run changes its status without a delta.
		if v.isReset || v.changedIDs[m.ID] || m.Status == chat.StatusRunning {
			return v.encodeMessage(m)
		}
		return m.ID
	})}
	v.isReset = false
	clear(v.changedIDs)
	if len(v.entries) > 0 && v.entries[0].Seq > 1 && !v.isAtStart {
		first := v.entries[0]
		update["first"] = browser.Object{"seq": first.Seq, "prev": first.Prev.String(), "hash": first.Hash.String()}
	}
	return update
}

func (v *conversation) encodeMessage(m chat.UIMessage) browser.Object {
	o := browser.Object{
		"id": m.ID, "role": string(m.Role), "seq": m.Seq, "run": m.Run, "status": string(m.Status), "error": m.Error,
		"parts": mapSlice(m.Parts, encodeUIPart), "waits": mapSlice(m.Waits, encodeWait),
	}
	if !m.Time.IsZero() {
		o["time"] = m.Time.UnixMilli()
	}
	if m.Status == chat.StatusCancelled || m.Status == chat.StatusFailed {
		for _, e := range slices.Backward(v.entries) {
			if e.Type == acp.Abort && v.state.GetRun(e.Target) == m.Run {
				o["abort"] = encodePosition(e.Position())
				break
			}
		}
	}
	return o
}

func encodeUIPart(p chat.UIPart) browser.Object {
	o := browser.Object{"id": p.ID, "part": encodeChatPart(p.Part), "isStreaming": p.IsStreaming}
	if p.Wait != nil {
		o["wait"] = encodeWait(*p.Wait)
	}
	if p.Answer != nil {
		o["answer"] = mapSlice(p.Answer, encodeChatPart)
	}
	if p.State != "" {
		o["state"], o["prompt"] = string(p.State), p.Prompt
	}
	if p.Approval != nil {
		o["approval"] = encodeChatPart(*p.Approval)
	}
	if p.Result != nil {
		o["result"] = encodeChatPart(*p.Result)
	}
	return o
}

// encodeChatPart returns the tagged JSON form of a part as an object. A file also has its asset.
func encodeChatPart(part chat.Part) js.Value {
	data, _ := chat.MarshalPart(part) // it fails only for nil
	value := js.Global().Get("JSON").Call("parse", string(data))
	if file, ok := part.(chat.File); ok && file.Asset != nil {
		value.Set("asset", encodeAsset(*file.Asset))
	}
	return value
}

func (a args) getChatPart(name string) chat.Part {
	var data string
	var part chat.Part
	object := a.getObject(name).object
	err := browser.Try(func() { data = js.Global().Get("JSON").Call("stringify", object).String() })
	if err == nil {
		part, err = chat.UnmarshalPart([]byte(data))
	}
	if err != nil {
		throwBadArgument("%s: %v", name, err)
	}
	return part
}
