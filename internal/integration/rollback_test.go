package integration

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// restoreServer restarts the server on a backup, in which it appends an entry before any client has connected.
func (f *fixture) restoreServer(backup acp.Store, id acp.ADID, text string) {
	f.setOffline(true)
	f.options.Store = backup
	f.restartServer()
	_, err := f.server.Dialog(id).Append(f.ctx, acp.Text(text))
	require.NoError(f, err)
	f.setOffline(false)
	time.Sleep(acp.T2)
}

// describeStoredEvents returns the entries and rollbacks that a new reader gets before it has to wait.
func (f *fixture) describeStoredEvents(d *acp.Dialog, after uint64) (events []string) {
	for event, err := range d.Events(f.ctx, after) {
		require.NoError(f, err)
		switch event := event.(type) {
		case acp.Entry:
			events = append(events, fmt.Sprintf("%d %s", event.Seq, event.Body))
		case acp.Rollback:
			events = append(events, fmt.Sprintf("rollback %d-%d", event.First, event.Last))
		case acp.StateChange:
			return events
		}
	}
	return events
}

func TestReaderThatResumesGetsTheRollbackThatItMissed(t *testing.T) {
	for _, name := range []string{"the same client", "a restarted client", "another process"} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
				options := acp.ClientOptions{Store: acp.NewMemoryStore()}
				client := f.newClient(options)
				d := f.initiate(client)
				f.ask(d, "kept")
				backup := copyDialog(f, d.ID())
				f.ask(d, "lost")
				f.restoreServer(backup, d.ID(), "fork")
				if name == "a restarted client" {
					client.Close()
				}
				if name != "the same client" {
					var err error
					d, err = f.newClient(options).Open(f.ctx, d.ID())
					require.NoError(f, err)
				}

				for range 2 { // each reader is told
					assert.Equal(f, []string{"rollback 3-4", "3 fork", "4 lost", "5 lost"}, f.describeStoredEvents(d, 4))
				}
				assert.Equal(f, []string{"rollback 3-3", "3 fork", "4 lost", "5 lost"}, f.describeStoredEvents(d, 3))
				assert.Equal(f, []string{"3 fork", "4 lost", "5 lost"}, f.describeStoredEvents(d, 2), "this reader saw no lost entry")
				assert.Empty(f, f.describeStoredEvents(d, 5), "this reader has read past the rollback")
			})
		})
	}
}

func TestReaderThatMissedTwoRollbacksReturnsToTheEarlier(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		var backups []acp.Store
		for i := range 4 {
			backups = append(backups, copyDialog(f, d.ID()))
			_, err := f.server.Dialog(d.ID()).Append(f.ctx, acp.Text(fmt.Sprint("note ", i+1)))
			require.NoError(f, err)
		}
		time.Sleep(time.Second)
		f.restoreServer(backups[2], d.ID(), "first fork")
		f.restoreServer(backups[1], d.ID(), "second fork")
		assert.Equal(f, []string{"rollback 2-4", "2 second fork"}, f.describeStoredEvents(d, 4))
	})
}
