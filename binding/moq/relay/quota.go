package relay

import (
	"fmt"
	"sync"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/moqt"
	"github.com/acp/acp/internal/moqt/wire"
)

// maxAssets bounds the asset tracks between the relay and one agent.
const maxAssets = 512

// A quota allocates slots on the one session with an agent. No identity gets more than half.
type quota struct {
	resourceName string
	capacity     int

	mu        sync.Mutex
	usedCount int
	held      map[acp.Identity]int
}

func newQuota(resourceName string, capacity int) *quota {
	return &quota{resourceName: resourceName, capacity: capacity, held: make(map[acp.Identity]int)}
}

// acquire holds a slot until release is called, or fails with EXCESSIVE_LOAD.
func (q *quota) acquire(identity acp.Identity) (release func(), err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.held[identity] == q.capacity/2:
		return nil, moqt.Refuse(wire.ExcessiveLoad, fmt.Sprintf("at the relay, one client may have %d %s with an agent at a time", q.capacity/2, q.resourceName))
	case q.usedCount == q.capacity:
		return nil, moqt.Refuse(wire.ExcessiveLoad, fmt.Sprintf("the relay carries at most %d %s for one agent at a time", q.capacity, q.resourceName))
	}
	q.usedCount++
	q.held[identity]++
	return func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.usedCount--
		if q.held[identity]--; q.held[identity] == 0 {
			delete(q.held, identity)
		}
	}, nil
}
