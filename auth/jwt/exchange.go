package jwt

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"
	"golang.org/x/sync/singleflight"

	"github.com/acp/acp"
)

const (
	tokenTypes = "urn:ietf:params:oauth:token-type:"
	// refreshInterval separates the attempts to replace a token that is still valid.
	refreshInterval = 5 * time.Second
)

// An Exchange gets tokens by OAuth 2.0 Token Exchange (RFC 8693).
type Exchange struct {
	// Endpoint is the URL of the token endpoint: https, or http on loopback.
	Endpoint string
	// Client may be nil. The service knows the caller by its TLS certificate, or by ClientID and ClientSecret.
	Client                 *http.Client
	ClientID, ClientSecret string

	// Subject gives the token of the party acted for. It is asked for each request, so it should cache.
	Subject oauth2.TokenSource
	// SubjectFor replaces Subject in a client that acts for many: see [acp.TokenRequestFromContext].
	SubjectFor acp.TokenSource
	// Actor, which may be nil, gives the workload's own token.
	Actor oauth2.TokenSource
	// SubjectType and ActorType are token type URIs. The default is that of an access token.
	SubjectType, ActorType string

	// TrustDomain asks for a Transaction Token for that domain. Without it, the request is for
	// a token whose audience is the identity of the agent that is dialled.
	TrustDomain string
	// Scope is a list, separated by spaces.
	Scope string
	// Params adds or replaces parameters, such as resource, audience or request_details.
	Params url.Values
}

// An exchangedToken is cached until it expires, and replaced from refreshTime on.
type exchangedToken struct {
	text                 string
	refreshTime, expires time.Time
}

// TokenSource returns a source that replaces each token after three quarters of its life.
// If that fails, it uses the token until it expires.
func (e Exchange) TokenSource() (acp.TokenSource, error) {
	if err := checkURL(e.Endpoint); err != nil {
		return nil, fmt.Errorf("jwt: Exchange.Endpoint: %w", err)
	}
	if (e.Subject == nil) == (e.SubjectFor == nil) {
		return nil, errors.New("jwt: an Exchange needs a Subject or a SubjectFor, and not both")
	}
	x := &exchanger{Exchange: e}
	if e.Subject != nil {
		x.SubjectFor = FromOAuth2(e.Subject)
	}
	if e.Actor != nil {
		x.getActorToken = FromOAuth2(e.Actor)
	}
	return x.getToken, nil
}

type exchanger struct {
	Exchange
	getActorToken acp.TokenSource
	tokens        cache[exchangedToken]
	flight        singleflight.Group
}

func (e *exchanger) getToken(ctx context.Context, agent acp.Address) (string, error) {
	form, err := e.buildForm(ctx, agent)
	if err != nil {
		return "", fmt.Errorf("jwt: getting a token to exchange: %w", err)
	}
	key := sha256.Sum256([]byte(form.Encode())) // so another subject never gets this one's token
	if token, ok := e.tokens.get(key); ok && time.Now().Before(token.refreshTime) {
		return token.text, nil
	}
	findFallback := func() (string, bool) {
		token, ok := e.tokens.get(key)
		return token.text, ok
	}
	return fetchOrFallBack(ctx, findFallback, func() (string, error) {
		token, err, _ := e.flight.Do(string(key[:]), func() (any, error) { return e.refreshToken(context.WithoutCancel(ctx), key, form) })
		return token.(string), err
	})
}

func (e *exchanger) refreshToken(ctx context.Context, key [sha256.Size]byte, form url.Values) (string, error) {
	if old, ok := e.tokens.get(key); ok { // later requests use it without waiting for this attempt
		old.refreshTime = time.Now().Add(refreshInterval)
		e.tokens.put(key, old, time.Until(old.expires))
	}
	text, lifetime, err := e.requestToken(ctx, form)
	if err != nil {
		return "", fmt.Errorf("jwt: token exchange: %w", err)
	}
	now := time.Now().Round(0) // the wall clock, as in the cache
	e.tokens.put(key, exchangedToken{text, now.Add(lifetime / 4 * 3), now.Add(lifetime)}, lifetime)
	return text, nil
}

func (e *exchanger) buildForm(ctx context.Context, agent acp.Address) (url.Values, error) {
	subject, err := e.SubjectFor(ctx, agent)
	if err != nil {
		return nil, err
	}
	form := url.Values{
		"grant_type":         {"urn:ietf:params:oauth:grant-type:token-exchange"},
		"subject_token":      {subject},
		"subject_token_type": {cmp.Or(e.SubjectType, tokenTypes+"access_token")},
		"audience":           {cmp.Or(e.TrustDomain, string(agent.Agent))},
	}
	if e.Actor != nil {
		actor, err := e.getActorToken(ctx, agent)
		if err != nil {
			return nil, err
		}
		form.Set("actor_token", actor)
		form.Set("actor_token_type", cmp.Or(e.ActorType, tokenTypes+"access_token"))
	}
	if e.TrustDomain != "" {
		form.Set("requested_token_type", tokenTypes+"txn_token")
	}
	if e.Scope != "" {
		form.Set("scope", e.Scope)
	}
	maps.Copy(form, e.Params)
	return form, nil
}

func (e *exchanger) requestToken(ctx context.Context, form url.Values) (token string, lifetime time.Duration, err error) {
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, oauth2.HTTPClient, newNonRedirectingClient(e.Client)), httpTimeout)
	defer cancel()
	// This flow lets its parameters replace the grant type.
	flow := clientcredentials.Config{
		TokenURL: e.Endpoint, EndpointParams: form,
		ClientID: e.ClientID, ClientSecret: e.ClientSecret, AuthStyle: oauth2.AuthStyleInParams,
	}
	if e.ClientSecret != "" {
		flow.AuthStyle = oauth2.AuthStyleInHeader
	}
	answer, err := flow.Token(ctx)
	if err != nil {
		return "", 0, redactRefusal(err)
	}
	issued, _ := answer.Extra("issued_token_type").(string)
	if asked := form.Get("requested_token_type"); asked != "" && issued != asked || strings.HasSuffix(issued, "refresh_token") {
		return "", 0, errors.New("the service issued another type of token than was asked for")
	}
	return answer.AccessToken, getLifetime(answer), nil
}
