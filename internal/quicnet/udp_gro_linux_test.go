package quicnet

import (
	"bytes"
	"encoding/binary"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

// segmentSize is the control message that has the kernel split a write into packets.
func segmentSize(size uint16) []byte {
	header := unix.Cmsghdr{Level: unix.IPPROTO_UDP, Type: unix.UDP_SEGMENT}
	header.SetLen(unix.CmsgLen(2))
	b, _ := binary.Append(nil, binary.NativeEndian, header)
	return binary.NativeEndian.AppendUint16(b, size)
}

func TestCoalescedPacketsAreSplitAsSent(t *testing.T) {
	conn, err := ListenPacket("127.0.0.1:0")
	require.NoError(t, err)
	defer conn.Close()
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))

	type packet struct {
		from string
		data []byte
	}
	var expected []packet
	for _, write := range []struct{ byteCount, each int }{{20*1200 + 7, 1200}, {0, 1200}, {50, 1200}, {3 * 100, 100}} {
		sender, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
		require.NoError(t, err)
		defer sender.Close()
		var data []byte
		for i := range write.byteCount {
			data = append(data, byte(i%251))
		}
		_, _, err = sender.WriteMsgUDP(data, segmentSize(uint16(write.each)), conn.LocalAddr().(*net.UDPAddr))
		require.NoError(t, err)
		for piece := range slices.Chunk(data, write.each) {
			expected = append(expected, packet{sender.LocalAddr().String(), piece})
		}
	}

	batch := make([]ipv4.Message, 8)
	for i := range batch {
		batch[i] = ipv4.Message{Buffers: [][]byte{make([]byte, 1452)}, OOB: make([]byte, 128)}
	}
	var got []packet
	reads := 0
	for ; len(got) < len(expected); reads++ {
		n, err := conn.(*groConn).ReadBatch(batch, 0)
		require.NoError(t, err)
		for _, m := range batch[:n] {
			got = append(got, packet{m.Addr.String(), bytes.Clone(m.Buffers[0][:m.N])})
		}
	}
	require.Equal(t, expected, got)
	require.Less(t, reads, len(expected), "no read returned coalesced packets")
}
