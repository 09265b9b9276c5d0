package integration

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func (f *fixture) fork(d *acp.Dialog, through uint64) *acp.Dialog {
	f.Helper()
	fork, err := d.Fork(f.ctx, acp.NewADID(), through)
	require.NoError(f, err)
	return fork
}

func (f *fixture) verifyStoredTranscript(id acp.ADID, signatures acp.Signatures) (acp.Transcript, error) {
	var wire bytes.Buffer
	require.NoError(f, acp.WriteTranscript(f.ctx, &wire, f.options.Store, id))
	return acp.VerifyTranscript(&wire, signatures)
}

func (f *fixture) askWithAsset(d *acp.Dialog, content string) acp.Asset {
	f.Helper()
	asset, err := d.Attach(f.ctx, strings.NewReader(content), acp.Asset{})
	require.NoError(f, err)
	_, err = d.Ask(f.ctx, acp.Text("see").With(asset))
	require.NoError(f, err)
	return asset
}

func (f *fixture) requireAsset(d *acp.Dialog, asset acp.Asset, expected string) {
	f.Helper()
	r, err := d.OpenAsset(f.ctx, asset)
	require.NoError(f, err)
	defer r.Close()
	content, err := io.ReadAll(r)
	require.NoError(f, err)
	require.True(f, expected == string(content))
}

func (f *fixture) getUsage() (dialogs int, size int64) {
	dialogs, size, err := f.options.Store.Usage(f.ctx, principal)
	require.NoError(f, err)
	return dialogs, size
}

func TestForkEditsAMessageAndRunsNoTurnAgain(t *testing.T) {
	var runCount atomic.Int32
	counting := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error { runCount.Add(1); return echoAgent(ctx, t) })
	runWithFixture(t, counting, acp.ServerOptions{}, func(f *fixture) {
		d, keyed := f.newDialog(), acp.Content{ContentType: "text/plain", Body: []byte("one"), Key: "k"}
		answer, err := d.Ask(f.ctx, keyed)
		require.NoError(f, err)
		f.ask(d, "two")
		require.NoError(f, d.UpdateMetadata(f.ctx, acp.MetadataUpdate{Title: new("title"), Archived: new(true)}))
		require.NoError(f, d.Terminate(f.ctx, "done"))

		edited := f.fork(d, 2)
		f.ask(edited, "edited")
		const marker = "system application/acp-fork"
		assert.Equal(f, []string{"input one", "output one", marker, "input edited", "output edited"}, f.getLogTexts(f.options.Store, edited.ID()))
		info := f.getDialogInfo(edited)
		assert.Equal(f, acp.ForkPoint{Dialog: d.ID(), Last: answer.Position()}, info.ForkOf)
		assert.Equal(f, acp.Metadata{Title: "title"}, info.Metadata)
		assert.Equal(f, acp.DefaultTTL, info.TTL)
		again, err := f.resumeRecent(edited.ID(), 1).Ask(f.ctx, keyed)
		require.NoError(f, err)
		assert.Equal(f, answer.Position(), again.Position(), "the server has copied the key")

		assert.Equal(f, []string{marker}, f.getLogTexts(f.options.Store, f.fork(d, 0).ID()))
		assert.Equal(f, []string{"input one", marker, "abort application/acp-abort"}, f.getLogTexts(f.options.Store, f.fork(d, 1).ID()))
		assert.Equal(f, acp.Active, f.fork(d, 5).State(), "the end of the source is not copied")
		time.Sleep(acp.T2)
		assert.EqualValues(f, 3, runCount.Load())
	})
}

func TestForkIsIdempotent(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, id := f.newDialog(), acp.NewADID()
		asset := f.askWithAsset(d, "bytes")
		f.appendOutputs(d.ID(), 1500)
		var calls sync.WaitGroup
		for range 3 {
			calls.Go(func() { _, err := d.Fork(f.ctx, id, 1400); assert.NoError(f, err) })
			calls.Go(func() { _, err := f.server.Dialog(d.ID()).Fork(f.ctx, id, 1400); assert.NoError(f, err) })
		}
		calls.Wait()
		fork, err := d.Fork(f.ctx, id, 1400)
		require.NoError(f, err)
		f.requireAsset(fork, asset, "bytes")
		transcript, err := f.verifyStoredTranscript(id, acp.Signatures{})
		require.NoError(f, err)
		assert.EqualValues(f, 1401, transcript.Tail.Seq)
		for _, other := range []acp.ADID{id, d.ID()} {
			_, err = d.Fork(f.ctx, other, 2)
			require.ErrorIs(f, err, &acp.Error{Status: acp.StatusConflict})
		}
		dialogs, _ := f.getUsage()
		assert.Equal(f, 2, dialogs)
	})
}

