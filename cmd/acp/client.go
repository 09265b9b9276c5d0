package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pemfile"
)

// clientFlags are the flags of every command that talks to a server.
type clientFlags struct {
	credentials credentials
	token       tokenFile
	signing     signing
	binding     choice
	relay       relayChoice
	rootsFile   string
	trace       bool
	timeout     time.Duration
	// printNotice, unless nil, replaces the default reporting of connection changes.
	printNotice func(format string, args ...any)
}

func (f *clientFlags) define(cmd *cobra.Command) {
	f.binding.define(cmd, "binding", "how to connect; auto is WebTransport, or WebSocket if that gets no answer", bindingNames...)
	f.relay.define(cmd, "connect through")
	cmd.Flags().StringVar(&f.rootsFile, "tls-ca", "", "check the certificate of a proxy that ends TLS by the roots in this `FILE`, not the system's")
	defineTrace(cmd, &f.trace)
	f.credentials.define(cmd)
	f.token.define(cmd)
	f.signing.define(cmd)
}

func (f *clientFlags) defineTimeout(cmd *cobra.Command, byDefault time.Duration) {
	cmd.Flags().DurationVar(&f.timeout, "timeout", byDefault, "stop waiting after this `DURATION`, such as 30s; 0 is never")
}

// resumeFlags returns the relay, identity and signature flags that a later command must repeat.
func (f *clientFlags) resumeFlags() string {
	words := f.relay.flag() + f.token.formatFlag()
	add := func(name string, values ...string) {
		for _, value := range values {
			if value != "" {
				words += name + " " + quoteShellWord(value) + " "
			}
		}
	}
	add("--tls-ca", f.rootsFile)
	add("--svid", f.credentials.svid)
	add("--svid-key", f.credentials.svidKey)
	add("--bundle", f.credentials.bundles...)
	add("--signer", f.signing.signers...)
	if f.signing.require {
		words += "--require-signatures "
	} else if f.signing.sign {
		words += "--sign "
	}
	return words
}

// addRoots applies --tls-ca to conf.
func (f *clientFlags) addRoots(conf *tls.Config) error {
	if f.rootsFile == "" {
		return nil
	}
	data, err := pemfile.Read(f.rootsFile)
	if err != nil {
		return fmt.Errorf("--tls-ca: %w", err)
	}
	roots, err := pemfile.Certificates(data)
	if err != nil {
		return fmt.Errorf("--tls-ca %s: %w", f.rootsFile, err)
	}
	conf.RootCAs = x509.NewCertPool()
	for _, root := range roots {
		conf.RootCAs.AddCert(root)
	}
	return nil
}

func quoteShellWord(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

// A client is a command's way to one server.
type client struct {
	*acp.Client
	ctx         context.Context // ends at the timeout, or when the token is refused
	store       acp.Store
	address     acp.Address
	resumeFlags string // the flags that a later command needs to continue, each followed by a space
	me          self
	token       *tokenFile
	// recentCount, unless 0, is how many entries open fetches of a dialog that is not stored here.
	recentCount int
}

func parseAddress(s string) (acp.Address, error) {
	address, err := acp.ParseAddress(strings.TrimSpace(s))
	if err != nil {
		return address, usagef("%w; an address is the whole line that \"acp serve\" prints", err)
	}
	return address, nil
}

// run calls use with a client for the server at an address.
func (f *clientFlags) run(ctx context.Context, address string, use func(*client) error) (err error) {
	c := &client{ctx: ctx, resumeFlags: f.resumeFlags(), token: &f.token}
	if c.address, err = parseAddress(address); err != nil {
		return err
	}
	if f.timeout < 0 {
		return usagef("--timeout must be >= 0, got %v", f.timeout)
	}
	if c.me, err = f.credentials.load(); err != nil {
		return err
	}
	signatures, err := f.signing.options(c.me)
	if err != nil {
		return err
	}
	store, err := openClientStore(&f.token, true)
	if err != nil {
		return err
	}
	defer store.Close()
	c.store = store

	opts := acp.ClientOptions{Store: store, Signatures: signatures, Logger: newLogger()}
	if c.me.identity == c.me.key.Identity() {
		opts.Prover = c.me.key.Prover() // for a relay, or a proxy that ends TLS
	}
	if err := f.addRoots(c.me.tls); err != nil {
		return err
	}
	binding, err := f.relay.binding(f.binding.value, c.me)
	if err != nil {
		return err
	}
	if f.trace {
		binding = traceBinding{binding, &wireTrace{w: os.Stderr}}
	}
	dialer := &dialer{binding: binding, address: c.address, via: f.relay.via(), printNotice: printNotice}
	if f.printNotice != nil {
		dialer.printNotice = f.printNotice
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	if c.ctx, opts.Token = ctx, f.token.newSource(dialer.printNotice); opts.Token != nil {
		dialer.binding = traceBinding{binding, &refusalWatcher{file: &f.token, printNotice: dialer.printNotice, fail: fail}}
	}
	if c.Client, err = acp.NewClient(dialer, &opts); err != nil {
		return err
	}
	defer c.Close()
	if f.timeout > 0 {
		var cancel context.CancelFunc
		c.ctx, cancel = context.WithTimeoutCause(ctx, f.timeout, fmt.Errorf("gave up after %v", f.timeout))
		defer cancel()
	}
	return c.addAdvice(use(c))
}

// hasStoppedWaiting reports whether err only means that the command was interrupted or has timed out.
func (c *client) hasStoppedWaiting(err error) bool {
	return errors.Is(err, acp.ErrQueued) && c.ctx.Err() != nil && !errors.Is(context.Cause(c.ctx), acp.ErrUnauthenticated)
}

// addAdvice adds to an error what the user can do about it.
func (c *client) addAdvice(err error) error {
	refusal, refused := errors.AsType[*acp.Error](err)
	switch {
	case refused && errors.Is(refusal, acp.ErrNotFound) && strings.Contains(refusal.Reason, string(c.me.identity)):
		return fmt.Errorf("%w\nAsk the server's operator to let you in, with: acp serve --allow %s", refusal, c.me.identity)
	case refused && c.token.path == "" && strings.Contains(refusal.Reason, "bearer token"):
		return fmt.Errorf("%w\nGive the access token of your account with --token-file FILE", refusal)
	case errors.As(err, new(x509.UnknownAuthorityError)):
		return fmt.Errorf("%w\nIf a proxy there has a certificate of your own authority, give its root with --tls-ca FILE", err)
	case refused && strings.Contains(refusal.Reason, "configured URIs"):
		return fmt.Errorf("%w\nUse the address that the server prints, or have its operator give this URL to: acp serve --public-url", err)
	case refused && strings.Contains(refusal.Reason, "no signature"):
		return fmt.Errorf("%w\nThe server requires signed entries: add --sign", err)
	}
	return err
}

// open resumes a dialog. It does not wait for the server, unless that has moved or the dialog is not stored here.
func (c *client) open(id acp.ADID) (*acp.Dialog, error) {
	info, found, err := findDialog(c.ctx, clientRole, c.store, id)
	switch {
	case err != nil:
		return nil, err
	case !found && c.recentCount > 0:
		return c.ResumeRecent(c.ctx, c.address.String(), id, c.recentCount)
	case !found:
		return c.Resume(c.ctx, c.address.String(), id)
	case info.Address != c.address:
		return c.resumeStored(info.ID)
	}
	return c.Open(c.ctx, info.ID)
}

// resumeStored resumes a stored dialog once it has what the server has. One that is gone there can still be read.
func (c *client) resumeStored(id acp.ADID) (*acp.Dialog, error) {
	d, err := c.Resume(c.ctx, c.address.String(), id)
	if errors.Is(err, acp.ErrNotFound) {
		return c.Open(c.ctx, id)
	}
	return d, err
}

// maxRecentCount is the limit of [acp.Client.ResumeRecent].
const maxRecentCount = 10_000

// dialogFlags choose the dialog to speak in.
type dialogFlags struct {
	text string
	id   acp.ADID // zero for a new one
	ttl  time.Duration
	last int
}

func (f *dialogFlags) define(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.text, "dialog", "", "go on with the dialog that has this `ADID`")
	cmd.Flags().DurationVar(&f.ttl, "ttl", 0, "ask the server to keep a new dialog for this `DURATION` while you are away (default 72h; for an account, the server's limit)")
	cmd.Flags().IntVar(&f.last, "last", 0, "if this device does not have the dialog, fetch only its last `N` entries")
	cmd.MarkFlagsMutuallyExclusive("dialog", "ttl")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("dialog", completeADID))
}

