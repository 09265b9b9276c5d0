package integration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	bt "github.com/acp/acp/internal/bindingtest"
)

const (
	assetSize   = 2 << 20
	assetHeader = 200 // bytes on each stream, or fewer
)

type assetEndpoint interface {
	Attach(context.Context, io.Reader, acp.Asset) (acp.Asset, error)
	OpenAsset(context.Context, acp.Asset) (io.ReadCloser, error)
}

func (f *meteredFixture) attach(end assetEndpoint, seed byte, size int64) acp.Asset {
	f.Helper()
	a, err := end.Attach(f.ctx, newRandomReader(seed, size), acp.Asset{})
	require.NoError(f, err)
	return a
}

// readAsset reads an asset to its end, where its digest is checked.
func readAsset(ctx context.Context, end assetEndpoint, a acp.Asset) error {
	r, err := end.OpenAsset(ctx, a)
	if err != nil {
		return err
	}
	defer r.Close()
	n, err := io.Copy(io.Discard, r)
	if err == nil && n != a.Size {
		err = fmt.Errorf("%d bytes of %d", n, a.Size)
	}
	return err
}

// assetReadingAgent answers once it has read the assets of its input.
var assetReadingAgent = acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
	parts, err := t.Input.Parts()
	for _, part := range parts {
		if part.Asset != nil && err == nil {
			err = readAsset(ctx, t, *part.Asset)
		}
	}
	return err
})

// waitUntilStalled waits until the sender has stalled, and the receiver has what it sent.
func (f *meteredFixture) waitUntilStalled(receiver *blobTrackingStore) {
	f.waitUntil(func() bool {
		return f.stallOffset.Load() == 0 && receiver.writtenBytes.Load() >= f.sentBytes.Load()-assetHeader
	})
}

func TestAssetContinuesFromItsOffset(t *testing.T) {
	for _, direction := range []string{"up", "down"} {
		for _, fault := range []string{"loss", "server restart", "client restart"} {
			t.Run(direction+"/"+fault, func(t *testing.T) {
				runInMemoryAndOnSockets(t, assetReadingAgent, acp.Limits{}, func(f *meteredFixture) {
					store := f.newStore()
					client := f.newClient(store)
					d := f.initiate(client)
					f.stallOffset.Store(assetSize / 2)
					var transfer func(*acp.Dialog) error
					receiver := store
					if direction == "up" {
						content := acp.Text("look").With(f.attach(d, 1, assetSize))
						content.Key, receiver = "once", f.store
						transfer = func(d *acp.Dialog) error { _, err := d.Ask(f.ctx, content); return err }
					} else {
						a := f.attach(f.server.Dialog(d.ID()), 1, assetSize)
						transfer = func(d *acp.Dialog) error { return readAsset(f.ctx, d, a) }
					}
					transferResult := bt.Go(func() error { return transfer(d) })
					f.waitUntilStalled(receiver)
					switch fault {
					case "loss":
						f.closeConnections()
					case "server restart":
						f.server.Close()
						f.startServer()
					default:
						client.Close()
						require.ErrorIs(f, bt.Next(f, transferResult), acp.ErrClosed)
						d := f.resume(f.newClient(store), d.ID())
						transferResult = bt.Go(func() error { return transfer(d) })
					}
					require.NoError(f, bt.Next(f, transferResult))
					again := f.sentBytes.Load() - assetSize
					assert.Less(f, again, int64(3*assetHeader), "bytes sent besides the asset")
					assert.Len(f, receiver.listBlobs(), 1)
				})
			})
		}
	}
}

func TestTwoSendersOfOneAsset(t *testing.T) {
	for _, identity := range []string{"devices", "processes"} {
		t.Run(identity, func(t *testing.T) {
			runInMemory(t, assetReadingAgent, acp.Limits{}, func(f *meteredFixture) {
				store := f.newStore()
				one := f.initiate(f.newClient(store))
				if identity == "devices" {
					store = f.newStore()
				}
				two := f.resume(f.newClient(store), one.ID())
				f.writeDelay.Store(int64(300 * time.Millisecond))
				var both errgroup.Group
				for _, d := range []*acp.Dialog{one, two} {
					a := f.attach(d, 1, 4*assetSize)
					both.Go(func() error { _, err := d.Ask(f.ctx, acp.Text("look").With(a)); return err })
					time.Sleep(time.Second)
				}
				require.NoError(f, both.Wait())
				assert.Less(f, f.sentBytes.Load(), int64(4*assetSize+300<<10), "one sender yields after at most one chunk")

				a := f.attach(f.server.Dialog(one.ID()), 2, assetSize)
				for _, d := range []*acp.Dialog{one, two, one, two} {
					both.Go(func() error { return readAsset(f.ctx, d, a) })
				}
				require.NoError(f, both.Wait())
				assert.Len(f, store.listBlobs(), 2)
			})
		})
	}
}

