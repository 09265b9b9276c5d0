// Package lan finds peers on the local network, and lets them find us.
//
// It speaks DNS-SD over multicast DNS, as the service _acp._tcp. It also receives
// the datagrams that the Python implementation sends to port 5354, but sends
// none, because they must carry the token.
package lan

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/mdns"

	"github.com/acp/acp/peer/transport"
)

const (
	service       = "_acp._tcp"
	queryInterval = 5 * time.Second
	lifetime      = 120 * time.Second
	maxHosts      = 1024
	maxDatagram   = 1024
)

var (
	datagramGroup = &net.UDPAddr{IP: net.IPv4(224, 0, 0, 251), Port: 5354}
	quiet         = log.New(io.Discard, "", 0)
)

// A Host is a node that announced itself. Anyone on the network can announce anything.
type Host struct {
	Name string
	Link transport.Link // its Token is empty unless the host published it
	Seen time.Time

	placeholder string // what its datagrams have in place of the token
}

// Announce answers queries for a host until the result is closed. Clear the
// link's Token first, unless everyone on the network may join.
func Announce(name string, link transport.Link) (io.Closer, error) {
	addr, err := netip.ParseAddrPort(link.Addr)
	if err != nil || addr.Addr().IsLoopback() {
		return nil, fmt.Errorf("cannot announce %s: it is not an IP address on the network", link.Addr)
	}
	text := []string{
		"name=" + encode([]byte(name)), // encoded, since the library has its own escapes
		"key=" + encode(link.Key),
		"token=" + link.Token,
	}
	if slices.ContainsFunc(text, func(s string) bool { return len(s) > 255 }) {
		return nil, errors.New("cannot announce: the name or the token is too long for a TXT record")
	}
	instance := "acp-" + strings.ToLower(rand.Text()[:12])
	zone, err := mdns.NewMDNSService(instance, service, "", instance+".local.", int(addr.Port()), []net.IP{addr.Addr().AsSlice()}, text)
	if err != nil {
		return nil, err
	}
	server, err := mdns.NewServer(&mdns.Config{Zone: zone, Logger: quiet})
	if err != nil {
		return nil, fmt.Errorf("mDNS: %w", err)
	}
	return announcement{server}, nil
}

type announcement struct{ *mdns.Server }

func (a announcement) Close() error { return a.Shutdown() }

func encode(b []byte) string { return base64.RawURLEncoding.EncodeToString(b) }

// A Browser keeps a list of the hosts discovered in the last two minutes.
type Browser struct {
	datagrams *net.UDPConn
	stop      context.CancelFunc
	running   sync.WaitGroup

	mu    sync.Mutex
	hosts map[string]Host // by address
}

// Browse starts to look for hosts.
func Browse() (*Browser, error) {
	conn, err := net.ListenMulticastUDP("udp4", nil, datagramGroup)
	if err != nil {
		return nil, fmt.Errorf("no multicast on this network: %w", err)
	}
	ctx, stop := context.WithCancel(context.Background())
	b := &Browser{datagrams: conn, stop: stop, hosts: map[string]Host{}}
	b.running.Go(b.listen)
	b.running.Go(func() {
		for ctx.Err() == nil {
			b.query(ctx)
			select {
			case <-ctx.Done():
			case <-time.After(queryInterval):
			}
		}
	})
	return b, nil
}

// Hosts returns the list, in the order of addresses.
func (b *Browser) Hosts() []Host {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.expire()
	return slices.SortedFunc(maps.Values(b.hosts), func(x, y Host) int { return cmp.Compare(x.Link.Addr, y.Link.Addr) })
}

// Close stops looking. It takes up to a second.
func (b *Browser) Close() error {
	b.stop()
	err := b.datagrams.Close()
	b.running.Wait()
	return err
}

func (b *Browser) query(ctx context.Context) {
	// The library continues writing to an entry after it has sent it, so read them afterwards.
	entries := make(chan *mdns.ServiceEntry, maxHosts)
	_ = mdns.QueryContext(ctx, &mdns.QueryParam{Service: service, Entries: entries, DisableIPv6: true, Logger: quiet})
	close(entries)
	for e := range entries {
		if e.AddrV4 == nil || !strings.HasSuffix(e.Name, "."+service+".local.") {
			continue
		}
		h := Host{Link: transport.Link{Addr: net.JoinHostPort(e.AddrV4.String(), strconv.Itoa(e.Port))}}
		for _, field := range e.InfoFields {
			name, text, _ := strings.Cut(field, "=")
			decoded, _ := base64.RawURLEncoding.DecodeString(text)
			switch {
			case name == "name":
				h.Name = strings.ToValidUTF8(string(decoded), "\ufffd")
			case name == "key" && len(decoded) == 32:
				h.Link.Key = decoded
			case name == "token":
				h.Link.Token = text
			}
		}
		b.add(h)
	}
}

func (b *Browser) listen() {
	buf := make([]byte, maxDatagram)
	for {
		n, from, err := b.datagrams.ReadFromUDPAddrPort(buf)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		b.handleDatagram(buf[:n], from.Addr())
	}
}

func (b *Browser) handleDatagram(datagram []byte, from netip.Addr) {
	var d struct {
		Name  string `json:"name"`
		Token string `json:"tok"`
		Port  uint16 `json:"wp"`
	}
	body, ok := bytes.CutPrefix(datagram, []byte("ACP1"))
	if !ok || json.Unmarshal(body, &d) != nil || d.Port == 0 {
		return
	}
	addr := netip.AddrPortFrom(from.Unmap(), d.Port).String()
	b.mu.Lock()
	h, known := b.hosts[addr]
	b.mu.Unlock()
	h.Name, h.Link.Addr = d.Name, addr
	// The real token is sent once, and never first. All other datagrams repeat a
	// placeholder that looks just like one.
	switch {
	case !known || d.Token == h.Link.Token:
		h.placeholder, h.Link.Token = d.Token, ""
	case d.Token != h.placeholder:
		h.Link.Token = d.Token
	}
	b.add(h)
}

func (b *Browser) add(h Host) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.expire()
	if _, known := b.hosts[h.Link.Addr]; known || len(b.hosts) < maxHosts {
		h.Seen = time.Now()
		b.hosts[h.Link.Addr] = h
	}
}

func (b *Browser) expire() {
	maps.DeleteFunc(b.hosts, func(_ string, h Host) bool { return time.Since(h.Seen) > lifetime })
}
