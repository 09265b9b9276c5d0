package peer

import (
	"hash/maphash"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

var hashSeed = maphash.MakeSeed()

func hashID(id string) uint64 { return maphash.String(hashSeed, id) }

// An idRecord describes the last use of a message ID. It holds seeded hashes, so its size is constant.
type idRecord struct {
	usedAt   int64  // Unix nanoseconds; 0 for a message of a restored task
	signedAt int64  // Unix nanoseconds; the latest of all received frames with the ID
	seq      uint64 // server_seq
	task     uint64 // hash of task_id
	content  uint64 // hash of the role, the parts and the other IDs
}

func newIDRecord(f *frame, now time.Time) idRecord {
	var content maphash.Hash
	content.SetSeed(hashSeed)
	maphash.WriteComparable(&content, [...]string{f.Type, string(f.Role), f.TaskID, f.ContextID})
	for _, p := range f.Parts {
		maphash.WriteComparable(&content, [...]string{p.Type, p.URL, p.MediaType, p.Filename})
		maphash.WriteComparable(&content, [...]uint64{maphash.Bytes(hashSeed, p.Content), maphash.Bytes(hashSeed, p.Extra)})
	}
	return idRecord{usedAt: now.UnixNano(), seq: f.parseSeq(), task: hashID(f.TaskID), content: content.Sum64()}
}

func (r idRecord) isInWindow(now time.Time) bool {
	return now.UnixNano()-r.usedAt <= int64(dedupWindow)
}

// An idCache holds the records of recently used message IDs. The zero value is empty.
type idCache struct {
	records *simplelru.LRU[uint64, idRecord]
	// maxEvictedSignedAt is the greatest signedAt of an evicted record.
	maxEvictedSignedAt int64
}

func (c *idCache) get(id string) (idRecord, bool) {
	if c.records == nil {
		return idRecord{}, false
	}
	return c.records.Peek(hashID(id))
}

func (c *idCache) remove(id string) {
	if c.records != nil {
		c.records.Remove(hashID(id))
	}
}

// put stores a record, and evicts those beyond minCachedIDs that have left the window.
func (c *idCache) put(id string, record idRecord, now time.Time) {
	if c.records == nil {
		c.records, _ = simplelru.NewLRU(maxCachedIDs, func(_ uint64, evicted idRecord) { // fails only for a size <= 0
			c.maxEvictedSignedAt = max(c.maxEvictedSignedAt, evicted.signedAt)
		})
	}
	c.records.Add(hashID(id), record)
	for c.records.Len() > minCachedIDs {
		if _, oldest, _ := c.records.GetOldest(); oldest.isInWindow(now) {
			return
		}
		c.records.RemoveOldest()
	}
}
