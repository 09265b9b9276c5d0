package peer

import (
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestGuestBehindAnHTTPProxyLosesNothing(t *testing.T) {
	host, guest := newNode(t, signed()), newNode(t, signed())
	link := listen(t, host)
	handler := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: link.Addr})
	handler.ErrorLog = log.New(io.Discard, "", 0)
	var dropResponse atomic.Bool
	handler.ModifyResponse = func(*http.Response) error {
		if dropResponse.Swap(false) {
			return errors.New("dropped")
		}
		return nil
	}
	host.Handle(func(e Event) {
		if e.Type == EventMessage {
			dropResponse.Store(true) // the connection ends around the receipt
		}
	})
	proxy := httptest.NewServer(handler)
	t.Cleanup(func() {
		guest.Close()
		proxy.Close()
	})
	link.Addr = proxy.Listener.Addr().String()
	p := join(t, guest, link)
	assert.EqualValues(t, "http", p.Route)
	assert.True(t, p.Encrypted && p.Proven)

	expected := []string{"first", "second", "third"}
	for i, text := range expected {
		send(t, guest, newTextMessage(text))
		await(t, guest, EventConnected, i+2)
		await(t, guest, EventDelivered, i+1)
	}
	assert.Equal(t, expected, awaitTexts(t, host, len(expected)))
	assert.EqualValues(t, len(expected), host.Stats().Received)
}
