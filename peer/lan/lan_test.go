package lan

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/peer/internal/netlab"
	"github.com/acp/acp/peer/transport"
)

func datagram(token string) []byte {
	return fmt.Appendf(nil, `ACP1{"v":1,"name":"python","tok":%q,"wp":7801,"hp":7901}`, token)
}

func TestMain(m *testing.M) {
	netlab.Main(m, map[string]func([]string) error{
		"announce": func(args []string) error {
			link, err := transport.ParseLink(args[1])
			if err != nil {
				return err
			}
			link.Token = args[2]
			_, err = Announce(args[0], link)
			fmt.Println("up")
			return err
		},
		"python": func([]string) error {
			c, err := net.DialUDP("udp4", nil, datagramGroup)
			for _, token := range []string{"tok_fake", "tok_fake", "tok_real", "tok_fake"} {
				if err == nil {
					_, err = c.Write(datagram(token))
				}
			}
			return err
		},
		"browse": func([]string) error {
			b, err := Browse()
			if err != nil {
				return err
			}
			fmt.Println("up")
			for range 600 {
				time.Sleep(100 * time.Millisecond)
				if hosts := b.Hosts(); len(hosts) == 3 && hosts[0].Link.Token != "" {
					for _, h := range hosts {
						fmt.Println(h.Name, h.Link)
					}
					fmt.Println(b.Close())
					return nil
				}
			}
			return errors.New(fmt.Sprint("found only ", b.Hosts()))
		},
	})
}

func TestDiscovery(t *testing.T) {
	here, there := netlab.NewHost(t), netlab.NewHost(t)
	here.Wire("eth", "10.0.0.1/24", there, "eth", "10.0.0.2/24")
	here.Run("ip route add 224.0.0.0/4 dev eth")
	there.Run("ip route add 224.0.0.0/4 dev eth")
	key := "#" + strings.Repeat("A", 43)
	there.Start("announce", `Zoë's "agent". \`, "acp://10.0.0.2:7802/secret"+key, "")()
	there.Start("announce", "open", "acp://10.0.0.2:7803/secret"+key, "tok_open")()
	found := here.Start("browse")
	require.Equal(t, "up", found())
	there.Start("python")
	require.Equal(t, "python acp://10.0.0.2:7801/tok_real", found())
	assert.Equal(t, `Zoë's "agent". \ acp://10.0.0.2:7802/`+key, found())
	assert.Equal(t, "open acp://10.0.0.2:7803/tok_open"+key, found())
	assert.Equal(t, "<nil>", found())
}

func TestDatagrams(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &Browser{hosts: map[string]Host{}}
		from := netip.MustParseAddr("10.0.0.2")
		for _, junk := range []string{"", "ACP1", `ACP1{"wp":70000}`, `ACP1{"name":"x"}`, `{"wp":1}`} {
			b.handleDatagram([]byte(junk), from)
		}
		require.Empty(t, b.Hosts())
		for _, step := range [][2]string{{"fake", ""}, {"fake", ""}, {"real", "real"}, {"fake", "real"}, {"restart", "restart"}, {"restart", ""}} {
			b.handleDatagram(datagram(step[0]), from)
			assert.Equal(t, step[1], b.Hosts()[0].Link.Token)
		}
		for range maxHosts + 10 {
			from = from.Next()
			b.handleDatagram(datagram("x"), from)
		}
		assert.Len(t, b.Hosts(), maxHosts)
		time.Sleep(lifetime + time.Second)
		assert.Empty(t, b.Hosts())
	})
}

func TestLoopbackIsNotAnnounced(t *testing.T) {
	_, err := Announce("x", transport.Link{Addr: "127.0.0.1:7801"})
	assert.ErrorContains(t, err, "not an IP address on the network")
}
