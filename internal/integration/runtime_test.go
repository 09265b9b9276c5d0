package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	bt "github.com/acp/acp/internal/bindingtest"
)

func TestStepsUnderStress(t *testing.T) {
	var runs atomic.Int32
	count := func(context.Context, string) (int32, error) {
		time.Sleep(time.Second)
		return runs.Add(1), nil
	}
	agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) (err error) {
		switch string(turn.Input.Body) {
		case "together":
			var steps errgroup.Group
			for i := range 20 {
				steps.Go(func() error { _, err := acp.Step(ctx, turn, fmt.Sprint("step", i), count); return err })
			}
			return steps.Wait()
		case "panic":
			_, err = acp.Step(ctx, turn, "p", func(context.Context, string) (int, error) { panic("secret") })
		case "cancel":
			<-ctx.Done()
			_, err = acp.Step(context.WithoutCancel(ctx), turn, "late", count)
			assert.ErrorIs(t, err, acp.ErrCancelled)
		}
		return err
	})
	runInMemory(t, agent, acp.Limits{}, func(f *meteredFixture) {
		d := f.initiate(f.newClient(nil))
		_, err := d.Ask(f.ctx, acp.Text("together"))
		require.NoError(f, err)
		assert.EqualValues(f, 20, runs.Load())
		_, err = d.Ask(f.ctx, acp.Text("panic"))
		require.ErrorContains(f, err, "the agent failed")
		input, err := d.Append(f.ctx, acp.Text("cancel"))
		require.NoError(f, err)
		synctest.Wait()
		_, err = d.Cancel(f.ctx, input.Seq)
		require.NoError(f, err)
		time.Sleep(acp.T1)
		assert.EqualValues(f, 20, runs.Load(), "a cancelled turn starts no step")
	})
}

// A delegationFixture is a parent that delegates to a child, which never answers, across a slow network of their own.
type delegationFixture struct {
	child            *acptest.Rig
	client           atomic.Pointer[acp.Client]
	runningTurnCount atomic.Int32 // the child's turns that are running
}

const childLatency = 10 * time.Millisecond

func runWithDelegation(t *testing.T, timeout time.Duration, test func(*meteredFixture, *delegationFixture)) {
	var delegation delegationFixture
	parent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		timeoutCtx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		_, err := t.Delegate(timeoutCtx, delegation.client.Load(), "child", acptest.Address, acp.Text("work"))
		<-ctx.Done()
		return err
	})
	runInMemory(t, parent, acp.Limits{}, func(f *meteredFixture) {
		delegation.child = acptest.Start(f.T, acp.AgentFunc(func(ctx context.Context, _ *acp.Turn) error {
			delegation.runningTurnCount.Add(1)
			defer delegation.runningTurnCount.Add(-1)
			<-ctx.Done()
			return nil
		}), nil)
		delegation.child.Network.SetFaults(acptest.Faults{Latency: childLatency})
		delegation.client.Store(delegation.child.Client)
		test(f, &delegation)
		time.Sleep(2 * acp.T1)
		assert.Zero(f, delegation.runningTurnCount.Load(), "the child's turn is still running")
	})
}

func (f *meteredFixture) cancelTurnAfter(action func()) {
	d := f.initiate(f.newClient(nil))
	input, err := d.Append(f.ctx, acp.Text("go"))
	require.NoError(f, err)
	action()
	_, err = d.Cancel(f.ctx, input.Seq)
	require.NoError(f, err)
}

