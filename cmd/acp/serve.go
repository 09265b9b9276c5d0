package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/otelacp"
)

type serveFlags struct {
	credentials        credentials
	signing            signing
	access             access
	store              storeLocation
	relay              relayChoice
	accounts           accountFlags
	site               site
	admin              adminFlags
	http               string
	protocol           choice
	listen             string
	contentType        string
	turns              int
	grace              time.Duration
	turnTimeout        time.Duration
	discard            bool
	checkpointInterval int
	trace              bool
}

func serveCommand() *cobra.Command {
	var f serveFlags
	cmd := &cobra.Command{
		Use:   "serve [flags] -- PROGRAM [ARG...]",
		Short: "Serve a program as an agent",
		Long: `Serves an agent, and prints its address when it is ready. By default it listens
on loopback, and lets in only this installation's own identity.

PROGRAM is started once for each turn, without a shell. The input is its standard
input, its standard output streams as the reply, and a non-zero exit aborts the
turn. After a crash of the server, a turn runs again. Its environment has:

  ACP_DIALOG        the dialog's ADID
  ACP_FROM          the principal's identity
  ACP_ACCOUNT       the subject of the principal's account, with --oidc-issuer
  ACP_SEQUENCE      the input's sequence number
  ACP_ATTEMPT       1, or more after a crash or a restart
  ACP_CONTENT_TYPE  the media type of standard input
  ACP_HISTORY       a file with the log so far, as "acp log --format json" prints it
  ACP_ATTACHMENTS   a directory with the input's attachments

With --protocol jsonl, PROGRAM is a long-lived worker instead, with concurrent
turns, steps, waits, state and timers. docs/worker.md has the protocol.`,
		Example: `  acp serve -- tr a-z A-Z
  acp serve --listen :4433 --allow did:key:z6Mk... -- python3 agent.py
  acp serve --protocol jsonl -- python3 examples/python/agent.py
  acp serve --http 127.0.0.1:8080 -- cat        # also prints a curl line
  acp serve --public-url https://agent.example.com --http :8080 -- cat   # behind a proxy`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("name the program to serve, as in: acp serve -- cat")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error { return f.serve(cmd.Context(), args) },
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows PROGRAM is its own
	flags.StringVar(&f.listen, "listen", "127.0.0.1:4433", "listen at `HOST:PORT`, on UDP and TCP; port 0 picks one")
	defineContentType(cmd, &f.contentType, "the replies' media `TYPE` (default: text, or application/octet-stream if they do not start as UTF-8)")
	flags.IntVar(&f.turns, "turns", 64, "run at most `N` turns at once; more turns wait")
	flags.DurationVar(&f.grace, "grace", 20*time.Second, "on SIGTERM, give running turns this `DURATION` to finish; the rest run again later")
	flags.DurationVar(&f.turnTimeout, "turn-timeout", 0, "abort a turn that has run for this `DURATION`; 0 is never")
	flags.BoolVar(&f.discard, "discard", false, "drop a dialog's entries before a checkpoint, once a client has stored that")
	flags.IntVar(&f.checkpointInterval, "checkpoint-every", 1024, "write a checkpoint after `N` entries")
	flags.StringVar(&f.http, "http", "", "also serve /dialogs, /chat and /ag-ui at `HOST:PORT`: as HTTPS with --tls-cert or --acme, or else as plain HTTP")
	defineTrace(cmd, &f.trace)
	f.protocol.define(cmd, "protocol", "exec starts PROGRAM for each turn; jsonl keeps it running, and exchanges JSON lines", "exec", "jsonl")
	f.access.define(cmd)
	f.accounts.define(cmd)
	f.site.define(cmd)
	f.admin.define(cmd)
	f.store.define(cmd)
	f.relay.define(cmd, "also serve through")
	f.credentials.define(cmd)
	f.signing.define(cmd)
	cmd.MarkFlagsMutuallyExclusive("http", "require-signatures") // an HTTP client cannot sign
	return cmd
}

func (f *serveFlags) serve(ctx context.Context, args []string) error {
	switch {
	case f.turns < 1:
		return usagef("--turns must be >= 1, got %d", f.turns)
	case f.turnTimeout < 0:
		return usagef("--turn-timeout must be >= 0, got %v", f.turnTimeout)
	case f.checkpointInterval < 1:
		return usagef("--checkpoint-every must be >= 1, got %d", f.checkpointInterval)
	}
	me, err := f.credentials.load()
	if err != nil {
		return err
	}
	authorize, err := f.access.authorizer(me.identity)
	if err != nil {
		return err
	}
	opts := acp.ServerOptions{
		Limits: acp.Limits{Turns: f.turns}, TurnTimeout: f.turnTimeout, Discard: f.discard, CheckpointEvery: f.checkpointInterval, Logger: newLogger(),
	}
	if opts.Signatures, err = f.signing.options(me); err != nil {
		return err
	}
	if opts.VerifyToken, err = f.accounts.newVerifier(ctx); err != nil {
		return err
	} else if opts.VerifyToken != nil {
		opts.ResolveAccount, authorize = acp.TokenAccount, auth.AllowAccounts
	}
	program, err := newProgram(ctx, args)
	if err != nil {
		return err
	}
	defer program.Close()
	program.contentType = f.contentType

	// A server resumes open turns at once, so it starts only when all else has worked.
	store, err := f.store.open(ctx, true)
	if err != nil {
		return err
	}
	defer store.Close()
	opts.Store = store
	defer program.histories.startSweeper(store)()
	port, err := f.site.listen(f.listen, me, &opts)
	if err != nil {
		return err
	}
	defer port.close()
	if err := f.relay.serve(port, me, &opts); err != nil {
		return err
	}
	httpPort, err := newHTTPPort(f.http, &f.site, port, opts.VerifyToken)
	if err != nil {
		return err
	} else if httpPort != nil {
		defer httpPort.close()
		authorize = allowLocalAccount(authorize)
	}
	adminPort, err := f.admin.listen(&opts)
	if err != nil {
		return err
	} else if adminPort != nil {
		defer adminPort.close()
	}
	var agent acp.Agent = program
	servers := make(chan *acp.Server, 1)
	if f.protocol.value == "jsonl" {
		worker, err := startWorker(ctx, program, sync.OnceValue(func() *acp.Server { return <-servers }))
		if err != nil {
			return err
		}
		defer worker.stop()
		agent = worker
	}
	defer close(servers)
	router, err := newRouter(agent, args, f.listen, port.localAddress)
	if err != nil {
		return err
	}
	opts.Authorize = router.recordProxyURIs(program.histories.removeOnDelete(authorize))
	if f.site.publicURL != nil {
		router.publicURI = port.address.URI
	}
	if agent = router; adminPort != nil {
		agent = otelacp.Agent(router, &adminPort.telemetry)
	}
	server, err := acp.NewServer(agent, &opts)
	if err != nil {
		return err
	}
	defer server.Close()
	servers <- server
	return f.run(ctx, server, port, httpPort, adminPort)
}

// run serves until ctx ends or a listener fails.
func (f *serveFlags) run(ctx context.Context, server *acp.Server, port *port, httpPort *httpPort, adminPort *adminPort) error {
	failed, banner := make(chan error, len(port.listeners)+2), port.address.String()+"\n"
	if httpPort != nil {
		if err := httpPort.start(server, failed); err != nil {
			return err
		}
		banner += httpPort.banner
	}
	trace := &wireTrace{w: os.Stderr}
	for _, ln := range port.listeners {
		if f.trace {
			ln = traceListener{ln, trace}
		}
		go func() { failed <- server.Serve(ln) }()
	}
	if adminPort != nil {
		if err := adminPort.start(server, failed); err != nil {
			return err
		}
		banner += "admin " + adminPort.url + "\n"
	}
	f.site.prefetchCertificate()
	if _, err := fmt.Print(banner); err != nil {
		return err
	}
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), f.grace)
	defer cancel()
	if httpPort != nil {
		// A proxy takes a refused connection to another replica. It cannot safely repeat a POST that got 503.
		go func() { _ = httpPort.server.Shutdown(ctx) }()
	}
	defer time.AfterFunc(noticeDelay/3, func() { printNotice("waiting up to %v for turns to finish; a second signal stops at once", f.grace) }).Stop()
	err := server.Shutdown(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		printNotice("turns that did not finish run again when a server starts on this store")
		return nil
	}
	return err
}
