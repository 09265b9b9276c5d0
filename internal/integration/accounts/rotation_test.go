package accounts

import (
	"bytes"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/auth/jwt"
)

// rotateKey returns the successor of a key, as a server reads it from its file.
func rotateKey(t *testing.T, key *auth.Key) *auth.Key {
	next, err := key.Rotate()
	require.NoError(t, err)
	loaded, err := auth.Parse(next.PEM())
	require.NoError(t, err)
	require.NotEqual(t, key.Identity(), loaded.Identity())
	return loaded
}

func requireSignatures(key *auth.Key) acp.Signatures {
	signatures := key.Signatures()
	signatures.Require = true
	return signatures
}

// A keyFixture is a server that signs its entries.
type keyFixture struct {
	*testing.T
	endpoint
	server *acp.Server
}

func startWithKey(t *testing.T, bindingName string, store acp.Store, key *auth.Key) *keyFixture {
	f := &keyFixture{T: t, endpoint: listeners[bindingName](t, key)}
	f.server = startServer(t, acp.ServerOptions{
		Store: store, Authorize: allowAll, Signatures: requireSignatures(key), VerifyProof: jwt.ProofVerifier(nil, f.address.URI),
	}, f.listener)
	return f
}

// getAddress returns the server's URI with the identity of a key.
func (f *keyFixture) getAddress(key *auth.Key) string {
	return acp.Address{URI: f.address.URI, Agent: key.Identity()}.String()
}

func (f *keyFixture) newClient(device *auth.Key, store acp.Store) *acp.Client {
	return newClient(f.T, f.newBinding(device), acp.ClientOptions{Store: store, Prover: device.Prover(), Signatures: requireSignatures(device)})
}

func TestRotationKeepsDialogsAndAddresses(t *testing.T) {
	t.Parallel()
	for name := range listeners {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, device := newTimeoutContext(t), auth.Generate()
			serverStore, clientStore := acp.NewMemoryStore(), acp.NewMemoryStore()
			notice := acp.Text("notice")
			notice.Key = "notice-1"

			keys := []*auth.Key{auth.Generate()}
			var ids []acp.ADID
			for generation := range 3 {
				if generation > 0 {
					keys = append(keys, rotateKey(t, keys[generation-1]))
				}
				f := startWithKey(t, name, serverStore, keys[generation])
				client := f.newClient(device, clientStore)
				ids = append(ids, initiateDialog(t, client, f.getAddress(keys[generation])).ID())
				for _, id := range ids { // at the first address, also those that began at a later one
					require.Equal(t, "x for ", askText(t, resumeDialog(t, client, f.getAddress(keys[0]), id), "x"))
				}
				entry, err := f.server.Dialog(ids[0]).Append(ctx, notice)
				require.NoError(t, err)
				require.EqualValues(t, 3, entry.Seq, "the agent's Content.Key outlasts its key")

				for _, key := range keys {
					fresh := f.newClient(device, nil)
					require.ElementsMatch(t, ids, collectIDs(t, fresh.Discover(ctx, f.getAddress(key))))
					resumeDialog(t, fresh, f.getAddress(key), ids[0])
					require.NoError(t, fresh.Close())
				}
				require.NoError(t, client.Close())
				require.NoError(t, f.server.Close())
			}

			for _, store := range []acp.Store{serverStore, clientStore} {
				text := exportTranscript(t, store, ids[0])
				transcript, err := acp.VerifyTranscript(bytes.NewReader(text), requireSignatures(device))
				require.NoError(t, err)
				require.EqualValues(t, 7, transcript.Signed)
				require.Equal(t, []acp.Identity{device.Identity(), keys[0].Identity(), keys[1].Identity(), keys[2].Identity()}, transcript.Authors)

				for replacement, cause := range map[string]string{
					"": "does not have that role",
					"Key-Succession: " + keys[0].String() + " a.b " + keys[1].String() + "\r\n": "not signed by both keys",
				} {
					changed := regexp.MustCompile("Key-Succession: .*\n").ReplaceAll(text, []byte(replacement))
					_, err = acp.VerifyTranscript(bytes.NewReader(changed), acp.Signatures{})
					require.ErrorContains(t, err, cause)
				}
			}
		})
	}
}

func TestReplicaMovesToTheNewAddress(t *testing.T) {
	t.Parallel()
	ctx, device, old := newTimeoutContext(t), auth.Generate(), auth.Generate()
	serverStore, current := acp.NewMemoryStore(), rotateKey(t, old)
	before := startWithKey(t, "WebSocket", serverStore, old)
	client := before.newClient(device, nil)
	d := initiateDialog(t, client, before.getAddress(old))
	askText(t, d, "before")

	// In a rolling restart, a client of a server with the old key gets the entries of one with the new key.
	after := startWithKey(t, "WebSocket", serverStore, current)
	otherProcess := after.newClient(device, nil)
	askText(t, resumeDialog(t, otherProcess, after.getAddress(current), d.ID()), "after")
	require.Equal(t, current.Identity(), awaitEvent(t, d, func(e acp.Entry) bool { return e.Seq == 4 }).Author)

	unaware := initiateDialog(t, client, before.getAddress(old))
	require.NoError(t, unaware.Close())
	other := auth.Generate()
	_, err := client.Resume(ctx, startWithKey(t, "WebSocket", serverStore, other).getAddress(other), unaware.ID())
	require.ErrorIs(t, err, acp.ErrIdentity)
	moved := resumeDialog(t, client, after.getAddress(current), unaware.ID())
	require.Equal(t, "x for ", askText(t, moved, "x"))
	info, err := moved.Info(ctx)
	require.NoError(t, err)
	require.Equal(t, after.address, info.Address)
}

func TestOnlyASuccessorAnswersAtAnAddress(t *testing.T) {
	t.Parallel()
	old := auth.Generate()
	current, unrelated := rotateKey(t, old), rotateKey(t, auth.Generate())
	for _, name := range []string{"WebSocket", "MoQ relay"} { // by certificate, and in band
		for serverKey, addressKey := range map[*auth.Key]*auth.Key{old: current, unrelated: old} {
			f := startWithKey(t, name, acp.NewMemoryStore(), serverKey)
			_, err := f.newClient(auth.Generate(), nil).Initiate(newTimeoutContext(t), f.getAddress(addressKey), nil)
			require.ErrorIs(t, err, acp.ErrIdentity)
		}
	}
}

func TestKeyFileWithAnotherSuccessionIsRefused(t *testing.T) {
	t.Parallel()
	rotated := rotateKey(t, auth.Generate()).PEM()
	block := rotated[bytes.Index(rotated, []byte("-----BEGIN ACP")):]
	_, err := auth.Parse(append(auth.Generate().PEM(), block...))
	require.ErrorContains(t, err, "belongs to another key")
}
