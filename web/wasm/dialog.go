//go:build js

package main

import (
	"bufio"
	"context"
	"io"
	"syscall/js"

	"github.com/acp/acp"
	"github.com/acp/acp/web/internal/browser"
)

type dialog struct {
	*acp.Dialog
	client  *client
	address acp.Address
}

func (d *dialog) call(c *call, method string) (any, error) {
	switch method {
	case "send":
		out, err := d.Send(c.ctx, c.getContent())
		if err != nil {
			return nil, err
		}
		return encodeOutgoing(out), nil
	case "append":
		return d.sendAndWait(c, c.getContent(), (*acp.Outgoing).Wait)
	case "ask":
		content := c.getContent()
		if content.Meta { // Ask refuses it before it is stored
			return encodeEntryResult(d.Ask(c.ctx, content))
		}
		return d.sendAndWait(c, content, (*acp.Outgoing).Answer)
	case "cancel":
		return encodeEntryResult(d.Cancel(c.ctx, c.getUint("input")))
	case "pending":
		pending, err := d.Pending(c.ctx)
		return mapSlice(pending, encodeOutgoing), err
	case "question":
		question, ok, err := d.Question(c.ctx)
		if !ok {
			return nil, err
		}
		return encodeEntry(question), nil
	case "events":
		if c.getString("afterHash") != "" {
			last := acp.Position{Seq: c.getUint("after"), Hash: getParsed(c.args, "afterHash", acp.ParseDigest)}
			return yieldAll(c, d.EventsAfter(c.ctx, last), d.encodeEvent)
		}
		return yieldAll(c, d.Events(c.ctx, c.getUint("after")), d.encodeEvent)
	case "conversation":
		return d.followConversation(c)
	case "waits":
		waits, err := d.Waits(c.ctx)
		return mapSlice(waits, encodeWait), err
	case "awaitResult":
		return encodeEntryResult(d.AwaitResult(c.ctx, c.getWait("wait")))
	case "readBefore":
		entries, err := d.ReadBefore(c.ctx, c.getObject("next").getPageStart(), int(c.getUint("count")))
		return mapSlice(entries, encodeEntry), err
	case "updateMetadata":
		return nil, d.UpdateMetadata(c.ctx, c.getMetadataUpdate("update"))
	case "fork":
		if !c.hasField("through") {
			throwBadArgument("through is missing")
		}
		return d.client.registerDialog(d.Fork(c.ctx, c.getADID("id"), c.getUint("through")))
	case "history":
		return yieldAll(c, d.History(c.ctx, acp.Range{From: c.getUint("from"), To: c.getUint("to"), Reverse: c.getBool("reverse")}), encodeEntry)
	case "info":
		info, err := d.Info(c.ctx)
		return encodeInfo(info), err
	case "attach":
		return d.attach(c)
	case "openAsset":
		return d.openAsset(c)
	case "transcript":
		return collectBlob(func(w io.Writer) error { return d.writeTranscript(c, w) })
	case "verify":
		return d.verify(c)
	case "checkpoint":
		position, err := d.Checkpoint(c.ctx)
		return encodePosition(position), err
	case "startTrack":
		track, err := d.StartTrack(c.ctx, c.getString("name"), c.getString("contentType"))
		if err != nil {
			return nil, err
		}
		return objects.add(track), nil
	case "frames":
		return yieldAll(c, d.Frames(c.ctx), encodeFrame)
	case "terminate":
		return nil, d.Terminate(c.ctx, c.getString("reason"))
	case "delete":
		return nil, d.Delete(c.ctx)
	case "close":
		return nil, d.Close()
	}
	return nil, newUnknownMethodError(method)
}

