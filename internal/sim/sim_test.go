package sim

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

var (
	first    = flag.Uint64("first", 1, "the first seed")
	seeds    = flag.Uint64("seeds", defaultSeeds, "how many seeds to run")
	stride   = flag.Uint64("stride", 1, "the distance between seeds")
	tries    = flag.Uint64("tries", 1, "how often to run each")
	duration = flag.Duration("for", 0, "stop after this long")
	failures = flag.Int("failures", 1, "stop after this many failures")
	harm     = flag.String("until", "", "stop at a failure of this `kind`")
	traces   = flag.String("traces", "", "a `directory` for the traces of failures, which are otherwise printed")
)

// requiredEventKinds must all have happened in a run of many seeds, or the simulation has lost coverage.
var requiredEventKinds = []string{
	"outage", "server crash", "server power cut", "shutdown", "client crash", "client power cut", "crash in a commit",
	"restore", "restore under live servers", "failed call", "unknown outcome", "late commit", "stall",
	"replay", "probe", "resync", "rebase", "rollback", "missed rollback", "gap", "replay past T2", "over a limit", "commit under contention",
	"cancel", "turn run again", "progress", "rewritten answer", "expiry", "clock jump", "step reused",
	"withdrawn", "outcome unknown", "rolled back for good", "refused by the end", "refused", "key reused", "deleted",
	"wait timed out", "timer fired", "timer removed", "input taken", "step retried", "progress discarded", "callback failed",
	"partial replica", "page", "metadata",
}

func TestSimulation(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(800)) // the heap is small, and all garbage
	var next atomic.Uint64
	var mu sync.Mutex
	var runs, failed int
	var isHarmFound bool
	seen := map[string]int{}
	start := time.Now()
	// recordRun records a result, and reports whether to continue.
	recordRun := func(t *testing.T, seed uint64, sim *simulation) bool {
		mu.Lock()
		defer mu.Unlock()
		runs++
		for kind, n := range sim.eventCounts {
			seen[kind] += n
		}
		if len(sim.failures) > 0 {
			failed++
			isHarmFound = isHarmFound || strings.HasPrefix(sim.failures[0], *harm+": ")
			t.Errorf("seed %d: %s", seed, sim.failures[0])
			if *traces == "" {
				t.Log(sim.formatTrace())
			} else {
				assert.NoError(t, os.WriteFile(filepath.Join(*traces, fmt.Sprint(seed)), []byte(sim.formatTrace()), 0o600))
			}
		}
		return !isHarmFound && failed < *failures && (*duration == 0 || time.Since(start) < *duration)
	}
	t.Run("worker", func(t *testing.T) {
		for i := range runtime.GOMAXPROCS(0) {
			t.Run(fmt.Sprint(i), func(t *testing.T) {
				t.Parallel()
				for n := next.Add(1) - 1; n < *seeds**tries; n = next.Add(1) - 1 {
					if seed := *first + n / *tries * *stride; !recordRun(t, seed, runSeed(t, seed)) {
						return
					}
				}
			})
		}
	})

	delete(seen, "")
	t.Logf("%d runs in %v, of which %d failed", runs, time.Since(start).Round(time.Second), failed)
	for _, kind := range slices.Sorted(maps.Keys(seen)) {
		t.Logf("%10d %s", seen[kind], kind)
	}
	if !t.Failed() && runs >= 2000 && *tries == 1 && *stride == 1 {
		assert.Subset(t, slices.Collect(maps.Keys(seen)), requiredEventKinds)
	}
}

// runSeed runs a seed in a bubble, which panics if a goroutine is left over.
func runSeed(t *testing.T, seed uint64) (sim *simulation) {
	defer func() {
		if p := recover(); p != nil {
			t.Logf("seed %d", seed)
			panic(p)
		}
	}()
	synctest.Test(t, func(*testing.T) { sim = simulate(seed) })
	return sim
}

// TestHardSeeds repeats the seeds that need a rare order of goroutines to find their fault.
func TestHardSeeds(t *testing.T) {
	for _, regression := range []struct {
		name        string
		seed, tries uint64
	}{
		{"a key passes to another event", 228027, 50},
		{"an event is withdrawn on a partial replica", 21544, 30},
		{"a partial replica is rolled back after a withdrawal", 20212, 100},
		{"a send is abandoned while another process repeats its key", 52913, 50},
		{"a repeated send fails in the store, and is abandoned", 42693, 30},
		{"a read fails while an outcome is looked up", 20405, 1000},
		{"a cancel comes after its key has passed on", 34277, 100},
		{"an answer comes after another process has deleted the dialog", 151478, 300},
		{"a restore comes during a stall", 45726, 200},
		{"a restore undoes an end that only one process has seen", 3262175, 100},
		{"another process rolls back while a reader resumes", 427, 20},
	} {
		t.Run(regression.name, func(t *testing.T) {
			t.Parallel()
			for range max(1, regression.tries*defaultSeeds/2000) {
				if sim := runSeed(t, regression.seed); len(sim.failures) > 0 {
					t.Fatal(sim.failures[0], "\n", sim.formatTrace())
				}
			}
		})
	}
}