func TestForkHasThePrefixAssetsWithinTheQuota(t *testing.T) {
	const size = 17 << 20 // more than one step
	runWithFixture(t, echoAgent, acp.ServerOptions{Limits: acp.Limits{IdentityAssets: 2*size + 1<<20, IdentityDialogs: 3}}, func(f *fixture) {
		d, content := f.newDialog(), strings.Repeat("x", size)
		early, late := f.askWithAsset(d, content), f.askWithAsset(d, "late")
		fork := f.fork(d, 2)
		dialogs, used := f.getUsage()
		assert.Greater(f, used, int64(2*size))

		_, err := d.Fork(f.ctx, acp.NewADID(), 2)
		require.ErrorIs(f, err, acp.ErrLimit)
		require.ErrorContains(f, err, "bytes of assets")
		dialogsAfter, usedAfter := f.getUsage()
		assert.Equal(f, []any{dialogs, used}, []any{dialogsAfter, usedAfter}, "a refused fork leaves nothing")
		f.fork(d, 0)
		_, err = d.Fork(f.ctx, acp.NewADID(), 0)
		require.ErrorContains(f, err, "3 dialogs")

		require.NoError(f, d.Delete(f.ctx))
		f.requireAsset(fork, early, content)
		_, err = fork.OpenAsset(f.ctx, late)
		require.ErrorIs(f, err, acp.ErrNotFound)
	})
}

func TestForkCountsInTheLogQuota(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{Limits: acp.Limits{IdentityLogBytes: 300_000}}, func(f *fixture) {
		d := f.newDialog()
		f.ask(d, strings.Repeat("x", 100_000))
		_, err := d.Fork(f.ctx, acp.NewADID(), 2)
		require.ErrorContains(f, err, "bytes of logs")
	})
}

// A commitHookStore calls a hook before each commit to a dialog. If that fails, so does the commit.
type commitHookStore struct {
	acp.Store
	acp.BlobStore
	id   acp.ADID
	hook func() error
}

func newCommitHookStore(id acp.ADID, hook func() error) commitHookStore {
	store := acp.NewMemoryStore()
	return commitHookStore{store, store.(acp.BlobStore), id, hook}
}

func (s commitHookStore) Commit(ctx context.Context, writes []acp.Write) []error {
	if slices.ContainsFunc(writes, func(w acp.Write) bool { return w.Head.ID == s.id }) {
		if err := s.hook(); err != nil {
			return slices.Repeat([]error{err}, len(writes))
		}
	}
	return s.Store.Commit(ctx, writes)
}

func TestForkSurvivesACrashAtEveryCommit(t *testing.T) {
	for crashAt, hasCrashed := int32(1), true; hasCrashed; crashAt++ {
		var commitCount atomic.Int32
		var isRecovered atomic.Bool
		id := acp.NewADID()
		store := newCommitHookStore(id, func() error {
			if commitCount.Add(1) >= crashAt && !isRecovered.Load() {
				return errDiskFull
			}
			return nil
		})
		runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
			d := f.newDialog()
			asset := f.askWithAsset(d, "bytes")
			f.ask(d, "open in the prefix")
			_, err := f.server.Dialog(d.ID()).Fork(f.ctx, id, 3)
			hasCrashed = err != nil
			f.crashServer()
			isRecovered.Store(true)
			f.startServer()
			if hasCrashed {
				page, err := f.server.ListAll(f.ctx, nil)
				require.NoError(f, err)
				assert.Len(f, page.Dialogs, 1)
				for info, err := range f.newClientAs(principal).Discover(f.ctx, address) {
					require.NoError(f, err)
					assert.Equal(f, d.ID(), info.ID)
				}
				_, err = f.server.Dialog(id).Append(f.ctx, acp.Text("too early"))
				require.Error(f, err)
			}
			if hasCrashed && crashAt%2 == 0 { // nobody repeats the call in time
				time.Sleep(20 * time.Minute)
				f.ctx = f.Context()
				dialogs, _ := f.getUsage()
				assert.Equal(f, 1, dialogs)
			}
			fork, err := d.Fork(f.ctx, id, 3)
			require.NoError(f, err)
			f.requireAsset(fork, asset, "bytes")
			assert.Equal(f, []string{"input open in the prefix", "system application/acp-fork", "abort application/acp-abort"}, f.getLogTexts(store, id)[2:])
		})
		require.True(t, hasCrashed || crashAt > 5)
	}
}

