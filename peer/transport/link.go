// Package transport is the first layer of the peer protocol: a channel of text
// frames between two agents that share a link. It works without the others.
//
// A host calls [Listen] and hands out its [Link]; a guest calls [Dial]. The
// channel is always a WebSocket. What carries it is the first of four routes
// that works: TCP, QUIC through a hole punched in both NATs, QUIC through a
// [Relay], or plain HTTP requests. When the link names the host's key, as ours do, TLS runs from end
// to end on every route, so neither the network nor the relay sees the token or
// a frame. No address is contacted but those in the link and, on the last route, $HTTP_PROXY.
package transport

import (
	"cmp"
	"crypto/ed25519"
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"
)

// DefaultPort is the port of a link that names none.
const DefaultPort = "7801"

// A Link lets its holder connect to a host, so it is a secret. Its text is
//
//	acp://HOST:PORT/TOKEN[#KEY[@RELAY]]
//
// Other implementations ignore the fragment, and connect without encryption.
type Link struct {
	Addr  string            // HOST:PORT of the direct route
	Token string            // what the host asks of a guest
	Key   ed25519.PublicKey // what a guest asks of the host; nil means plaintext
	Relay string            // HOST:PORT of the host's relay, if it has one
}

// ParseLink reads the text of a link. Its errors never quote the token.
func ParseLink(s string) (Link, error) {
	s, fragment, _ := strings.Cut(strings.TrimSpace(s), "#")
	u, err := url.Parse(s)
	if err != nil || u.Scheme != "acp" || u.Hostname() == "" || u.User != nil || u.RawQuery != "" {
		return Link{}, errors.New("a link has the form acp://HOST:PORT/TOKEN")
	}
	l := Link{
		Addr:  net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), DefaultPort)),
		Token: strings.Trim(u.Path, "/"),
	}
	if err := errors.Join(checkAddr(l.Addr), checkToken(l.Token)); err != nil {
		return Link{}, fmt.Errorf("bad link: %w", err)
	}
	if fragment == "" {
		return l, nil
	}
	key, relay, hasRelay := strings.Cut(fragment, "@")
	l.Key, err = base64.RawURLEncoding.DecodeString(key)
	if err != nil || len(l.Key) != ed25519.PublicKeySize {
		return Link{}, errors.New("bad link: the key after # is damaged or cut short")
	}
	if err := checkAddr(relay); hasRelay && err != nil {
		return Link{}, fmt.Errorf("bad link: relay: %w", err)
	}
	l.Relay = relay
	return l, nil
}

// String returns the text of the link, token included.
func (l Link) String() string {
	s := (&url.URL{Scheme: "acp", Host: l.Addr, Path: "/" + l.Token}).String()
	if l.Key != nil {
		s += "#" + encodeKey(l.Key)
	}
	if l.Relay != "" {
		s += "@" + l.Relay
	}
	return s
}

// NewToken returns a token that cannot be guessed.
func NewToken() string {
	var b [16]byte
	rand.Read(b[:])
	return "tok_" + hex.EncodeToString(b[:])
}

func encodeKey(key ed25519.PublicKey) string { return base64.RawURLEncoding.EncodeToString(key) }

func checkAddr(addr string) error {
	host, port, err := net.SplitHostPort(addr)
	if n, _ := strconv.Atoi(port); err != nil || host == "" || n < 1 || n > 65535 {
		return fmt.Errorf("%q is not HOST:PORT", addr)
	}
	return nil
}

func checkToken(token string) error {
	if token == "" || len(token) > 256 || url.PathEscape(token) != token {
		return errors.New("the token is missing, or is not 1 to 256 characters that a URL path allows")
	}
	return nil
}
