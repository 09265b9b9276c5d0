package runs

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestListingIsReadBack(t *testing.T) {
	waits := []ListedWait{
		{Run: 1, Name: "approve", Question: Content{Type: "text/plain", Body: []byte("OK?")}, Device: "phone", Problem: "expected yes or no"},
		{Run: 3, Name: "payment", Deadline: time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC), Seq: 4, Hash: [32]byte{4}},
	}
	parsed := ParseListing(FormatListing(waits), 9, [32]byte{9})
	waits[0].Seq, waits[0].Hash = 9, [32]byte{9}
	assert.Equal(t, waits, parsed)
}
