package postgres

import (
	"context"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"golang.org/x/crypto/chacha20poly1305"

	"github.com/acp/acp/internal/sqlstore"
	"github.com/acp/acp/internal/wait"
)

const (
	maxWaitingNotices = 4096
	// maxPackedSize is the most bytes that, encrypted and in base64, are below PostgreSQL's limit of 8000.
	maxPackedSize = 5997 - chacha20poly1305.NonceSizeX - chacha20poly1305.Overhead
	// noticeBatchInterval lets notices gather between statements: each wakes the backend of every subscriber, and takes a lock that all share.
	noticeBatchInterval = 2 * time.Millisecond
	reconnectDelay      = 250 * time.Millisecond
)

// A bus is the state of the store's notifications.
type bus struct {
	channel    string
	cipher     cipher.AEAD
	notices    chan pendingNotice
	generation atomic.Int64 // subscribers reconnect when it changes
}

type pendingNotice struct {
	address uint64 // 0 for all subscribers
	data    []byte
}

// formatChannel returns the name of the channel of an address, or for 0 of the one that all subscribers share.
func (b *bus) formatChannel(address uint64) string {
	if address == 0 {
		return b.channel
	}
	return fmt.Sprintf("%s_%x", b.channel, address)
}

// initialize derives the key and the channel's name from the store's secret,
// so a role that cannot read the secret does not see when notices are sent either.
func (b *bus) initialize(secret []byte, schema string) error {
	derived, err := hkdf.Key(sha256.New, secret, nil, "acp notices "+schema, chacha20poly1305.KeySize+16)
	if err != nil {
		return err
	}
	b.channel = "acp_" + hex.EncodeToString(derived[chacha20poly1305.KeySize:])
	b.notices = make(chan pendingNotice, maxWaitingNotices)
	b.cipher, err = chacha20poly1305.NewX(derived[:chacha20poly1305.KeySize])
	return err
}

// encryptPayload returns a random nonce and the ciphertext of packed notices, in base64.
func (b *bus) encryptPayload(packed []byte) string {
	nonce := make([]byte, chacha20poly1305.NonceSizeX)
	_, _ = rand.Read(nonce) // it never fails
	return base64.StdEncoding.EncodeToString(b.cipher.Seal(nonce, nonce, packed, nil))
}

// decryptPayload returns the packed notices in a payload, or nil if it is not authentic.
func (b *bus) decryptPayload(payload string) []byte {
	sealed, err := base64.StdEncoding.DecodeString(payload)
	if err != nil || len(sealed) < chacha20poly1305.NonceSizeX {
		return nil
	}
	packed, _ := b.cipher.Open(nil, sealed[:chacha20poly1305.NonceSizeX], sealed[chacha20poly1305.NonceSizeX:], nil)
	return packed
}

// Publish implements [acp.Bus]. A notice is dropped if 4,096 are waiting.
func (s *Store) Publish(notice []byte) { s.PublishTo(0, notice) }

// PublishTo implements [acp.AddressedBus], with a channel for each address.
func (s *Store) PublishTo(address uint64, notice []byte) {
	select {
	case s.bus.notices <- pendingNotice{address, notice}:
	default:
	}
}

// sendNotices packs the waiting notices into few notifications: each notice after its length in two bytes.
func (s *Store) sendNotices() {
	for wait.For(s.open, noticeBatchInterval) {
		var channels, payloads []string
		packed := map[uint64][]byte{}
		flush := func(address uint64) {
			channels, payloads = append(channels, s.bus.formatChannel(address)), append(payloads, s.bus.encryptPayload(packed[address]))
			delete(packed, address)
		}
		for range max(1, len(s.bus.notices)) {
			select {
			case <-s.open.Done():
				return
			case n := <-s.bus.notices:
				if len(packed[n.address])+2+len(n.data) > maxPackedSize {
					flush(n.address)
				}
				packed[n.address] = append(binary.BigEndian.AppendUint16(packed[n.address], uint16(len(n.data))), n.data...)
			}
		}
		for address := range packed {
			flush(address)
		}
		_ = s.query(s.open, "SELECT pg_notify(c, p) FROM unnest($1::text[], $2::text[]) AS u (c, p)", []any{channels, payloads}, []any{nil}, nil)
	}
}

// Subscribe implements [acp.Bus], on a connection of its own. Through a pooler in transaction mode it receives nothing.
func (s *Store) Subscribe(ctx context.Context, take func(notice []byte)) { s.SubscribeAt(ctx, 0, take) }

// SubscribeAt implements [acp.AddressedBus], as [Store.Subscribe] does.
func (s *Store) SubscribeAt(ctx context.Context, address uint64, take func(notice []byte)) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.open, cancel)()
	if s.pooler == transactionPooler {
		<-ctx.Done()
		return
	}
	onNotification := func(_ *pgconn.PgConn, n *pgconn.Notification) {
		for packed := s.bus.decryptPayload(n.Payload); len(packed) >= 2; {
			end := 2 + int(binary.BigEndian.Uint16(packed))
			if end > len(packed) {
				return
			}
			take(packed[2:end:end])
			packed = packed[end:]
		}
	}
	for s.listen(ctx, address, onNotification); wait.For(ctx, reconnectDelay); {
		s.listen(ctx, address, onNotification)
	}
}

// listen returns when ctx ends, the connection fails or the store reconnects.
func (s *Store) listen(ctx context.Context, address uint64, onNotification pgconn.NotificationHandler) {
	generation, config := s.bus.generation.Load(), s.pool.Config()
	config.ConnConfig.OnNotification = onNotification
	if config.BeforeConnect != nil && config.BeforeConnect(ctx, config.ConnConfig) != nil {
		return
	}
	conn, err := pgconn.ConnectConfig(ctx, &config.ConnConfig.Config)
	if err != nil {
		return
	}
	defer conn.Close(ctx)
	for ctx.Err() == nil && s.bus.generation.Load() == generation {
		// Repeating LISTEN detects a connection that was lost without a reset.
		listenCtx, cancel := context.WithTimeout(ctx, sqlstore.Timeout)
		err := conn.Exec(listenCtx, "LISTEN "+s.bus.channel+"; LISTEN "+s.bus.formatChannel(address)).Close()
		cancel()
		waitCtx, cancel := context.WithTimeout(ctx, failoverTimeout)
		for err == nil {
			err = conn.WaitForNotification(waitCtx)
		}
		cancel()
		if conn.IsClosed() || !pgconn.Timeout(err) {
			return
		}
	}
}
