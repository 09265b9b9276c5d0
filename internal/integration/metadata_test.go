package integration

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

const otherPrincipal = acp.Identity("spiffe://example.org/ns/agent/client-2")

func (f *fixture) newClientAs(identity acp.Identity) *acp.Client {
	c, err := acp.NewClient(dialer{f, identity}, &acp.ClientOptions{Store: acp.NewMemoryStore()})
	require.NoError(f, err)
	f.Cleanup(func() { c.Close() })
	return c
}

func (f *fixture) resumeOnNewDevice(id acp.ADID) *acp.Dialog {
	f.Helper()
	d, err := f.newClient(acp.ClientOptions{}).Resume(f.ctx, address, id)
	require.NoError(f, err)
	return d
}

func (f *fixture) getDialogInfo(d interface {
	Info(context.Context) (acp.DialogInfo, error)
},
) acp.DialogInfo {
	f.Helper()
	info, err := d.Info(f.ctx)
	require.NoError(f, err)
	return info
}

// newShortContext returns a context for a call that is expected to wait.
func (f *fixture) newShortContext() context.Context {
	ctx, cancel := context.WithTimeout(f.ctx, time.Second)
	f.Cleanup(cancel)
	return ctx
}

func TestBothSidesSetMetadataAndEveryDeviceIsTold(t *testing.T) {
	titling := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		return t.UpdateMetadata(ctx, acp.MetadataUpdate{Title: new("Trip to Oslo"), Values: map[string]string{"model": "small"}})
	})
	runWithFixture(t, titling, acp.ServerOptions{}, func(f *fixture) {
		d := f.newDialog()
		other := f.resumeOnNewDevice(d.ID())
		f.ask(d, "hello")
		require.NoError(f, d.UpdateMetadata(f.ctx, acp.MetadataUpdate{Archived: new(true), Values: map[string]string{"model": "", "color": "red"}}))
		expected := acp.Metadata{Title: "Trip to Oslo", Archived: true, Values: map[string]string{"color": "red"}}
		assert.Equal(f, expected, f.getDialogInfo(d).Metadata)
		assert.Equal(f, expected, f.getDialogInfo(f.server.Dialog(d.ID())).Metadata)
		assert.Equal(f, expected, f.getDialogInfo(f.resumeOnNewDevice(d.ID())).Metadata, "it is there when Resume returns")
		assert.EqualValues(f, 2, f.getDialogInfo(d).Tail.Seq, "metadata is not in the log")

		var titles []string
		for event, err := range other.Events(f.ctx, 0) {
			require.NoError(f, err)
			if m, ok := event.(acp.Metadata); ok && m.Archived {
				if titles = append(titles, m.Title); m.Title == "" {
					break
				}
				require.NoError(f, f.server.Dialog(d.ID()).UpdateMetadata(f.ctx, acp.MetadataUpdate{Title: new("")}))
			}
		}
		assert.Equal(f, []string{"Trip to Oslo", ""}, titles)
	})
}

func TestMetadataUpdateIsQueuedOfflineAndAcrossARestart(t *testing.T) {
	for _, isTerminated := range []bool{false, true} {
		runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
			store := acp.NewMemoryStore()
			client := f.newClient(acp.ClientOptions{Store: store})
			d := f.initiate(client)
			if isTerminated {
				require.NoError(f, d.Terminate(f.ctx, "done"))
			}
			f.setOffline(true)
			require.ErrorIs(f, d.UpdateMetadata(f.newShortContext(), acp.MetadataUpdate{Title: new("mine")}), acp.ErrQueued)
			assert.Equal(f, "mine", f.getDialogInfo(d).Metadata.Title)
			server := f.server.Dialog(d.ID())
			require.NoError(f, server.UpdateMetadata(f.ctx, acp.MetadataUpdate{Title: new("the agent's"), Values: map[string]string{"k": "v"}}))
			client.Close()

			f.setOffline(false)
			f.newClient(acp.ClientOptions{Store: store})
			time.Sleep(acp.T2)
			expected := acp.Metadata{Title: "mine", Values: map[string]string{"k": "v"}}
			assert.Equal(f, expected, f.getDialogInfo(server).Metadata)
			info, err := acp.Inspect(f.ctx, store, d.ID())
			require.NoError(f, err)
			assert.Equal(f, expected, info.Metadata)
		})
	}
}

func TestMetadataLimits(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, manyKeys := f.newDialog(), map[string]string{}
		server := f.server.Dialog(d.ID())
		for i := range 33 {
			manyKeys[fmt.Sprint(i)] = "v"
		}
		for cause, update := range map[string]acp.MetadataUpdate{
			"Title has 257 bytes":      {Title: new(strings.Repeat("x", 257))},
			"control character":        {Title: new("a\nb")},
			"33 keys":                  {Values: manyKeys},
			"the limit is 2048":        {Values: map[string]string{"k": strings.Repeat("x", 2048)}},
			"visible ASCII characters": {Values: map[string]string{"a b": "v"}},
			"invalid UTF-8":            {Values: map[string]string{"k": "\xff"}},
		} {
			assert.ErrorContains(f, d.UpdateMetadata(f.ctx, update), cause)
			assert.ErrorContains(f, server.UpdateMetadata(f.ctx, update), cause)
		}
		assert.Zero(f, f.getDialogInfo(server).Metadata)

		// Each half fits, and only the server sees both.
		half := strings.Repeat("x", 1100)
		f.setOffline(true)
		require.NoError(f, server.UpdateMetadata(f.ctx, acp.MetadataUpdate{Values: map[string]string{"a": half}}))
		time.AfterFunc(time.Second, func() { f.setOffline(false) })
		require.ErrorIs(f, d.UpdateMetadata(f.ctx, acp.MetadataUpdate{Values: map[string]string{"b": half}}), acp.ErrTooLarge)
		assert.Equal(f, map[string]string{"a": half}, f.getDialogInfo(d).Metadata.Values)
	})
}