func TestAssetsOfAnEndedDialog(t *testing.T) {
	runInMemoryAndOnSockets(t, assetReadingAgent, acp.Limits{}, func(f *meteredFixture) {
		store := f.newStore()
		d := f.initiate(f.newClient(store))
		agent := f.server.Dialog(d.ID())
		fetched, left := f.attach(agent, 1, 1000), f.attach(agent, 2, 1000)
		require.NoError(f, d.Terminate(f.ctx, "done"))
		require.NoError(f, readAsset(f.ctx, d, fetched))
		unread := iotest.ErrReader(errors.New("it should not be read"))
		for _, end := range []assetEndpoint{d, agent} {
			_, err := end.Attach(f.ctx, unread, acp.Asset{})
			require.ErrorIs(f, err, acp.ErrTerminated)
		}

		require.NoError(f, d.Delete(f.ctx))
		require.ErrorIs(f, readAsset(f.ctx, d, left), acp.ErrNotFound)
		for _, end := range []assetEndpoint{d, agent} {
			_, err := end.Attach(f.ctx, unread, acp.Asset{})
			require.ErrorIs(f, err, acp.ErrNotFound)
		}
		assert.Empty(f, store.listBlobs())
		assert.Empty(f, f.store.listBlobs())
	})
}

func TestDeleteInMidTransfer(t *testing.T) {
	for _, direction := range []string{"up", "down"} {
		t.Run(direction, func(t *testing.T) {
			runInMemoryAndOnSockets(t, assetReadingAgent, acp.Limits{}, func(f *meteredFixture) {
				store := f.newStore()
				d := f.initiate(f.newClient(store))
				f.stallOffset.Store(assetSize / 2)
				var transferResult <-chan error
				if direction == "up" {
					a := f.attach(d, 1, assetSize)
					transferResult = bt.Go(func() error { _, err := d.Ask(f.ctx, acp.Text("look").With(a)); return err })
					f.waitUntilStalled(f.store)
				} else {
					a := f.attach(f.server.Dialog(d.ID()), 1, assetSize)
					transferResult = bt.Go(func() error { return readAsset(f.ctx, d, a) })
					f.waitUntilStalled(store)
				}
				require.NoError(f, d.Delete(f.ctx))
				require.ErrorIs(f, bt.Next(f, transferResult), acp.ErrNotFound)
				f.waitUntil(func() bool { return len(store.listBlobs())+len(f.store.listBlobs()) == 0 })
			})
		})
	}
}

func TestAssetQuota(t *testing.T) {
	runInMemoryAndOnSockets(t, assetReadingAgent, acp.Limits{IdentityAssets: 100 << 10}, func(f *meteredFixture) {
		client := f.newClient(f.newStore())
		first, second := f.initiate(client), f.initiate(client)
		_, err := first.Ask(f.ctx, acp.Text("fits").With(f.attach(first, 1, 60<<10)))
		require.NoError(f, err)
		_, err = f.server.Dialog(first.ID()).Attach(f.ctx, newRandomReader(2, 60<<10), acp.Asset{})
		require.ErrorIs(f, err, acp.ErrLimit)
		content := acp.Text("too much").With(f.attach(second, 3, 60<<10))
		_, err = second.Ask(f.ctx, content)
		require.ErrorIs(f, err, acp.ErrLimit)
		require.ErrorContains(f, err, "102400")
		assert.Len(f, f.store.listBlobs(), 1)

		require.NoError(f, first.Delete(f.ctx))
		_, err = second.Ask(f.ctx, content)
		require.NoError(f, err, "the space is free again")
	})
}

// corruptBlobs overwrites the start of every blob.
func (f *meteredFixture) corruptBlobs(store *blobTrackingStore) {
	for name, id := range store.listBlobs() {
		_, err := store.BlobStore.WriteBlob(f.ctx, id, name, 0, strings.NewReader("corrupt"))
		require.NoError(f, err)
	}
}

func TestRefusedAssetReleasesItsQuota(t *testing.T) {
	runInMemory(t, assetReadingAgent, acp.Limits{IdentityAssets: 100 << 10}, func(f *meteredFixture) {
		store := f.newStore()
		f.network.SetFaults(acptest.Faults{Offline: true})
		d, err := f.newClient(store).Compose(f.ctx, f.address, nil)
		require.NoError(f, err)
		a := f.attach(d, 1, 60<<10)
		f.corruptBlobs(store)
		f.network.SetFaults(acptest.Faults{})
		_, err = d.Ask(f.ctx, acp.Text("bad").With(a))
		require.ErrorIs(f, err, acp.ErrInvalid)
		assert.Empty(f, f.store.listBlobs())
		_, err = d.Ask(f.ctx, acp.Text("good").With(f.attach(d, 2, 60<<10)))
		require.NoError(f, err)
	})
}

