package scaletest

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/admin"
)

// A site serves acphttp at /, and the admin pages at /admin.
type site struct {
	*Fixture
	server *httptest.Server
}

func startSite(b *testing.B) site {
	const token = "0123456789abcdef"
	f := Start(b, acp.AgentFunc(Respond))
	api, err := acphttp.NewHandler(f.Server, &acphttp.Options{Address: f.Caller.Address, Authenticate: func(*http.Request) (acp.Caller, error) { return f.Caller, nil }})
	require.NoError(b, err)
	pages, err := admin.NewHandler(f.Server, &admin.Options{Prefix: "/admin", Tokens: map[string]string{"operator": token}})
	require.NoError(b, err)
	mux := http.NewServeMux()
	mux.Handle("/", api)
	mux.HandleFunc("/admin/", func(w http.ResponseWriter, r *http.Request) {
		r.Header.Set("Authorization", "Bearer "+token)
		pages.ServeHTTP(w, r)
	})
	server := httptest.NewServer(mux)
	b.Cleanup(func() { pages.Close(); server.Close() })
	return site{f, server}
}

// send makes a request such as "GET /dialogs". It fails unless the response contains expected.
func (s site) send(request, body, expected string) (string, error) {
	method, path, _ := strings.Cut(request, " ")
	r, err := http.NewRequest(method, s.server.URL+path, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	r.Header.Set("Content-Type", "application/json")
	response, err := s.server.Client().Do(r)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	var text strings.Builder
	if _, err = io.Copy(&text, response.Body); err == nil && (response.StatusCode >= 300 || !strings.Contains(text.String(), expected)) {
		err = fmt.Errorf("%s: expected %q, got status %d and %.300q", request, expected, response.StatusCode, text.String())
	}
	return text.String(), err
}

func (s site) runRequest(b *testing.B, name, request, body, expected string) {
	RunOperation(b, name, func() error {
		_, err := s.send(request, body, expected)
		return err
	})
}

// postChat sends a new message after history, which is empty or the elements of a JSON array with a final comma.
func (s site) postChat(id acp.ADID, history, text string) error {
	_, err := s.send("POST /chat", fmt.Sprintf(`{"id":"%s","messages":[%s{"id":%q,"role":"user","parts":[{"type":"text","text":%q}]}]}`, id, history, rand.Text(), text), `"finishReason":"stop"`)
	return err
}

func (s site) postAGUI(id acp.ADID, text string) error {
	_, err := s.send("POST /ag-ui", fmt.Sprintf(`{"threadId":"%s","runId":"r","messages":[{"id":%q,"role":"user","content":%q}]}`, id, rand.Text(), text), `"success"`)
	return err
}

func BenchmarkManyDialogs(b *testing.B) {
	RunSizes(b, "dialogs", 200, func(b *testing.B, dialogCount int) {
		s, ctx := startSite(b), b.Context()
		s.CreateDialogs(b, dialogCount, 1)
		RunOperation(b, "client-list", func() error {
			_, err := s.Client.List(ctx, acptest.Address, nil)
			return err
		})
		RunOperation(b, "server-list", func() error {
			_, err := s.Server.ListForCaller(ctx, s.Caller, nil)
			return err
		})
		s.runRequest(b, "http-list", "GET /dialogs", "", "preview")
		s.runRequest(b, "admin-overview", "GET /admin/", "", "Overview")
		s.runRequest(b, "admin-list", "GET /admin/dialogs", "", "Dialogs")
	})
}

func BenchmarkLongDialog(b *testing.B) {
	RunSizes(b, "turns", 100, func(b *testing.B, turnCount int) {
		s, ctx := startSite(b), b.Context()
		dialogs := s.CreateDialogs(b, 4, turnCount)
		id := dialogs[0].ID()
		info, err := dialogs[0].Info(ctx)
		require.NoError(b, err)
		RunOperation(b, "client-tail", func() error {
			client, err := acp.NewClient(s.Network.Binding(acptest.Principal), &acp.ClientOptions{Store: acp.NewMemoryStore()})
			if err != nil {
				return err
			}
			defer client.Close()
			_, err = client.ResumeRecent(ctx, acptest.Address, id, 50)
			return err
		})
		RunOperation(b, "server-fork", func() error {
			_, err := dialogs[0].Fork(ctx, acp.NewADID(), info.Tail.Seq)
			return err
		})
		s.runRequest(b, "http-tail", "GET /dialogs/"+id.String()+"/entries?limit=50", "", "entries")
		s.runRequest(b, "sdk-history", "GET /chat/"+id.String()+"/messages", "", "assistant")
		s.runRequest(b, "sdk-resume", "GET /chat/"+id.String()+"/stream", "", "finish")
		s.runRequest(b, "admin-dialog", "GET /admin/dialogs/"+id.String(), "", "replied to")
		history, err := s.send("GET /chat/"+dialogs[1].ID().String()+"/messages", "", "assistant")
		require.NoError(b, err)
		history = history[1:len(history)-2] + "," // useChat posts all of it
		RunOperation(b, "sdk-turn", func() error { return s.postChat(dialogs[1].ID(), history, "next") })
		RunOperation(b, "agui-turn", func() error { return s.postAGUI(dialogs[2].ID(), "next") })
		RunOperation(b, "context-turn", func() error { return Ask(ctx, dialogs[3], "context") })
		RunOperation(b, "plain-turn", func() error { return Ask(ctx, dialogs[3], "next") })
	})
}

func BenchmarkLongRun(b *testing.B) {
	for unit, usualSize := range map[string]int{"calls": 20, "words": 2000} {
		RunSizes(b, unit, usualSize, func(b *testing.B, size int) {
			s, text := startSite(b), fmt.Sprint(unit, " ", size)
			RunOperation(b, "client", func() error {
				_, err := s.Dialog().Ask(b.Context(), acp.Text(text))
				return err
			})
			RunOperation(b, "sdk", func() error { return s.postChat(acp.NewADID(), "", text) })
			RunOperation(b, "agui", func() error { return s.postAGUI(acp.NewADID(), text) })
		})
	}
}
