package admin_test

import (
	"errors"
	"net/http"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp/admin"
)

func TestNewHandlerRefusesBadOptions(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		tokens := map[string]string{"ann": token}
		for _, test := range []struct {
			opts     *admin.Options
			expected string
		}{
			{nil, "exactly one of Options.Authenticate and Options.Tokens"},
			{&admin.Options{}, "exactly one of"},
			{&admin.Options{Tokens: map[string]string{"ann": ""}}, `the token of "ann" must have >= 16 bytes, got 0`},
			{&admin.Options{Tokens: map[string]string{"": token}}, "the name of an operator"},
			{&admin.Options{Tokens: map[string]string{"ann": token, "bob": token}}, "have the same token"},
			{&admin.Options{Tokens: tokens, Prefix: "/admin/"}, "Options.Prefix"},
			{&admin.Options{Tokens: tokens, Origins: []string{"example.org"}}, "Options.Origins"},
		} {
			_, err := admin.NewHandler(f.server, test.opts)
			assert.ErrorContains(f, err, test.expected)
		}
	})
}

func TestEveryRouteNeedsOperator(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		path := formatPath(f.createDialog("alice", "private words"))
		checkRefused := func(header ...string) {
			for _, route := range []string{"/", "/turns/failed", "/dialogs", path, path + "/transcript", path + "/events", "/other"} {
				response := f.send(route, nil, header...)
				assert.Equal(f, http.StatusUnauthorized, response.Code, route)
				assert.NotContains(f, response.Body.String(), "private")
			}
			assert.Equal(f, http.StatusUnauthorized, f.send(path+"/delete", url.Values{}, header...).Code)
		}
		checkRefused()
		checkRefused("Authorization", "Bearer "+token+"x")
		checkRefused("Cookie", "acp_admin=99999999999.AAAA")
		f.replaceHandler(admin.Options{Authenticate: func(r *http.Request) (string, error) {
			if r.Header.Get("User") == "former" {
				return "former", errors.New("private cause")
			}
			return r.Header.Get("User"), nil
		}})
		checkRefused()
		checkRefused("User", "former")
		assert.Contains(f, f.send(path, nil, "User", "bob").Body.String(), "private words")
	})
}

func TestSessionWorksOnOtherReplicasUntilExpiryOrRotation(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		assert.Equal(f, http.StatusUnauthorized, f.send("/sign-in", url.Values{"token": {"wrong"}}).Code)
		response := f.send("/sign-in", url.Values{"token": {token}}, "Origin", "https://example.com")
		cookie, err := http.ParseSetCookie(response.Header().Get("Set-Cookie"))
		require.NoError(f, err)
		assert.True(f, cookie.HttpOnly && cookie.Secure)
		getStatus := func(token string) int {
			f.replaceHandler(admin.Options{Tokens: map[string]string{"ann": token}})
			defer f.handler.Close()
			return f.send("/", nil, "Cookie", cookie.Name+"="+cookie.Value).Code
		}
		assert.Equal(f, http.StatusOK, getStatus(token))
		assert.Equal(f, http.StatusUnauthorized, getStatus(token+"-rotated"))
		f.server.Close() // or else it would poll its store for half a day
		time.Sleep(12 * time.Hour)
		assert.Equal(f, http.StatusUnauthorized, getStatus(token))
		assert.NotContains(f, f.logs.String()+cookie.Value, token)
	})
}

func TestSignInReturnsOnlyToAdminPages(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		for next, expected := range map[string]string{
			"/admin/dialogs?owner=a": "/admin/dialogs?owner=a", "https://example.org/admin/x": "/admin/x", "//example.org": "/admin/", "/admin/../x": "/admin/", "": "/admin/",
		} {
			assert.Equal(f, expected, f.send("/sign-in", url.Values{"token": {token}, "next": {next}}).Header().Get("Location"))
		}
	})
}

func TestCrossSiteRequestChangesNothing(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		path := formatPath(f.createDialog("alice"))
		for _, header := range [][]string{{"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}, {"Origin", "https://example.org"}} {
			for _, route := range []string{path + "/delete", "/sign-in", "/sign-out"} {
				assert.Equal(f, http.StatusForbidden, f.sendAsOperator(route, url.Values{"token": {token}}, header...).Code)
			}
		}
		assert.Equal(f, http.StatusNotFound, f.sendAsOperator(path+"/delete", nil).Code, "GET is no action")
		response := f.sendAsOperator(path, nil)
		assert.Equal(f, http.StatusOK, response.Code)
		assert.Contains(f, response.Header().Get("Content-Security-Policy"), "frame-ancestors 'none'")
	})
}
