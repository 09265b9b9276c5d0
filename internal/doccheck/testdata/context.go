// Package docs has the imports and variables that the code in the manual may take for granted.
package docs

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/oauth2"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/admin"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/auth/oidc"
	"github.com/acp/acp/auth/spiffe"
	"github.com/acp/acp/auth/spiffe/workload"
	"github.com/acp/acp/binding/fallback"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/moq/relay"
	"github.com/acp/acp/binding/stream"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/chat"
	"github.com/acp/acp/otelacp"
	"github.com/acp/acp/peer"
	"github.com/acp/acp/peer/bridge"
	"github.com/acp/acp/peer/identity"
	"github.com/acp/acp/store/postgres"
	"github.com/acp/acp/store/sqlite"
)

var (
	ctx context.Context
	err error

	key, relayKey    *auth.Key
	alice, principal acp.Identity
	conf             *tls.Config
	svid             *spiffe.SVID
	bundles          *spiffe.Bundles
	signatures       acp.Signatures
	userTokens       oauth2.TokenSource

	agent         acp.Agent
	binding       acp.Binding
	store         *sqlite.Store
	srv           *acp.Server
	client        *acp.Client
	serverOptions acp.ServerOptions
	clientOptions acp.ClientOptions
	t             *acp.Turn
	d             *acp.Dialog

	travel  acp.Address
	nodeKey *identity.Key
	wits    jwt.WITSource

	address, addr, socket, token, clientID, secret string
	file                                           io.Reader
	frame                                          []byte

	model interface {
		Generate(context.Context, []byte, io.Writer) error
	}
	bank interface {
		Pay(ctx context.Context, key string, euros int) (string, error)
	}
	manager interface {
		GetCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error)
	}
	mystore interface {
		Open(dir string) *sqlite.Store
	}
)

func getAccessToken(ctx context.Context, user string) (string, error) { return "", nil }

func getSessionUser(*http.Request) (string, error) { return "", nil }

func must[T any](v T, _ error) T { return v }