func TestDelegatePassesCancelOn(t *testing.T) {
	t.Run("at each point", func(t *testing.T) {
		for at := time.Duration(0); at < 15*childLatency; at += childLatency / 2 {
			runWithDelegation(t, time.Hour, func(f *meteredFixture, _ *delegationFixture) { f.cancelTurnAfter(func() { time.Sleep(at) }) })
		}
	})
	t.Run("after it has stopped waiting", func(t *testing.T) {
		runWithDelegation(t, time.Second, func(f *meteredFixture, delegation *delegationFixture) {
			f.cancelTurnAfter(func() {
				time.Sleep(2 * time.Second)
				require.EqualValues(f, 1, delegation.runningTurnCount.Load())
			})
		})
	})
	t.Run("from a second attempt that cannot reach the child", func(t *testing.T) {
		runWithDelegation(t, time.Hour, func(f *meteredFixture, delegation *delegationFixture) {
			f.cancelTurnAfter(func() {
				time.Sleep(time.Second)
				f.server.Close()
				delegation.child.Network.SetFaults(acptest.Faults{Offline: true})
				delegation.client.Store(bt.Client(f, delegation.child.Network.Binding(acptest.Principal), acp.ClientOptions{}))
				f.startServer()
				time.Sleep(2 * time.Second)
				require.EqualValues(f, 1, delegation.runningTurnCount.Load())
			})
			time.Sleep(time.Second)
			delegation.child.Network.SetFaults(acptest.Faults{})
		})
	})
}

func TestQuestionWithAssetsAndDevices(t *testing.T) {
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		switch _, answered, err := t.Question(ctx); {
		case err != nil:
			return err
		case answered:
			_, err = t.Reply("text/plain").Write([]byte("approved"))
			return err
		case string(t.Input.Body) == "plain":
			return t.AskPrincipal(acp.Content{ContentType: "text/plain; name=a b;", Body: []byte("Pay?")})
		}
		bill, err := t.Attach(ctx, strings.NewReader("180"), acp.Asset{})
		return errors.Join(err, t.AskPrincipal(acp.Text("Pay?").With(bill)))
	})
	runInMemory(t, agent, acp.Limits{}, func(f *meteredFixture) {
		one := f.initiate(f.newClient(nil))
		two := f.resume(f.newClient(nil), one.ID())
		ask := func(d *acp.Dialog, c acp.Content) acp.Entry {
			e, err := d.Ask(f.ctx, c)
			require.NoError(f, err)
			return e
		}
		old := ask(one, acp.Text("plain"))
		require.True(f, old.IsQuestion())
		assert.Equal(f, "approved", string(ask(two, acp.Text("yes").Answering(old).With(f.attach(two, 1, 10))).Body))
		question := ask(one, acp.Text("yes").Answering(old))
		require.True(f, question.IsQuestion(), "the other device has answered it")
		answer := acp.Text("yes").With(f.attach(one, 2, 10)).Answering(old).Answering(question)
		assert.Equal(f, "approved", string(ask(one, answer).Body))
	})
}

func TestDiscoverPages(t *testing.T) {
	runInMemory(t, echoAgent, acp.Limits{}, func(f *meteredFixture) {
		client := f.newClient(nil)
		var expected, got []acp.ADID
		for range 200 {
			d := f.initiate(client)
			expected = append(expected, d.ID())
			d.Close()
		}
		for info, err := range f.newClient(nil).Discover(f.ctx, f.address) {
			require.NoError(f, err)
			got = append(got, info.ID)
		}
		assert.ElementsMatch(f, expected, got)
		for info, err := range bt.Client(f, f.network.Binding("spiffe://example.org/other"), acp.ClientOptions{}).Discover(f.ctx, f.address) {
			f.Errorf("another principal sees %v, %v", info, err)
		}
		client.Close()
		var last error
		for _, last = range client.Discover(f.ctx, f.address) {
			continue
		}
		require.ErrorIs(f, last, acp.ErrClosed)
	})
}

