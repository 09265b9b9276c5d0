package integration

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	bt "github.com/acp/acp/internal/bindingtest"
)

func TestZeroADIDSurvivesJSONButNamesNoDialog(t *testing.T) {
	encoded, err := json.Marshal(acp.ADID{})
	require.NoError(t, err)
	decoded := acp.NewADID()
	require.NoError(t, json.Unmarshal(encoded, &decoded))
	assert.True(t, decoded.IsZero())

	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		client := f.newClient(acp.ClientOptions{})
		_, err := client.Resume(f.ctx, address, acp.ADID{})
		assert.ErrorContains(f, err, "ADID")
		_, err = client.Open(f.ctx, acp.ADID{})
		assert.ErrorIs(f, err, acp.ErrNotFound)
	})
}

func TestMaximumTTLIsCappedByTheServer(t *testing.T) {
	for _, limit := range []time.Duration{time.Hour, math.MaxInt64} {
		t.Run(limit.String(), func(t *testing.T) {
			runWithFixture(t, echoAgent, acp.ServerOptions{Limits: acp.Limits{TTL: limit}}, func(f *fixture) {
				d, err := f.newClient(acp.ClientOptions{}).Initiate(f.ctx, address, &acp.DialogOptions{TTL: math.MaxInt64})
				require.NoError(f, err)
				info, err := d.Info(f.ctx)
				require.NoError(f, err)
				assert.Equal(f, limit.Truncate(time.Second), info.TTL)

				f.setOffline(true)
				time.Sleep(acp.T2)
				f.setOffline(false)
				assert.Equal(f, "not expired", f.ask(d, "not expired"))
			})
		})
	}
}

// getTrackChanges returns the Started field of each track change in the server's log.
func (f *fixture) getTrackChanges(id acp.ADID) (started []bool) {
	f.Helper()
	for e, err := range acp.History(f.ctx, f.options.Store, id, acp.Range{}) {
		require.NoError(f, err)
		if change, ok := e.TrackChange(); ok {
			started = append(started, change.Started)
		}
	}
	return started
}

func TestRetriedTrackStopIsLoggedOnce(t *testing.T) {
	for name, failStop := range map[string]func(*fixture, *acp.Track){
		"before it is queued": func(f *fixture, track *acp.Track) {
			ctx, cancel := context.WithCancel(f.ctx)
			cancel()
			require.ErrorIs(f, track.Stop(ctx), context.Canceled)
		},
		"while it is queued": func(f *fixture, track *acp.Track) {
			f.setOffline(true)
			require.ErrorIs(f, f.expectTimeout(track.Stop), acp.ErrQueued)
			f.setOffline(false)
		},
	} {
		t.Run(name, func(t *testing.T) {
			runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
				d := f.newDialog()
				track, err := d.StartTrack(f.ctx, "microphone", "audio/opus")
				require.NoError(f, err)
				failStop(f, track)
				require.NoError(f, track.Stop(f.ctx))
				require.NoError(f, track.Stop(f.ctx))
				assert.Equal(f, []bool{true, false}, f.getTrackChanges(d.ID()))
			})
		})
	}
}

func TestIsRetryableByStatus(t *testing.T) {
	for _, err := range []error{acp.ErrUnavailable, acp.ErrLimit, acp.ErrUnauthenticated, &acp.Error{Status: acp.StatusInternalError}} {
		assert.True(t, acp.IsRetryable(fmt.Errorf("wrapped: %w", err)), "%v", err)
	}
	for _, err := range []error{
		nil, errors.New("other"), context.Canceled, acp.ErrClosed, acp.ErrDamaged,
		acp.ErrForbidden, acp.ErrNotFound, acp.ErrTerminated, acp.ErrTooLarge, acp.ErrInvalid,
		&acp.Error{Status: acp.StatusNotImplemented}, &acp.Error{Status: acp.StatusVersionNotSupported},
		errors.Join(acp.ErrQueued, acp.ErrUnavailable), errors.Join(acp.ErrIdentity, acp.ErrUnauthenticated),
	} {
		assert.False(t, acp.IsRetryable(err), "%v", err)
	}
}

func TestSendIsRetryableAfterAStoreFailure(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		store := &failingStore{Store: acp.NewMemoryStore()}
		d := f.initiate(f.newClient(acp.ClientOptions{Store: store}))
		content := acp.Text("once")
		content.Key = "order-1"

		store.isFailing.Store(true)
		_, err := d.Send(f.ctx, content)
		assert.True(f, acp.IsRetryable(err), "%v", err)
		store.isFailing.Store(false)

		_, err = d.Ask(f.ctx, content)
		require.NoError(f, err)
		assert.Equal(f, []string{"once"}, f.getInputTexts(d.ID()))
	})
}

func TestOfflineTerminateKeepsWhatWasShownBeforeAServerCrash(t *testing.T) {
	words := strings.SplitAfter(strings.Repeat("word ", 100), " ")
	expectedShown := strings.Join(words[:50], "")
	runWithFixture(t, newChunkAgent("text/plain", words...), acp.ServerOptions{}, func(f *fixture) {
		options := acp.ClientOptions{Store: acp.NewMemoryStore()}
		client := f.newClient(options)
		d := f.initiate(client)
		out := f.send(d, "go")
		var streamed bytes.Buffer
		streamResult := bt.Go(func() error { _, err := out.Stream(f.ctx, &streamed); return err })
		time.Sleep(49500 * time.Millisecond)

		f.crashServer()
		f.setOffline(true)
		require.ErrorIs(f, f.expectTimeout(func(ctx context.Context) error { return d.Terminate(ctx, "done") }), acp.ErrQueued)
		client.Close()
		require.ErrorIs(f, <-streamResult, acp.ErrClosed)
		require.Equal(f, expectedShown, streamed.String())

		d, err := f.newClient(options).Open(f.ctx, d.ID())
		require.NoError(f, err)
		f.startServer()
		f.setOffline(false)
		assert.Equal(f, expectedShown, string(f.getAbort(f.waitForClosingEntry(d)).Shown.Body))
	})
}
