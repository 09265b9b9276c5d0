package jwt

import (
	"errors"
	"fmt"
	"strings"

	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/didkey"
)

const transactionType = "txntoken+jwt"

// A bearerToken is a Transaction Token or an access token whose signature is not checked yet.
type bearerToken struct {
	*token
	registered jwt.Claims
	claims     map[string]any // issuers differ in the names and types of the others
	scope      string
}

// parseBearerToken checks all that does not depend on the issuer.
func parseBearerToken(text string) (b *bearerToken, err error) {
	b = new(bearerToken)
	if b.token, err = parseToken(text, &b.registered, &b.claims); err != nil {
		return nil, err
	}
	if b.scope, err = b.parseScope(); err != nil {
		return nil, err
	}
	switch b.typ {
	case transactionType:
		if b.registered.IssuedAt == nil || b.getString("txn") == "" || b.scope == "" {
			return nil, errors.New("a Transaction Token needs iat, txn and scope")
		}
	case "at+jwt", "jwt", "":
	default:
		return nil, errors.New("its type is neither a Transaction Token's nor an access token's")
	}
	if b.registered.Subject == "" {
		return nil, errors.New("it has no sub claim")
	}
	return b, checkTimes(&b.registered)
}

func (b *bearerToken) getString(claim string) string {
	value, _ := b.claims[claim].(string)
	return value
}

// parseScope returns scope, or else scp, as a list separated by spaces.
func (b *bearerToken) parseScope() (string, error) {
	claim := "scope"
	if b.claims[claim] == nil {
		claim = "scp"
	}
	switch value := b.claims[claim].(type) {
	case nil, string:
		return b.getString(claim), nil
	case []any:
		names := make([]string, len(value))
		for i, element := range value {
			// Once joined, an element with a space would grant two scopes.
			if names[i], _ = element.(string); names[i] == "" || strings.Contains(names[i], " ") {
				return "", fmt.Errorf("element %d of its %s claim is not a non-empty string without spaces", i, claim)
			}
		}
		return strings.Join(names, " "), nil
	}
	return "", fmt.Errorf("its %s claim is neither a string nor an array", claim)
}

// getWorkload returns the workload that the token was issued to. claim is [Issuer.WorkloadClaim].
func (b *bearerToken) getWorkload(claim string) (acp.Identity, error) {
	claims := b.claims
	label := claim
	switch {
	case claim != "":
	case b.typ == transactionType:
		claim, label = "req_wl", "req_wl"
	case b.claims["act"] != nil:
		claims, _ = b.claims["act"].(map[string]any)
		claim, label = "sub", "act.sub"
	case isIdentity(b.getString("azp")):
		claim = "azp"
	case isIdentity(b.getString("client_id")):
		claim = "client_id"
	default:
		claim = "sub"
	}
	workload, _ := claims[claim].(string)
	if workload == "" {
		return "", fmt.Errorf("its %s claim does not name a workload", label)
	}
	return acp.Identity(workload), nil
}

// isIdentity distinguishes a workload's identity from an OAuth client ID that only its issuer knows.
func isIdentity(text string) bool {
	return strings.HasPrefix(text, "spiffe://") || strings.HasPrefix(text, didkey.Scheme)
}
