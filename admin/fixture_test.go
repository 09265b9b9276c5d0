package admin_test

import (
	"bytes"
	"context"
	"encoding/json/v2"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/admin"
)

const (
	token = "0123456789abcdef-ann"
	// markup is a user's text that must stay text.
	markup = `<img src=x onerror="document.title='injected'">`
)

// A scriptedAgent does what the first word of its input says.
type scriptedAgent struct {
	hasFailed atomic.Bool
	proceed   chan struct{}
}

func (a *scriptedAgent) Respond(ctx context.Context, turn *acp.Turn) error {
	switch verb, _, _ := strings.Cut(string(turn.Input.Body), " "); verb {
	case "wait":
		_, err := acp.Await[bool](ctx, turn, "approve", acp.WaitOptions{Question: acp.Text("Approve?"), Timeout: 24 * time.Hour})
		return err
	case "stream":
		if err := turn.ReplyWith(acp.Text("first " + markup)); err != nil {
			return err
		}
		select {
		case <-a.proceed:
		case <-ctx.Done():
		}
		return turn.ReplyWith(acp.Text(" last"))
	case "flaky", "fail":
		if _, err := acp.Step(ctx, turn, "look-up", func(context.Context, string) (string, error) { return markup, nil }); err != nil {
			return err
		}
		if verb == "fail" || !a.hasFailed.Swap(true) {
			return errors.New("the bank is down: " + markup)
		}
	}
	return turn.ReplyWith(acp.Text("The agent's answer."))
}

type fixture struct {
	*testing.T
	agent   *scriptedAgent
	server  *acp.Server
	handler *admin.Handler
	logs    bytes.Buffer
}

func newFixture(t *testing.T, store acp.Store) *fixture {
	f := &fixture{T: t, agent: &scriptedAgent{proceed: make(chan struct{})}}
	var err error
	f.server, err = acp.NewServer(f.agent, &acp.ServerOptions{Store: store, Authorize: func(context.Context, acp.Request) error { return nil }})
	require.NoError(t, err)
	t.Cleanup(func() { f.server.Close() })
	f.replaceHandler(admin.Options{Tokens: map[string]string{"ann": token}})
	return f
}

func runWithFixture(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) { test(newFixture(t, acp.NewMemoryStore())) })
}

func (f *fixture) replaceHandler(opts admin.Options) {
	opts.Prefix, opts.Logger = "/admin", slog.New(slog.NewTextHandler(&f.logs, nil))
	handler, err := admin.NewHandler(f.server, &opts)
	require.NoError(f, err)
	f.Cleanup(func() { handler.Close() })
	f.handler = handler
}

// createDialog begins a dialog of an account, and sends inputs.
func (f *fixture) createDialog(subject string, inputs ...string) *acp.CallerDialog {
	caller := acp.Caller{Address: acp.Address{URI: "https://localhost/support", Agent: "spiffe://example.org/agent"}, Account: acp.Account{Subject: subject}}
	dialog := f.server.DialogForCaller(caller, acp.NewADID())
	require.NoError(f, dialog.Create(f.Context(), 0))
	for _, input := range inputs {
		_, err := dialog.Append(f.Context(), acp.Text(input))
		require.NoError(f, err)
	}
	return dialog
}

func formatPath(dialog *acp.CallerDialog) string { return "/dialogs/" + dialog.ID().String() }

// send makes a request with a header of names and values. It is a POST if it has a form.
func (f *fixture) send(path string, form url.Values, header ...string) *httptest.ResponseRecorder {
	method, body := http.MethodGet, io.Reader(nil)
	if form != nil {
		method, body = http.MethodPost, strings.NewReader(form.Encode())
	}
	request := httptest.NewRequestWithContext(f.Context(), method, "/admin"+path, body)
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	for i := 0; i < len(header); i += 2 {
		request.Header.Set(header[i], header[i+1])
	}
	response := httptest.NewRecorder()
	f.handler.ServeHTTP(response, request)
	return response
}

func (f *fixture) sendAsOperator(path string, form url.Values, header ...string) *httptest.ResponseRecorder {
	return f.send(path, form, append(header, "Authorization", "Bearer "+token)...)
}

func (f *fixture) getPage(path string) string {
	f.Helper()
	response := f.sendAsOperator(path, nil)
	require.Equal(f, http.StatusOK, response.Code, "%s", response.Body)
	return response.Body.String()
}

func (f *fixture) getJSON[T any](path string) (value T) {
	f.Helper()
	require.NoError(f, json.Unmarshal(f.sendAsOperator(path, nil, "Accept", "application/json").Body.Bytes(), &value))
	return value
}

// postAction posts a form, given as a query, and waits for its effects.
func (f *fixture) postAction(path, query string) {
	f.Helper()
	form, err := url.ParseQuery(query)
	require.NoError(f, err)
	response := f.sendAsOperator(path, form)
	require.Equal(f, http.StatusSeeOther, response.Code, "%s", response.Body)
	synctest.Wait()
}
