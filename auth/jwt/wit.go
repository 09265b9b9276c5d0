package jwt

import (
	"errors"
	"fmt"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/spiffe/go-spiffe/v2/exp/bundle/witbundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"

	"github.com/acp/acp"
)

// witClaims are read here, not by go-spiffe, which takes no Ed25519 key and hides the key's algorithm.
type witClaims struct {
	jwt.Claims
	Confirmation struct {
		Key *jose.JSONWebKey `json:"jwk"`
	} `json:"cnf"`
}

// parseWIT checks all of a Workload Identity Token but its signature.
func parseWIT(text string, id acp.Identity) (*token, *witClaims, error) {
	var claims witClaims
	t, err := parseToken(text, &claims)
	switch key := claims.Confirmation.Key; {
	case err != nil:
	case t.typ != "wit+jwt":
		err = errors.New("its type is not wit+jwt")
	case claims.Subject != string(id):
		err = fmt.Errorf("its subject is not %.300q", id)
	case len(claims.Audience) > 0:
		err = errors.New("it has an audience, as only a bearer token does")
	case key == nil || !key.IsPublic() || key.Algorithm == "":
		err = errors.New("it does not bind a public key and its algorithm")
	default:
		err = checkTimes(&claims.Claims)
	}
	return t, &claims, err
}

func verifyWIT(text string, from acp.Identity, bundles witbundle.Source) (*witClaims, error) {
	if bundles == nil {
		return nil, errors.New("this server takes only a did:key in band")
	}
	t, claims, err := parseWIT(text, from)
	if err != nil {
		return nil, err
	}
	id, err := spiffeid.FromString(claims.Subject)
	if err != nil || id.Path() == "" {
		return nil, errors.New("its subject is not a SPIFFE ID with a path")
	}
	bundle, err := bundles.GetWITBundleForTrustDomain(id.TrustDomain())
	if err != nil {
		return nil, fmt.Errorf("this server has no bundle for the trust domain %s", id.TrustDomain())
	}
	if key, ok := bundle.FindWITAuthority(t.kid); !ok || !t.isSignedBy(key) {
		return nil, fmt.Errorf("its signature is not by an authority of %s", id.TrustDomain())
	}
	return claims, nil
}
