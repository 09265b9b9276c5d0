package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

func demoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Watch a dialog survive a lost connection",
		Long: `Plays the worked example of the protocol's draft, message by message, on real
QUIC and two SQLite stores in a temporary directory. It needs no set-up.`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx, cancel := context.WithTimeout(cmd.Context(), time.Minute)
			defer cancel()
			dir, err := os.MkdirTemp("", "acp-demo-")
			if err != nil {
				return err
			}
			defer os.RemoveAll(dir)
			return (&demo{demoTracer: &demoTracer{w: os.Stdout}, lost: make(chan struct{})}).run(ctx, dir)
		},
	}
}

type demo struct {
	*demoTracer
	network   network
	lost      chan struct{} // closed when the connection is
	principal acp.Store
	agent     acp.Store
}

func (d *demo) run(ctx context.Context, dir string) error {
	agentKey, principalKey := auth.Generate(), auth.Generate()
	agentStore, err := sqlite.Open(filepath.Join(dir, "agent.db"))
	if err != nil {
		return err
	}
	defer agentStore.Close()
	principalStore, err := sqlite.Open(filepath.Join(dir, "principal.db"))
	if err != nil {
		return err
	}
	defer principalStore.Close()
	d.agent, d.principal = agentStore, principalStore

	server, err := acp.NewServer(d, &acp.ServerOptions{Store: agentStore, Authorize: auth.Allow(principalKey.Identity()), Signatures: agentKey.Signatures()})
	if err != nil {
		return err
	}
	defer server.Close()
	ln, err := webtransport.Listen("127.0.0.1:0", agentKey.TLS())
	if err != nil {
		return err
	}
	go server.Serve(ln) //nolint:errcheck // it ends with ErrClosed

	d.network.Binding = traceBinding{webtransport.New(principalKey.TLS()), d.demoTracer}
	client, err := acp.NewClient(&d.network, &acp.ClientOptions{Store: principalStore, Signatures: principalKey.Signatures()})
	if err != nil {
		return err
	}
	defer client.Close()
	defer d.end()
	return d.play(ctx, client, ln.Address("/travel"))
}

// Respond is the travel agent. It is slow enough to be at work when the connection is lost.
func (d *demo) Respond(ctx context.Context, t *acp.Turn) error {
	select {
	case <-d.lost:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if _, err := t.Append(ctx, acp.Text("Searching hotels in Alfama and Baixa")); err != nil {
		return err
	}
	return t.ReplyWith(acp.Text("A room in Alfama is free on both nights, for 240 euros."))
}

func (d *demo) play(ctx context.Context, client *acp.Client, address acp.Address) error {
	d.printParagraph("A principal and a travel agent talk over QUIC on loopback, each with its own SQLite store.\n" +
		"These are the messages that the principal sends (>) and gets (<), with their main fields.")

	d.printParagraph("1. The principal opens a dialog. Its name, the ADID, will outlive the connection.")
	dialog, err := client.Initiate(ctx, address.String(), &acp.DialogOptions{Modalities: []string{"text/plain", "image/*", "audio/opus"}})
	if err != nil {
		return err
	}

	d.printParagraph("2. It appends two entries. Each one's digest covers the digest before it.")
	input, err := dialog.Append(ctx, acp.Text("Two nights in Lisbon, please"))
	if err != nil {
		return err
	}
	if _, err = dialog.Append(ctx, acp.Content{Meta: true, ContentType: "text/plain", Body: []byte("currency: EUR")}); err != nil {
		return err
	}

	d.printParagraph("3. The connection is lost. The agent works on, and its store takes what it writes.")
	restore := sync.OnceFunc(d.network.cut())
	defer restore()
	if err := until(ctx, func() bool { return dialog.State() == acp.Suspended }); err != nil {
		return err
	}
	close(d.lost)
	if err := d.awaitAnswer(ctx, d.agent, dialog, input); err != nil {
		return err
	}

	d.printParagraph("4. The network returns. The principal names its tail, and the server replays the rest.")
	restore()
	if err := d.awaitAnswer(ctx, d.principal, dialog, input); err != nil {
		return err
	}

	d.printParagraph("5. Each side's log is verified: every digest, link and signature.")
	return d.verify(ctx, dialog.ID())
}

// awaitAnswer waits until one side has stored the answer to input, and says where both stand.
func (d *demo) awaitAnswer(ctx context.Context, store acp.Store, dialog *acp.Dialog, input acp.Entry) error {
	if err := until(ctx, func() bool {
		info, err := acp.Inspect(ctx, store, dialog.ID())
		return err == nil && info.Tail.Seq > input.Seq && len(info.Open) == 0 && dialog.State() != acp.Aligning
	}); err != nil {
		return err
	}
	mine, err1 := acp.Inspect(ctx, d.principal, dialog.ID())
	theirs, err2 := acp.Inspect(ctx, d.agent, dialog.ID())
	d.print(fmt.Sprintf("   The dialog is %s. The principal has %d entries, and the agent %d.", dialog.State(), mine.Tail.Seq, theirs.Tail.Seq))
	return cmp.Or(err1, err2)
}

func (d *demo) verify(ctx context.Context, id acp.ADID) error {
	var tails [2]acp.Position
	for i, store := range []acp.Store{d.principal, d.agent} {
		var transcript bytes.Buffer
		if err := acp.WriteTranscript(ctx, &transcript, store, id); err != nil {
			return err
		}
		t, err := acp.VerifyTranscript(&transcript, acp.Signatures{Keys: auth.Keys, Require: true})
		if err != nil {
			return err
		}
		tails[i] = t.Tail
		d.print(fmt.Sprintf("   %-9s  entries %d to %d, tail %s", [...]string{"principal", "agent"}[i], t.First, t.Tail.Seq, t.Tail.Hash))
	}
	if tails[0] != tails[1] {
		return fmt.Errorf("the two logs differ")
	}
	d.printParagraph("The logs are the same: nothing was lost, and nothing happened twice.\n" +
		"Next, try your own: \"acp serve -- tr a-z A-Z\" prints an address for \"acp chat ADDRESS\".")
	return nil
}

func until(ctx context.Context, done func() bool) error {
	for !done() {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// A network is a binding whose connection can be cut.
type network struct {
	acp.Binding
	mu   sync.Mutex // held while it is down
	conn acp.Conn
}

func (n *network) Dial(ctx context.Context, address acp.Address) (_ acp.Conn, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.conn, err = n.Binding.Dial(ctx, address)
	return n.conn, err
}

func (n *network) cut() (restore func()) {
	n.mu.Lock()
	n.conn.Close()
	return n.mu.Unlock
}
