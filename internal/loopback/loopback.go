// Package loopback recognizes the hosts whose traffic does not leave the machine.
package loopback

import (
	"net/netip"
	"strings"
)

// IsHost reports whether host, which has no port or brackets, is localhost or a loopback IP address.
func IsHost(host string) bool {
	addr, _ := netip.ParseAddr(host) // the zero Addr is not loopback
	return strings.EqualFold(host, "localhost") || addr.IsLoopback()
}
