package integration

import (
	"context"
	"crypto"
	"crypto/ed25519"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

// An unreliableSigner fails a number of times with err.
type unreliableSigner struct {
	ed25519.PrivateKey
	failures failureCount
	err      error
}

func (s *unreliableSigner) Sign(random io.Reader, message []byte, opts crypto.SignerOpts) ([]byte, error) {
	if s.failures.consume() {
		return nil, s.err
	}
	return s.PrivateKey.Sign(random, message, opts)
}

func TestTurnSurvivesASignerFailure(t *testing.T) {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	getKeys := func(acp.Identity) ([]ed25519.PublicKey, error) { return []ed25519.PublicKey{publicKey}, nil }
	for _, cause := range []error{errTransient, acp.ErrUnavailable, acp.ErrClosed, acp.ErrTerminated} {
		t.Run(cause.Error(), func(t *testing.T) {
			signer := &unreliableSigner{PrivateKey: privateKey, err: fmt.Errorf("the key service failed: %w", cause)}
			agent := acp.AgentFunc(func(ctx context.Context, turn *acp.Turn) error {
				signer.failures.Store(3)
				if _, err := turn.Append(ctx, acp.Text("tool call")); err != nil {
					return err
				}
				signer.failures.Store(3)
				return echoAgent(ctx, turn)
			})
			runWithFixture(t, agent, acp.ServerOptions{Signatures: acp.Signatures{Signer: signer}}, func(f *fixture) {
				d := f.initiate(f.newClient(acp.ClientOptions{Signatures: acp.Signatures{Keys: getKeys}}))
				assert.NotEmpty(f, f.waitForAnswer(f.send(d, "hello")).Signature)
				assert.Zero(f, signer.failures.Load())
				assert.Equal(f, []string{"input hello", "output tool call", "output hello"}, f.getLogTexts(f.options.Store, d.ID()))
			})
		})
	}
}

// runWithFailingKeys gives a test the dialog of a client that signs, on a server whose Keys fails five times with cause.
func runWithFailingKeys(t *testing.T, cause error, test func(*fixture, *acp.Dialog)) {
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	var failures failureCount
	failures.Store(5)
	getKeys := func(acp.Identity) ([]ed25519.PublicKey, error) {
		if failures.consume() {
			return nil, cause
		}
		return []ed25519.PublicKey{publicKey}, nil
	}
	runWithFixture(t, echoAgent, acp.ServerOptions{Signatures: acp.Signatures{Keys: getKeys, Require: true}}, func(f *fixture) {
		test(f, f.initiate(f.newClient(acp.ClientOptions{Signatures: acp.Signatures{Signer: privateKey}})))
	})
}

func TestInputIsAcceptedAfterATransientKeysError(t *testing.T) {
	runWithFailingKeys(t, errTransient, func(f *fixture, d *acp.Dialog) {
		assert.Equal(f, "hello", f.ask(d, "hello"))
		assert.Equal(f, []string{"input hello", "output hello"}, f.getLogTexts(f.options.Store, d.ID()))
	})
}

func TestInputOfAnAuthorWithoutKeysIsRefused(t *testing.T) {
	runWithFailingKeys(t, fmt.Errorf("unknown author: %w", acp.ErrNotFound), func(f *fixture, d *acp.Dialog) {
		_, err := d.Ask(f.ctx, acp.Text("hello"))
		require.ErrorIs(f, err, acp.ErrInvalid)
		assert.Empty(f, f.getLogTexts(f.options.Store, d.ID()))
	})
}

func TestSignedEventWaitsForAClientWithASigner(t *testing.T) {
	_, privateKey, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	runWithFixture(t, echoAgent, acp.ServerOptions{}, func(f *fixture) {
		unsigned := acp.ClientOptions{Store: acp.NewMemoryStore()}
		signed := acp.ClientOptions{Store: unsigned.Store, Signatures: acp.Signatures{Signer: privateKey}}
		client := f.newClient(signed)
		d := f.initiate(client)
		f.setOffline(true)
		f.send(d, "hello")
		client.Close()
		f.setOffline(false)

		for _, options := range []acp.ClientOptions{unsigned, signed} {
			assert.Empty(f, f.getLogTexts(f.options.Store, d.ID()))
			client = f.newClient(options)
			_, err := client.Open(f.ctx, d.ID())
			require.NoError(f, err)
			time.Sleep(time.Minute)
			client.Close()
		}
		assert.Equal(f, []string{"input hello", "output hello"}, f.getLogTexts(f.options.Store, d.ID()))
	})
}
