// Package websocket carries ACP over a WebSocket, for networks without UDP and for ordinary
// load balancers. A lost packet delays every channel, so it is the fallback to package webtransport.
//
// A server either has its own TLS ([Listen]), or is a [Handler] behind a proxy that ends TLS.
// Under js/wasm the package has only the client, which uses the browser's WebSocket.
package websocket

// subprotocol names what the binary messages hold: the stream of package stream.
const subprotocol = "acp-yamux"
