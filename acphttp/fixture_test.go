package acphttp_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json/v2"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/auth"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/store/postgres"
)

var (
	agentKey = auth.Generate()
	address  = acp.Address{URI: "https://localhost/agent", Agent: agentKey.Identity()}
)

// verifyToken takes a token as the name of an account.
func verifyToken(_ context.Context, token string) (acp.Grant, error) {
	if token == "invalid" {
		return acp.Grant{}, errors.New("the token is not valid")
	}
	return acp.Grant{Subject: token}, nil
}

// A fixture is a replica with its HTTP server, and a client for one account.
type fixture struct {
	t             *testing.T
	agent         scriptedAgent
	serverOptions acp.ServerOptions
	options       acphttp.Options
	server        *acp.Server
	handler       http.Handler
	url, token    string
	databaseURL   string
}

func startFixture(t *testing.T, configure ...func(*fixture)) *fixture {
	t.Parallel()
	f := fixture{t: t, agent: scriptedAgent{t.TempDir()}, token: "alice"}
	f.serverOptions = acp.ServerOptions{Store: acp.NewMemoryStore(), VerifyToken: verifyToken, ResolveAccount: acp.TokenAccount, Authorize: auth.AllowAccounts}
	f.options = acphttp.Options{Address: address, Authenticate: acphttp.BearerToken(verifyToken)}
	for _, change := range configure {
		change(&f)
	}
	return f.startReplica()
}

func (f fixture) startReplica() *fixture {
	if f.databaseURL != "" {
		store, err := postgres.Open(f.t.Context(), f.databaseURL)
		require.NoError(f.t, err)
		f.t.Cleanup(func() { store.Close() })
		f.serverOptions.Store = store
	}
	var err error
	f.server, err = acp.NewServer(f.agent, &f.serverOptions)
	require.NoError(f.t, err)
	f.handler, err = acphttp.NewHandler(f.server, &f.options)
	require.NoError(f.t, err)
	site := httptest.NewServer(http.StripPrefix("/api", f.handler))
	f.t.Cleanup(func() { f.server.Close(); site.Close() })
	f.url = site.URL + "/api"
	return &f
}

func (f fixture) signInAs(token string) *fixture {
	f.token = token
	return &f
}

func (f *fixture) openGate(name string) {
	require.NoError(f.t, os.WriteFile(filepath.Join(f.agent.directory, name), nil, 0o600))
}

func (f *fixture) countDialogs() (count int) {
	for _, err := range acp.Dialogs(f.t.Context(), f.serverOptions.Store) {
		require.NoError(f.t, err)
		count++
	}
	return count
}

var loadDocument = sync.OnceValues(func() (*openapi3.T, error) { return openapi3.NewLoader().LoadFromFile("openapi.json") })

// open sends a request such as "GET /dialogs". headers are names and values. A body is JSON unless they say otherwise.
func (f *fixture) open(request, body string, headers ...string) *http.Response {
	method, path, _ := strings.Cut(request, " ")
	r, err := http.NewRequestWithContext(bt.Context(f.t), method, f.url+path, strings.NewReader(body))
	require.NoError(f.t, err)
	r.Header.Set("Authorization", "Bearer "+f.token)
	if body != "" {
		r.Header.Set("Content-Type", "application/json")
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	response, err := http.DefaultClient.Do(r)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { response.Body.Close() })
	return response
}

// call returns the body of a response that must have a status. Under /dialogs, it must also be as the OpenAPI document says.
func (f *fixture) call(status int, request, body string, headers ...string) string {
	f.t.Helper()
	response := f.open(request, body, headers...)
	data, err := io.ReadAll(response.Body)
	require.NoError(f.t, err)
	require.Equal(f.t, status, response.StatusCode, "%s: %s", request, data)
	if path := strings.TrimPrefix(response.Request.URL.Path, "/api"); strings.HasPrefix(path, "/dialogs") && response.Request.Method != http.MethodOptions {
		input := findOperation(f.t, response.Request, path)
		if status < 300 {
			input.Request.Body = io.NopCloser(strings.NewReader(body))
			require.NoError(f.t, openapi3filter.ValidateRequest(f.t.Context(), input))
		}
		require.NoError(f.t, openapi3filter.ValidateResponse(f.t.Context(), &openapi3filter.ResponseValidationInput{
			RequestValidationInput: input, Status: status, Header: response.Header, Body: io.NopCloser(bytes.NewReader(data)),
			Options: &openapi3filter.Options{IncludeResponseStatus: true},
		}))
	}
	return string(data)
}