func TestEachLimitIsNamed(t *testing.T) {
	blockingAgent := acp.AgentFunc(func(ctx context.Context, _ *acp.Turn) error { <-ctx.Done(); return nil })
	type attempt func(ctx context.Context, f *meteredFixture, c *acp.Client, d *acp.Dialog) error
	input := func(ctx context.Context, _ *meteredFixture, _ *acp.Client, d *acp.Dialog) error {
		_, err := d.Append(ctx, acp.Text("a second input"))
		return err
	}
	dialog := func(ctx context.Context, f *meteredFixture, c *acp.Client, _ *acp.Dialog) error {
		_, err := c.Initiate(ctx, f.address, nil)
		return err
	}
	device := func(ctx context.Context, f *meteredFixture, _ *acp.Client, d *acp.Dialog) error {
		_, err := f.newClient(nil).Resume(ctx, f.address, d.ID())
		return err
	}
	for name, c := range map[string]struct {
		limits   acp.Limits
		attempt  attempt
		expected error
		reason   string
	}{
		"Body":                {acp.Limits{Body: 7}, input, acp.ErrTooLarge, "7"},
		"DialogTurns":         {acp.Limits{DialogTurns: 1}, input, acp.ErrLimit, "input"},
		"IdentityTurns":       {acp.Limits{IdentityTurns: 1}, input, acp.ErrLimit, "input"},
		"IdentityDialogs":     {acp.Limits{IdentityDialogs: 1}, dialog, acp.ErrLimit, "dialog"},
		"IdentityAttachments": {acp.Limits{IdentityAttachments: 1}, dialog, acp.ErrLimit, "attach"},
		"DialogDevices":       {acp.Limits{DialogDevices: 1}, device, acp.ErrLimit, "1"},
		"IdentityConnections": {acp.Limits{IdentityConnections: 1}, device, acp.ErrLimit, "connection"},
		"Connections":         {acp.Limits{Connections: 1}, device, acp.ErrLimit, "connection"},
	} {
		t.Run(name, func(t *testing.T) {
			runInMemory(t, blockingAgent, c.limits, func(f *meteredFixture) {
				client := f.newClient(nil)
				d := f.initiate(client)
				_, err := d.Append(f.ctx, acp.Text("first"))
				require.NoError(f, err)
				ctx, cancel := context.WithTimeout(f.ctx, time.Second)
				defer cancel()
				err = c.attempt(ctx, f, client, d)
				require.ErrorIs(f, err, c.expected)
				assert.Contains(f, strings.ToLower(err.Error()), c.reason)
			})
		})
	}
	t.Run("TTL", func(t *testing.T) {
		runInMemory(t, blockingAgent, acp.Limits{TTL: time.Hour}, func(f *meteredFixture) {
			info, err := f.initiate(f.newClient(nil)).Info(f.ctx)
			require.NoError(f, err)
			assert.Equal(f, time.Hour, info.TTL)
		})
	})
}

// TestClosingRacesWithEverything passes if every call returns, and the bubble is left without a goroutine.
func TestClosingRacesWithEverything(t *testing.T) {
	for at := range 40 {
		runInMemory(t, assetReadingAgent, acp.Limits{}, func(f *meteredFixture) {
			f.network.SetFaults(acptest.Faults{Latency: time.Millisecond})
			f.writeDelay.Store(int64(time.Millisecond))
			client := f.newClient(nil)
			d := f.initiate(client)
			agent := f.server.Dialog(d.ID())
			var calls sync.WaitGroup
			for _, call := range []func(seed byte) error{
				func(seed byte) error {
					a, err := d.Attach(f.ctx, newRandomReader(seed, 1000), acp.Asset{})
					if err == nil {
						_, err = d.Ask(f.ctx, acp.Text("look").With(a))
					}
					return err
				},
				func(seed byte) error {
					a, err := agent.Attach(f.ctx, newRandomReader(seed, 2000), acp.Asset{})
					if err == nil {
						err = readAsset(f.ctx, d, a)
					}
					return err
				},
				func(byte) error { _, err := client.Initiate(f.ctx, f.address, nil); return err },
				func(byte) (err error) {
					for _, err = range client.Discover(f.ctx, f.address) {
						continue
					}
					return err
				},
			} {
				calls.Go(func() {
					for seed := byte(0); call(seed) == nil; seed++ {
						time.Sleep(time.Millisecond)
					}
				})
			}
			time.Sleep(time.Duration(at) * time.Millisecond / 2)
			start := time.Now()
			calls.Go(func() { assert.NoError(f, f.server.Shutdown(f.ctx)) })
			calls.Go(func() { time.Sleep(time.Duration(at%3) * time.Millisecond); f.server.Close() })
			calls.Go(func() { time.Sleep(time.Duration(at%2) * 5 * time.Millisecond); client.Close() })
			calls.Wait()
			assert.Less(f, time.Since(start), acp.T1)
		})
	}
}
