// A chat agent over plain HTTP, behind an OpenID login, with an operator's pages.
package main

import (
	"context"
	"crypto/ed25519"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/admin"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/oidc"
	"github.com/acp/acp/chat"
)

func main() {
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		messages, err := chat.LoadMessages(ctx, t)
		if err != nil {
			return err
		}
		_, err = chat.NewLoop(t, messages).CallModel(ctx, func(_ context.Context, messages []chat.Message, emit func(chat.Part) error) error {
			return emit(chat.Text{Text: strings.ToUpper(messages[0].Parts.Text())})
		})
		return err
	})
	srv := must(acp.NewServer(agent, &acp.ServerOptions{Store: acp.NewMemoryStore(), Authorize: auth.AllowAccounts}))
	issuer, userToken := startProvider()
	verify := must(oidc.TokenVerifier(context.Background(), oidc.Issuer{URL: issuer, Audience: "agent"}))
	address := acp.Address{URI: "https://example.com/", Agent: must(auth.LoadOrCreate("agent.key")).Identity()}
	const operatorToken = "the token of the operator"

	mux := http.NewServeMux()
	mux.Handle("/", must(acphttp.NewHandler(srv, &acphttp.Options{Address: address, Authenticate: acphttp.BearerToken(verify)})))
	mux.Handle("/admin/", must(admin.NewHandler(srv, &admin.Options{Prefix: "/admin", Tokens: map[string]string{"operator": operatorToken}})))
	site := httptest.NewServer(mux).URL

	answer := strings.TrimSpace(fetchText("POST", site+"/dialogs/demo/messages", userToken, "hello"))
	if page := fetchText("GET", site+"/admin/dialogs", operatorToken, ""); !strings.Contains(page, answer) {
		log.Fatalf("the operator's page lacks the answer %q: %s", answer, page)
	}
	fetchText("GET", site+"/openapi.json", userToken, "")
	fmt.Println(answer)
}

func fetchText(method, url, token, body string) string {
	request := must(http.NewRequest(method, url, strings.NewReader(body)))
	request.Header = http.Header{"Authorization": {"Bearer " + token}, "Content-Type": {"text/plain"}, "Accept": {"text/plain"}}
	response := must(http.DefaultClient.Do(request))
	defer response.Body.Close()
	text := string(must(io.ReadAll(response.Body)))
	if response.StatusCode != http.StatusOK {
		log.Fatalf("%s %s: %s: %s", method, url, response.Status, text)
	}
	return text
}

// startProvider serves the configuration and the key of an OpenID provider, and returns one access token.
func startProvider() (issuer, token string) {
	publicKey, privateKey, _ := ed25519.GenerateKey(nil)
	encode := base64.RawURLEncoding.EncodeToString
	mux := http.NewServeMux()
	issuer = httptest.NewServer(mux).URL
	mux.HandleFunc("/.well-known/openid-configuration", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"issuer":%q,"jwks_uri":%q}`, issuer, issuer+"/keys")
	})
	mux.HandleFunc("/keys", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintf(w, `{"keys":[{"kty":"OKP","crv":"Ed25519","kid":"1","x":%q}]}`, encode(publicKey))
	})
	now := time.Now().Unix()
	claims := fmt.Appendf(nil, `{"iss":%q,"aud":"agent","sub":"user","iat":%d,"exp":%d}`, issuer, now, now+600)
	token = encode([]byte(`{"alg":"EdDSA","kid":"1","typ":"at+jwt"}`)) + "." + encode(claims)
	return issuer, token + "." + encode(ed25519.Sign(privateKey, []byte(token)))
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
