package fingerprint

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/acp/acp/internal/syntax"
)

func formatJWT(claims string) string {
	return "e30." + syntax.Base64URL.EncodeToString([]byte(claims)) + ".c2ln"
}

func TestCheckAcceptsOnlyTheSameUser(t *testing.T) {
	stable := Compute(formatJWT(`{"iss":"a","sub":"ann","exp":1}`))
	assert.NoError(t, Check(stable, formatJWT(`{"iss":"a","sub":"ann","exp":2}`), false))
	assert.Error(t, Check(stable, formatJWT(`{"iss":"a","sub":"bob"}`), true))
	assert.NoError(t, Check(Compute("opaque"), "opaque", false))
	assert.Error(t, Check(Compute("opaque"), "renewed", false))
	assert.NoError(t, Check(Compute("opaque"), "renewed", true))
}
