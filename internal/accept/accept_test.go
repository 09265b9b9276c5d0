package accept

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOrigins(t *testing.T) {
	origins := Origins{"HTTPS://App.example.com:443/", "http://localhost:3000"}
	assert.NoError(t, origins.Check())
	for origin, expected := range map[string]bool{
		"":                                      true,
		"https://app.example.com":               true,
		"http://localhost:3000":                 true,
		"https://agent.example.com:8443":        true,
		"http://app.example.com":                false,
		"http://localhost:3001":                 false,
		"https://app.example.com.example.net":   false,
		"https://agent.example.com.example.net": false,
		"https://other@agent.example.com":       false,
		"null":                                  false,
	} {
		assert.Equal(t, expected, origins.Allow(origin, "agent.example.com:4433"), origin)
	}
	assert.True(t, Origins{"*"}.Allow("null", "a"))
	assert.True(t, Origins{}.Allow("http://[::1]:80", "[::1]:4433"))
	for _, bad := range []string{"", "app.example.com", "localhost:3000", "https://*.example.com", "https://a/path"} {
		assert.ErrorContains(t, Origins{bad}.Check(), "not an origin", bad)
	}
}

func TestAddress(t *testing.T) {
	for requestedAddr, expected := range map[string]string{
		":0": "localhost", "0.0.0.0:0": "localhost", "[::]:0": "localhost", "[::1]:0": "[::1]", "example.com:0": "example.com",
	} {
		assert.Equal(t, "https://"+expected+":4433/a#me", Address(requestedAddr, &net.UDPAddr{Port: 4433}, "/a", "me").String())
	}
}
