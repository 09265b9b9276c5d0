package transport

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/acp/acp/peer/internal/netlab"
)

func TestMain(m *testing.M) {
	netlab.Main(m, map[string]func([]string) error{
		"relay": func(args []string) error {
			_, err := ListenRelay(args[0], nil)
			fmt.Println("up")
			return err
		},
		"host": func(args []string) error {
			ln, err := Listen(context.Background(), ":7801", &ListenOptions{Relay: args[0], AllowPlaintext: slices.Contains(args, "plaintext")})
			if err == nil {
				fmt.Println(ln.Link())
				echo(ln)
			}
			return err
		},
		"guest": guestRole,
		"proxy": func(args []string) error {
			ln, err := net.Listen("tcp", args[0])
			if err != nil {
				return err
			}
			fmt.Println("up")
			return http.Serve(ln, newBufferingProxy("", io.Discard))
		},
	})
}

// guestRole has a large frame echoed, and prints the route that it took.
func guestRole(args []string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	link, err := ParseLink(args[0])
	if err != nil {
		return err
	}
	c, err := Dial(ctx, link, &DialOptions{AllowPlaintext: slices.Contains(args, "plaintext")})
	if err != nil {
		return err
	}
	expected := bytes.Repeat([]byte("x"), 200_000)
	if err := c.Send(ctx, expected); err != nil {
		return err
	}
	if got, err := c.Receive(ctx); err != nil || !bytes.Equal(got, expected) {
		return errors.Join(err, errors.New("no echo"))
	}
	fmt.Println(c.Route())
	return nil
}

// addSite attaches a machine to the internet, behind a router with the NAT rule if there is one.
func addSite(t *testing.T, internet *netlab.Host, n int, nat string) *netlab.Host {
	edge := netlab.NewHost(t)
	edge.Wire("wan", fmt.Sprintf("198.18.%d.2/24", n), internet, fmt.Sprint("site", n), fmt.Sprintf("198.18.%d.1/24", n))
	edge.Run(fmt.Sprintf("ip route add default via 198.18.%d.1", n))
	if nat == "" {
		return edge
	}
	machine := netlab.NewHost(t)
	machine.Wire("eth", fmt.Sprintf("10.0.%d.2/24", n), edge, "lan", fmt.Sprintf("10.0.%d.1/24", n))
	machine.Run(fmt.Sprintf("ip route add default via 10.0.%d.1", n))
	edge.Run(`echo 1 >/proc/sys/net/ipv4/ip_forward; nft -f - <<END
table ip router {
	chain out { type nat hook postrouting priority srcnat; oifname "wan" ` + nat + `; }
	chain in { type filter hook input priority filter; iifname "wan" drop; }
	chain through { type filter hook forward priority filter; iifname "wan" ct state new drop; }
}
END`)
	return machine
}

func TestRoutesBehindNATs(t *testing.T) {
	const (
		keepsPorts = "masquerade"
		symmetric  = "masquerade fully-random" // another port for each destination
	)
	for name, c := range map[string]struct {
		hostNAT, guestNAT string
		expected          Route
	}{
		"public host":    {"", symmetric, Direct},
		"two NATs":       {keepsPorts, keepsPorts, Punched},
		"symmetric NATs": {symmetric, symmetric, Relayed},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			internet := netlab.NewHost(t)
			internet.Run("echo 1 >/proc/sys/net/ipv4/ip_forward")
			host, guest := addSite(t, internet, 1, c.hostNAT), addSite(t, internet, 2, c.guestNAT)
			addSite(t, internet, 3, "").Start("relay", "198.18.3.2:7800")()
			link := host.Start("host", "198.18.3.2:7800")()
			assert.Equal(t, string(c.expected), guest.Start("guest", link)())
		})
	}
}

func TestPlaintextBetweenMachinesNeedsConsent(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ host, guest, expected string }{
		{"plaintext", "", "error: connecting to 10.0.0.1:7801: " + ErrPlaintext.Error()},
		{"", "plaintext", "error: connecting to 10.0.0.1:7801: the host refuses: " + ErrPlaintext.Error()},
		{"plaintext", "plaintext", string(Direct)},
	} {
		host, guest := netlab.NewHost(t), netlab.NewHost(t)
		host.Wire("eth", "10.0.0.1/24", guest, "eth", "10.0.0.2/24")
		withoutKey, _, _ := strings.Cut(host.Start("host", "", c.host)(), "#")
		assert.Equal(t, c.expected, guest.Start("guest", withoutKey, c.guest)())
	}
}

func TestGuestWithOnlyAForwardProxy(t *testing.T) {
	host, proxy, guest := netlab.NewHost(t), netlab.NewHost(t), netlab.NewHost(t)
	host.Wire("eth", "10.0.1.1/24", proxy, "wan", "10.0.1.2/24")
	guest.Wire("eth", "10.0.2.1/24", proxy, "lan", "10.0.2.2/24")
	proxy.Start("proxy", "10.0.2.2:3128")()
	link := host.Start("host", "")()
	assert.Contains(t, guest.Start("guest", link)(), "unreachable")
	t.Setenv("HTTP_PROXY", "http://10.0.2.2:3128")
	assert.EqualValues(t, "http", guest.Start("guest", link)())
}
