package integration

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	bt "github.com/acp/acp/internal/bindingtest"
)

const (
	stallDuration = 9 * time.Second
	shortTimeout  = 100 * time.Millisecond
)

// A stallingStore delays each commit by stallDuration while isStalled is set.
type stallingStore struct {
	acp.Store
	isStalled atomic.Bool
}

func (s *stallingStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if s.isStalled.Load() {
		time.Sleep(stallDuration)
	}
	return s.Store.Commit(ctx, writes)
}

// newStallingDialog returns an idle dialog whose client has a stallingStore.
func (f *fixture) newStallingDialog() (*acp.Dialog, *stallingStore) {
	store := &stallingStore{Store: acp.NewMemoryStore()}
	d := f.initiate(f.newClient(acp.ClientOptions{Store: store}))
	synctest.Wait()
	return d, store
}

// expectTimeout checks that call fails soon after shortTimeout, and returns its error.
func (f *fixture) expectTimeout(call func(context.Context) error) error {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.ctx, shortTimeout)
	defer cancel()
	start := time.Now()
	err := call(ctx)
	assert.ErrorIs(f, err, context.DeadlineExceeded)
	assert.Less(f, time.Since(start), 5*shortTimeout)
	return err
}

// getInputTexts returns the bodies of the inputs in the server's log.
func (f *fixture) getInputTexts(id acp.ADID) (texts []string) {
	f.Helper()
	for e, err := range acp.History(f.ctx, f.options.Store, id, acp.Range{}) {
		require.NoError(f, err)
		if e.Type == acp.Input {
			texts = append(texts, string(e.Body))
		}
	}
	return texts
}

func TestEventThatTimesOutBeforeItIsStoredDoesNotEnterTheLog(t *testing.T) {
	calls := map[string]func(context.Context, *acp.Dialog, acp.Content) error{
		"Send":   func(ctx context.Context, d *acp.Dialog, c acp.Content) error { _, err := d.Send(ctx, c); return err },
		"Append": func(ctx context.Context, d *acp.Dialog, c acp.Content) error { _, err := d.Append(ctx, c); return err },
		"Ask":    func(ctx context.Context, d *acp.Dialog, c acp.Content) error { _, err := d.Ask(ctx, c); return err },
	}
	for name, call := range calls {
		for network, isOffline := range map[string]bool{"online": false, "offline": true} {
			t.Run(name+" "+network, func(t *testing.T) {
				runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
					d, store := f.newStallingDialog()
					if isOffline {
						f.setOffline(true)
					}
					store.isStalled.Store(true)
					for _, text := range []string{"during its own commit", "behind another commit"} {
						err := f.expectTimeout(func(ctx context.Context) error { return call(ctx, d, acp.Text(text)) })
						assert.NotErrorIs(f, err, acp.ErrQueued)
					}
					store.isStalled.Store(false)
					if isOffline {
						time.Sleep(2 * stallDuration)
						f.setOffline(false)
					}

					assert.Equal(f, "next", f.ask(d, "next"))
					assert.Equal(f, []string{"next"}, f.getInputTexts(d.ID()))
					pending, err := d.Pending(f.ctx)
					require.NoError(f, err)
					assert.Empty(f, pending)
				})
			})
		}
	}
}

func TestAskThatTimesOutAfterItIsStoredStaysQueued(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, store := f.newStallingDialog()
		f.agent = acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
			store.isStalled.Store(true) // the client cannot store the reply
			return echoAgent(ctx, turn)
		})
		f.restartServer()
		time.Sleep(acp.T1)

		err := f.expectTimeout(func(ctx context.Context) error { _, err := d.Ask(ctx, acp.Text("stored")); return err })
		assert.ErrorIs(f, err, acp.ErrQueued)
		store.isStalled.Store(false)
		assert.Equal(f, "stored", string(f.waitForClosingEntry(d).Body))
		assert.Equal(f, []string{"stored"}, f.getInputTexts(d.ID()))
	})
}

func TestCancelKeepsItsDeadlineAndTakesEffectAfterAStall(t *testing.T) {
	runWithFixture(t, newHalfReplyAgent(make(chan error, 1)), acp.ServerOptions{}, func(f *fixture) {
		d, store := f.newStallingDialog()
		out := f.send(d, "go")
		time.Sleep(time.Second)

		store.isStalled.Store(true)
		_ = f.expectTimeout(func(ctx context.Context) error { _, err := d.Cancel(ctx, 1); return err })
		_ = f.expectTimeout(out.Cancel)
		store.isStalled.Store(false)

		_, err := out.Answer(f.ctx)
		assert.ErrorIs(f, err, acp.ErrCancelled)
	})
}

func TestEventsKeepsItsDeadlineDuringAStall(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, store := f.newStallingDialog()
		store.isStalled.Store(true)
		sendResult := bt.Go(func() error { _, err := d.Send(f.ctx, acp.Text("slow")); return err })
		synctest.Wait()

		_ = f.expectTimeout(func(ctx context.Context) (result error) {
			for _, err := range d.Events(ctx, 0) {
				result = errors.Join(result, err)
			}
			return result
		})
		store.isStalled.Store(false)
		require.NoError(f, <-sendResult)
		assert.Equal(f, "slow", string(f.waitForClosingEntry(d).Body))
	})
}

func TestComposeThatTimesOutLeavesNoDialog(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		store := &stallingStore{Store: acp.NewMemoryStore()}
		client := f.newClient(acp.ClientOptions{Store: store})
		store.isStalled.Store(true)
		_ = f.expectTimeout(func(ctx context.Context) error { _, err := client.Compose(ctx, address, nil); return err })
		store.isStalled.Store(false)
		time.Sleep(2 * stallDuration)

		for _, s := range []acp.Store{store, f.options.Store} {
			for info, err := range acp.Dialogs(f.ctx, s) {
				require.NoError(f, err)
				assert.Fail(f, "unexpected dialog", "%s", info.ID)
			}
		}
	})
}
