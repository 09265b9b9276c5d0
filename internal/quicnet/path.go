package quicnet

import (
	"context"
	"time"

	"github.com/quic-go/quic-go"
	"golang.org/x/sync/semaphore"
)

// toleratedQueueDelay is the part of a path's queueing delay that is left to the response timeout.
const toleratedQueueDelay = time.Second

// WaitForQueue waits until what a client has just written has nearly passed the queues on the path.
// Congestion control fills a deep buffer on a slow link with seconds of data, and a client
// starts its response timeout when Send returns. On a server, and on most paths, it returns at once.
func (s *Session) WaitForQueue(ctx context.Context) {
	if s.paths == nil {
		return
	}
	stats := s.QUIC.ConnectionStats()
	if delay := stats.LatestRTT - stats.MinRTT - toleratedQueueDelay; delay > 0 {
		select {
		case <-time.After(delay):
		case <-ctx.Done():
		}
	}
}

// paths is the state of migration.
type paths struct {
	busy    *semaphore.Weighted // held while moving
	current *quic.Path          // nil on the first
}

// Migrate moves a connection that was dialled to a new socket, once the server has answered there.
func (s *Session) Migrate(ctx context.Context) error {
	if s.paths.busy.Acquire(ctx, 1) != nil {
		return context.Cause(ctx)
	}
	defer s.paths.busy.Release(1)
	sock, err := openSocket(":0")
	if err != nil {
		return err
	}
	// Closing a socket that the connection has ever used would end it.
	context.AfterFunc(s.QUIC.Context(), func() { sock.Close() })
	path, err := s.QUIC.AddPath(sock.Transport)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.QUIC.Context(), cancel)()
	if err = path.Probe(ctx); err == nil {
		err = path.Switch()
	}
	if err != nil {
		path.Close()
		return err
	}
	if s.paths.current != nil {
		s.paths.current.Close() // frees its connection ID for a later path
	}
	s.paths.current = path
	return nil
}
