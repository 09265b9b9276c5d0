//go:build unix

package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json/v2"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"strconv"

	"github.com/acp/acp"
	"github.com/acp/acp/acphttp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/store/sqlite"
)

// startHTTPServer serves an agent that streams as many tokens as its input says, through acphttp.
func startHTTPServer(config serverConfig) string {
	agent := acp.AgentFunc(func(_ context.Context, t *acp.Turn) error {
		reply := t.Reply("text/plain")
		for token := range generateTokens(must(strconv.Atoi(string(t.Input.Body)))) {
			must(reply.Write(token))
		}
		return nil
	})
	key := auth.Generate()
	server := must(acp.NewServer(agent, &acp.ServerOptions{Store: must(sqlite.Open(filepath.Join(config.Directory, storeFileName))), Authorize: auth.AllowAccounts}))
	address := acp.Address{URI: "https://" + config.Listen + "/bench", Agent: key.Identity()}
	handler := must(acphttp.NewHandler(server, &acphttp.Options{
		Address:      address,
		Authenticate: acphttp.BearerToken(func(_ context.Context, token string) (acp.Grant, error) { return acp.Grant{Subject: token}, nil }),
	}))
	listener := tls.NewListener(must(net.Listen("tcp", config.Listen)), countHandshakes(key.TLS()))
	go func() { check(http.Serve(listener, handler)) }()
	return config.Listen
}

// httpSystem has an account for each client, which makes the requests of useChat on HTTP/1.1.
var httpSystem = system{serverKind: "http", connect: func(e *env, address string) remoteClient {
	transport := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}} // the server's key is new for each round
	e.addCleanup(transport.CloseIdleConnections)
	account := rand.Text()
	streamTokens := func(tokenCount int, w io.Writer) {
		body := fmt.Appendf(nil, `{"id":"bench","messages":[{"id":%q,"role":"user","parts":[{"type":"text","text":"%d"}]}]}`, rand.Text(), tokenCount)
		request := must(http.NewRequestWithContext(e.ctx, http.MethodPost, "https://"+address+"/chat", bytes.NewReader(body)))
		request.Header = http.Header{"Authorization": {"Bearer " + account}, "Content-Type": {"application/json"}}
		response := must(transport.RoundTrip(request))
		defer response.Body.Close()
		size, isFinished := 0, false
		for lines := bufio.NewScanner(response.Body); lines.Scan(); {
			var chunk struct {
				Type  string `json:"type"`
				Delta string `json:"delta"`
			}
			if data, ok := bytes.CutPrefix(lines.Bytes(), []byte("data: ")); ok && !isFinished {
				check(json.Unmarshal(data, &chunk))
				size, isFinished = size+must(io.WriteString(w, chunk.Delta)), chunk.Type == "finish"
			}
		}
		if size != tokenCount*tokenSize || !isFinished {
			panic(fmt.Sprintf("status %d: streamed %d bytes, expected %d and a finish chunk", response.StatusCode, size, tokenCount*tokenSize))
		}
	}
	streamTokens(0, io.Discard)
	return remoteClient{streamTokens: streamTokens}
}}
