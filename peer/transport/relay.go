package transport

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"io"
	"net"
	"strings"
	"sync"

	"github.com/quic-go/quic-go"
	"golang.org/x/sync/errgroup"
)

// maxCircuits is how many guests a relay joins to one host at once.
const maxCircuits = 256

// RelayOptions configure a relay. The zero value is ready to use.
type RelayOptions struct {
	// Hosts are the keys of the only hosts that may register. If there are
	// none, any may.
	Hosts []ed25519.PublicKey
}

// A Relay introduces guests to hosts that they cannot reach directly, and
// carries their traffic if no hole can be punched. It learns addresses, the
// keys of hosts, and how much is sent; what it carries is TLS between the two.
type Relay struct {
	allowed    map[string]bool
	socket     *socket
	stop       context.CancelFunc
	done       chan struct{}
	copyStream func(io.Writer, io.Reader) (int64, error)

	mu    sync.Mutex
	hosts map[string]*quic.Conn
}

// ListenRelay starts a relay on the UDP address addr.
func ListenRelay(addr string, opts *RelayOptions) (*Relay, error) {
	return listenRelay(addr, cmp.Or(opts, &RelayOptions{}), io.Copy)
}

func listenRelay(addr string, opts *RelayOptions, copyStream func(io.Writer, io.Reader) (int64, error)) (*Relay, error) {
	config, err := newTLS(nil)
	if err != nil {
		return nil, err
	}
	udp, err := net.ListenPacket("udp", addr)
	if err != nil {
		return nil, err
	}
	r := &Relay{
		allowed:    map[string]bool{},
		socket:     &socket{Transport: newQUICTransport(udp)},
		done:       make(chan struct{}),
		copyStream: copyStream,
		hosts:      map[string]*quic.Conn{},
	}
	for _, key := range opts.Hosts {
		r.allowed[encodeKey(key)] = true
	}
	ln, err := r.socket.Listen(withALPN(config, relayALPN), quicConfig(1))
	if err != nil {
		r.socket.close()
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	r.stop = stop
	go func() {
		defer close(r.done)
		serveQUIC(ctx, ln, func(conn *quic.Conn) {
			if err := r.serve(conn); err != nil {
				closeQUIC(conn, err.Error())
			}
		})
	}()
	return r, nil
}

// Addr returns the UDP address listened on.
func (r *Relay) Addr() net.Addr { return r.socket.Conn.LocalAddr() }

// Close ends the relay and the connections that it carries. Punched ones continue.
func (r *Relay) Close() error {
	r.stop()
	<-r.done
	r.socket.close()
	return nil
}

// serve answers the one request of conn: "host", or "join KEY".
func (r *Relay) serve(conn *quic.Conn) error {
	st, err := acceptStream(conn.Context(), conn)
	if err != nil {
		return err
	}
	request, err := readLine(st)
	if err != nil {
		return err
	}
	if key, ok := strings.CutPrefix(request, "join "); ok {
		return r.join(st, key)
	}
	if request != "host" {
		return errors.New("unknown request")
	}
	return r.register(st)
}

// register files a host under the key that it proved, so none can take another's place.
func (r *Relay) register(host *stream) error {
	key := encodeKey(getPeerKey(host.conn.ConnectionState().TLS))
	if len(r.allowed) > 0 && !r.allowed[key] {
		return errors.New("this relay does not serve the host " + key)
	}
	r.mu.Lock()
	r.hosts[key] = host.conn
	r.mu.Unlock()
	defer func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.hosts[key] == host.conn {
			delete(r.hosts, key)
		}
	}()
	if err := writeLine(host, "ok"); err != nil {
		return err
	}
	<-host.conn.Context().Done()
	return nil
}

func (r *Relay) join(guest *stream, key string) error {
	r.mu.Lock()
	conn := r.hosts[key]
	r.mu.Unlock()
	if conn == nil {
		return errors.New("the host is not at this relay")
	}
	s, err := conn.OpenStream()
	if err != nil {
		return errors.New("the host takes no more guests")
	}
	host := &stream{Stream: s, conn: conn, shared: true}
	defer host.Close()
	if err := errors.Join(writeLine(host, guest.RemoteAddr().String()), writeLine(guest, host.RemoteAddr().String())); err != nil {
		return err
	}
	var both sync.WaitGroup
	both.Go(func() {
		_, _ = r.copyStream(guest, host)
		guest.Stream.Close()
		guest.linger()
		guest.Close()
	})
	_, _ = r.copyStream(host, guest)
	host.Close()
	both.Wait()
	return nil
}

// serveQUIC runs serve for each connection, and closes it afterwards. When ctx
// ends it closes them all, and returns once every serve has.
func serveQUIC(ctx context.Context, ln *quic.Listener, serve func(*quic.Conn)) {
	var all errgroup.Group
	all.SetLimit(maxConns)
	for {
		conn, err := acceptQUIC(ctx, ln)
		if err != nil {
			_ = all.Wait()
			return
		}
		started := all.TryGo(func() error {
			defer closeQUIC(conn, "")
			defer context.AfterFunc(ctx, func() { closeQUIC(conn, "shutting down") })()
			serve(conn)
			return nil
		})
		if !started {
			closeQUIC(conn, "too many connections")
		}
	}
}