func TestAttachOfAReaderThatFails(t *testing.T) {
	runInMemoryAndOnSockets(t, assetReadingAgent, acp.Limits{}, func(f *meteredFixture) {
		store := f.newStore()
		d := f.initiate(f.newClient(store))
		for _, end := range []assetEndpoint{d, f.server.Dialog(d.ID())} {
			_, err := end.Attach(f.ctx, io.MultiReader(newRandomReader(1, 1<<20), iotest.ErrReader(fs.ErrPermission)), acp.Asset{})
			require.ErrorIs(f, err, fs.ErrPermission)
		}
		assert.Empty(f, store.listBlobs())
		assert.Empty(f, f.store.listBlobs())
		assert.Zero(f, f.sentBytes.Load())
	})
}

func TestAttachReplacesAnUnfinishedTransfer(t *testing.T) {
	runInMemory(t, assetReadingAgent, acp.Limits{}, func(f *meteredFixture) {
		store := f.newStore()
		d := f.initiate(f.newClient(store))
		a := f.attach(f.server.Dialog(d.ID()), 1, assetSize)
		f.stallOffset.Store(assetSize / 2)
		ctx, cancel := context.WithTimeout(f.ctx, time.Second)
		defer cancel()
		require.ErrorIs(f, readAsset(ctx, d, a), context.DeadlineExceeded)
		synctest.Wait()
		require.Len(f, store.listBlobs(), 1)
		f.attach(d, 1, assetSize)
		assert.Len(f, store.listBlobs(), 1)
		require.NoError(f, readAsset(f.ctx, d, a))
	})
}

func TestDamagedAssets(t *testing.T) {
	runInMemory(t, assetReadingAgent, acp.Limits{}, func(f *meteredFixture) {
		store := f.newStore()
		d := f.initiate(f.newClient(store))
		transientErr := errors.New("too many open files")
		store.nextOpenError.Store(&transientErr)
		out, err := d.Send(f.ctx, acp.Text("a transient error is not corruption").With(f.attach(d, 1, 1000)))
		require.NoError(f, err)
		_, err = out.Answer(f.ctx)
		require.NoError(f, err)

		a := f.attach(f.server.Dialog(d.ID()), 2, 1000)
		f.corruptBlobs(f.store)
		require.ErrorIs(f, readAsset(f.ctx, d, a), acp.ErrInvalid)
		require.ErrorIs(f, readAsset(f.ctx, f.server.Dialog(d.ID()), a), acp.ErrDamaged)
		for name, id := range f.store.listBlobs() {
			require.NoError(f, f.store.RemoveBlob(f.ctx, id, name))
		}
		start := time.Now()
		require.ErrorContains(f, readAsset(f.ctx, d, a), "missing")
		assert.Less(f, time.Since(start), acp.T1)
	})
}

func TestAssetIsSentAgainAfterARestore(t *testing.T) {
	runWithFixture(t, assetReadingAgent, acp.ServerOptions{}, func(f *fixture) {
		store := acp.NewMemoryStore()
		d, err := f.newClient(acp.ClientOptions{Store: store}).Initiate(f.ctx, address, nil)
		require.NoError(f, err)
		backup := copyDialog(f, d.ID())
		a, err := d.Attach(f.ctx, newRandomReader(1, 1000), acp.Asset{})
		require.NoError(f, err)
		_, err = d.Ask(f.ctx, acp.Text("look").With(a))
		require.NoError(f, err)

		f.setOffline(true)
		f.options.Store = backup
		f.restartServer()
		f.setOffline(false)
		time.Sleep(2 * acp.T1)
		texts := f.getLogTexts(backup, d.ID())
		require.Len(f, texts, 2)
		assert.Equal(f, "output ", texts[1])
	})
}

func TestAgentDoesNotWaitForAnAbandonedAsset(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.sendText(acp.ControlChannel, guideRequest)
		require.Equal(f, 200, c.sendRequest("RETRIEVE", acp.Message{}, "Asset-Ref", helloRef, "Asset-Size", "5").Status)
		ref, _ := acp.ParseDigest(helloRef)
		_, err := f.server.Dialog(c.id).OpenAsset(f.ctx, acp.Asset{Ref: ref, Size: 5})
		require.ErrorIs(f, err, acp.ErrNotFound)
	})
}

func TestAgentWaitsForAnAssetThatTakesLongerThanT2(t *testing.T) {
	var slow acp.Asset
	assetEchoAgent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		r, err := t.OpenAsset(ctx, slow)
		if err == nil {
			defer r.Close()
			_, err = io.Copy(t.Reply("text/plain"), r)
		}
		return err
	})
	runInMemory(t, assetEchoAgent, acp.Limits{}, func(f *meteredFixture) {
		f.writeDelay.Store(int64(acp.T2 / 3))
		d := f.initiate(f.newClient(f.newStore()))
		slow = f.attach(d, 1, assetSize)
		answer, err := d.Ask(f.ctx, acp.Text("read it"))
		require.NoError(f, err)
		require.Len(f, answer.Body, assetSize)
	})
}
