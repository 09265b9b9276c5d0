package transport

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/internal/authtest"
)

// newBufferingProxy returns a handler that forwards only whole requests and responses, and copies their bodies to recorded.
// With an empty target it is a forward proxy.
func newBufferingProxy(target string, recorded io.Writer) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if target != "" {
			r.URL.Scheme, r.URL.Host = "http", target
		}
		r.RequestURI, r.Close, r.Body = "", true, io.NopCloser(io.TeeReader(r.Body, recorded))
		response, err := new(http.Transport).RoundTrip(r)
		if err != nil {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(io.TeeReader(response.Body, recorded))
		maps.Copy(w.Header(), response.Header)
		w.WriteHeader(response.StatusCode)
		_, _ = w.Write(body)
	}
}

func countTunnels(l *Listener) (count int) {
	for range l.tunnels.Range {
		count++
	}
	return count
}

func TestHTTPRoute(t *testing.T) {
	ln, err := Listen(testContext(t), "127.0.0.1:0", nil)
	require.NoError(t, err)
	defer ln.Close()
	go echo(ln)
	var recorded recordingWriter
	link := ln.Link()
	proxy := httptest.NewServer(newBufferingProxy(link.Addr, &recorded))
	link.Addr = proxy.Listener.Addr().String()

	c, err := Dial(testContext(t), link, nil)
	require.NoError(t, err)
	assert.Equal(t, HTTP, c.Route())
	assert.Equal(t, link.Key, c.PeerKey())
	roundTrip(t, c, []byte("confidential"), bytes.Repeat([]byte("b"), MaxFrame), []byte{}, bytes.Repeat([]byte("c"), MaxFrame))
	require.NoError(t, c.Close())

	badToken := link
	badToken.Token = "tok_wrong"
	_, err = Dial(testContext(t), badToken, nil)
	require.ErrorIs(t, err, ErrBadToken)
	badKey := link
	badKey.Key = make([]byte, len(link.Key))
	_, err = Dial(testContext(t), badKey, nil)
	require.ErrorContains(t, err, ErrWrongKey.Error())

	authtest.WaitUntil(t, func() bool { return countTunnels(ln) == 0 })
	proxy.Close()
	assert.Greater(t, recorded.seen.Len(), 4*MaxFrame)
	assert.NotContains(t, recorded.seen.String(), "confidential")
	assert.NotContains(t, recorded.seen.String(), link.Token)
}

func TestTunnelEndsAtARequestOutOfOrder(t *testing.T) {
	base := "http://" + echoHost(t, nil).Addr + tunnelPath
	post := func(path string) (status int, body string) {
		response, err := http.Post(base+path, "", strings.NewReader(""))
		require.NoError(t, err)
		defer response.Body.Close()
		data, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		return response.StatusCode, string(data)
	}
	_, id := post("open")
	status, _ := post(id + "?seq=0")
	require.Equal(t, http.StatusOK, status)
	status, body := post(id + "?seq=0")
	assert.Equal(t, http.StatusGone, status)
	assert.Contains(t, body, `expected seq 1, got "0"`)
	status, _ = post("unknown?seq=0")
	assert.Equal(t, http.StatusGone, status)
}
