package acphttp_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
)

func TestMetadataCannotChooseTheADIDOfANewDialog(t *testing.T) {
	f := startFixture(t)
	target := acp.Caller{Address: address, Account: acp.Account{Subject: "bob"}}.DeriveADID("inbox")
	root, err := acp.ParseADID(f.callJSON(201, "POST /dialogs", `{"name":"d"}`).ID)
	require.NoError(t, err)
	update := acp.MetadataUpdate{Values: map[string]string{"acphttp.branch": target.String()}} // as the owner's client can
	require.NoError(t, f.server.Dialog(root).UpdateMetadata(t.Context(), update))
	f.askText("d", "first")
	f.askText("d", "second")
	assert.Regexp(t, "echo: first.*echo: second", f.call(200, "GET /chat/d/messages", ""))
	_, err = f.server.Dialog(target).Info(t.Context())
	require.ErrorIs(t, err, acp.ErrNotFound)
	f.call(204, "DELETE /chat/d", "")
	assert.Zero(t, f.countDialogs())
}