// sendAndWait is Append or Ask, and tells the page when the message is stored.
func (d *dialog) sendAndWait(c *call, content acp.Content, wait func(*acp.Outgoing, context.Context) (acp.Entry, error)) (any, error) {
	out, err := d.Send(c.ctx, content)
	if err != nil {
		return nil, err
	}
	postMessage(browser.Object{"kind": "stored", "id": c.id})
	return encodeEntryResult(wait(out, c.ctx))
}

func (d *dialog) attach(c *call) (any, error) {
	file, ok := c.getInstance("file", "Blob")
	if !ok {
		throwBadArgument("file is missing")
	}
	src := browser.NewReader(c.ctx, file.Call("stream"))
	defer src.CancelRead()
	asset, err := d.Attach(c.ctx, src, acp.Asset{ContentType: c.getString("contentType"), Name: c.getString("name")})
	return encodeAsset(asset), err
}

func (d *dialog) openAsset(c *call) (any, error) {
	src, err := d.OpenAsset(c.ctx, c.getAsset("asset"))
	if err != nil {
		return nil, err
	}
	defer src.Close()
	return collectBlob(func(w io.Writer) error {
		_, err := io.Copy(w, src)
		return err
	})
}

func (d *dialog) writeTranscript(c *call, w io.Writer) error {
	return acp.WriteTranscript(c.ctx, w, d.client.options.Store, d.ID())
}

func (d *dialog) verify(c *call) (any, error) {
	if info, err := d.Info(c.ctx); err != nil || info.Tail.Seq == 0 {
		return browser.Object{"first": 1, "tail": encodePosition(info.Tail), "signed": 0}, err
	} else if info.Partial {
		return browser.Object{"first": info.MinSeq, "tail": encodePosition(info.Tail), "signed": 0}, d.verifyLinks(c.ctx, info)
	}
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(d.writeTranscript(c, w)) }()
	found, err := acp.VerifyTranscript(r, d.client.options.Signatures)
	return browser.Object{"first": found.First, "tail": encodePosition(found.Tail), "signed": found.Signed}, err
}

// verifyLinks checks a partial replica, which has no transcript, from its tail backwards.
func (d *dialog) verifyLinks(ctx context.Context, info acp.DialogInfo) error {
	const pageLength = 1000
	for next := (acp.Entry{Seq: info.Tail.Seq + 1, Prev: info.Tail.Hash}); next.Seq > info.MinSeq; {
		entries, err := d.ReadBefore(ctx, next, int(min(next.Seq-info.MinSeq, pageLength)))
		if len(entries) == 0 {
			return err
		}
		next = entries[0]
	}
	return nil
}

// collectBlob returns a Blob of what write writes. The browser holds it, on disk if need be.
func collectBlob(write func(io.Writer) error) (any, error) {
	blob := js.Global().Get("Blob")
	var pieces []any
	w := bufio.NewWriterSize(writerFunc(func(p []byte) error {
		pieces = append(pieces, blob.New([]any{browser.FromBytes(p)}))
		return nil
	}), 1<<20)
	if err := write(w); err != nil {
		return nil, err
	}
	err := w.Flush()
	return blob.New(pieces), err
}

type writerFunc func([]byte) error

func (f writerFunc) Write(p []byte) (int, error) {
	if err := f(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

func callOutgoing(o *acp.Outgoing, c *call, method string) (any, error) {
	switch method {
	case "wait":
		return encodeEntryResult(o.Wait(c.ctx))
	case "answer":
		return encodeEntryResult(o.Answer(c.ctx))
	case "stream":
		return encodeEntryResult(o.Stream(c.ctx, writerFunc(func(p []byte) error { return c.yield(browser.FromBytes(p)) })))
	case "cancel":
		return nil, o.Cancel(c.ctx)
	}
	return nil, newUnknownMethodError(method)
}

func callTrack(t *acp.Track, c *call, method string) (any, error) {
	switch method {
	case "send":
		return nil, t.Send(c.getBytes("frame"))
	case "stop":
		return nil, t.Stop(c.ctx)
	}
	return nil, newUnknownMethodError(method)
}
