//go:build unix

package main

import (
	"encoding/json/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/oidctest"
)

func getProviderFlags(provider *oidctest.Provider) []string {
	return []string{"--oidc-issuer", provider.Issuer, "--oidc-audience", provider.Audience}
}

// signIn writes a subject's token to a file of that name, and returns the flag for it.
func (h *home) signIn(provider *oidctest.Provider, subject string) string {
	token, err := provider.SignIn(subject)
	require.NoError(h.t, err)
	return "--token-file=" + h.file(subject, []byte(token+"\n"))
}

func TestAccountHasItsDialogsOnEveryDevice(t *testing.T) {
	t.Parallel()
	provider, agent, shared, laptop := oidctest.StartForTest(t), newHome(t), newHome(t), newHome(t)
	s := agent.serve(append(getProviderFlags(provider), "--", "sh", "-c", `printf "$ACP_ACCOUNT: "; cat`)...)
	alice, bob, aliceOnLaptop := shared.signIn(provider, "alice"), shared.signIn(provider, "bob"), laptop.signIn(provider, "alice")
	answer, dialog := shared.ask(alice, "--sign", s.address, "one")
	assert.Equal(t, "alice: one", answer)
	assert.Contains(t, laptop.run("ls", aliceOnLaptop, s.address), dialog)
	laptop.ask(aliceOnLaptop, "--dialog", dialog, s.address, "two")
	assert.Equal(t, "alice: two", shared.run("answer", alice, dialog))
	wire := shared.run("log", alice, "--format", "wire", dialog)
	summary := shared.start(strings.NewReader(wire), "verify", "-").succeeds()
	assert.Regexp(t, `(?s)account "alice" of .*`+shared.id()+`.*`+laptop.id(), summary)
	assert.Contains(t, agent.run("ls"), "account:alice")

	assert.Empty(t, shared.run("ls", bob)+shared.run("ls", bob, s.address)+shared.run("ls")+agent.run("ls", bob))
	assert.NotContains(t, shared.run("__complete", "log", bob, ""), dialog)
	for _, args := range [][]string{{"log", bob, dialog}, {"log", dialog}, {"rm", bob, dialog}} {
		assert.Contains(t, shared.fails(1, args...), "no dialog")
	}
	assert.Contains(t, agent.fails(1, "rm", bob, dialog), "no dialog")
	assert.Contains(t, shared.fails(1, "ask", bob, "--dialog", dialog, s.address, "three"), "403")
	assert.Contains(t, shared.fails(1, "ask", s.address, "three"), "--token-file FILE")
	foreign, err := provider.SignToken("alice", map[string]any{"aud": "another-agent"})
	require.NoError(t, err)
	foreignFlag := "--token-file=" + shared.file("foreign", []byte(foreign))
	for _, args := range [][]string{{"ask", foreignFlag, "--dialog", dialog, s.address, "three"}, {"ls", foreignFlag, s.address}} {
		assert.Regexp(t, `refuses the token in .*foreign: 401 .*aud`, shared.fails(1, args...))
	}
	assert.Equal(t, "alice: two", shared.run("answer", alice, dialog), "the refused input is not sent later")
	assert.Len(t, agent.log(dialog), 4)
}

func TestExpiredTokenIsReadAgain(t *testing.T) {
	t.Parallel()
	provider, h := oidctest.StartForTest(t), newHome(t)
	s := h.serve(append(getProviderFlags(provider), "--", "cat")...)
	expired, err := provider.SignToken("alice", map[string]any{"exp": time.Now().Add(-time.Hour).Unix()})
	require.NoError(t, err)
	ask := h.start(nil, "ask", "--token-file", h.file("alice", []byte(expired)), s.address, "hello")
	ask.await(&ask.stderr, "expired at")
	h.signIn(provider, "alice")
	assert.Equal(t, "hello", ask.succeeds())
}

