// Command agent is what the package's tests talk to, over WebTransport and over WebSocket with TLS.
// It prints how to reach it as a line of JSON, and ends with its standard input.
// With the arguments "client ADDRESS TOKEN TEXT" it is a Go client instead: see runClient.
package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json/v2"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/auth/oidc"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/examples/support/agent"
	"github.com/acp/acp/internal/oidctest"
	"github.com/acp/acp/store/sqlite"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	uri := flag.String("uri", "", "the URI that clients dial, if it is not that of the listeners")
	clockOffset := flag.Duration("clock-offset", 0, "added to the store's time")
	flag.Parse()
	if flag.Arg(0) == "client" {
		must(0, runClient(flag.Arg(1), flag.Arg(2), flag.Arg(3)))
		return
	}
	dir, addr, mode := flag.Arg(0), flag.Arg(1), flag.Arg(2)
	key := must(auth.LoadOrCreate(filepath.Join(dir, "agent.key")))
	conf := auth.ForBrowsers(key.TLS(), key.BrowserCertificate)
	tcp := must(websocket.Listen(addr, conf))
	udp := must(webtransport.Listen(addr, conf))
	address := udp.Address("/test")
	address.URI = cmp.Or(*uri, address.URI)

	options := &acp.ServerOptions{
		Store:       offsetStore{must(sqlite.Open(filepath.Join(dir, "agent.db"))), *clockOffset},
		Identity:    key.Identity(),
		IdentityKey: key,
		Authorize:   func(context.Context, acp.Request) error { return nil },
		VerifyProof: jwt.ProofVerifier(nil, address.URI),
	}
	provider := new(oidctest.Provider)
	switch mode {
	case "accounts": // GET <issuer>/sign-in?subject=NAME returns a token
		provider = must(oidctest.Start())
		options.VerifyToken = must(oidc.TokenVerifier(context.Background(), oidc.Issuer{URL: provider.Issuer, Audience: provider.Audience}))
		options.ResolveAccount, options.Authorize = acp.TokenAccount, auth.AllowAccounts
	case "one-turn":
		options.Limits.Turns = 1
	case "wrong-key":
		options.IdentityKey = auth.Generate()
	case "strict":
		options.Signatures = key.Signatures()
		options.Signatures.Require = true
		options.VerifyToken = verifyToken
	}
	server := must(acp.NewServer(acp.AgentFunc(respond), options))
	go func() { panic(server.Serve(tcp)) }()
	go func() { panic(server.Serve(udp)) }()

	leaf := must(key.BrowserCertificate(nil)).Leaf
	hash, spki := sha256.Sum256(leaf.Raw), sha256.Sum256(leaf.RawSubjectPublicKeyInfo)
	fmt.Printf("%s\n", must(json.Marshal(map[string]string{
		"issuer": provider.Issuer, "audience": provider.Audience, "clientSecret": provider.ClientSecret,
		"address": address.String(), "hash": hex.EncodeToString(hash[:]), "spki": base64.StdEncoding.EncodeToString(spki[:]),
	})))
	must(io.Copy(io.Discard, os.Stdin))
}

// An offsetStore has a shifted clock, so that the dialogs of a fixture never expire.
type offsetStore struct {
	*sqlite.Store
	offset time.Duration
}

func (s offsetStore) Now() time.Time { return s.Store.Now().Add(s.offset) }

// verifyToken accepts the bearer's identity as a token, optionally followed by "~" and a subject.
func verifyToken(_ context.Context, token string) (acp.Grant, error) {
	if !strings.HasPrefix(token, "did:key:") {
		return acp.Grant{}, errors.New("the token must be a did:key")
	}
	workload, subject, _ := strings.Cut(token, "~")
	return acp.Grant{Workload: acp.Identity(workload), Subject: subject}, nil
}

// respond runs the command in the first word of an input, or else echoes it.
func respond(ctx context.Context, t *acp.Turn) error {
	parts, err := t.Input.Parts()
	if err != nil {
		return err
	}
	if file := parts[len(parts)-1].Asset; file != nil {
		return returnInverted(ctx, t, *file)
	}
	command, rest, _ := strings.Cut(string(t.Input.Body), " ")
	switch command {
	case "drip": // a byte at a time, which splits characters
		for i := range len(rest) {
			if _, err := t.Reply("text/plain").Write([]byte{rest[i]}); err != nil {
				return err
			}
			time.Sleep(5 * time.Millisecond)
		}
		return nil
	case "hang":
		_, _ = io.WriteString(t.Reply("text/plain"), rest)
		<-ctx.Done()
		return context.Cause(ctx)
	case "fail":
		return &acp.AbortError{Reason: rest}
	case "question":
		return t.AskPrincipal(acp.Text(rest))
	case "late-question":
		if err := waitForNextInput(ctx, t); err != nil {
			return err
		}
		return t.AskPrincipal(acp.Text(rest))
	case "yes":
		_, ok, err := t.Question(ctx)
		fmt.Fprint(t.Reply("text/plain"), ok)
		return err
	case "flood":
		for i := range must(strconv.Atoi(rest)) {
			if _, err := t.Append(ctx, acp.Text(strconv.Itoa(i))); err != nil {
				return err
			}
		}
		return nil
	case "refund":
		return (&agent.Support{Model: agent.NewScriptedModel(0), Shop: agent.DemoShop{}}).Respond(ctx, t)
	case "wait":
		answer, err := acp.Await[string](ctx, t, "name", acp.WaitOptions{Question: acp.Text(rest), Timeout: time.Hour})
		if err != nil {
			return err
		}
		return t.ReplyWith(acp.Text("Hello, " + answer))
	case "discard": // once the next input arrives
		stream := t.Stream("text/plain")
		_, _ = io.WriteString(stream, rest)
		if err := waitForNextInput(ctx, t); err != nil {
			return err
		}
		return errors.Join(stream.Discard(), t.ReplyWith(acp.Text("kept")))
	case "mirror":
		return mirror(ctx, t)
	}
	_, err = t.Reply(t.Input.ContentType).Write(t.Input.Body)
	return err
}

// waitForNextInput returns once another input is queued behind that of the turn.
func waitForNextInput(ctx context.Context, t *acp.Turn) error {
	for ; ; time.Sleep(5 * time.Millisecond) {
		for e, err := range t.ServerDialog.History(ctx, acp.Range{From: t.Input.Seq + 1}) {
			if err != nil || e.Type == acp.Input {
				return err
			}
		}
	}
}

// returnInverted answers with another file, so that the browser has to fetch it.
func returnInverted(ctx context.Context, t *acp.Turn, file acp.Asset) error {
	src, err := t.OpenAsset(ctx, file)
	if err != nil {
		return err
	}
	defer src.Close()
	data, err := io.ReadAll(src)
	if err != nil {
		return err
	}
	for i := range data {
		data[i] = ^data[i]
	}
	if file, err = t.Attach(ctx, bytes.NewReader(data), file); err != nil {
		return err
	}
	reply := acp.Text("inverted").With(file)
	_, err = t.Reply(reply.ContentType).Write(reply.Body)
	return err
}

func mirror(ctx context.Context, t *acp.Turn) error {
	track, err := t.StartTrack(ctx, "mirror", "audio/opus")
	if err != nil {
		return err
	}
	for frame, err := range t.Frames(ctx) {
		if err == nil {
			err = track.Send(frame.Data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
