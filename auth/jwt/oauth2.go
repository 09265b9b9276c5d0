package jwt

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/go-jose/go-jose/v4/jwt"
	"golang.org/x/oauth2"

	"github.com/acp/acp"
)

const (
	// unknownLifetime is assumed for a token that states none.
	unknownLifetime = time.Minute
	// refreshTimeout is how long a request waits for a new token while the previous one is valid.
	refreshTimeout = time.Second
)

// FromOAuth2 sends the access tokens of source to every agent that the client dials. It asks source
// for each request, since the user may have changed, so source should cache, as those of package
// oauth2 do. While source fails, a dialog continues with its subject's last token until that expires.
func FromOAuth2(source oauth2.TokenSource) acp.TokenSource {
	var lastTokens cache[string]
	return func(ctx context.Context, _ acp.Address) (string, error) {
		keys := getFallbackKeys(acp.TokenRequestFromContext(ctx))
		findFallback := func() (string, bool) {
			for _, key := range keys {
				if token, ok := lastTokens.get(key); ok {
					return token, true
				}
			}
			return "", false
		}
		return fetchOrFallBack(ctx, findFallback, func() (string, error) {
			token, err := source.Token()
			if err != nil {
				return "", redactRefusal(err)
			} else if token == nil || token.AccessToken == "" {
				return "", errors.New("the token source returned no access token")
			}
			lifetime := getLifetime(token)
			for _, key := range keys {
				lastTokens.put(key, token.AccessToken, lifetime)
			}
			return token.AccessToken, nil
		})
	}
}

// getFallbackKeys returns the cache keys that only requests for the same subject share.
// A request with neither a subject nor a dialog has none: it may be another user's.
func getFallbackKeys(request acp.TokenRequest) (keys [][sha256.Size]byte) {
	if request.Subject != "" {
		keys = append(keys, sha256.Sum256([]byte("subject "+request.Subject)))
	}
	if request.Dialog != (acp.ADID{}) {
		keys = append(keys, sha256.Sum256([]byte("dialog "+request.Dialog.String())))
	}
	return keys
}

// fetchOrFallBack returns the token from fetch, or that from findFallback if fetch fails or takes
// longer than refreshTimeout. fetch takes no context, so it runs on after ctx has ended.
func fetchOrFallBack(ctx context.Context, findFallback func() (string, bool), fetch func() (string, error)) (string, error) {
	var fetched string
	done := make(chan error, 1)
	go func() {
		var err error
		fetched, err = fetch()
		done <- err
	}()
	for timeout := time.After(refreshTimeout); ; {
		select {
		case err := <-done:
			if err == nil {
				return fetched, nil
			} else if token, ok := findFallback(); ok {
				return token, nil
			}
			return "", err
		case <-timeout:
			if token, ok := findFallback(); ok {
				return token, nil
			}
		case <-ctx.Done():
			return "", fmt.Errorf("the token source does not answer: %w", ctx.Err())
		}
	}
}

// getLifetime returns the time until the earlier of a token's stated expiry and its exp claim.
func getLifetime(token *oauth2.Token) time.Duration {
	expiry := token.Expiry
	var claims jwt.Claims
	if _, err := parseToken(token.AccessToken, &claims); err == nil && claims.Expiry != nil {
		if own := claims.Expiry.Time(); expiry.IsZero() || own.Before(expiry) {
			expiry = own
		}
	}
	if expiry.IsZero() {
		return unknownLifetime
	}
	return time.Until(expiry)
}

var errorCode = regexp.MustCompile(`^[a-z]+(_[a-z]+)+$`)

// redactRefusal keeps only the status and the code of a refusal: its text may echo a token.
func redactRefusal(err error) error {
	refusal, ok := errors.AsType[*oauth2.RetrieveError](err)
	if !ok || refusal.Response == nil {
		return err
	}
	if code := errorCode.FindString(refusal.ErrorCode); code != "" {
		return fmt.Errorf("the token service refused: %.40s (HTTP status %d)", code, refusal.Response.StatusCode)
	}
	return fmt.Errorf("the token service refused with HTTP status %d", refusal.Response.StatusCode)
}
