package transport

import (
	"context"
	"crypto/tls"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestListenerBoundsConcurrentHandshakes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const clientCount = maxHandshakes + 20
		config, err := newTLS(nil)
		require.NoError(t, err)
		l := newListener(nil, config, &ListenOptions{})

		// Each client stalls once it has the server's certificate.
		var startedCount atomic.Int32
		resume, stalling := make(chan struct{}), config.Clone()
		stalling.VerifyConnection = func(tls.ConnectionState) error {
			startedCount.Add(1)
			<-resume
			return nil
		}
		var clients sync.WaitGroup
		for range clientCount {
			near, far := net.Pipe()
			l.admit(far, Direct)
			clients.Go(func() {
				defer near.Close()
				assert.NoError(t, tls.Client(near, stalling).Handshake())
			})
		}
		synctest.Wait()
		assert.EqualValues(t, maxHandshakes, startedCount.Load())
		close(resume)
		clients.Wait()
		assert.EqualValues(t, clientCount, startedCount.Load(), "the others only waited")
		l.running.Wait()
	})
}

func TestQUICTransportBoundsConcurrentHandshakes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport := newQUICTransport(nil)
		ctx, failHandshakes := context.WithCancel(t.Context())
		for range maxHandshakes {
			_, err := transport.ConnContext(ctx, nil)
			require.NoError(t, err)
		}
		_, err := transport.ConnContext(ctx, nil)
		require.ErrorContains(t, err, "handshakes are in progress")
		failHandshakes()
		synctest.Wait()
		_, err = transport.ConnContext(t.Context(), nil)
		assert.NoError(t, err)
	})
}

func TestCompletedHandshakesDoNotCountAtTheRelay(t *testing.T) {
	relay, err := ListenRelay("127.0.0.1:0", nil)
	require.NoError(t, err)
	defer relay.Close()
	sock, err := openSocket(relay.Addr().String())
	require.NoError(t, err)
	defer sock.close()
	config, err := newTLS(nil)
	require.NoError(t, err)
	for range maxHandshakes + 1 {
		_, _, err := sock.sendRequest(testContext(t), config, "host")
		require.NoError(t, err)
	}
}