func TestClientWithoutTheExtensionGetsNoMetadata(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		c, id := f.newRawClient(principal), f.newDialog().ID()
		c.id = id
		setTitle := func(title string) {
			require.NoError(f, f.server.Dialog(id).UpdateMetadata(f.ctx, acp.MetadataUpdate{Title: &title}))
		}
		setTitle("first")
		assert.Empty(f, c.sendRequest("RESUME", newTailMessage(acp.Position{})).Body)
		setTitle("second")
		assert.Equal(f, acp.StatusOK, c.sendRequest("CHECKPOINT", acp.Message{}).Status, "no UPDATE comes before the response")
	})
}

func TestHistoryExtensionsRefuseASecondOwner(t *testing.T) {
	for status, isHidden := range map[int]bool{acp.StatusForbidden: false, acp.StatusNotFound: true} {
		runWithFixture(t, echoAgent, acp.ServerOptions{HideDialogs: isHidden}, func(f *fixture) {
			d, forkID := f.newDialog(), acp.NewADID()
			f.ask(d, "secret")
			require.NoError(f, d.UpdateMetadata(f.ctx, acp.MetadataUpdate{Title: new("secret")}))
			before := f.getDialogInfo(f.server.Dialog(d.ID()))
			c := f.newRawClient(otherPrincipal)
			c.id = d.ID()
			for _, response := range []*acp.Message{
				c.sendRequest("UPDATE", acp.Message{Entry: acp.Entry{Body: []byte(`{"title":"theirs"}`)}}),
				c.sendRequest("RETRIEVE", acp.Message{Entry: acp.Entry{Seq: 2, Hash: before.Tail.Hash}}, "Count", "2"),
				c.sendRequest("RESUME", newTailMessage(acp.Position{}), "Count", "1", "Extensions", "metadata"),
				c.sendRequest("FORK", acp.Message{Entry: acp.Entry{Seq: 2}}, "Fork-ADID", forkID.String()),
			} {
				assert.Equal(f, status, response.Status, response.CSeq.Method)
				assert.Empty(f, response.Body)
				assert.False(f, response.HasTail)
			}
			assert.Equal(f, before, f.getDialogInfo(f.server.Dialog(d.ID())))
			_, err := f.server.Dialog(forkID).Info(f.ctx)
			require.ErrorIs(f, err, acp.ErrNotFound)

			other := f.newClientAs(otherPrincipal)
			_, err = other.Initiate(f.ctx, address, &acp.DialogOptions{Parent: d.ID()})
			require.ErrorIs(f, err, &acp.Error{Status: status})
			page, err := other.List(f.ctx, address, nil)
			require.NoError(f, err)
			assert.Zero(f, page)
			_, err = f.initiate(other).Fork(f.ctx, d.ID(), 0)
			require.ErrorIs(f, err, &acp.Error{Status: acp.StatusConflict}, "a fork replaces no dialog")
		})
	}
}

func TestBadHistoryRequestsNameTheirCause(t *testing.T) {
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		d, c := f.newDialog(), f.newRawClient(principal)
		f.ask(d, "hello")
		c.id = d.ID()
		last := acp.Message{Entry: acp.Entry{Seq: 2, Hash: f.getDialogInfo(d).Tail.Hash}}
		for cause, response := range map[string]*acp.Message{
			"not valid JSON":           c.sendRequest("UPDATE", acp.Message{Entry: acp.Entry{Body: []byte(`{"title":1}`)}}),
			"Selection":                c.sendRequest("LIST", acp.Message{}, "Selection", "all"),
			"not the Next of a page":   c.sendRequest("LIST", acp.Message{}, "Selection", "current", "Page-Cursor", "x"),
			"Fork-ADID is missing":     c.sendRequest("FORK", last),
			"retained range [1, 2]":    c.sendRequest("FORK", acp.Message{Entry: acp.Entry{Seq: 3}}, "Fork-ADID", acp.NewADID().String()),
			"that entry at Sequence 1": c.sendRequest("FORK", acp.Message{Entry: acp.Entry{Seq: 1, Hash: last.Hash}}, "Fork-ADID", acp.NewADID().String()),
			"that entry at Sequence 9": c.sendRequest("RETRIEVE", acp.Message{Entry: acp.Entry{Seq: 9}}),
			"Offset 9999 is past":      c.sendRequest("RETRIEVE", last, "Offset", "9999"),
		} {
			assert.Equal(f, 4, response.Status/100, cause)
			assert.Contains(f, response.Get("Reason"), cause)
		}
	})
}
