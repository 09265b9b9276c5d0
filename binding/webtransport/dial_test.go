package webtransport_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"testing"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
	wt "github.com/quic-go/webtransport-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
)

func TestAddress(t *testing.T) {
	key := auth.Generate()
	ln, err := webtransport.Listen("localhost:0", key.TLS())
	require.NoError(t, err)
	address := ln.Address("two words")
	assert.Regexp(t, `^https://localhost:\d+/two%20words#`+string(key.Identity())+`$`, address.String())
	bt.Serve(t, bt.Echo, acp.ServerOptions{}, ln)
	bt.RequireEcho(t, bt.Initiate(t, bt.Client(t, webtransport.New(auth.Generate().TLS()), acp.ClientOptions{}), address), "by name")

	_, err = webtransport.Listen(ln.Addr().String(), key.TLS())
	assert.ErrorContains(t, err, ln.Addr().String(), "the port is taken")
	_, err = webtransport.Listen("127.0.0.1:0", nil)
	assert.ErrorContains(t, err, "TLS")
}

func TestOrigins(t *testing.T) {
	ln := listen(t, webtransport.WithOrigins("https://app.example.com"))
	for origin, status := range map[string]int{
		"https://app.example.com": 200, "http://127.0.0.1:8080": 200, "https://other.example.com": 403, "null": 403,
	} {
		page := wt.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}
		response, session, _ := page.Dial(bt.Context(t), ln.Address("/").URI, http.Header{"Origin": {origin}})
		require.NotNil(t, response)
		assert.Equal(t, status, response.StatusCode, origin)
		if session != nil {
			_ = session.CloseWithError(0, "")
		}
	}
}

func TestClientWithoutCertificateAuthenticatesInBand(t *testing.T) {
	ln := listen(t)
	address := ln.Address("/agent")
	bt.Serve(t, bt.Echo, acp.ServerOptions{VerifyProof: jwt.ProofVerifier(nil, address.URI)}, ln)
	client := bt.Client(t, webtransport.New(nil), acp.ClientOptions{Prover: auth.Generate().Prover()})
	bt.RequireEcho(t, bt.Initiate(t, client, address), "as a browser does")
}

func TestRefusedCertificateIsAnIdentityFailure(t *testing.T) {
	conf := auth.Generate().TLS()
	conf.VerifyConnection = func(tls.ConnectionState) error { return errors.New("not authorized") }
	ln, err := webtransport.Listen("127.0.0.1:0", conf)
	require.NoError(t, err)
	defer ln.Close()
	_, err = webtransport.New(auth.Generate().TLS()).Dial(bt.Context(t), ln.Address("/"))
	assert.ErrorIs(t, err, acp.ErrIdentity)
}

func TestServerThatOnlyTakesTheHandshake(t *testing.T) {
	key := auth.Generate()
	conf := key.TLS()
	conf.NextProtos = []string{"h3"}
	ln, err := quic.ListenAddr("127.0.0.1:0", conf, &quic.Config{EnableDatagrams: true, EnableStreamResetPartialDelivery: true})
	require.NoError(t, err)
	defer ln.Close()
	ctx, cancel := context.WithCancel(bt.Context(t))
	go func() {
		_, _ = ln.Accept(ctx)
		time.AfterFunc(200*time.Millisecond, cancel)
	}()
	_, err = webtransport.New(auth.Generate().TLS()).Dial(ctx, acp.Address{URI: "https://" + ln.Addr().String(), Agent: key.Identity()})
	assert.ErrorIs(t, err, context.Canceled)
	assert.ErrorContains(t, err, "began no WebTransport session")
}

// The draft requires these settings of a server whose WT_MAX_SESSIONS is above 1.
func TestServerSendsFlowControlSettings(t *testing.T) {
	const initialMaxData, initialMaxUniStreams, initialMaxBidiStreams = 0x2b61, 0x2b64, 0x2b65
	ln := listen(t)
	conf := &tls.Config{InsecureSkipVerify: true, NextProtos: []string{http3.NextProtoH3}}
	conn, err := quic.DialAddr(bt.Context(t), ln.Addr().String(), conf, &quic.Config{EnableDatagrams: true})
	require.NoError(t, err)
	defer func() { _ = conn.CloseWithError(0, "") }()
	client := new(http3.Transport).NewClientConn(conn)
	bt.Next(t, client.ReceivedSettings())
	for _, setting := range []uint64{initialMaxData, initialMaxUniStreams, initialMaxBidiStreams} {
		assert.NotZero(t, client.Settings().Other[setting], "setting %#x", setting)
	}
}
