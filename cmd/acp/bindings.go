package main

import (
	"crypto/tls"
	"fmt"
	"net"
	"strconv"

	"github.com/acp/acp"
	"github.com/acp/acp/binding/fallback"
	"github.com/acp/acp/binding/moq"
	"github.com/acp/acp/binding/websocket"
	"github.com/acp/acp/binding/webtransport"
)

var bindingNames = []string{"auto", "webtransport", "moq", "websocket"}

func newBinding(name string, conf *tls.Config) acp.Binding {
	switch name {
	case "webtransport":
		return webtransport.New(conf)
	case "moq":
		return moq.New(conf)
	case "websocket":
		return websocket.New(conf)
	}
	return fallback.New(webtransport.New(conf), websocket.New(conf))
}

// A port is one port number, on UDP and TCP, with a listener for each binding.
type port struct {
	address      acp.Address // that clients dial
	localAddress acp.Address // differs from address only with --public-url
	listeners    []acp.Listener
}

func listen(hostPort string, conf *tls.Config, origins ...string) (p *port, err error) {
	host, number, err := net.SplitHostPort(hostPort)
	if err != nil {
		return nil, usagef("--listen takes HOST:PORT, such as 127.0.0.1:4433 or :4433")
	}
	tries := 1
	if number == "0" {
		tries = 10 // the system picks a port that is free on UDP alone
	}
	for range tries {
		if p, err = listenAll(host, number, conf, origins); err == nil {
			return p, nil
		}
	}
	return nil, fmt.Errorf("%w; choose another with --listen", err)
}

func listenAll(host, number string, conf *tls.Config, origins []string) (*port, error) {
	udp, err := webtransport.Listen(net.JoinHostPort(host, number), conf, webtransport.WithOrigins(origins...))
	if err != nil {
		return nil, err
	}
	tcp, err := websocket.Listen(net.JoinHostPort(host, strconv.Itoa(udp.Addr().(*net.UDPAddr).Port)), conf, websocket.WithOrigins(origins...))
	if err != nil {
		udp.Close()
		return nil, err
	}
	return &port{udp.Address("/"), udp.Address("/"), []acp.Listener{udp, moq.Share(udp), tcp}}, nil
}

func (p *port) close() {
	for _, ln := range p.listeners {
		ln.Close()
	}
}