func findOperation(t *testing.T, r *http.Request, path string) *openapi3filter.RequestValidationInput {
	document, err := loadDocument()
	require.NoError(t, err)
	segments, params := strings.Split(path, "/"), map[string]string{}
	for index, name := range map[int]string{2: "dialog", 4: "ref"} {
		if index < len(segments) {
			params[name], segments[index] = segments[index], "{"+name+"}"
		}
	}
	item := document.Paths.Value(strings.Join(segments, "/"))
	require.NotNil(t, item, path)
	require.NotNil(t, item.GetOperation(r.Method), path)
	return &openapi3filter.RequestValidationInput{
		Request: r, PathParams: params, Options: &openapi3filter.Options{AuthenticationFunc: openapi3filter.NoopAuthenticationFunc},
		Route: &routers.Route{Spec: document, PathItem: item, Method: r.Method, Operation: item.GetOperation(r.Method)},
	}
}

// askText sends text to a dialog, and returns the text of the answer.
func (f *fixture) askText(dialog, text string) string {
	f.t.Helper()
	return f.call(200, "POST /dialogs/"+dialog+"/messages", text, "Content-Type", "text/plain", "Accept", "text/plain")
}

// A resource has the members of all JSON objects that the tests look at.
type resource struct {
	ID, Name, Title, Type, Text, Cursor, Hash, Next, Detail, Preview, ForkOf, LastEventID string

	Seq, Target, LastSeq, First uint64
	Offset, Status              int
	HasMore, Archived           bool
	Dialogs, Entries, Waits     []resource
	Values                      map[string]string
	Abort                       struct{ Cancelled bool }
}

func decode(t *testing.T, text string) (r resource) {
	require.NoError(t, json.Unmarshal([]byte(text), &r, json.MatchCaseInsensitiveNames(true)), text)
	return r
}

func (f *fixture) callJSON(status int, request, body string, headers ...string) resource {
	f.t.Helper()
	return decode(f.t, f.call(status, request, body, headers...))
}

func listTexts(entries []resource) (texts []string) {
	for _, e := range entries {
		texts = append(texts, e.Text)
	}
	return texts
}

// An eventReader reads Server-Sent Events, and checks each against its schema.
type eventReader struct {
	t      *testing.T
	lines  *bufio.Reader
	lastID string
}

func (f *fixture) openEvents(request, body string, headers ...string) *eventReader {
	response := f.open(request, body, headers...)
	require.Equal(f.t, 200, response.StatusCode)
	return &eventReader{t: f.t, lines: bufio.NewReader(response.Body)}
}

// readEvent returns the next event that is not metadata. Its name is "" at the end of the stream.
func (r *eventReader) readEvent() (name string, data resource) {
	for {
		line, err := r.lines.ReadString('\n')
		if errors.Is(err, io.EOF) {
			return "", data
		}
		require.NoError(r.t, err)
		switch field, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ": "); field {
		case "event":
			name = value
		case "id":
			r.lastID = value
		case "data":
			document, _ := loadDocument()
			var generic any
			require.NoError(r.t, json.Unmarshal([]byte(value), &generic))
			schema := strings.Replace(strings.ToUpper(name[:1])+name[1:], "Failure", "Problem", 1)
			require.NoError(r.t, document.Components.Schemas[schema].Value.VisitJSON(generic))
			if name != "metadata" {
				return name, decode(r.t, value)
			}
		}
	}
}

func (r *eventReader) expectEvent(expectedName, expectedText string) resource {
	r.t.Helper()
	name, data := r.readEvent()
	require.Equal(r.t, expectedName+" "+expectedText, name+" "+data.Text, "%+v", data)
	return data
}

// skipTo returns the next event with a name.
func (r *eventReader) skipTo(expectedName string) resource {
	r.t.Helper()
	for {
		name, data := r.readEvent()
		require.NotEmpty(r.t, name, "the stream has ended before the event %s", expectedName)
		if name == expectedName {
			return data
		}
	}
}

// withPostgres gives each replica its own connections to one database, and so a bus.
func withPostgres(f *fixture) { f.databaseURL = pgtest.URL(f.t) }
