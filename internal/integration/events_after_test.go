package integration

import (
	"fmt"
	"iter"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// forkDialog returns a dialog whose entries 3 and 4 were rolled back, and the positions that it had before that, by Sequence.
// Its log is then "kept", "kept", "fork", "lost", "lost".
func (f *fixture) forkDialog(client *acp.Client) (*acp.Dialog, map[uint64]acp.Position) {
	d := f.initiate(client)
	f.ask(d, "kept")
	backup := copyDialog(f, d.ID())
	f.ask(d, "lost")
	positions := f.getPositions(d)
	f.restoreServer(backup, d.ID(), "fork")
	return d, positions
}

func (f *fixture) getPositions(d *acp.Dialog) map[uint64]acp.Position {
	positions := map[uint64]acp.Position{}
	for e, err := range d.History(f.ctx, acp.Range{}) {
		require.NoError(f, err)
		positions[e.Seq] = e.Position()
	}
	return positions
}

// readPage describes the events up to the first StateChange, or up to pageSize entries, and returns the last Sequence among them.
func (f *fixture) readPage(events iter.Seq2[acp.Event, error], pageSize int) (page []string, lastSeq uint64) {
	for event, err := range events {
		require.NoError(f, err)
		switch event := event.(type) {
		case acp.Entry:
			page, lastSeq = append(page, fmt.Sprintf("%d %s", event.Seq, event.Body)), event.Seq
			pageSize--
		case acp.Rollback:
			page = append(page, fmt.Sprintf("rollback %d-%d", event.First, event.Last))
		default:
			pageSize = 0
		}
		if pageSize == 0 {
			break
		}
	}
	return page, lastSeq
}

func TestEventsAfterReportsARollbackOnlyForALostEntry(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, old := f.forkDialog(f.newClient(acp.ClientOptions{}))
		current := f.getPositions(d)
		for name, c := range map[string]struct {
			last     acp.Position
			expected []string
		}{
			"the start":         {acp.Position{}, []string{"1 kept", "2 kept", "3 fork", "4 lost", "5 lost"}},
			"a kept entry":      {old[2], []string{"3 fork", "4 lost", "5 lost"}},
			"a lost entry":      {old[3], []string{"rollback 3-3", "3 fork", "4 lost", "5 lost"}},
			"the lost tail":     {old[4], []string{"rollback 3-4", "3 fork", "4 lost", "5 lost"}},
			"a replacement":     {current[3], []string{"4 lost", "5 lost"}},
			"the tail":          {current[5], nil},
			"no digest":         {acp.Position{Seq: 4}, []string{"rollback 3-4", "3 fork", "4 lost", "5 lost"}},
			"a digest mismatch": {acp.Position{Seq: 2, Hash: old[1].Hash}, []string{"rollback 1-2", "1 kept", "2 kept", "3 fork", "4 lost", "5 lost"}},
		} {
			page, _ := f.readPage(d.EventsAfter(f.ctx, c.last), 10)
			assert.Equal(f, c.expected, page, name)
		}
	})
}

func TestReaderThatPagesBySequenceGetsARollbackOnce(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, _ := f.forkDialog(f.newClient(acp.ClientOptions{}))
		var events, page []string
		after := uint64(4)
		for range 3 {
			page, after = f.readPage(d.Events(f.ctx, after), 1)
			events = append(events, page...)
		}
		assert.Equal(f, []string{"rollback 3-4", "3 fork", "4 lost", "5 lost"}, events)
	})
}
