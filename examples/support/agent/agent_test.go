package agent_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/examples/support/agent"
)

func TestApprovalsAndFollowUpAfterTwoDays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		support := &agent.Support{Model: agent.NewScriptedModel(0), Shop: agent.DemoShop{}}
		options := &acp.ServerOptions{Store: acp.NewMemoryStore()}
		endpoints := acptest.Start(t, support, options)
		dialog := endpoints.Dialog()
		askAgent := func(content acp.Content) *acp.Entry {
			reply, err := dialog.Ask(t.Context(), content)
			require.NoError(t, err)
			return &reply
		}
		assert.Equal(t, "Sorry, order 9999 does not exist.", string(askAgent(acp.Text("Refund 9999")).Body))
		waits := askAgent(acp.Text("Refund 1042 and 1043")).Waits()
		require.Len(t, waits, 2)
		waits = askAgent(acp.Text("no").Settling(waits[1])).Waits()
		require.Len(t, waits, 1)
		reply := askAgent(acp.Text("yes").Settling(waits[0]))
		assert.Regexp(t, `^I refunded order 1042, receipt R-\S{8}\. I made no refund\.$`, string(reply.Body))

		endpoints.Client.Close()
		endpoints.Server.Close()
		time.Sleep(48*time.Hour - time.Minute)
		acptest.Start(t, support, options)
		listLaterEntries := func() (bodies []string) {
			for e, err := range acp.History(t.Context(), options.Store, dialog.ID(), acp.Range{From: reply.Seq + 1}) {
				require.NoError(t, err)
				bodies = append(bodies, string(e.Body))
			}
			return bodies
		}
		time.Sleep(time.Minute - time.Second)
		assert.Empty(t, listLaterEntries())
		time.Sleep(2 * time.Second)
		assert.Equal(t, []string{"Follow up on the refund of order 1042.", "Has the refund for order 1042 arrived?"}, listLaterEntries())
	})
}
