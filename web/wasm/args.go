//go:build js

package main

import (
	"fmt"
	"math"
	"syscall/js"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/web/internal/browser"
)

// args is an object from the page. A field that is missing reads as zero. One of the wrong
// type, as plain JavaScript can pass, panics with a badArgument, which ends only that call.
type args struct{ object js.Value }

type badArgument string

func (b badArgument) Error() string { return "acp: " + string(b) }

func throwBadArgument(format string, a ...any) { panic(badArgument(fmt.Sprintf(format, a...))) }

// recoverBadArgument converts a badArgument panic into *err. It must be deferred.
func recoverBadArgument(err *error) {
	switch thrown := recover().(type) {
	case nil:
	case badArgument:
		*err = thrown
	default:
		panic(thrown)
	}
}

func (a args) getField(name string, expected js.Type) (v js.Value, ok bool) {
	if v = a.object.Get(name); v.IsUndefined() || v.IsNull() {
		return v, false
	}
	if getType(v) != expected {
		throwBadArgument("%s must be of type %s", name, expected)
	}
	return v, true
}

func (a args) hasField(name string) bool {
	v := a.object.Get(name)
	return !v.IsUndefined() && !v.IsNull()
}

// getType is Type, which panics on a bigint.
func getType(v js.Value) js.Type {
	defer func() { _ = recover() }()
	return v.Type()
}

func (a args) getInstance(name, class string) (js.Value, bool) {
	v := a.object.Get(name)
	if !v.IsUndefined() && !v.IsNull() && !v.InstanceOf(js.Global().Get(class)) {
		throwBadArgument("%s must be of class %s", name, class)
	}
	return v, v.Truthy()
}

func (a args) getString(name string) string {
	if v, ok := a.getField(name, js.TypeString); ok {
		return v.String()
	}
	return ""
}

func (a args) getBool(name string) bool {
	v, ok := a.getField(name, js.TypeBoolean)
	return ok && v.Bool()
}

func (a args) getUint(name string) uint64 {
	v, ok := a.getField(name, js.TypeNumber)
	if !ok {
		return 0
	}
	if n := v.Float(); n < 0 || n >= 1<<53 || n != math.Trunc(n) {
		throwBadArgument("%s must be an integer in [0, 2^53), got %v", name, n)
	}
	return uint64(v.Float())
}

func (a args) getBytes(name string) []byte {
	if v, ok := a.getInstance(name, "Uint8Array"); ok {
		return browser.Bytes(v)
	}
	return nil
}

func (a args) getObject(name string) args {
	v, ok := a.getField(name, js.TypeObject)
	if !ok {
		throwBadArgument("%s is missing", name)
	}
	return args{v}
}

// getList reads each element of an array as read reads a field.
func getList[T any](a args, name string, read func(args, string) T) (values []T) {
	array, ok := a.getInstance(name, "Array")
	for i := 0; ok && i < array.Length(); i++ {
		element := fmt.Sprintf("%s[%d]", name, i)
		values = append(values, read(args{js.ValueOf(browser.Object{element: array.Index(i)})}, element))
	}
	return values
}

func getParsed[T any](a args, name string, parse func(string) (T, error)) T {
	value, err := parse(a.getString(name))
	if err != nil {
		throwBadArgument("%s: %v", name, err)
	}
	return value
}

func (a args) getADID(name string) acp.ADID { return getParsed(a, name, acp.ParseADID) }

func (a args) getAsset(name string) acp.Asset {
	a = a.getObject(name)
	return acp.Asset{
		Ref: getParsed(a, "ref", acp.ParseDigest), Size: int64(a.getUint("size")),
		ContentType: a.getString("contentType"), Name: a.getString("name"), Location: a.getString("location"),
	}
}

func (a args) getPosition(name string) acp.Position {
	a = a.getObject(name)
	return acp.Position{Seq: a.getUint("seq"), Hash: getParsed(a, "hash", acp.ParseDigest)}
}

// getPageStart returns the fields of an entry that ReadBefore uses.
func (a args) getPageStart() acp.Entry {
	return acp.Entry{Seq: a.getUint("seq"), Prev: getParsed(a, "prev", acp.ParseDigest)}
}

// getWait returns the fields that identify a wait.
func (a args) getWait(name string) acp.Wait {
	a = a.getObject(name)
	return acp.Wait{Run: a.getUint("run"), Name: a.getString("name"), Entry: a.getPosition("entry")}
}

func (a args) getMetadataUpdate(name string) (update acp.MetadataUpdate) {
	if a = a.getObject(name); a.hasField("title") {
		update.Title = new(a.getString("title"))
	}
	if a.hasField("archived") {
		update.Archived = new(a.getBool("archived"))
	}
	if a.hasField("values") {
		values := a.getObject("values")
		update.Values = map[string]string{}
		keys := js.Global().Get("Object").Call("keys", values.object)
		for i := range keys.Length() {
			key := keys.Index(i).String()
			update.Values[key] = values.getString(key)
		}
	}
	return update
}

// getPayload returns the content type and the body of a message.
func (a args) getPayload() acp.Content {
	c := acp.Text(a.getString("text"))
	switch {
	case a.hasField("cancelRun"):
		return acp.CancelRun(a.getWait("cancelRun"))
	case a.hasField("retryRun"):
		abort := a.getPosition("retryRun")
		return acp.RetryRun(acp.Entry{Seq: abort.Seq, Hash: abort.Hash})
	case a.hasField("chatParts"):
		return chat.Join(getList(a, "chatParts", args.getChatPart)...)
	case a.hasField("body"):
		c = acp.Content{ContentType: "application/octet-stream", Body: a.getBytes("body")}
	}
	if contentType := a.getString("contentType"); contentType != "" {
		c.ContentType = contentType
	}
	return c
}

func (a args) getContent() acp.Content {
	c := a.getPayload()
	c.Meta, c.Key = a.getBool("meta"), a.getString("key")
	if _, ok := a.getField("answering", js.TypeObject); ok {
		question := a.getObject("answering")
		c = c.Answering(acp.Entry{
			Type: acp.Output, Target: question.getUint("target"),
			ContentType: question.getString("contentType"), Hash: getParsed(question, "hash", acp.ParseDigest),
		})
	}
	if c = c.With(getList(a, "assets", args.getAsset)...); a.hasField("settling") {
		c = c.Settling(a.getWait("settling"))
	}
	return c
}
