package auth_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/internal/authtest"
)

func TestAnotherSubjectIsRefusedEveryRequest(t *testing.T) {
	for hide, status := range map[bool]int{false: 403, true: 404} {
		t.Run(fmt.Sprint("HideDialogs=", hide), func(t *testing.T) {
			s := newAuthFixture(t, hide)
			c := s.connectRaw(t, s.newTLSConfig(s.a, aliceID))
			token := getBearerFields(s.signToken(aliceID, authtest.Claims{"sub": "another-user"}))
			for _, m := range s.buildRequests(aliceID) {
				response, reason := c.sendRequest(m, token...), "another principal"
				if hide {
					m.ADID = acp.NewADID()
					reason = c.sendRequest(m, token...).Get("Reason")
				}
				s.requireRefusal(t, c, response, status, reason)
			}
			list := c.sendRequest(acp.Message{Method: "LIST", From: aliceID}, token...)
			require.Equal(t, 200, list.Status)
			require.Empty(t, list.Body)
		})
	}
}

func TestDialogBelongsToIssuerAndSubject(t *testing.T) {
	runWithTokenServer(t, func(f *tokenFixture) {
		ctx := f.Context()
		f.restartServer(func(o *acp.ServerOptions) { o.VerifyToken = nil })
		withoutSubject := f.initiateDialog(f.newClient(nil, nil)).ID()
		f.restartServer(func(*acp.ServerOptions) {})

		sources := []acp.TokenSource{f.newJWTSource(authtest.IssuerName, "a"), f.newJWTSource(authtest.IssuerName, "b"), f.newJWTSource(otherIssuer, "a")}
		var ids []acp.ADID
		for _, source := range sources {
			ids = append(ids, f.initiateDialog(f.newClient(nil, source)).ID())
		}
		f.restartServer(func(*acp.ServerOptions) {})
		for i, source := range sources {
			client := f.newClient(nil, source)
			require.ElementsMatch(f, []acp.ADID{ids[i], withoutSubject}, collectIDs(f.T, client.Discover(ctx, acptest.Address)))
			_, err := client.Resume(ctx, acptest.Address, withoutSubject)
			require.NoError(f, err)
			for j, id := range ids {
				if _, err := client.Resume(ctx, acptest.Address, id); i == j {
					require.NoError(f, err)
				} else {
					require.ErrorIs(f, err, acp.ErrForbidden)
				}
			}
		}
	})
}

func TestSubjectNeedsNoEscaping(t *testing.T) {
	runWithTokenServer(t, func(f *tokenFixture) {
		for _, subject := range []string{"auth0|Zoë 100%\r\n+/", strings.Repeat("é", 1000)} {
			d := f.initiateDialog(f.newClient(nil, f.newJWTSource(authtest.IssuerName, subject)))
			require.Equal(f, "x as "+subject, askText(f.T, d, "x"))
		}
	})
}

func TestQueuedInputNeverRunsAsAnotherSubject(t *testing.T) {
	for name, c := range map[string]struct {
		isOpaque, isInitiated, isOpenedByB, failsOffline, needsResume bool
		subject                                                       string // in DialogOptions
	}{
		"JWT":                             {isInitiated: true, isOpenedByB: true},
		"JWT, composed offline":           {isOpenedByB: true},
		"opaque":                          {isOpaque: true, isInitiated: true, isOpenedByB: true},
		"opaque, composed offline":        {isOpaque: true, isOpenedByB: true, needsResume: true},
		"opaque, composed with a Subject": {isOpaque: true, isOpenedByB: true, subject: "a"},
		"no token offline":                {failsOffline: true, isOpenedByB: true, needsResume: true},
		"no token offline, a Subject":     {failsOffline: true, isOpenedByB: true, subject: "a"},
	} {
		t.Run(name, func(t *testing.T) {
			runWithTokenServer(t, func(f *tokenFixture) {
				ctx, store := f.Context(), acp.NewMemoryStore()
				tokensA, tokensB := f.newJWTSource(authtest.IssuerName, "a"), f.newJWTSource(authtest.IssuerName, "b")
				if c.isOpaque {
					tokensA, tokensB = newOpaqueSource("a"), newOpaqueSource("b")
				}
				f.setOffline(!c.isInitiated)
				clientA := f.newClient(store, func(ctx context.Context, agent acp.Address) (string, error) {
					if c.failsOffline {
						return "", errors.New("the token service is unreachable")
					}
					return tokensA(ctx, agent)
				})
				d, err := clientA.Compose(ctx, acptest.Address, &acp.DialogOptions{Subject: c.subject})
				require.NoError(f, err)
				time.Sleep(time.Second)
				f.setOffline(true)
				_, err = d.Send(ctx, acp.Text("pay"))
				require.NoError(f, err)
				require.NoError(f, clientA.Close())

				f.setOffline(false)
				clientB := f.newClient(store, tokensB)
				if c.isOpenedByB {
					_, err = clientB.Open(ctx, d.ID())
					require.NoError(f, err)
				}
				time.Sleep(2 * time.Minute)
				askText(f.T, f.initiateDialog(clientB), "look")
				require.Equal(f, []string{"look as b"}, f.getTurns())

				if clientA = f.newClient(store, tokensA); c.needsResume {
					_, err = clientA.Resume(ctx, acptest.Address, d.ID())
				} else {
					_, err = clientA.Open(ctx, d.ID())
				}
				require.NoError(f, err)
				time.Sleep(time.Minute)
				require.Equal(f, []string{"look as b", "pay as a"}, f.getTurns())
			})
		})
	}
}

func TestOneClientActsForTwoSubjects(t *testing.T) {
	runWithTokenServer(t, func(f *tokenFixture) {
		client := f.newClient(nil, func(ctx context.Context, agent acp.Address) (string, error) {
			request := acp.TokenRequestFromContext(ctx)
			if request.Dialog.IsZero() {
				return "", errors.New("the request names no dialog")
			}
			return f.newJWTSource(authtest.IssuerName, request.Subject)(ctx, agent)
		})
		dialogs := map[string]*acp.Dialog{}
		for _, subject := range []string{"a", "b"} {
			d, err := client.Initiate(f.Context(), acptest.Address, &acp.DialogOptions{Subject: subject})
			require.NoError(f, err)
			dialogs[subject] = d
		}
		f.network.Break()
		for subject, d := range dialogs {
			require.Equal(f, "x as "+subject, askText(f.T, d, "x"))
			info, err := d.Info(f.Context())
			require.NoError(f, err)
			require.Equal(f, subject, info.Subject)
		}
	})
}

func TestAuthorizationIsIgnoredWithoutVerifyToken(t *testing.T) {
	runWithTokenServer(t, func(f *tokenFixture) {
		f.restartServer(func(o *acp.ServerOptions) { o.VerifyToken = nil })
		d := f.initiateDialog(f.newClient(nil, newOpaqueSource("a")))
		require.Equal(f, "x as ", askText(f.T, d, "x"), "an unverified token must grant nothing")
		time.Sleep(2 * time.Minute)
		require.Equal(f, "y as ", askText(f.T, d, "y"))
	})
}
