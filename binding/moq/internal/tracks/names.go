// Package tracks holds what the MoQ binding and its relay agree on: how tracks are named,
// who may read them, and how a session begins.
package tracks

import (
	"crypto/rand"
	"encoding/hex"
	"net/url"
	"strconv"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// A Kind is the part of a track's name that says what it carries.
type Kind string

// The kinds of track.
const (
	Log      Kind = "log"      // the server's, for all readers: one entry in each group
	Replay   Kind = "replay"   // the server's, for one link: the log in one stream
	Entries  Kind = "entries"  // the client's APPENDs
	Control  Kind = "control"  // either side's
	Progress Kind = "progress" // either side's datagrams
	Asset    Kind = "asset"    // either side's, for one RETRIEVE
)

// Priority returns the publisher priority of a kind of track. Lower is more urgent.
func (k Kind) Priority() uint8 {
	switch k {
	case Control:
		return 32
	case Progress:
		return 128
	case Asset:
		return 192
	}
	return 64
}

// The second field of a namespace says who publishes it.
const (
	down = "acp"
	up   = "acp-up"
)

// Authority returns the first field of the namespaces for a request URI.
func Authority(uri string) string {
	u, err := url.Parse(uri)
	if err != nil {
		return ""
	}
	return strings.TrimSuffix(strings.ToLower(u.Host), ":443")
}

// ServerPrefix returns what starts the namespaces that a server publishes.
func ServerPrefix(authority string) wire.Namespace { return wire.Namespace{authority, down} }

// ClientPrefix returns what starts the namespaces that a server's clients publish.
func ClientPrefix(authority string) wire.Namespace { return wire.Namespace{authority, up} }

// A Dialog names the server's namespace for one dialog.
type Dialog struct {
	Authority string
	ID        acp.ADID
}

// A Link names a client's namespace, which is to ACP one connection with one dialog.
type Link struct {
	Dialog
	Nonce string
}

const nonceSize = 16

// NewLink returns a link that has never been used.
func NewLink(d Dialog) Link {
	var random [nonceSize]byte
	rand.Read(random[:])
	return Link{d, hex.EncodeToString(random[:])}
}

// Namespace returns the namespace that the client announces.
func (l Link) Namespace() wire.Namespace {
	return wire.Namespace{l.Authority, up, l.ID.String(), l.Nonce}
}

// ParseLink undoes [Link.Namespace].
func ParseLink(n wire.Namespace) (Link, bool) {
	if len(n) != 4 || n[1] != up {
		return Link{}, false
	}
	id, err := acp.ParseADID(n[2])
	return Link{Dialog{n[0], id}, n[3]}, err == nil && isNonce(n[3])
}

func isNonce(s string) bool {
	return len(s) == 2*nonceSize && strings.Trim(s, "0123456789abcdef") == ""
}

// A Name is the meaning of a track's name.
type Name struct {
	Link         // without a Nonce if the track is Shared
	Up      bool // the client publishes it
	Kind    Kind
	Request uint64 // the CSeq number that an Asset belongs to
}

// Shared reports whether all readers of a dialog get the same track.
func (n Name) Shared() bool { return !n.Up && (n.Kind == Log || n.Kind == Progress) }

// Track returns the name as it is on the wire.
func (n Name) Track() wire.Track {
	t := wire.Track{Namespace: wire.Namespace{n.Authority, down, n.ID.String()}, Name: string(n.Kind)}
	if n.Up {
		t.Namespace = n.Namespace()
	}
	if n.Kind == Asset {
		t.Name += "/" + n.Nonce + "." + strconv.FormatUint(n.Request, 10)
	} else if !n.Up && !n.Shared() {
		t.Name += "/" + n.Nonce
	}
	return t
}

// ErrNoTrack is the one answer both for what does not exist and for what the asker may not see.
var ErrNoTrack = moqt.Refuse(wire.DoesNotExist, "no such track")

// Parse undoes [Name.Track], or fails with [ErrNoTrack].
func Parse(t wire.Track) (n Name, err error) {
	kind, rest, _ := strings.Cut(t.Name, "/")
	nonce, request, _ := strings.Cut(rest, ".")
	n.Kind = Kind(kind)
	n.Request, _ = strconv.ParseUint(request, 10, 64)
	known := n.Kind == Control || n.Kind == Progress || n.Kind == Asset
	if n.Link, n.Up = ParseLink(t.Namespace); n.Up {
		known = known || n.Kind == Entries
	} else if len(t.Namespace) == 3 {
		id, err := acp.ParseADID(t.Namespace[2])
		n.Link = Link{Dialog{t.Namespace[0], id}, nonce}
		known = (known || n.Kind == Log || n.Kind == Replay) && err == nil && (n.Shared() || isNonce(nonce))
	}
	// Whatever was misread above, and any second spelling of a name, fails here.
	if !known || n.Track().Key() != t.Key() {
		return Name{}, ErrNoTrack
	}
	return n, nil
}
