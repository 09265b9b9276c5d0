package acphttp

import (
	"net/http"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/quota"
)

const (
	// freeBytes is how much of a reservation is not counted, so that a small request is never refused.
	freeBytes = 64 << 10
	allOwners = ""
)

// A memoryBudget bounds what the requests of one owner, and of all, hold in memory.
type memoryBudget struct {
	subject                string
	ownerLimit, totalLimit int64
	usedBytes              quota.Counter[acp.Identity] // allOwners has the total
}

// A reservation is one request's share of a budget.
type reservation struct {
	budget *memoryBudget
	owner  acp.Identity
	size   int
}

// grow raises the reservation to at least size bytes. It fails if that exceeds a limit.
func (r *reservation) grow(size int) error {
	growth, b := size-freeBytes-r.size, r.budget
	if growth <= 0 {
		return nil
	}
	r.size += growth
	ownerBytes, totalBytes := b.usedBytes.Add(r.owner, growth), b.usedBytes.Add(allOwners, growth)
	if int64(ownerBytes) > b.ownerLimit || int64(totalBytes) > b.totalLimit {
		return newError(http.StatusTooManyRequests, "an owner may have %d bytes of %s in memory at once, and all owners %d", b.ownerLimit, b.subject, b.totalLimit)
	}
	return nil
}

func (r *reservation) release() {
	if r.size > 0 {
		r.budget.usedBytes.Add(r.owner, -r.size)
		r.budget.usedBytes.Add(allOwners, -r.size)
		r.size = 0
	}
}
