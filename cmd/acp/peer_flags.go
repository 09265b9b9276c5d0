package main

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"

	"github.com/spf13/cobra"

	"github.com/acp/acp/internal/pemfile"
	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/httpapi"
	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/peer/transport"
)

type peerFlags struct {
	name, description        string
	skills                   []string
	listen, advertise, relay string
	join                     []string
	plaintext                bool
	mdns, mdnsToken          bool
	api                      string
	noToken                  bool
	identity, caCert, caRoot string
	allow                    []string
	requireSigned            bool

	links   []transport.Link
	allowed []ed25519.PublicKey
}

func (f *peerFlags) define(cmd *cobra.Command) {
	s := cmd.Flags()
	s.SortFlags = false
	s.StringVar(&f.name, "name", "agent", "the `NAME` in this node's card")
	s.StringVar(&f.description, "description", "", "the `TEXT` that describes it")
	s.StringSliceVar(&f.skills, "skills", nil, "the `NAMES` of its skills, with commas between")
	s.StringArrayVar(&f.join, "join", nil, "be the guest of `LINK` (- reads it from standard input), and no host unless --listen is given (repeatable)")
	s.StringVar(&f.listen, "listen", "127.0.0.1:"+transport.DefaultPort, "be a host on `HOST:PORT`")
	s.StringVar(&f.advertise, "advertise", "", "put `HOST:PORT` in the link, in place of the address listened on")
	s.StringVar(&f.relay, "relay", "", "be reachable behind a NAT, through the \"acp peer relay\" at `HOST:PORT`")
	s.BoolVar(&f.plaintext, "plaintext", false, "allow unencrypted links with other machines, as the Python implementation needs")
	s.BoolVar(&f.mdns, "mdns", false, "find hosts on the local network, and announce this one without its token")
	s.BoolVar(&f.mdnsToken, "mdns-token", false, "like --mdns, but announce the token too: anyone on the network can join")
	s.StringVar(&f.api, "api", "127.0.0.1:7901", "serve the HTTP API on `HOST:PORT`, which must be loopback")
	s.BoolVar(&f.noToken, "no-api-token", false, "open the API to every program and user on this machine")
	s.StringVar(&f.identity, "identity", "", "sign with the key in `FILE`, made if need be; the link then survives a restart")
	s.StringVar(&f.caCert, "ca-cert", "", "show peers the PEM certificate in `FILE`, which is for the --identity key")
	s.StringVar(&f.caRoot, "ca-root", "", "admit only peers whose certificate is from an authority in `FILE`")
	s.StringArrayVar(&f.allow, "allow", nil, "admit only the peer with this `DID` (repeatable)")
	s.BoolVar(&f.requireSigned, "require-signed", false, "admit only peers that sign")
}

// check finds wrong usage, and completes the flags that follow from others.
func (f *peerFlags) check(cmd *cobra.Command, program []string) (err error) {
	if len(program) > 0 && cmd.ArgsLenAtDash() != 0 {
		return errors.New("put -- before the program, and --join before a link")
	}
	if host, _, err := net.SplitHostPort(f.api); err != nil || !httpapi.IsLoopback(host) {
		return fmt.Errorf("--api %q is not a loopback address with a port, such as 127.0.0.1:7901", f.api)
	}
	if f.caCert != "" && f.identity == "" {
		return errors.New("--ca-cert needs --identity, the key that it certifies")
	}
	for _, name := range []string{"identity", "ca-cert", "ca-root"} {
		// An unset shell variable must not switch a check off.
		if flag := cmd.Flag(name); flag.Changed && flag.Value.String() == "" {
			return fmt.Errorf("--%s is empty", name)
		}
	}
	for _, text := range f.join {
		if text == "-" {
			line := bufio.NewScanner(cmd.InOrStdin())
			line.Scan()
			text = strings.TrimPrefix(line.Text(), "\ufeff")
		}
		link, err := transport.ParseLink(text)
		if err != nil {
			return fmt.Errorf("--join: %w", err)
		}
		f.links = append(f.links, link)
	}
	if len(f.join) > 0 && !cmd.Flag("listen").Changed && f.relay == "" && f.advertise == "" {
		f.listen = ""
	}
	f.mdns = f.mdns || f.mdnsToken
	f.allowed, err = parsePeerKeys(f.allow)
	return err
}

func parsePeerKeys(dids []string) (keys []ed25519.PublicKey, _ error) {
	for _, did := range dids {
		key, err := identity.ParsePublicKey(did)
		if err != nil {
			return nil, fmt.Errorf("--allow: %w", err)
		}
		keys = append(keys, key)
	}
	return keys, nil
}

func (f *peerFlags) nodeOptions(log *slog.Logger) (_ *peer.Options, err error) {
	opts := &peer.Options{
		Name:           f.name,
		Description:    f.description,
		Skills:         f.skills,
		Trust:          identity.Policy{RequireSigned: f.requireSigned, Keys: f.allowed},
		AllowPlaintext: f.plaintext,
		Logger:         log,
	}
	if f.identity != "" {
		if opts.Key, err = identity.LoadOrCreate(f.identity); err != nil {
			return nil, err
		}
	}
	if f.caCert != "" {
		text, err := pemfile.Read(f.caCert)
		if err == nil {
			opts.Key, err = opts.Key.WithCertificate(text)
		}
		if err != nil {
			return nil, fmt.Errorf("--ca-cert %s: %w", f.caCert, err)
		}
	}
	if f.caRoot != "" {
		text, err := pemfile.Read(f.caRoot)
		if err == nil {
			opts.Trust.Roots, err = identity.ParseRoots(text)
		}
		if err != nil {
			return nil, fmt.Errorf("--ca-root %s: %w", f.caRoot, err)
		}
	}
	return opts, nil
}

// connect makes the node a host, a guest, or both.
func (f *peerFlags) connect(ctx context.Context, node *peer.Node, key *identity.Key) (err error) {
	if f.listen != "" {
		opts := &peer.ListenOptions{Advertise: f.advertise, Relay: f.relay}
		if key != nil {
			if opts.Token, err = loadPeerSecret(getPeerStateName(key) + ".token"); err != nil {
				return err
			}
		}
		if _, err := node.Listen(ctx, f.listen, opts); err != nil {
			return err
		}
	}
	for _, link := range f.links {
		if _, err := node.Join(ctx, link); errors.Is(err, transport.ErrPlaintext) {
			return fmt.Errorf("%w; use the whole link, or else --plaintext at both ends", err)
		} else if err != nil {
			return err
		}
	}
	return nil
}
