package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/httpapi"
	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/lan"
)

func peerCommand() *cobra.Command {
	var f peerFlags
	cmd := &cobra.Command{
		Use:   "peer [flags] [-- PROGRAM [ARG...]]",
		Short: "Run a node of the peer-to-peer protocol",
		Long: `Runs a node of the peer-to-peer protocol that shares ACP's name.

A host prints its link as the first line of standard output. Whoever has the
link can join, with --join. Programs use the node through its HTTP API, with the
token that "acp peer token" prints.

With a PROGRAM the node works on its peers' tasks itself, as "acp serve" would.
Each task is then a durable dialog, and survives a restart.`,
		Example: `  acp peer --name alice
  acp peer --name bob --api 127.0.0.1:7902 --join LINK
  acp peer --listen :7801 -- tr a-z A-Z`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := f.check(cmd, args); err != nil {
				return usagef("%w", err)
			}
			return f.run(cmd.Context(), args)
		},
	}
	f.define(cmd)
	cmd.AddCommand(peerTokenCommand(), peerRelayCommand())
	return cancelOnSignal(cmd)
}

func (f *peerFlags) run(ctx context.Context, program []string) (err error) {
	log := newLogger()
	if len(program) > 0 && f.identity == "" {
		if f.identity, err = getPeerPath("key.json"); err != nil {
			return err
		}
	}
	opts, err := f.nodeOptions(log)
	if err != nil {
		return err
	}
	access := httpapi.Options{NoToken: f.noToken}
	if !f.noToken {
		if access.Token, err = loadPeerSecret(peerAPIToken); err != nil {
			return err
		}
	}
	api, err := net.Listen("tcp", f.api)
	if err != nil {
		return fmt.Errorf("%w; choose another address with --api", err)
	}
	defer api.Close()
	node, err := peer.New(opts)
	if err != nil {
		return err
	}
	defer func() {
		if err := node.Close(); err != nil {
			log.Warn("stopped", "error", err)
		}
	}()
	if opts.Key != nil {
		log.Info("signing", "did", identity.DID(opts.Key.Public()))
	}
	if len(program) > 0 {
		stop, err := servePeers(ctx, node, opts.Key, program, log)
		if err != nil {
			return err
		}
		defer stop()
	}
	if err := f.connect(ctx, node, opts.Key); err != nil {
		return err
	}
	link, hosting := node.Link()
	if f.mdns {
		browser, err := lan.Browse()
		if err != nil {
			return err
		}
		defer browser.Close()
		access.Hosts = browser.Hosts
	}
	if f.mdns && hosting {
		announced := link
		if !f.mdnsToken {
			announced.Token = ""
		}
		announcement, err := lan.Announce(node.Card().Name, announced)
		if err != nil {
			return fmt.Errorf("%w; give one with --listen or --advertise", err)
		}
		defer announcement.Close()
	}
	handler, err := httpapi.New(node, access)
	if err != nil {
		return err
	}
	log.Info("ready", "api", "http://"+api.Addr().String())
	if hosting {
		if _, err := fmt.Println(link); err != nil {
			return err
		}
	}
	return servePeerAPI(ctx, api, handler)
}

// servePeerAPI serves until ctx ends.
func servePeerAPI(ctx context.Context, ln net.Listener, handler http.Handler) error {
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute, MaxHeaderBytes: 64 << 10}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(ln); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
