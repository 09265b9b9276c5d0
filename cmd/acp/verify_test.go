//go:build unix

package main

import (
	"crypto"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/internal/authtest"
)

// rewrite changes a transcript as a forger would: with fresh digests, so that it is consistent again.
func rewrite(t *testing.T, wire string, edit func(*acp.Message), seal func(*acp.Message)) string {
	var forged []byte
	var prev acp.Digest
	for r := acp.NewReader(strings.NewReader(wire)); ; {
		m, err := r.ReadMessage()
		if errors.Is(err, io.EOF) {
			return string(forged)
		}
		require.NoError(t, err)
		edit(m)
		m.Prev = prev
		m.Hash = m.Sum()
		prev = m.Hash
		seal(m)
		forged, err = m.AppendBinary(forged)
		require.NoError(t, err)
	}
}

func TestSignedHistory(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	s := agent.serve(allow, "--require-signatures", "--", "cat")
	assert.Contains(t, alice.fails(1, "ask", s.address, "pay 10"), "add --sign")
	_, dialog := alice.ask("--require-signatures", s.address, "pay 10")
	both := []string{"--author", alice.id(), "--author", agent.id()}
	assert.Contains(t, agent.verifyDialog(dialog, both...), "\nsigned: ")

	wire := alice.run("log", "--format", "wire", dialog)
	file := func(text string) string { return alice.file("transcript", []byte(text)) }
	raise := func(m *acp.Message) { m.Body = []byte("pay 99") }
	assert.Regexp(t, `entry 1\b.*digest`, alice.fails(1, "verify", file(strings.Replace(wire, "pay 10", "pay 99", 1))))
	assert.Regexp(t, `entry 2\b.*ends in the middle`, alice.fails(1, "verify", file(wire[:len(wire)-1])))
	assert.Regexp(t, `entry 1\b.*signature is not its author's`, alice.fails(1, "verify", file(rewrite(t, wire, raise, func(*acp.Message) {}))))

	stripped := file(rewrite(t, wire, raise, func(m *acp.Message) { m.Signature = "" }))
	assert.Contains(t, alice.run("verify", stripped), "\nonly consistent: ")
	assert.Contains(t, alice.fails(1, "verify", "--require-signatures", stripped), "no signature")

	forger := auth.Generate()
	resigned := file(rewrite(t, wire, func(m *acp.Message) { raise(m); m.Author = forger.Identity() }, func(m *acp.Message) {
		text := fmt.Sprintf("ACP/1.0 entry\n%s\n%s\n%s\n%s", m.ADID, m.Hash, m.Cursor, strings.TrimPrefix(fmt.Sprint(m.Target), "0"))
		signature, err := forger.Sign(nil, []byte(text), crypto.Hash(0))
		require.NoError(t, err)
		m.Signature = "ed25519 " + base64.RawURLEncoding.EncodeToString(signature)
	}))
	assert.Contains(t, alice.run("verify", resigned), "author  "+forger.String())
	assert.Contains(t, alice.fails(1, append([]string{"verify", resigned}, both...)...), alice.id()+" wrote none")
}

func TestVerifyTheTestVector(t *testing.T) {
	t.Parallel()
	assert.Contains(t, newHome(t).run("verify", "../../testdata/transcript.acp"), "entries 1 to ")
}

// svid gives a home an SVID, and returns the flags that use it.
func (h *home) svid(domain *authtest.Domain, id acp.Identity) []string {
	certificate, key, err := domain.SVID(id, time.Hour).Marshal()
	require.NoError(h.t, err)
	return []string{"--svid", h.file("svid.pem", certificate), "--svid-key", h.file("svid.key", key), "--bundle", h.bundle("own", domain)}
}

func (h *home) bundle(name string, domain *authtest.Domain) string {
	return h.file(name+".pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: domain.Root.Raw}))
}

func TestFederatedWorkloads(t *testing.T) {
	t.Parallel()
	const caller, travel = "spiffe://example.org/caller", "spiffe://example.com/travel"
	org, com := authtest.NewDomain(t, "example.org"), authtest.NewDomain(t, "example.com")
	alice, agent := newHome(t), newHome(t)
	s := agent.serve(append(agent.svid(com, travel), "--bundle", "example.org="+agent.bundle("org", org), "--allow-domain", "example.org",
		"--require-signatures", "--signer", caller+"="+alice.id(), "--", "sh", "-c", "printf $ACP_FROM")...)
	require.True(t, strings.HasSuffix(s.address, "#"+travel))

	ask := append(alice.svid(org, caller), "--sign", s.address, "who am I?")
	assert.Contains(t, alice.fails(1, append([]string{"ask"}, ask...)...), "example.com")
	answer, dialog := alice.ask(append(ask, "--bundle", "example.com="+alice.bundle("com", com))...)
	assert.Equal(t, caller, answer)
	assert.Contains(t, alice.verifyDialog(dialog, "--signer", caller+"="+alice.id(), "--signer", travel+"="+agent.id()), "\nsigned: ")
}

func TestVerifyNamesTheWrongFormat(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	_, dialog := h.ask(h.serve("--", "cat").address, "a\nb")
	wire := h.run("log", "--format", "wire", dialog)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(wire)
	require.NoError(t, err)
	converted := h.file("converted", []byte(strings.ReplaceAll(wire, "a\nb", "a\r\nb")))
	assert.Contains(t, h.fails(exitFailure, "verify", converted), "converts line ends")
	for cause, content := range map[string]string{
		"text format":     h.run("log", dialog),
		"JSON":            h.run("log", "--format", "json", dialog),
		"byte order mark": "\ufeff" + wire,
		"UTF-16":          utf16,
		"line ends":       strings.ReplaceAll(wire, "\r\n", "\n"),
		`"dialog `:        "dialog " + dialog + "\n" + wire,
		"empty":           "",
	} {
		message := h.fails(exitFailure, "verify", h.file("sample", []byte(content)))
		assert.Contains(t, message, cause)
		assert.Contains(t, message, "--format wire")
	}
}
