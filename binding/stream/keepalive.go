package stream

import (
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/libp2p/go-yamux/v5"
)

// How long each end lets a connection be silent before it sends a ping.
const (
	awaitingPingInterval = 15 * time.Second // a client that waits for the server
	serverPingInterval   = 25 * time.Second // well within the idle timeout of a proxy
	idlePingInterval     = 30 * time.Second // any other client, for which the server's pings normally come first

	pingTimeout = 20 * time.Second
	// pingGranularity rounds the times of a server's pings, so that it wakes once for many connections.
	pingGranularity = time.Second
)

// A keepAlive pings a silent peer, and closes the connection if that stays silent for pingTimeout.
type keepAlive struct {
	mux      *yamux.Session
	source   *frameReader
	conn     io.Closer
	isClient bool
	isIdle   atomic.Bool // the client does not wait for the server

	mu        sync.Mutex
	timer     *time.Timer
	isStopped bool
}

// scheduleCheck sets the timer, and returns false if a ping is due already.
func (k *keepAlive) scheduleCheck() bool {
	lastReceiveTime := k.source.getLastReceiveTime()
	due := lastReceiveTime.Add(awaitingPingInterval) // also for an idle client, which may be waiting by then
	if !k.isClient {
		due = lastReceiveTime.Add(serverPingInterval)
		due = due.Add(-due.Sub(due.Truncate(pingGranularity))) // unlike Truncate, keeps the monotonic reading
	} else if k.isIdle.Load() && time.Until(due) <= 0 {
		due = lastReceiveTime.Add(idlePingInterval)
	}
	delay := time.Until(due)
	k.mu.Lock()
	defer k.mu.Unlock()
	if delay > 0 && !k.isStopped {
		k.timer = time.AfterFunc(delay, k.check)
	}
	return delay > 0 || k.isStopped
}

func (k *keepAlive) check() {
	for !k.scheduleCheck() {
		lastReceiveTime := k.source.getLastReceiveTime()
		if _, err := k.mux.Ping(); err != nil && k.source.getLastReceiveTime().Equal(lastReceiveTime) {
			k.source.failure.Store(new(error(yamux.ErrKeepAliveTimeout)))
			k.conn.Close()
			return
		}
	}
}

func (k *keepAlive) stop() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.isStopped = true; k.timer != nil {
		k.timer.Stop()
	}
}
