package sim

import (
	"encoding/json/v2"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var mutants = flag.Bool("mutants", false, "run TestMutants, which builds package acp again")

// A mutation replaces the one occurrence of original in a file. In replacement, $0 is the
// original, and $intact is a condition that is false only while this mutation is active.
type mutation struct{ rule, harm, file, original, replacement string }

const (
	skipStatement  = "if $intact { $0 }"
	falseCondition = "$intact && $0"
)

var mutations = []mutation{
	{"a commit confirms the lease only briefly", "fencing",
		"turn_step.go", "t.confirmation.IsValid(t.server.store.getTime())", "($0 || !($intact))"},
	{"an entry is durable before its 200", "durability",
		"server_handlers.go", "tx.putEntry(e, 0)\n\ttx.markDurable()\n\trestartTTL(tx)", "if $intact { $0 } else { tx.putEntry(e, 0) }"},
	{"an event is durable before Send returns", "lost",
		"client_queue.go", "tx.putItem(p.formatItemKey(), p)\n\ttx.markDurable()", "if $intact { $0 } else { tx.putItem(p.formatItemKey(), p) }"},
	{"a rebase holds the dialog", "starvation",
		"server_handlers.go", "a.hold.grant(tx, attached)", skipStatement},
	{"the end of the dialog refuses what is pending", "liveness",
		"client_align.go", "for len(a.queue.pending) > 0 {", "for $intact && len(a.queue.pending) > 0 {"},
	{"rolled back entries are sent again", "lost",
		"client_align.go", "a.queue.requeue(tx, own)", skipStatement},
	{"they keep their order", "order",
		"client_queue.go", "slices.Reverse(resent)", skipStatement},
	{"a replica that is ahead is truncated", "liveness",
		"client_align.go", "min(replay.namedSeq, tx.record.log.tail.Seq) > last.Seq", falseCondition},
	{"what may lie below a checkpoint is not sent again", "twice",
		"client_align.go", "p.lowestSeq != 0 && p.lowestSeq < checkpoint.Seq", falseCondition},
	{"a dialog that the store lists as changed is compared", "liveness",
		"internal/mailbox/poll.go", "r.markUnverified(key, r.mailboxes[key])", skipStatement},
}

// runMutations are looked for only in the seeds that have runs.
var runMutations = []mutation{
	{"a server knows the keys of the items that it has written", "leak",
		"turn_runner.go", "r.itemKeys.Add(item.Key)", skipStatement},
	{"a run does not suspend on a wait that was settled meanwhile", "wait",
		"internal/runs/wait.go", "w.Rejected == nil", falseCondition},
	{"a timer that has fired is not set again", "twice",
		"internal/runs/timer.go", "!hasFired", "($0 || !($intact))"},
	{"a write does not replace a value that has changed", "state",
		"internal/runs/state.go", "w.HasBase && !current.Equal(w.Base)", falseCondition},
	{"a replay is told where its run has taken inputs", "steering",
		"internal/runs/take.go", "t.pending = stored", skipStatement},
	{"a callback that fails is repeated", "callback",
		"server_maintenance.go", "err = s.callOnTurnClosed(ctx, closed)", "if $0; !($intact) { err = nil }"},
}

// buildMutant builds this package's tests with every mutation, in an overlay over the source.
// The environment variable BROKEN_RULE activates one of them.
func buildMutant(t *testing.T) (binary string) {
	root, directory := must(filepath.Abs("../..")), t.TempDir()
	const declaration = `; import "os"; var brokenRule = os.Getenv("BROKEN_RULE")`
	sources := map[string]string{"mutant.go": "package acp" + declaration, "internal/runs/mutant.go": "package runs" + declaration}
	sources["internal/mailbox/mutant.go"] = "package mailbox" + declaration
	for _, m := range slices.Concat(mutations, runMutations) {
		if sources[m.file] == "" {
			sources[m.file] = string(must(os.ReadFile(filepath.Join(root, m.file))))
		}
		require.Equal(t, 1, strings.Count(sources[m.file], m.original), "occurrences of %q in %s", m.original, m.file)
		replacement := strings.NewReplacer("$0", m.original, "$intact", fmt.Sprintf("brokenRule != %q", m.rule)).Replace(m.replacement)
		sources[m.file] = strings.Replace(sources[m.file], m.original, replacement, 1)
	}
	replacements := map[string]string{}
	for file, source := range sources {
		replacement := filepath.Join(directory, strings.ReplaceAll(file, "/", "-"))
		replacements[filepath.Join(root, file)] = replacement
		require.NoError(t, os.WriteFile(replacement, []byte(source), 0o600))
	}
	overlay, binary := filepath.Join(directory, "overlay.json"), filepath.Join(directory, "mutant.exe")
	require.NoError(t, os.WriteFile(overlay, must(json.Marshal(map[string]any{"Replace": replacements})), 0o600))
	output, err := exec.CommandContext(t.Context(), "go", "test", "-c", "-overlay", overlay, "-vet", "off", "-o", binary).CombinedOutput()
	require.NoError(t, err, "%s", output)
	return binary
}

// TestMutants shows that the simulation can fail. It breaks one rule at a time,
// and expects some seed to name the harm that the rule prevents.
func TestMutants(t *testing.T) {
	if !*mutants {
		t.Skip("needs -mutants")
	}
	binary := buildMutant(t)
	for i, m := range slices.Concat(mutations, runMutations) {
		t.Run(m.rule, func(t *testing.T) {
			cmd := exec.CommandContext(t.Context(), binary, "-test.run", "TestSimulation", "-seeds", "6000", "-until", m.harm, "-failures", "20", "-traces", t.TempDir())
			if i >= len(mutations) {
				cmd.Args = append(cmd.Args, "-first", "4", "-stride", "5")
			}
			cmd.Env = append(os.Environ(), "BROKEN_RULE="+m.rule)
			output, _ := cmd.CombinedOutput()
			caught := regexp.MustCompile(`seed \d+: ` + m.harm + `: .*`).Find(output)
			require.NotNil(t, caught, "%s", output)
			t.Logf("%s", caught)
		})
	}
}
