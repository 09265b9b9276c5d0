package jwt

import (
	"context"
	"crypto/tls"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
	"golang.org/x/sync/singleflight"

	"github.com/acp/acp"
)

const (
	refreshAfter     = 5 * time.Minute // then keys are fetched again, in the background
	discardAfter     = time.Hour       // then keys are not used, even if no others can be had
	minFetchInterval = 5 * time.Second // at most, however many tokens have unknown keys
	maxJWKS          = 1 << 20
)

// A keySet is an issuer's JWKS, cached.
type keySet struct {
	url    string
	client *http.Client
	flight singleflight.Group
	state  atomic.Pointer[keyState]
}

type keyState struct {
	keys        []jose.JSONWebKey
	fetched     time.Time // of the keys
	attemptTime time.Time // of the last fetch
	err         error     // of the last fetch
}

func (s *keyState) verifiesSignature(t *token) bool {
	return s != nil && time.Since(s.fetched) < discardAfter && slices.ContainsFunc(s.keys, func(key jose.JSONWebKey) bool {
		return (t.kid == "" || t.kid == key.KeyID) && (key.Algorithm == "" || t.hasAlgorithm(key.Algorithm)) && t.isSignedBy(key.Key)
	})
}

func (k *keySet) verify(ctx context.Context, t *token) error {
	old := k.state.Load()
	if old.verifiesSignature(t) {
		if time.Since(old.fetched) > refreshAfter {
			k.flight.DoChan("", k.refreshKeys)
		}
		return nil
	}
	select { // the key may be new
	case <-k.flight.DoChan("", k.refreshKeys):
	case <-ctx.Done():
		return ctx.Err()
	}
	switch state := k.state.Load(); {
	case state != old && state.verifiesSignature(t):
		return nil
	case state.err != nil:
		return &acp.Error{Status: acp.ErrUnavailable.Status, Reason: "the token service's keys cannot be fetched: " + state.err.Error()}
	}
	return errors.New("its signature is not by a key of its issuer")
}

func (k *keySet) refreshKeys() (any, error) {
	var state keyState
	if old := k.state.Load(); old != nil {
		state = *old
	}
	if time.Since(state.attemptTime) < minFetchInterval {
		return nil, nil
	}
	keys, err := k.fetchKeys()
	if state.attemptTime, state.err = time.Now(), err; err == nil {
		state.keys, state.fetched = keys, state.attemptTime
	}
	k.state.Store(&state)
	return nil, nil
}

// fetchKeys returns errors that go to clients, so they name no internal host.
func (k *keySet) fetchKeys() (keys []jose.JSONWebKey, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), httpTimeout)
	defer cancel()
	request, _ := http.NewRequestWithContext(ctx, http.MethodGet, k.url, nil) // checkURL has parsed it
	response, err := k.client.Do(request)
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return nil, errors.New("its certificate is not trusted")
	} else if err != nil {
		return nil, errors.New("it does not answer")
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("it answers with HTTP status %d", response.StatusCode)
	}
	var set struct {
		Keys []jsontext.Value `json:"keys"`
	}
	if json.UnmarshalRead(io.LimitReader(response.Body, maxJWKS), &set) != nil || set.Keys == nil {
		return nil, fmt.Errorf("its answer is not a JWKS of at most %d MiB", maxJWKS>>20)
	}
	for _, raw := range set.Keys {
		var key jose.JSONWebKey // one of an unknown kind must not invalidate the set
		if key.UnmarshalJSON(raw) == nil && key.IsPublic() && (key.Use == "" || key.Use == "sig") {
			keys = append(keys, key)
		}
	}
	return keys, nil
}
