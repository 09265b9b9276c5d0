package quicnet

import (
	"encoding/binary"
	"net"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

// A groConn reads coalesced packets from the kernel in one call (UDP_GRO), and hands them to
// quic-go one by one. quic-go sends with GSO, but does not enable GRO itself.
type groConn struct {
	*net.UDPConn
	buf []byte // allocated by the first ReadBatch
	oob [128]byte

	// The last read.
	unread  []byte
	size    int // of each packet but the last
	control []byte
	sender  netip.AddrPort
	from    *net.UDPAddr // the same, as quic-go expects it
}

func enableGRO(conn *net.UDPConn) net.PacketConn {
	if raw, err := conn.SyscallConn(); err == nil {
		// A kernel that refuses returns one packet for each read.
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_UDP, unix.UDP_GRO, 1) })
	}
	return &groConn{UDPConn: conn}
}

// ReadBatch is how quic-go reads, on one goroutine.
func (c *groConn) ReadBatch(packets []ipv4.Message, _ int) (n int, err error) {
	for len(c.unread) == 0 {
		if err := c.readCoalesced(); err != nil {
			return 0, err
		}
	}
	for ; n < len(packets) && len(c.unread) > 0; n++ {
		p, size := &packets[n], min(c.size, len(c.unread))
		p.N, p.NN, p.Addr = copy(p.Buffers[0], c.unread[:size]), copy(p.OOB, c.control), c.from
		c.unread = c.unread[size:]
	}
	return n, nil
}

func (c *groConn) readCoalesced() error {
	if c.buf == nil {
		c.buf = make([]byte, 1<<16)
	}
	n, oobn, _, sender, err := c.ReadMsgUDPAddrPort(c.buf, c.oob[:])
	if err != nil {
		return err
	}
	c.unread, c.size, c.control = c.buf[:n], n, c.oob[:oobn]
	if sender != c.sender {
		c.sender, c.from = sender, net.UDPAddrFromAddrPort(sender)
	}
	for rest := c.control; len(rest) > 0 && err == nil; {
		var header unix.Cmsghdr
		var data []byte
		if header, data, rest, err = unix.ParseOneSocketControlMessage(rest); header.Level == unix.IPPROTO_UDP && header.Type == unix.UDP_GRO {
			c.size = int(binary.NativeEndian.Uint32(data))
		}
	}
	return err
}
