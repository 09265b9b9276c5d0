//go:build !linux

package quicnet

import "net"

func enableGRO(conn *net.UDPConn) net.PacketConn { return conn }
