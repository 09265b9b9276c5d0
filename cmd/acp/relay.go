package main

import (
	"context"
	"fmt"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/relay"
)

type relayFlags struct {
	credentials credentials
	access      access
	listen      string
	agents      []string
	cache       int32
}

func relayCommand() *cobra.Command {
	var f relayFlags
	cmd := &cobra.Command{
		Use:   "relay [flags]",
		Short: "Relay and cache dialogs over Media over QUIC",
		Long: `Relays dialogs between agents and their clients, and prints its address when it
is ready. All readers of a dialog share one subscription to the agent, and replays
come from a cache in memory. By default it listens on loopback, and lets in only
this installation's own identity, as the agent and as a client.

A relay can read and forge every message, so both sides must name it with --relay.`,
		Example: `  acp relay                            # prints RELAY
  acp serve --relay RELAY -- cat       # prints ADDRESS
  acp ask --relay RELAY ADDRESS hello`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.listen, "listen", "127.0.0.1:4443", "listen at `HOST:PORT`, on UDP; port 0 picks one")
	flags.StringArrayVar(&f.agents, "agent", nil, "relay for the agent at this `ADDRESS`; if there is only one agent, its identity will do")
	flags.Int32Var(&f.cache, "cache", relay.DefaultCacheSize>>20, "cache at most `N` MiB of entries")
	f.access.define(cmd)
	f.credentials.define(cmd)
	return cmd
}

func (f *relayFlags) run(ctx context.Context) error {
	if f.cache < 1 {
		return usagef("--cache must be >= 1, got %d", f.cache)
	}
	if _, _, err := net.SplitHostPort(f.listen); err != nil {
		return usagef("--listen takes HOST:PORT, such as 127.0.0.1:4443 or :4443")
	}
	me, err := f.credentials.load()
	if err != nil {
		return err
	}
	opts := relay.Options{CacheSize: int64(f.cache) << 20, Logger: newLogger()}
	if opts.Authorize, err = f.access.authorizer(me.identity); err != nil {
		return err
	}
	for _, s := range f.agents {
		agent, err := parseAgent(s)
		if err != nil {
			return err
		}
		opts.Agents = append(opts.Agents, agent)
	}
	if len(opts.Agents) == 0 {
		opts.Agents = []acp.Address{{Agent: me.identity}}
	}
	r, err := relay.Listen(f.listen, me.tls, &opts)
	if err != nil {
		return err
	}
	defer r.Close()
	if _, err := fmt.Println(r.Address()); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func parseAgent(s string) (agent acp.Address, err error) {
	if strings.Contains(s, "#") || strings.Contains(s, "https:") {
		if agent, err = parseAddress(s); err != nil {
			return agent, err
		}
		s = string(agent.Agent)
	}
	agent.Agent, err = parseIdentity("--agent", s)
	return agent, err
}

// A relayChoice is the --relay flag of a server or a client.
type relayChoice struct{ address *acp.Address }

func (c *relayChoice) define(cmd *cobra.Command, use string) {
	cmd.Flags().Func("relay", use+" the MoQ relay at this `ADDRESS`, which can read and forge every message", func(s string) error {
		address, err := acp.ParseAddress(s)
		if err != nil {
			return fmt.Errorf("%w; it is the whole line that \"acp relay\" prints", err)
		}
		c.address = &address
		return nil
	})
}

func (c *relayChoice) via() string {
	if c.address == nil {
		return ""
	}
	return " through the relay " + c.address.URI
}

// flag returns the flag and a space, for a command that the user is told to run.
func (c *relayChoice) flag() string {
	if c.address == nil {
		return ""
	}
	return "--relay " + quoteShellWord(c.address.String()) + " "
}

// serve adds the relay, if there is one, to the listeners of a port.
func (c *relayChoice) serve(p *port, me self, opts *acp.ServerOptions) error {
	if c.address == nil {
		return nil
	}
	ln, err := moq.ListenAtRelay(*c.address, p.address, me.tls, moq.WithLogger(opts.Logger))
	if err != nil {
		return err
	}
	p.listeners = append(p.listeners, ln)
	return nil
}

// binding returns the binding with that name, through the relay if there is one.
func (c *relayChoice) binding(name string, me self) (acp.Binding, error) {
	switch {
	case c.address == nil:
		return newBinding(name, me.tls), nil
	case name != "auto" && name != "moq":
		return nil, usagef("--relay works only with --binding moq")
	case me.identity != me.key.Identity():
		return nil, usagef("--relay cannot go with --svid: a certificate does not reach past the relay")
	}
	return moq.New(me.tls, moq.ThroughRelay(*c.address)), nil
}
