package main

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/syntax"
)

const (
	tokenFileFlag = "token-file"
	maxTokenFile  = 64 << 10
)

// A tokenFile is the flag for the access token of an account. Each account has a client store of its own.
type tokenFile struct {
	path string

	mu             sync.Mutex
	current        token
	isRegular      bool // a pipe can be read only once
	reportedExpiry time.Time
}

// A token is a bearer token with what it claims, unverified.
type token struct {
	text    string
	account string // a digest of the issuer and subject of a JWT, or else of the whole token
	isJWT   bool
	expiry  time.Time
}

func (f *tokenFile) define(cmd *cobra.Command) {
	cmd.Flags().Var(f, tokenFileFlag, "act for the account of the access token in `FILE`, which is read again when it changes")
}

func (f *tokenFile) String() string { return f.path }
func (f *tokenFile) Type() string   { return "FILE" }

// Set refuses an empty path: a script's unset variable must not select another store.
func (f *tokenFile) Set(path string) error {
	if f.path = path; path == "" {
		return errors.New("it is empty")
	}
	return nil
}

// formatFlag returns the flag for a later command, followed by a space, or "".
func (f *tokenFile) formatFlag() string {
	if f.path == "" {
		return ""
	}
	return "--" + tokenFileFlag + " " + quoteShellWord(f.path) + " "
}

// getStoreName returns the name of the client's store in the home.
func (f *tokenFile) getStoreName() (_ string, err error) {
	if f.path == "" {
		return string(clientRole) + ".db", nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.current.text == "" {
		info, _ := os.Stat(f.path) // readTokenFile reports the error
		f.isRegular = info != nil && info.Mode().IsRegular()
		f.current, err = readTokenFile(f.path)
	}
	return string(clientRole) + "-" + f.current.account + ".db", err
}

// newSource returns the source of tokens, or nil without the flag. Call getStoreName first.
func (f *tokenFile) newSource(printNotice func(format string, args ...any)) acp.TokenSource {
	if f.path == "" {
		return nil
	}
	return func(context.Context, acp.Address) (string, error) {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.isRegular {
			// While the file is being replaced, or has another account's token, the last token stays in use.
			if renewed, err := readTokenFile(f.path); err == nil && (!f.current.isJWT && !renewed.isJWT || renewed.account == f.current.account) {
				f.current = renewed
			}
		}
		if expiry := f.current.expiry; !expiry.IsZero() && time.Now().After(expiry) && !expiry.Equal(f.reportedExpiry) {
			f.reportedExpiry = expiry
			printNotice("the token in %s expired at %s; write a new one of the same account to that file", f.path, expiry.Format(time.RFC3339))
		}
		return f.current.text, nil
	}
}

// A refusalWatcher is a tracer that reports a refused token at once. The library retries for 30 s, which helps only if the token is renewed.
type refusalWatcher struct {
	file        *tokenFile
	printNotice func(format string, args ...any)
	// fail ends a command whose token has not expired, and has never been accepted.
	fail context.CancelCauseFunc

	wasAccepted  atomic.Bool
	refusalCount atomic.Int32 // in a row
}

// maxTokenRefusals is how many refusals in a row show that a token is bad.
const maxTokenRefusals = 3

func (w *refusalWatcher) event(string, ...any) {}

func (w *refusalWatcher) message(isSent bool, m *acp.Message) {
	switch {
	case isSent || m.Status == 0:
	case m.Status != acp.StatusUnauthenticated:
		w.refusalCount.Store(0)
		w.wasAccepted.Store(true)
	case w.refusalCount.Add(1) == maxTokenRefusals && !w.file.hasEverExpired():
		refusal := fmt.Errorf("the server refuses the token in %s: %w", w.file.path, &acp.Error{Status: m.Status, Reason: m.Get("Reason")})
		if w.wasAccepted.Load() {
			w.printNotice("%v", refusal)
		} else {
			w.fail(refusal)
		}
	}
}

func (f *tokenFile) hasEverExpired() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return !f.reportedExpiry.IsZero()
}

// readTokenFile reads a token, alone, after "Bearer", or in the JSON response of a token endpoint. No error quotes it.
func readTokenFile(path string) (token, error) {
	file, err := os.Open(path)
	if pathError, ok := errors.AsType[*os.PathError](err); ok && strings.HasPrefix(path, "eyJ") {
		return token{}, fmt.Errorf("--token-file takes the name of a file, not the token: %w", pathError.Err)
	} else if err != nil {
		return token{}, fmt.Errorf("--token-file: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(decodeByBOM(bufio.NewReader(file)), maxTokenFile+1))
	if err != nil {
		return token{}, fmt.Errorf("--token-file: %w", err)
	}
	text := strings.TrimSpace(string(data))
	var response struct {
		AccessToken string `json:"access_token"`
	}
	if json.Unmarshal(data, &response) == nil {
		text = cmp.Or(response.AccessToken, text)
	} else if words := strings.Fields(text); len(words) == 2 && strings.EqualFold(words[0], "Bearer") {
		text = words[1]
	}
	switch text = strings.Trim(text, `"`); {
	case len(data) > maxTokenFile:
		return token{}, fmt.Errorf("--token-file %s has more than %d bytes", path, maxTokenFile)
	case text == "" || text == "null": // as from jq, for a response without the member
		return token{}, fmt.Errorf("--token-file %s is empty", path)
	case !syntax.IsVisible(text) || strings.ContainsAny(text, `{}"`):
		return token{}, fmt.Errorf("--token-file %s must hold one token of visible ASCII characters on one line, or JSON with \"access_token\"", path)
	}
	return parseToken(text), nil
}

func parseToken(text string) token {
	var claims struct {
		Issuer  string  `json:"iss"`
		Subject string  `json:"sub"`
		Expiry  float64 `json:"exp"`
	}
	t, name := token{text: text}, text
	if segments := strings.Split(text, "."); len(segments) == 3 {
		payload, _ := base64.RawURLEncoding.DecodeString(segments[1]) // the token is opaque unless it parses
		if json.Unmarshal(payload, &claims) == nil && claims.Subject != "" {
			name, t.isJWT = claims.Issuer+"\n"+claims.Subject, true
		}
	}
	if t.isJWT && claims.Expiry > 0 {
		t.expiry = time.Unix(int64(claims.Expiry), 0)
	}
	digest := sha256.Sum256([]byte(name))
	t.account = fmt.Sprintf("%x", digest[:16])
	return t
}