func TestTokenFile(t *testing.T) {
	h := newHome(t)
	const alice, bob = "e30.eyJzdWIiOiJhbGljZSJ9.c2ln", "e30.eyJzdWIiOiJib2IifQ.c2ln"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(alice + "\r\n")
	require.NoError(t, err)
	for _, text := range []string{alice, "\ufeff " + alice + "\r\n\r\n", utf16, "Bearer " + alice, `"` + alice + `"`, `{"access_token": "` + alice + `", "expires_in": 60}`} {
		token, err := readTokenFile(h.file("token", []byte(text)))
		require.NoError(t, err, text)
		assert.Equal(t, alice, token.text)
	}
	for text, expected := range map[string]string{
		"\n": "is empty", "null\n": "is empty", alice + "\n" + alice: "one token", `{"error":"invalid_grant"}`: "one token", strings.Repeat(alice, 3000): "more than 65536 bytes",
	} {
		_, err := readTokenFile(h.file("token", []byte(text)))
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), alice)
	}

	file := tokenFile{path: h.file("token", []byte(alice))}
	_, err = file.getStoreName()
	require.NoError(t, err)
	for _, replacement := range []string{"", bob, "opaque"} {
		h.file("token", []byte(replacement))
		token, err := file.newSource(t.Logf)(t.Context(), acp.Address{})
		require.NoError(t, err)
		assert.Equal(t, alice, token)
	}
}

func TestRenameArchiveForkAndOpenTheTail(t *testing.T) {
	t.Parallel()
	h, laptop := newHome(t), newHome(t)
	require.NoError(t, h.key().Save(laptop.path(keyFile)))
	s := newHome(t).serve("--allow", h.id(), "--", "cat")
	chat := h.start(strings.NewReader("one\ntwo\nthree\n"), "chat", s.address)
	chat.succeeds()
	dialog := chat.dialog()

	h.run("set", "--title", `Lisbon "in May"`, dialog)
	assert.Regexp(t, `^`+dialog+` .*  "Lisbon \\"in May\\""\n$`, laptop.run("ls", s.address))
	fork := strings.TrimSpace(h.run("fork", "--through", "2", dialog))
	h.ask("--dialog", fork, s.address, "edited")
	assert.Equal(t, []string{"one", "edited"}, bodies(h.log(fork), acp.Input))
	var latest row
	require.NoError(t, json.Unmarshal([]byte(laptop.run("ls", "--last", "1", "--format", "json", s.address)), &latest))
	assert.Equal(t, []string{fork, "edited"}, []string{latest.ADID.String(), latest.Preview})

	laptop.ask("--dialog", dialog, "--last", "2", s.address, "four")
	assert.Equal(t, []string{"three", "four"}, bodies(laptop.log(dialog), acp.Input))
	assert.Regexp(t, `^8 output .*\n    four\n$`, laptop.run("log", "--last", "1", dialog))
	assert.Equal(t, []string{"one", "two", "three", "four"}, bodies(h.log(strings.TrimSpace(h.run("fork", dialog))), acp.Input))

	laptop.run("set", "--archived", dialog)
	assert.NotContains(t, h.run("ls", s.address)+laptop.run("ls"), dialog)
	assert.Regexp(t, `^`+dialog+` .*\n$`, h.run("ls", "--archived", s.address))
	assert.Contains(t, h.fails(1, "set", "--title", strings.Repeat("a", 257), dialog), "256")
	assert.Contains(t, h.fails(2, "set", dialog), "title")
}

func TestRotatedServerKeepsItsAddressAndDialogs(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--sign", "--", "cat")
	oldAddress, oldIdentity := s.address, agent.id()
	_, dialog := alice.ask("--require-signatures", oldAddress, "one")
	assert.Equal(t, strings.TrimSpace(agent.run("id", "rotate")), agent.id())
	assert.NotEqual(t, oldIdentity, agent.id())
	s.restart()
	assert.Equal(t, "two", alice.run("ask", "--require-signatures", "--dialog", dialog, oldAddress, "two"))
	assert.Contains(t, alice.verifyDialog(dialog), "signed: ")
	assert.Contains(t, alice.fails(1, "id", "rotate"), "--force")
}
