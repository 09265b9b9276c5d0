//go:build js

package main

import (
	"context"
	"crypto"
	"crypto/ed25519"
	"fmt"
	"math"
	"slices"
	"syscall/js"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/proof"
	"github.com/acp/acp/web/internal/browser"
	"github.com/acp/acp/web/internal/idb"
	"github.com/acp/acp/web/internal/webkey"
)

type client struct {
	*acp.Client
	options    acp.ClientOptions
	transports *transports
	isView     bool // from ForUser
}

func createClient(c *call) (any, error) {
	cl := &client{transports: newTransports(c.args)}
	store, err := idb.Open(c.ctx, c.getString("database"))
	if err != nil {
		return nil, err
	}
	key, err := loadKey(c.ctx, store)
	if err != nil {
		return nil, err
	}
	cl.options = acp.ClientOptions{Store: store, MaxBody: int(c.getUint("maxBody")), Discard: c.getBool("discard"), TrustOrigin: c.getBool("trustOrigin")}
	if cl.options.Prover, err = proof.KeyProver(key); err != nil {
		return nil, err
	}
	if c.getBool("signatures") {
		isRequired := !c.hasField("requireSignatures") || c.getBool("requireSignatures")
		cl.options.Signatures = acp.Signatures{Signer: key, Keys: getAuthorKeys, Require: isRequired}
	}
	if c.getObject("functions").getBool("token") {
		cl.options.Token = getToken
	}
	if cl.Client, err = acp.NewClient(cl.transports, &cl.options); err != nil {
		return nil, err
	}
	return browser.Object{"handle": objects.add(cl), "identity": string(cl.options.Prover.Identity())}, nil
}

// loadKey keeps the key with the dialogs that it owns, so that a browser evicts both or neither.
func loadKey(ctx context.Context, store *idb.Store) (crypto.Signer, error) {
	pair, err := webkey.Generate()
	if err == nil {
		pair, err = store.LoadOrStore(ctx, "key", pair)
	}
	if err != nil {
		return nil, err
	}
	return webkey.Signer(pair)
}

func getAuthorKeys(author acp.Identity) ([]ed25519.PublicKey, error) {
	key, err := didkey.Parse(string(author))
	if err != nil { // with ErrInvalid the entry is refused, and not checked again
		return nil, fmt.Errorf("%w: %w", acp.ErrInvalid, err)
	}
	return []ed25519.PublicKey{key}, nil
}

func getToken(ctx context.Context, agent acp.Address) (_ string, err error) {
	defer recoverBadArgument(&err)
	request, fields := acp.TokenRequestFromContext(ctx), browser.Object{}
	if request.Dialog != (acp.ADID{}) {
		fields["dialog"] = request.Dialog.String()
	}
	if request.Subject != "" {
		fields["subject"] = request.Subject
	}
	if request.User != "" {
		fields["user"] = request.User
	}
	answer, err := callPageFunction(ctx, "token", agent.String(), fields)
	if err != nil {
		return "", err
	}
	return answer.getString("token"), nil
}

func (cl *client) call(c *call, method string) (any, error) {
	if _, ok := c.getField("forUser", js.TypeString); ok {
		cl = &client{Client: cl.ForUser(c.getString("forUser")), options: cl.options, transports: cl.transports, isView: true}
	}
	switch method {
	case "initiate":
		return cl.registerDialog(cl.Initiate(c.ctx, c.getString("address"), c.getDialogOptions()))
	case "compose":
		return cl.registerDialog(cl.Compose(c.ctx, c.getString("address"), c.getDialogOptions()))
	case "open", "resume", "resumeRecent":
		return cl.registerDialog(cl.openDialog(c, method))
	case "dialogs":
		filter := cl.newUserFilter()
		return yieldAll(c, func(yield func(acp.DialogInfo, error) bool) {
			for info, err := range cl.Dialogs(c.ctx) {
				if filter.isVisible(c.ctx, info) && !yield(info, err) {
					return
				}
			}
		}, encodeInfo)
	case "list":
		page, err := cl.List(c.ctx, c.getString("address"), c.getListOptions())
		return encodePage(page), err
	case "listLocal":
		page, err := cl.ListLocal(c.ctx, c.getListOptions())
		filter := cl.newUserFilter()
		page.Dialogs = slices.DeleteFunc(page.Dialogs, func(info acp.DialogInfo) bool { return !filter.isVisible(c.ctx, info) })
		return encodePage(page), err
	case "eraseLocal":
		return nil, cl.EraseLocal(c.ctx)
	case "discover":
		return yieldAll(c, cl.Discover(c.ctx, c.getString("address")), encodeInfo)
	case "close":
		return nil, cl.Close()
	}
	return nil, newUnknownMethodError(method)
}

func (cl *client) openDialog(c *call, method string) (*acp.Dialog, error) {
	id := c.getADID("id")
	if err := cl.checkVisible(c.ctx, id); err != nil {
		return nil, err
	}
	switch method {
	case "resume":
		return cl.Resume(c.ctx, c.getString("address"), id)
	case "resumeRecent":
		return cl.ResumeRecent(c.ctx, c.getString("address"), id, int(c.getUint("count")))
	}
	return cl.Open(c.ctx, id)
}

func (a args) getListOptions() *acp.ListOptions {
	return &acp.ListOptions{Archived: a.getBool("archived"), Limit: int(a.getUint("limit")), Cursor: a.getString("cursor")}
}

func (a args) getDialogOptions() *acp.DialogOptions {
	const maxTTLMilliseconds = math.MaxInt64 / 2 / uint64(time.Millisecond) // far more than a server grants
	return &acp.DialogOptions{
		TTL:        time.Duration(min(a.getUint("ttl"), maxTTLMilliseconds)) * time.Millisecond,
		Modalities: getList(a, "modalities", args.getString),
		Subject:    a.getString("subject"),
	}
}

func (cl *client) registerDialog(d *acp.Dialog, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	info, err := d.Info(context.Background())
	if err != nil {
		d.Close()
		return nil, err
	}
	return browser.Object{"handle": objects.add(&dialog{d, cl, info.Address}), "id": d.ID().String()}, nil
}