func TestSlowForkContinuesAcrossRequests(t *testing.T) {
	id := acp.NewADID()
	store := newCommitHookStore(id, func() error { time.Sleep(900 * time.Millisecond); return nil })
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		d := f.newDialog()
		f.askWithAsset(d, "a")
		asset := f.askWithAsset(d, "b")
		fork, err := d.Fork(f.ctx, id, 4)
		require.NoError(f, err)
		f.requireAsset(fork, asset, "b")
	})
}

func TestForkFailsIfItsSourceIsDeletedMeanwhile(t *testing.T) {
	id := acp.NewADID()
	store := newCommitHookStore(id, func() error { time.Sleep(100 * time.Millisecond); return nil })
	runWithFixture(t, echoAgent, acp.ServerOptions{Store: store}, func(f *fixture) {
		d := f.newDialog()
		f.askWithAsset(d, "bytes")
		time.AfterFunc(150*time.Millisecond, func() { assert.NoError(f, d.Delete(f.ctx)) })
		_, err := f.server.Dialog(d.ID()).Fork(f.ctx, id, 2)
		require.ErrorContains(f, err, "the source was deleted")
		synctest.Wait()
		dialogs, size := f.getUsage()
		assert.Zero(f, int64(dialogs)+size)
	})
}

func TestForkPastCheckpointsAndADiscard(t *testing.T) {
	asking := acp.AgentFunc(func(_ context.Context, t *acp.Turn) error { return t.AskPrincipal(acp.Text("sure?")) })
	runWithFixture(t, asking, acp.ServerOptions{CheckpointEvery: 6, Discard: true}, func(f *fixture) {
		d := f.newDialog()
		f.appendOutputs(d.ID(), 6)
		question, err := d.Ask(f.ctx, acp.Text("pay"))
		require.NoError(f, err)
		reply, err := d.Ask(f.ctx, acp.Text("yes").Answering(question))
		require.NoError(f, err)
		_, err = d.Fork(f.ctx, acp.NewADID(), 3)
		require.ErrorIs(f, err, acp.ErrInvalid)

		fork := f.fork(d, reply.Seq)
		entries := f.collectEntries(fork.History(f.ctx, acp.Range{From: question.Seq}))
		assert.NotEqual(f, question.Hash, entries[0].Hash)
		assert.Contains(f, entries[1].ContentType, entries[0].Hash.String(), "the answer names the question in its own log")
		f.appendOutputs(fork.ID(), 10)
		assert.Equal(f, "sure?", f.ask(f.fork(fork, 0), "a fork of a fork"))
		_, err = f.verifyStoredTranscript(fork.ID(), acp.Signatures{})
		require.NoError(f, err)
	})
}

func TestServerVouchesForTheSignedPrefix(t *testing.T) {
	keys := map[acp.Identity]ed25519.PrivateKey{principal: ed25519.NewKeyFromSeed(bytes.Repeat([]byte{1}, 32)), agentIdentity: ed25519.NewKeyFromSeed(make([]byte, 32))}
	getKeys := func(author acp.Identity) ([]ed25519.PublicKey, error) {
		return []ed25519.PublicKey{keys[author].Public().(ed25519.PublicKey)}, nil
	}
	runWithFixture(t, echoAgent, acp.ServerOptions{Signatures: acp.Signatures{Signer: keys[agentIdentity], Keys: getKeys, Require: true}}, func(f *fixture) {
		d := f.initiate(f.newClient(acp.ClientOptions{Signatures: acp.Signatures{Signer: keys[principal], Keys: getKeys, Require: true}}))
		f.ask(d, "one")
		fork := f.fork(d, 2)
		f.ask(fork, "two")
		transcript, err := f.verifyStoredTranscript(fork.ID(), acp.Signatures{Keys: getKeys})
		require.NoError(f, err)
		assert.EqualValues(f, 4, transcript.Signed, "all but the principal's entry in the prefix")
		_, err = f.verifyStoredTranscript(fork.ID(), acp.Signatures{Keys: getKeys, Require: true})
		require.ErrorContains(f, err, "entry 1: it has no signature")
	})
}

