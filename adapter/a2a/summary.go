package acpa2a

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/acp/acp"
)

const (
	// maxCachedTasks bounds a summaryCache to about 24 MiB.
	maxCachedTasks = 500_000
	// dialogOverhead is how many tasks a dialog counts for, besides its own.
	dialogOverhead = 6
)

// A taskSummary is what orders, filters and counts a task in a list. It has no content.
type taskSummary struct {
	seq   uint64
	state a2a.TaskState
	time  time.Time
}

// A logVersion determines the tasks of a dialog, since the tail's digest covers all entries.
type logVersion struct {
	tail         acp.Position
	minSeq       uint64
	isTerminated bool
}

type dialogSummary struct {
	version logVersion
	tasks   []taskSummary
}

// A summaryCache saves reading the logs that have not changed since they were last listed.
type summaryCache struct {
	mu        sync.Mutex
	dialogs   *simplelru.LRU[acp.ADID, dialogSummary]
	taskCount int
}

func newSummaryCache() *summaryCache {
	c := new(summaryCache)
	c.dialogs, _ = simplelru.NewLRU(math.MaxInt, func(_ acp.ADID, removed dialogSummary) { // it fails only for a size <= 0
		c.taskCount -= dialogOverhead + len(removed.tasks)
	})
	return c
}

// listTasks returns the tasks of a dialog, in no order. The caller must not change them.
func (c *summaryCache) listTasks(ctx context.Context, d *acp.CallerDialog) ([]taskSummary, error) {
	info, err := d.Info(ctx) // it asks the Authorizer, which the cache must not bypass
	if err != nil {
		return nil, err
	}
	summary := dialogSummary{version: logVersion{info.Tail, info.MinSeq, info.Terminated}}
	c.mu.Lock()
	cached, isCached := c.dialogs.Get(info.ID)
	c.mu.Unlock()
	if isCached && cached.version == summary.version {
		return cached.tasks, nil
	}
	index, err := readIndex(ctx, d, acp.Range{To: info.Tail.Seq})
	if err != nil {
		return nil, err
	}
	if info.Terminated {
		index.endTasks()
	}
	summary.tasks = make([]taskSummary, 0, len(index.tasks))
	for _, record := range index.tasks {
		summary.tasks = append(summary.tasks, taskSummary{record.seq, record.state, record.time})
	}
	if index.last == info.Tail { // or else the log has changed since info
		c.add(info.ID, summary)
	}
	return summary.tasks, nil
}

func (c *summaryCache) add(id acp.ADID, summary dialogSummary) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dialogs.Remove(id)
	c.dialogs.Add(id, summary)
	for c.taskCount += dialogOverhead + len(summary.tasks); c.taskCount > maxCachedTasks; {
		c.dialogs.RemoveOldest()
	}
}