// parse refuses an empty --dialog too: a script's unset variable must not start a new dialog.
func (f *dialogFlags) parse(cmd *cobra.Command) (err error) {
	if cmd.Flags().Changed("ttl") && f.ttl < time.Second {
		return usagef("--ttl must be >= 1s, got %v", f.ttl)
	}
	if cmd.Flags().Changed("last") && (f.last < 1 || f.last > maxRecentCount || !cmd.Flags().Changed("dialog")) {
		return usagef("--last needs --dialog, and must be 1 to %d, got %d", maxRecentCount, f.last)
	}
	if cmd.Flags().Changed("dialog") {
		f.id, err = parseADID(f.text)
	}
	return err
}

func (f *dialogFlags) open(c *client) (*acp.Dialog, error) {
	if f.id.IsZero() {
		return c.Compose(context.WithoutCancel(c.ctx), c.address.String(), &acp.DialogOptions{TTL: f.ttl})
	}
	c.recentCount = f.last
	d, err := c.open(f.id)
	if err == nil && d.State() == acp.Terminated {
		return c.resumeStored(d.ID()) // a 404 may only have meant that we were not allowed in
	}
	return d, err
}

// parseDialogArgs reads "ADID [ADDRESS]". Without ADDRESS it returns the stored one, or "" if the client has no such dialog.
func (f *clientFlags) parseDialogArgs(ctx context.Context, args []string) (id acp.ADID, address string, err error) {
	if id, err = parseADID(args[0]); err != nil {
		return id, "", err
	}
	if len(args) > 1 {
		_, err = parseAddress(args[1])
		return id, args[1], err
	}
	store, err := openClientStore(&f.token, false)
	if err != nil || store == nil {
		return id, "", err
	}
	defer store.Close()
	info, found, err := findDialog(ctx, clientRole, store, id)
	if !found {
		return id, "", err
	}
	return id, info.Address.String(), nil
}

// runInDialog calls use with the dialog that "ADID [ADDRESS]" names.
func (f *clientFlags) runInDialog(ctx context.Context, args []string, use func(*client, *acp.Dialog) error) error {
	id, address, err := f.parseDialogArgs(ctx, args)
	if err != nil {
		return err
	} else if address == "" {
		return errNotStored(id)
	}
	return f.run(ctx, address, func(c *client) error {
		d, err := c.open(id)
		if err != nil {
			return err
		}
		return use(c, d)
	})
}

// dropIfEmpty deletes a dialog that has no entry, so that what the server has turned away is not sent again later.
func dropIfEmpty(d *acp.Dialog) {
	ctx, cancel := context.WithTimeout(context.Background(), 200*time.Millisecond)
	defer cancel()
	if info, err := d.Info(ctx); err == nil && info.Tail.Seq == 0 {
		_ = d.Delete(ctx) // it is gone here at once, and the server need not be notified
	}
}
