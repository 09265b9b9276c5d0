// Package relay is a caching relay for ACP over Media over QUIC.
//
// Agents and their clients both connect to it. All readers of a dialog share one subscription to the
// agent, and replays come from the cache. It parses no ACP message and keeps nothing on disk,
// but it could read and forge every message, so both sides must trust it.
package relay

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/moq/internal/tracks"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/quicnet"
)

// DefaultCacheSize is the size of the cache in bytes, unless [Options] say otherwise.
const DefaultCacheSize = 256 << 20

// Options configure a [Relay]. Agents and Authorize are required.
type Options struct {
	// Agents lists who may serve each host and port. An address without a URI may serve
	// any, and must then be the only identity, or one agent could take another's clients.
	Agents []acp.Address
	// Authorize says which clients may approach an agent, as auth.Allow does. It is given only From:
	// what TLS proved, which for a browser is "". Whatever it allows, only the agent opens a dialog to a client.
	Authorize acp.Authorizer
	// CacheSize bounds the entries kept in memory, in bytes.
	CacheSize int64
	// Origins are the web pages that may connect, besides those of the relay's own host name.
	Origins []string
	Logger  *slog.Logger
}

// A Relay serves until it is closed.
type Relay struct {
	opts  Options
	port  *quicnet.Listener
	cache *cache

	clients atomic.Int32
	links   moqt.Table[tracks.Link, *link]
	terms   moqt.Table[string, *term] // by authority

	mu      sync.Mutex
	standby map[string][]candidate // by authority; the last one serves
}

// Listen opens a UDP port, such as ":4443", for native QUIC and WebTransport, and starts relaying.
// It proves the identity in conf, and checks agents and clients by it.
func Listen(addr string, conf *tls.Config, opts *Options) (*Relay, error) {
	if err := opts.check(); err != nil {
		return nil, err
	}
	port, err := quicnet.Listen(addr, conf, opts.Origins, quicnet.WithReceiveWindows(tracks.RelayStreamWindow, getConnectionWindow()))
	if err != nil {
		return nil, err
	}
	r := &Relay{opts: *opts, port: port, cache: newCache(cmp.Or(opts.CacheSize, DefaultCacheSize)), standby: make(map[string][]candidate)}
	r.opts.Agents, r.opts.Logger = slices.Clone(opts.Agents), cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	port.Handle(quicnet.RawMOQT, r.serve)
	port.Handle(quicnet.MOQT, r.serve)
	go r.cache.expire(port.Queue().Context())
	return r, nil
}

func (o *Options) check() error {
	switch {
	case o == nil || len(o.Agents) == 0:
		return errors.New("acp: a relay needs Options.Agents, the addresses that it serves")
	case o.Authorize == nil:
		return errors.New("acp: a relay needs Options.Authorize, such as auth.Allow")
	case o.CacheSize < 0:
		return fmt.Errorf("acp: a relay's Options.CacheSize must be >= 0, got %d", o.CacheSize)
	}
	for _, a := range o.Agents {
		if a.URI != "" || a.Agent == "" {
			if _, err := acp.ParseAddress(a.String()); err != nil {
				return err
			}
		}
		overlaps := func(b acp.Address) bool {
			return b.Agent != a.Agent && (a.URI == "" || tracks.Authority(a.URI) == tracks.Authority(b.URI))
		}
		if i := slices.IndexFunc(o.Agents, overlaps); i >= 0 {
			return fmt.Errorf("acp: %s and %s could take each other's clients; give each an address with a host or port of its own", a.Agent, o.Agents[i].Agent)
		}
	}
	return nil
}

// mayServe reports whether an identity is the agent of an authority.
func (r *Relay) mayServe(identity acp.Identity, authority string) bool {
	return slices.ContainsFunc(r.opts.Agents, func(a acp.Address) bool {
		return a.Agent == identity && (a.URI == "" || tracks.Authority(a.URI) == authority)
	})
}

// stallTimeout is how long a peer may leave a stream unread or unfinished. It is short, because
// what waits for a stalled client uses flow-control credit on a session that others share.
const stallTimeout = 3 * acp.T1

func (r *Relay) serve(from *quicnet.Session) {
	config := moqt.Config{Authority: from.Host, StallTimeout: stallTimeout, Streams: tracks.ClientStreams}
	if slices.ContainsFunc(r.opts.Agents, func(a acp.Address) bool { return a.Agent == from.Endpoints.Peer }) {
		config.Streams = tracks.RelayStreams
	} else {
		defer r.clients.Add(-1)
		if r.clients.Add(1) > tracks.MaxSessions {
			from.Close()
			return
		}
	}
	session, err := tracks.Start(context.Background(), from, config)
	if err == nil {
		tracks.Expire(session, from.Endpoints)
		p := newPeer(r, session, from.Endpoints.Peer)
		defer time.AfterFunc(acp.T2, func() {
			if !p.isAuthorized.Load() {
				p.Close()
			}
		}).Stop()
		err = session.Serve(moqt.Handler{Subscribe: p.subscribe, Fetch: p.fetch, Announce: p.announce, Watch: p.watch})
	}
	r.opts.Logger.Debug("session ended", "peer", from.Endpoints.Peer, "cause", err)
}

// Address returns what agents and clients need to reach the relay.
// Its host is the one given to [Listen], or localhost if that named none.
func (r *Relay) Address() acp.Address { return r.port.Address("") }

// Addr returns the UDP address.
func (r *Relay) Addr() net.Addr { return r.port.Addr() }

// Close ends every session and frees the port. Clients resume once a relay is back.
func (r *Relay) Close() error { return r.port.Close() }
