//go:build unix

package main

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/acp/acp"
)

func TestAskThroughTheRelaySurvivesAKill(t *testing.T) {
	t.Parallel()
	for _, victim := range []string{"server", "relay"} {
		t.Run(victim, func(t *testing.T) {
			t.Parallel()
			alice, agent, allow := pair(t)
			g := newGate(t)
			r := newHome(t).listen("127.0.0.1:0", []string{"relay", allow, "--agent", agent.id()})
			s := agent.serve(allow, "--relay", r.address, "--", "sh", "-c", "printf 'so far, '; "+g.wait()+"cat")
			p := alice.start(nil, "ask", "--relay", r.address, s.address, "so good")
			p.await(&p.stdout, "(so far)")
			map[string]*served{"server": s, "relay": r}[victim].restart()
			g.open()

			assert.Equal(t, "so far, so good", p.succeeds())
			log := agent.log(p.dialog())
			assert.Equal(t, []string{"so good"}, bodies(log, acp.Input))
			assert.Equal(t, []string{"so far, so good"}, bodies(log, acp.Output))
			assert.Equal(t, agent.verifyDialog(p.dialog()), alice.verifyDialog(p.dialog()))
		})
	}
}

func TestRelayExplainsItsRefusals(t *testing.T) {
	t.Parallel()
	alice, agent, allow := pair(t)
	own := newHome(t)
	r := own.listen("127.0.0.1:0", []string{"relay", allow})
	s := agent.serve(allow, "--relay", r.address, "--", "cat")
	s.await(&s.stderr, "(is not the agent of that namespace)")
	p := alice.start(nil, "ask", "--relay", r.address, s.address, "hello")
	p.await(&p.stderr, "(cannot reach .* through the relay)")

	withTimeout := alice.start(nil, "ask", "--timeout", "2s", "--relay", r.address, s.address, "hello")
	withTimeout.await(&withTimeout.stderr, "(acp answer --relay '"+regexp.QuoteMeta(r.address)+"' )")

	assert.Contains(t, agent.fails(exitFailure, "ask", "--relay", r.address, s.address, "hello"), "the relay does not admit "+agent.id())
	assert.Contains(t, alice.fails(exitUsage, "ask", "--relay", r.address, "--binding", "websocket", s.address, "hello"), "only with --binding moq")
	assert.Contains(t, alice.fails(exitUsage, "ask", "--relay", "127.0.0.1:4443", s.address, "hello"), `"acp relay" prints`)
	assert.Contains(t, own.fails(exitUsage, "relay", "--agent", "nobody"), "--agent")
	assert.Contains(t, own.fails(exitFailure, "relay", "--agent", alice.id(), "--agent", agent.id()), "each other's clients")
}
