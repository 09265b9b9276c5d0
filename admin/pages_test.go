package admin_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"html"
	"iter"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/internal/codec"
)

func TestPagesKeepUsersTextAsText(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		dialog := f.createDialog(markup, "fail "+markup, "wait "+markup)
		require.NoError(f, dialog.UpdateMetadata(f.Context(), acp.MetadataUpdate{Title: new(markup), Values: map[string]string{"<img>": markup}}))
		for _, content := range []acp.Content{{ContentType: "text/html", Body: []byte(markup)}, {ContentType: "image/png", Body: make([]byte, 1<<20)}, acp.Text(strings.Repeat("é", 1<<20))} {
			_, err := dialog.Append(f.Context(), content)
			require.NoError(f, err)
		}
		synctest.Wait()
		for _, path := range []string{"/", "/turns/failed", "/turns/waiting", "/dialogs", "/dialogs?owner=" + url.QueryEscape(markup), formatPath(dialog)} {
			page := f.getPage(path)
			assert.Contains(f, page, html.EscapeString(markup), path)
			assert.Equal(f, 1, strings.Count(page, "<img"), "%s has the icon as its only image", path)
			assert.Less(f, len(page), 64<<10)
		}
		assert.Contains(f, f.getPage(formatPath(dialog)), "[1.0 MiB of binary data]")
	})
}

func TestActionsTakeEffectAndAreLogged(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		failed, running, waiting := f.createDialog("alice", "fail"), f.createDialog("alice", "stream", "second"), f.createDialog("bob", "wait")
		synctest.Wait()
		require.NoError(f, f.server.Dialog(waiting.ID()).Schedule(f.Context(), "remind", time.Now().Add(3*time.Hour), acp.Text("later")))
		assert.Regexp(f, `(?s)Wait <code>approve</code> for the principal, deadline .*in 24 h.*Timer <code>remind</code> fires .*in 3 h`, f.getPage(formatPath(waiting)))
		getCounts := func() map[string]int { return f.getJSON[struct{ Counts map[string]int }]("/").Counts }
		assert.Equal(f, map[string]int{"failed": 1, "running": 1, "queued": 1, "waiting": 1, "taken-over": 0}, getCounts())

		f.postAction(formatPath(failed)+"/retry", "input=1")
		turns := f.getJSON[acp.TurnPage]("/turns/failed").Turns
		require.Len(f, turns, 1)
		f.postAction(formatPath(failed)+"/dismiss", fmt.Sprint("input=", turns[0].Input))
		f.postAction(formatPath(waiting)+"/cancel", "input=1")
		f.postAction(formatPath(running)+"/take-over", "")
		f.postAction(formatPath(running)+"/reply", "input=1&text=In+person.")
		assert.Equal(f, map[string]int{"failed": 0, "running": 0, "queued": 0, "waiting": 0, "taken-over": 1}, getCounts())
		f.postAction(formatPath(running)+"/hand-back", "")
		assert.Regexp(f, `(?s)Chain verified.*took the dialog over.*>ann<.*In person\..*handed the dialog back.*The agent&#39;s answer`, f.getPage(formatPath(running)))

		transcript, err := acp.VerifyTranscript(strings.NewReader(f.getPage(formatPath(running)+"/transcript")), acp.Signatures{})
		require.NoError(f, err)
		assert.EqualValues(f, 6, transcript.Tail.Seq)
		f.postAction(formatPath(running)+"/delete", "")
		assert.Equal(f, http.StatusNotFound, f.sendAsOperator(formatPath(running), nil).Code)
		for _, action := range []string{"retry", "dismiss", "cancel", "take-over", "reply", "hand-back", "export", "delete"} {
			assert.Regexp(f, "operator=ann action="+action+" .*dialog=", f.logs.String())
		}
	})
}

func TestBadRequestsGetTheirCause(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		path := formatPath(f.createDialog("alice", "hello"))
		synctest.Wait()
		for _, test := range []struct {
			path     string
			form     url.Values
			status   int
			expected string
		}{
			{"/turns/stuck", nil, 400, "must be one of"},
			{"/turns/failed?cursor=x", nil, 400, "the cursor"},
			{"/dialogs/x", nil, 400, "ADID"},
			{path + "?before=-1", nil, 400, "before must be a Sequence"},
			{"/dialogs/" + acp.NewADID().String() + "/transcript", nil, 404, "not in the store"},
			{path + "/retry", url.Values{}, 400, "retry needs the form field input"},
			{path + "/retry", url.Values{"input": {"1"}}, 422, "no abort entry for input 1"},
			{path + "/reply", url.Values{"text": {"hello"}}, 422, "not taken over"},
			{path + "/reply", url.Values{"text": {strings.Repeat("a", 1<<20)}}, 413, "a form may have"},
			{path + "/restart", url.Values{}, 404, "there is no action"},
		} {
			response := f.sendAsOperator(test.path, test.form)
			assert.Equal(f, test.status, response.Code, test.path)
			assert.Contains(f, response.Body.String(), test.expected)
		}
		assert.Regexp(f, `level=WARN .*operator=ann action=retry .*error=`, f.logs.String())
	})
}

