package acpa2a_test

import (
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	acpa2a "github.com/acp/acp/adapter/a2a"
	"github.com/acp/acp/auth"
)

// This function has the code of the manual's page, so that it is compiled.
func _(executor a2asrv.AgentExecutor, store acp.Store, address acp.Address, card *a2a.AgentCard, verify acp.TokenVerifier,
	mux *http.ServeMux, serverOptions *acp.ServerOptions, options *acpa2a.Options) error {
	server, err := acp.NewServer(acpa2a.NewAgent(executor), &acp.ServerOptions{Store: store, Authorize: auth.AllowAccounts})
	if err != nil {
		return err
	}

	handler, err := acpa2a.NewHandler(server, &acpa2a.Options{Address: address, Card: card, Authenticate: acpa2a.BearerToken(verify)})
	if err != nil {
		return err
	}
	mux.Handle(a2asrv.WellKnownAgentCardPath, a2asrv.NewStaticAgentCardHandler(card, a2asrv.WithAgentCardCacheControl("max-age=300")))
	mux.Handle("/", http.MaxBytesHandler(a2asrv.NewJSONRPCHandler(handler), 32<<20))

	pusher, err := acpa2a.NewPusher("https://hooks.example.com")
	if err != nil {
		return err
	}
	serverOptions.OnTurnClosed = pusher.OnTurnClosed // before NewServer, on every replica
	options.Pusher, options.Card.Capabilities.PushNotifications = pusher, true
	return nil
}

func TestManualHasOnlyCompiledCode(t *testing.T) {
	source := strings.ReplaceAll(string(must(os.ReadFile("manual_test.go"))), "\n\t", "\n")
	blocks := regexp.MustCompile("(?sm)^```golang\n(.*?)^```").FindAllStringSubmatch(string(must(os.ReadFile("../../docs/a2a.md"))), -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		assert.Contains(t, source, block[1])
	}
}
