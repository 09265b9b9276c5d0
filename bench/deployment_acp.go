//go:build unix

package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/url"
	"path/filepath"
	"strconv"
	"sync/atomic"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/fallback"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/stream"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
	"github.com/acp/acp/store/sqlite"
)

// An acpBinding has the two ends of a binding, with default options.
type acpBinding struct {
	listen     []listenFunc
	newBinding func(*tls.Config) acp.Binding
}

type listenFunc func(hostPort string, config *tls.Config) acp.Listener

func listenWebTransport(hostPort string, config *tls.Config) acp.Listener {
	return must(webtransport.Listen(hostPort, config))
}

func listenWebSocket(hostPort string, config *tls.Config) acp.Listener {
	return must(websocket.Listen(hostPort, config))
}

func listenMoQ(hostPort string, config *tls.Config) acp.Listener {
	return must(moq.Listen(hostPort, config))
}

func listenTCP(hostPort string, config *tls.Config) acp.Listener {
	return stream.Listen(must(net.Listen("tcp", hostPort)), stream.ServerTLS(config))
}

func dialTCP(ctx context.Context, address acp.Address) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "tcp", must(url.Parse(address.URI)).Host)
}

var acpBindings = map[string]acpBinding{
	"webtransport": {[]listenFunc{listenWebTransport}, func(config *tls.Config) acp.Binding { return webtransport.New(config) }},
	"websocket":    {[]listenFunc{listenWebSocket}, websocket.New},
	"moq":          {[]listenFunc{listenMoQ}, func(config *tls.Config) acp.Binding { return moq.New(config) }},
	"stream":       {[]listenFunc{listenTCP}, func(config *tls.Config) acp.Binding { return stream.ClientTLS(config, dialTCP) }},
	"fallback": {[]listenFunc{listenWebTransport, listenWebSocket}, func(config *tls.Config) acp.Binding {
		return fallback.New(webtransport.New(config), websocket.New(config))
	}},
}

const (
	storeFileName = "acp.db"
	// tokenRequestType marks an input whose body is a token count. Any other input is echoed.
	tokenRequestType = "application/x-token-count"
)

func startACPServer(config serverConfig) string {
	agent := acp.AgentFunc(func(ctx context.Context, t *acp.Turn) error {
		if t.Input.ContentType != tokenRequestType {
			return echo(ctx, t)
		}
		reply := t.Reply("text/plain")
		for token := range generateTokens(must(strconv.Atoi(string(t.Input.Body)))) {
			must(reply.Write(token))
		}
		return nil
	})
	key := must(auth.LoadOrCreate(filepath.Join(config.Directory, "agent.key")))
	server := must(acp.NewServer(agent, &acp.ServerOptions{
		Store:     must(sqlite.Open(filepath.Join(config.Directory, storeFileName))),
		Authorize: func(context.Context, acp.Request) error { return nil },
	}))
	for _, listen := range acpBindings[config.Kind].listen {
		listener := listen(config.Listen, countHandshakes(key.TLS()))
		go func() { check(server.Serve(listener)) }()
	}
	return acp.Address{URI: "https://" + config.Listen + "/bench", Agent: key.Identity()}.String()
}

// A dialogClient is a principal with its own key, client and connection, and one dialog.
type dialogClient struct {
	acp.Binding
	dialog          *acp.Dialog
	connectionCount atomic.Int64
	expectedBodies  [][]byte // of the dialog's entries, in order
}

func (c *dialogClient) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	conn, err := c.Binding.Dial(ctx, address)
	if err == nil {
		c.connectionCount.Add(1)
	}
	return conn, err
}

func newACPSystem(bindingName string) system {
	return system{serverKind: bindingName, verifyStore: verifyDialogLogs, connect: func(e *env, address string) remoteClient {
		c := &dialogClient{Binding: acpBindings[bindingName].newBinding(auth.Generate().TLS())}
		client := must(acp.NewClient(c, &acp.ClientOptions{Store: acp.NewMemoryStore()}))
		e.closeAtEnd(client)
		c.dialog = must(client.Initiate(e.ctx, address, nil))
		exchange := func() {
			input := acp.Text(fmt.Sprintf("%-*s", bodySize, fmt.Sprint(c.dialog.ID(), " ", len(c.expectedBodies))))
			expectEqual(must(c.dialog.Ask(e.ctx, input)).Body, input.Body)
			c.expectedBodies = append(c.expectedBodies, input.Body, input.Body)
		}
		exchange()
		return remoteClient{dialog: c, exchange: exchange, streamTokens: func(tokenCount int, w io.Writer) {
			input := acp.Content{ContentType: tokenRequestType, Body: fmt.Append(nil, tokenCount)}
			var streamed bytes.Buffer
			must(must(c.dialog.Send(e.ctx, input)).Stream(e.ctx, io.MultiWriter(w, &streamed)))
			if streamed.Len() != tokenCount*tokenSize {
				panic(fmt.Sprintf("streamed %d bytes, expected %d", streamed.Len(), tokenCount*tokenSize))
			}
			c.expectedBodies = append(c.expectedBodies, input.Body, streamed.Bytes())
		}}
	}}
}

// verifyDialogLogs checks that the server's log of each dialog is a valid chain of exactly the
// expected entries, and ends at the tail of the client's replica.
func verifyDialogLogs(e *env, directory string, clients []remoteClient) {
	store := must(sqlite.Open(filepath.Join(directory, storeFileName)))
	defer store.Close()
	for _, client := range clients {
		info := must(client.dialog.dialog.Info(e.ctx))
		chain := acp.NewLog(info.ServerID)
		var bodies [][]byte
		for entry, err := range acp.History(e.ctx, store, info.ServerID, acp.Range{}) {
			check(err)
			check(chain.Append(entry))
			bodies = append(bodies, entry.Body)
		}
		expectEqual(bytes.Join(bodies, []byte{0}), bytes.Join(client.dialog.expectedBodies, []byte{0}))
		if chain.Tail() != info.Tail {
			panic(fmt.Sprintf("dialog %s: the server's tail is %v, the client's is %v", info.ID, chain.Tail(), info.Tail))
		}
	}
}
