package streams

import (
	"sync"
	"time"
)

// An IdleTimer ends a read that has waited too long, for an [IdleReader]. It sets a deadline only then:
// under one, quic-go and yamux allocate a timer for each read. It serves one stream, one read at a time.
type IdleTimer struct {
	timer        *time.Timer
	interruption sync.WaitGroup
}

// A DeadlineReader is a stream whose blocked Read a deadline ends.
type DeadlineReader interface {
	Read(p []byte) (int, error)
	SetReadDeadline(time.Time) error
}

// Read reads stream as if it had a deadline after timeout. It clears any deadline that it has set.
func (t *IdleTimer) Read(stream DeadlineReader, p []byte, timeout time.Duration) (int, error) {
	t.interruption.Add(1)
	if t.timer == nil {
		t.timer = time.AfterFunc(timeout, func() {
			_ = stream.SetReadDeadline(time.Now())
			t.interruption.Done()
		})
	} else {
		t.timer.Reset(timeout)
	}
	n, err := stream.Read(p)
	if t.timer.Stop() {
		t.interruption.Done()
		return n, err
	}
	t.interruption.Wait()
	t.timer = nil // an idle stream needs none
	_ = stream.SetReadDeadline(time.Time{})
	return n, err
}