func TestDialogsAreListedByOwnerAndRecency(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		var ids []acp.ADID
		for range 52 {
			ids = append(ids, f.createDialog("alice", "hello").ID())
			time.Sleep(time.Second)
		}
		other := f.createDialog("bob", "hello")
		type page struct {
			Dialogs []struct{ ID acp.ADID }
			Next    string
		}
		assert.Equal(f, other.ID(), f.getJSON[page]("/dialogs").Dialogs[0].ID)
		first := f.getJSON[page]("/dialogs?owner=alice")
		assert.Equal(f, ids[51], first.Dialogs[0].ID)
		assert.Equal(f, first, f.getJSON[page]("/dialogs?owner="+string(acp.Account{Subject: "alice"}.Identity())))
		assert.Contains(f, f.getPage("/dialogs?owner=alice"), "?cursor="+first.Next+"&amp;owner=alice")
		assert.Equal(f, page{Dialogs: []struct{ ID acp.ADID }{{ids[1]}, {ids[0]}}}, f.getJSON[page]("/dialogs?owner=alice&cursor="+first.Next))
		assert.Equal(f, "/admin"+formatPath(other), f.sendAsOperator("/dialogs?owner="+other.ID().String(), nil).Header().Get("Location"))
	})
}

// A tamperingStore changes a word in the stored entries, and gives them a valid checksum.
type tamperingStore struct{ acp.Store }

func (s tamperingStore) Records(ctx context.Context, id acp.ADID, r acp.Range) iter.Seq2[acp.Record, error] {
	return func(yield func(acp.Record, error) bool) {
		for record, err := range s.Store.Records(ctx, id, r) {
			var encoder codec.Codec
			encoder.Fixed(bytes.Replace(record.Data[:len(record.Data)-crc32.Size], []byte("original"), []byte("tampered"), 1))
			record.Data = encoder.Seal(binary.BigEndian.Uint64(id[8:])+record.Seq, 0)
			if !yield(record, err) {
				return
			}
		}
	}
}

func TestTimelineVerifiesChain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, tamperingStore{acp.NewMemoryStore()})
		dialog := f.createDialog("alice")
		appendText := func(text string) {
			_, err := f.server.Dialog(dialog.ID()).Append(t.Context(), acp.Text(text))
			require.NoError(t, err)
		}
		appendText("hello")
		assert.Contains(t, f.getPage(formatPath(dialog)), "Chain verified")
		appendText("original")
		assert.Contains(t, f.getPage(formatPath(dialog)), "Entry-Hash mismatch at entry 2")
		for range 2000 {
			appendText("more")
		}
		assert.Regexp(t, `(?s)Verified #4 to #2003.*before=1904`, f.getPage(formatPath(dialog)))
		assert.Contains(t, f.getPage(formatPath(dialog)+"?before=1904"), `id="entry-1903"`)
		assert.Contains(t, f.getPage(formatPath(dialog)+"?verify"), "Chain broken")
	})
}

func TestChartsShowRecentCounts(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		synctest.Wait()
		f.createDialog("alice", "stream")
		time.Sleep(3 * time.Second)
		assert.Contains(f, f.getPage("/"), "<strong>1</strong> running")
		close(f.agent.proceed)
		time.Sleep(2 * time.Second)
		assert.Regexp(f, `(?s)<strong>0</strong> running.*"M148 100.0h0L149 0.0h0L150 100.0h0".*<strong>3 s</strong> mean`, f.getPage("/"))
	})
}

func TestLiveStreamsAreLimitedAndEndAtClose(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		path, bodies := formatPath(f.createDialog("alice", "stream"))+"/events", make(chan string)
		for range 256 {
			go func() { bodies <- f.sendAsOperator(path, nil).Body.String() }()
		}
		time.Sleep(time.Second)
		assert.Equal(f, http.StatusTooManyRequests, f.sendAsOperator(path, nil).Code)
		f.handler.Close()
		for range 256 {
			assert.Contains(f, <-bodies, `"text":"first <img`)
		}
	})
}

// By default, acp serve and its only client have the same key.
func TestTimelineShowsAPrincipalWithTheAgentsIdentity(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		network := acptest.NewNetwork(1)
		listener := network.Listen(acptest.Agent)
		go func() { _ = f.server.Serve(listener) }()
		client, err := acp.NewClient(network.Binding(acptest.Agent), &acp.ClientOptions{Store: acp.NewMemoryStore()})
		require.NoError(f, err)
		defer client.Close()
		dialog, err := client.Initiate(f.Context(), acptest.Address, nil)
		require.NoError(f, err)
		_, err = dialog.Append(f.Context(), acp.Text("fail"))
		require.NoError(f, err)
		path := "/dialogs/" + dialog.ID().String()
		synctest.Wait()
		f.postAction(path+"/retry", "input=1")
		assert.Regexp(f, `(?s)"entry-1" class="principal .*"entry-2" class="agent .*"entry-3" class="operator `, f.getPage(path))
	})
}
