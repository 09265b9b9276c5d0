//go:build !js

package accept

import (
	"context"
	"crypto/tls"
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	handshakesPerProcessor = 8
	// maxSlotTime is how long a handshake counts at most, from when it is scheduled. After that it
	// waits for its client, not for the processor, and must not keep other clients out.
	maxSlotTime = 10 * time.Millisecond
	// maxQueueTime is below the time after which a client gives a handshake up.
	maxQueueTime   = 6 * time.Second
	maxQueueLength = 2048
)

// ErrOverloaded refuses a handshake that a [HandshakeLimiter] has no capacity for.
var ErrOverloaded = errors.New("acp: too many TLS handshakes are waiting")

// A HandshakeLimiter bounds a listener's concurrent TLS handshakes, so that a burst of them leaves
// processor time for established connections. The rest wait in order, before any cryptography.
type HandshakeLimiter struct {
	slots       *semaphore.Weighted
	queueLength atomic.Int32
}

// NewHandshakeLimiter returns a limiter for one listener.
func NewHandshakeLimiter() *HandshakeLimiter {
	return &HandshakeLimiter{slots: semaphore.NewWeighted(int64(handshakesPerProcessor * runtime.GOMAXPROCS(0)))}
}

// IsFull reports whether a further handshake would be refused.
func (l *HandshakeLimiter) IsFull() bool { return l.queueLength.Load() >= maxQueueLength }

// Apply returns a copy of a server's conf whose handshakes are limited.
func (l *HandshakeLimiter) Apply(conf *tls.Config) *tls.Config {
	limited := conf.Clone()
	limited.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		if err := l.acquireSlot(hello.Context()); err != nil || conf.GetConfigForClient == nil {
			return nil, err
		}
		return conf.GetConfigForClient(hello)
	}
	return limited
}

// acquireSlot waits for a slot, and holds it until the handshake's context ends or for maxSlotTime.
func (l *HandshakeLimiter) acquireSlot(handshake context.Context) error {
	defer l.queueLength.Add(-1)
	if l.queueLength.Add(1) > maxQueueLength {
		return ErrOverloaded
	}
	queued, cancel := context.WithTimeout(handshake, maxQueueTime)
	defer cancel()
	if l.slots.Acquire(queued, 1) != nil {
		return ErrOverloaded
	}
	held, stop := context.WithTimeout(handshake, maxSlotTime)
	context.AfterFunc(held, func() {
		stop()
		l.slots.Release(1)
	})
	return nil
}
