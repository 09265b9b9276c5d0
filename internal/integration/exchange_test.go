package integration

import (
	"bufio"
	"cmp"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json/v2"
	"io"
	"net/textproto"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// An exchange is a file in testdata/exchanges. The section "Test vectors" of docs/protocol.md describes the format.
type exchange struct {
	Server  exchangeServer          `json:"server"`
	Clients []acp.Identity          `json:"clients"`
	Keys    map[acp.Identity]string `json:"keys,omitempty"`
	Random  []string                `json:"random,omitempty"`
	Steps   []exchangeStep          `json:"steps"`
}

type exchangeStep struct {
	Comment string    `json:"comment,omitzero"`
	Time    time.Time `json:"time"`
	Sender  string    `json:"sender"`
	exchangeRoute
	Data []string `json:"data,omitempty"`
}

type exchangeRoute struct {
	Client  int         `json:"client,omitzero"`
	Channel acp.Channel `json:"channel,omitzero"`
}

// A plainMessage is a message as net/textproto reads it, so that the comparison does not depend on our parser.
type plainMessage struct {
	startLine string
	fields    textproto.MIMEHeader
	body      string
}

func readPlainMessage(source *bufio.Reader) (m plainMessage, err error) {
	reader := textproto.NewReader(source)
	if m.startLine, err = reader.ReadLine(); err != nil {
		return m, err
	}
	if m.fields, err = reader.ReadMIMEHeader(); err != nil {
		return m, err
	}
	length, err := strconv.Atoi(m.fields.Get("Content-Length"))
	if err != nil {
		return m, err
	}
	body := make([]byte, length)
	_, err = io.ReadFull(source, body)
	m.body = string(body)
	return m, err
}

func (m plainMessage) joinFields(names ...string) string {
	values := make([]string, len(names))
	for i, name := range names {
		values[i] = m.fields.Get(name)
	}
	return strings.Join(values, "\n")
}

func (m plainMessage) computeDigest() string {
	sum := sha256.Sum256([]byte(m.joinFields("Prev-Hash", "Sequence", "Entry-Type", "Author", "Timestamp", "Content-Type") + "\n" + m.body))
	return "sha256-" + base64.RawURLEncoding.EncodeToString(sum[:])
}

// An exchangePlayer plays the clients of an exchange against a server.
type exchangePlayer struct {
	*fixture
	exchange
	conns map[int]*pipeConn
	// substitutions maps each recorded random value, and each digest and signature, to its value in this run.
	substitutions map[string]string

	receivedMu sync.Mutex
	received   map[exchangeRoute][]plainMessage
}

func newExchangePlayer(t *testing.T, vector exchange) *exchangePlayer {
	p := &exchangePlayer{
		fixture: &fixture{T: t}, exchange: vector,
		conns: map[int]*pipeConn{}, substitutions: map[string]string{}, received: map[exchangeRoute][]plainMessage{},
	}
	p.fixture = newFixture(t, newExchangeAgent(), p.buildOptions(""))
	return p
}

func (p *exchangePlayer) parseMessage(text string) plainMessage {
	source := bufio.NewReader(strings.NewReader(text))
	m, err := readPlainMessage(source)
	require.NoError(p, err)
	require.Zero(p, source.Buffered(), "bytes after the body")
	return m
}

func (p *exchangePlayer) computeSignature(m plainMessage) string {
	text := "ACP/1.0 entry\n" + m.joinFields("ADID", "Entry-Hash", "Event-Cursor", "Target-Seq")
	return "ed25519 " + base64.RawURLEncoding.EncodeToString(ed25519.Sign(p.getKey(acp.Identity(m.fields.Get("Author"))), []byte(text)))
}

func (p *exchangePlayer) substituteValues(text string) string {
	var pairs []string
	for recorded, actual := range p.substitutions {
		pairs = append(pairs, recorded, actual)
	}
	return strings.NewReplacer(pairs...).Replace(text)
}

// translateMessage checks the digest and the signature of a recorded message, and returns it with the values of this run.
func (p *exchangePlayer) translateMessage(text string) string {
	if recorded := p.parseMessage(text); strings.HasPrefix(recorded.startLine, "APPEND ") {
		digest := recorded.fields.Get("Entry-Hash")
		require.Equal(p, recorded.computeDigest(), digest)
		actual := p.parseMessage(p.substituteValues(text)).computeDigest()
		require.Equal(p, actual, cmp.Or(p.substitutions[digest], actual), "the digest that was announced as Tail-Hash")
		p.substitutions[digest] = actual
		if signature := recorded.fields.Get("Signature"); signature != "" {
			require.Equal(p, p.computeSignature(recorded), signature)
			p.substitutions[signature] = p.computeSignature(p.parseMessage(p.substituteValues(text)))
		}
	}
	return p.substituteValues(text)
}

// bindRandomValues takes each random value that first appears in recorded from the same offset of the same field of actual.
func (p *exchangePlayer) bindRandomValues(recorded, actual plainMessage) {
	if tail := recorded.fields.Get("Tail-Hash"); tail != "" && recorded.fields.Get("Tail-Seq") != "0" && p.substitutions[tail] == "" {
		p.substitutions[tail] = actual.fields.Get("Tail-Hash") // translateMessage checks it when that entry is delivered
	}
	for _, value := range p.Random {
		for name := range recorded.fields {
			start, text := strings.Index(recorded.fields.Get(name), value), actual.fields.Get(name)
			if start >= 0 && start+len(value) <= len(text) && p.substitutions[value] == "" {
				p.substitutions[value] = text[start : start+len(value)]
			}
		}
	}
}

func (p *exchangePlayer) collectMessages(route exchangeRoute, stream io.Reader) {
	source := bufio.NewReader(stream)
	for m, err := readPlainMessage(source); err == nil; m, err = readPlainMessage(source) {
		p.receivedMu.Lock()
		p.received[route] = append(p.received[route], m)
		p.receivedMu.Unlock()
	}
}

func (p *exchangePlayer) getConn(client int) *pipeConn {
	if conn := p.conns[client]; conn != nil && conn.ctx.Err() == nil {
		return conn
	}
	conn, serverConn := newPipeConns(p.Clients[client])
	serverConn.endpoints.Local = p.Server.Identity
	p.conns[client] = conn
	p.acceptedConns <- serverConn
	for channel, stream := range conn.streams {
		go p.collectMessages(exchangeRoute{client, channel}, stream)
	}
	return conn
}

func (p *exchangePlayer) requireNoFurtherMessage() {
	p.receivedMu.Lock()
	defer p.receivedMu.Unlock()
	for route, messages := range p.received {
		require.Empty(p, messages, "the exchange lacks these messages to %+v", route)
	}
}

func (p *exchangePlayer) requireMessage(route exchangeRoute, text string) {
	p.receivedMu.Lock()
	defer p.receivedMu.Unlock()
	require.NotEmpty(p, p.received[route], "the server has not sent:\n%s", text)
	actual := p.received[route][0]
	p.received[route] = p.received[route][1:]
	p.bindRandomValues(p.parseMessage(text), actual)
	expected := p.parseMessage(p.translateMessage(text))
	if expected.fields.Get("Reason") != "" && actual.fields.Get("Reason") != "" {
		expected.fields["Reason"] = actual.fields["Reason"] // its wording is not part of the protocol
	}
	if route.Channel == acp.ControlChannel && strings.HasSuffix(expected.fields.Get("Content-Type"), "+json") {
		require.JSONEq(p, expected.body, actual.body)
		expected.body = actual.body // the order of members is not significant
	}
	require.Equal(p, expected, actual)
}

func (p *exchangePlayer) playStep(step exchangeStep) {
	time.Sleep(time.Until(step.Time))
	synctest.Wait()
	text := strings.Join(step.Data, "")
	if step.Sender == "server" {
		p.requireMessage(step.exchangeRoute, text)
		return
	}
	p.requireNoFurtherMessage()
	switch {
	case step.Sender == "application":
		p.runAction(step.Data)
	case step.Channel == "close":
		p.getConn(step.Client).Close()
	case step.Channel == acp.AssetChannel:
		stream, err := p.getConn(step.Client).OpenAsset(p.ctx, acp.ADID{}, 0)
		require.NoError(p, err)
		_, err = io.WriteString(stream, text)
		require.NoError(p, err)
		require.NoError(p, stream.Close())
	default:
		_, err := io.WriteString(p.getConn(step.Client).streams[step.Channel], p.translateMessage(text))
		require.NoError(p, err)
	}
}

func TestServerReproducesTheExchangeVectors(t *testing.T) {
	paths, err := filepath.Glob("../../testdata/exchanges/*.json")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	reference, err := os.ReadFile("../../docs/protocol.md")
	require.NoError(t, err)
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			require.True(t, strings.Contains(string(reference), strings.TrimPrefix(filepath.ToSlash(path), "../")), "docs/protocol.md must link to the file")
			text, err := os.ReadFile(path)
			require.NoError(t, err)
			var vector exchange
			require.NoError(t, json.Unmarshal(text, &vector, json.RejectUnknownMembers(true)))
			require.NotEmpty(t, vector.Steps)
			synctest.Test(t, func(t *testing.T) {
				time.Sleep(time.Until(vector.Steps[0].Time))
				player := newExchangePlayer(t, vector)
				for i, step := range vector.Steps {
					t.Logf("step %d %s", i, step.Comment)
					player.playStep(step)
				}
				player.requireNoFurtherMessage()
			})
		})
	}
}
