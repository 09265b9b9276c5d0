package quicnet

import (
	"context"
	"crypto/rand"
	"net"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// A client that awaits the server sends a probe after awaitingProbeInterval without a packet.
	awaitingProbeInterval = 750 * time.Millisecond
	// An idle client looks at its packet count every idleCheckInterval. It sends a probe each
	// time once the connection has been silent for clientKeepAlivePeriod.
	idleCheckInterval = 3 * time.Second
	minProbeTimeout   = 250 * time.Millisecond
	// requiredConfirmations is how many probes must be lost while version queries are answered.
	requiredConfirmations = 3
)

// SetAwaiting says whether the client waits for the server, which is the initial state.
func (s *Session) SetAwaiting(awaiting bool) {
	if wasIdle := s.isIdle.Swap(!awaiting); wasIdle && awaiting {
		select {
		case s.awaiting <- struct{}{}:
		default:
		}
	}
}

// MonitorLiveness closes a dialled connection whose server has lost its state, long before the
// idle timeout. It returns when the connection ends. probe is a datagram that the server discards.
//
// A restarted server answers a probe of 64 bytes with a stateless reset. That fails if its key has
// changed or congestion control blocks the probe. So a connection is also closed if it stays
// silent while the server answers version queries, which cost it no state and no cryptography.
func (s *Session) MonitorLiveness(probe []byte) {
	m := livenessMonitor{Session: s, probe: probe, sending: semaphore.NewWeighted(1)}
	for silence := time.Duration(0); s.QUIC.Context().Err() == nil; {
		packetCount := m.getPacketCount()
		if s.isIdle.Load() {
			select {
			case <-time.After(idleCheckInterval):
				if silence += idleCheckInterval; m.getPacketCount() != packetCount {
					silence = 0
				} else if silence >= clientKeepAlivePeriod {
					m.sendProbe()
				}
			case <-s.awaiting:
				silence = 0
			case <-s.QUIC.Context().Done():
			}
		} else if m.staysSilent(packetCount, awaitingProbeInterval) && m.isConnectionLost(packetCount) {
			_ = s.QUIC.CloseWithError(0, "the server is reachable, but does not answer on this connection")
		}
	}
}

type livenessMonitor struct {
	*Session
	probe   []byte
	sending *semaphore.Weighted // held while a probe waits for congestion control
}

func (m livenessMonitor) getPacketCount() uint64 { return m.QUIC.ConnectionStats().PacketsReceived }

// staysSilent waits, and reports whether the client still awaits the server and has received only packetCount packets.
func (m livenessMonitor) staysSilent(packetCount uint64, duration time.Duration) bool {
	select {
	case <-time.After(duration):
		return m.getPacketCount() == packetCount && !m.isIdle.Load()
	case <-m.QUIC.Context().Done():
		return false
	}
}

// isConnectionLost probes until a packet arrives, or the server is known to be reachable without one.
func (m livenessMonitor) isConnectionLost(packetCount uint64) bool {
	timeout := max(minProbeTimeout, 3*m.QUIC.ConnectionStats().LatestRTT)
	isReachable := false
	for confirmations := 0; ; {
		m.sendProbe()
		if !m.staysSilent(packetCount, timeout) {
			return false
		}
		if !isReachable {
			confirmations = 0
		} else if confirmations++; confirmations == requiredConfirmations {
			return true
		}
		isReachable = answersVersionQuery(m.QUIC.Context(), m.QUIC.RemoteAddr(), 2*timeout)
	}
}

func (m livenessMonitor) sendProbe() {
	if !m.sending.TryAcquire(1) {
		return
	}
	go func() {
		if m.Web != nil {
			_ = m.Web.SendDatagram(m.probe)
		} else {
			_ = m.QUIC.SendDatagram(m.probe)
		}
		m.sending.Release(1)
	}()
}

// answersVersionQuery reports whether a QUIC server listens at an address. It sends a packet of a
// reserved version, to which a server responds with Version Negotiation (RFC 9000, section 6.1).
func answersVersionQuery(ctx context.Context, server net.Addr, timeout time.Duration) bool {
	conn, err := ListenPacket(":0")
	if err != nil {
		return false
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	id := make([]byte, 1+8) // a connection ID after its length
	id[0] = 8
	rand.Read(id[1:])
	ids := slices.Concat(id, id) // destination and source, which the response swaps
	packet := make([]byte, initialPacketSize)
	copy(packet, slices.Concat([]byte{0xc0, 0x0a, 0x0a, 0x0a, 0x0a}, ids))
	if _, err := conn.WriteTo(packet, server); err != nil {
		return false
	}
	_ = conn.SetReadDeadline(time.Now().Add(timeout))
	n, _, err := conn.ReadFrom(packet)
	expected := slices.Concat([]byte{0, 0, 0, 0}, ids) // version 0
	return err == nil && n > len(expected) && slices.Equal(packet[1:1+len(expected)], expected)
}