func TestAuthorizerDecidesOnTheSourceAndTheFork(t *testing.T) {
	var refusedMethod atomic.Value
	authorize := func(_ context.Context, r acp.Request) error {
		if r.Method == refusedMethod.Load() {
			return acp.ErrForbidden
		}
		return nil
	}
	runWithFixture(t, echoAgent, acp.ServerOptions{Authorize: authorize}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		d := f.initiate(client)
		for _, method := range []string{acp.MethodFork, acp.MethodInitiate, acp.MethodResume} {
			refusedMethod.Store(method)
			_, err := d.Fork(f.ctx, acp.NewADID(), 0)
			require.ErrorIs(f, err, acp.ErrForbidden, method)
		}
		_, err := client.Initiate(f.ctx, address, &acp.DialogOptions{Parent: d.ID()})
		require.ErrorIs(f, err, acp.ErrForbidden)
		dialogs, _ := f.getUsage()
		assert.Equal(f, 1, dialogs)
	})
}

func TestWhoMayNameAParent(t *testing.T) {
	var helper *acp.Client
	var turnCtx context.Context
	delegating := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		if !t.Parent.IsZero() {
			return t.ReplyWith(acp.Text(t.Parent.String()))
		}
		turnCtx = context.WithoutCancel(ctx)
		if _, err := helper.Initiate(ctx, address, &acp.DialogOptions{Parent: t.ID()}); err != nil {
			return err
		}
		reply, err := t.Delegate(context.Background(), helper, "child", address, acp.Text("who asks?"))
		if err != nil {
			return err
		}
		return t.ReplyWith(acp.Text(string(reply.Body)))
	})
	runWithFixture(t, delegating, acp.ServerOptions{}, func(f *fixture) {
		helper = f.newClientAs(otherPrincipal)
		d := f.newDialog()
		assert.Equal(f, d.ID().String(), f.ask(d, "delegate"))
		_, err := helper.Initiate(turnCtx, address, &acp.DialogOptions{Parent: d.ID()})
		require.ErrorIs(f, err, acp.ErrForbidden, "the turn is over")
		for identity, parent := range map[acp.Identity]acp.ADID{principal: d.ID(), agentIdentity: d.ID(), otherPrincipal: acp.NewADID()} {
			_, err := f.newClientAs(identity).Initiate(f.ctx, address, &acp.DialogOptions{Parent: parent})
			require.NoError(f, err, identity)
		}
	})
}

func TestForkHasNoStateWaitOrTimer(t *testing.T) {
	waiting := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		_, err := acp.Await[bool](ctx, t, "go", acp.WaitOptions{Question: acp.Text("Go?")})
		return err
	})
	runWithFixture(t, waiting, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		f.ask(d, "start")
		source := f.server.Dialog(d.ID())
		require.NoError(f, source.SetState(f.ctx, "secret", 1))
		require.NoError(f, source.Schedule(f.ctx, "reminder", time.Now().Add(time.Second), acp.Text("wake up")))
		sourceWaits, err := d.Waits(f.ctx)
		require.NoError(f, err)
		require.Len(f, sourceWaits, 1)

		fork := f.fork(d, 2)
		time.Sleep(acp.T2)
		secret, err := f.server.Dialog(fork.ID()).GetState[int](f.ctx, "secret")
		require.NoError(f, err)
		assert.Zero(f, secret)
		_, err = fork.Append(f.ctx, acp.Text("true").Settling(sourceWaits[0]))
		require.ErrorIs(f, err, acp.ErrInvalid)
		assert.EqualValues(f, 3, f.getDialogInfo(fork).Tail.Seq)

		require.NoError(f, d.Terminate(f.ctx, "done"))
		f.setOffline(true)
		waits, err := d.Waits(f.newShortContext())
		require.NoError(f, err, "a terminated dialog needs no server for that")
		assert.Empty(f, waits)
	})
}

func TestInitiateRefusesADerivedADID(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		c := f.newRawClient(principal)
		c.id = acp.Caller{Address: acp.Address{URI: uri}, Device: otherPrincipal}.DeriveADID("ticket-17")
		response := c.expectStatus(409, c.sendRequest("INITIATE", acp.Message{To: agentIdentity}))
		assert.Contains(f, response.Get("Reason"), "reserved")
	})
}
