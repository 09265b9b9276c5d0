// Command bench measures acp beside its rivals, on the same work in the same run.
//
//	go run -C bench . [-json] [WORKLOAD...]
package main

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"flag"
	"fmt"
	"io"
	"log"
	"maps"
	"os"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"time"
)

var (
	asJSON    = flag.Bool("json", false, "print a line of JSON for each workload")
	list      = flag.Bool("list", false, "list all workloads")
	rounds    = flag.Int("rounds", 5, "rounds for each side; the median counts")
	roundTime = flag.Duration("round", time.Second, "length of a round that measures a rate")
	scale     = flag.Float64("scale", 1, "factor for the sizes of the workloads that have one")
	chart     = flag.String("chart", "", "also draw the ratios, into this SVG `file`")
	profile   = flag.String("cpuprofile", "", "profile our side alone, into this `file`, and its allocations into file.allocs")
)

func main() {
	log.SetFlags(0)
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: go run -C bench . [flags] [WORKLOAD...]\n\nWith no workload it runs those that have a goal. A name may end in * to run a group.")
		flag.PrintDefaults()
	}
	flag.Parse()
	if *list {
		for _, w := range workloads {
			fmt.Println(w.name)
		}
		return
	}
	chosen, err := selectWorkloads(flag.Args())
	if err != nil || *rounds < 1 {
		log.Println(err)
		flag.Usage()
		os.Exit(2)
	}
	report := printJSON
	if !*asJSON {
		report = printRow
		fmt.Println("| Workload | Unit | Ours | p50 | p99 | Rival | Its figure | Ratio | Goal | Details (rival's) |\n|---|---|--:|--:|--:|---|--:|--:|---|---|")
	}
	var results []result
	for _, w := range chosen {
		if w.requiredVariable != "" && os.Getenv(w.requiredVariable) == "" {
			log.Printf("%s needs %s", w.name, w.requiredVariable)
			continue
		}
		results = append(results, w.measure())
		report(os.Stdout, results[len(results)-1])
	}
	if *chart != "" {
		check(os.WriteFile(*chart, drawChart(results), 0o644))
	}
}

func selectWorkloads(names []string) (chosen []workload, err error) {
	if len(names) == 0 {
		return slices.DeleteFunc(slices.Clone(workloads), func(w workload) bool { return w.goal == 0 }), nil
	}
	for _, name := range names {
		prefix, group := strings.CutSuffix(name, "*")
		before := len(chosen)
		for _, w := range workloads {
			if w.name == name || group && strings.HasPrefix(w.name, prefix) {
				chosen = append(chosen, w)
			}
		}
		if len(chosen) == before {
			return nil, fmt.Errorf("there is no workload %q; -list shows all", name)
		}
	}
	return chosen, nil
}

// A workload is one piece of work, done by us and perhaps by a rival.
type workload struct {
	name, unit       string
	ours             side
	rival            side
	rivalName        string
	goal             float64 // for the ratio; 0 means that it is only reported
	lowerIsBetter    bool    // a lower figure is better
	maxRoundCount    int     // at most so many, for a figure that hardly varies
	requiredVariable string  // an environment variable
}

// A side sets up what all its rounds share, and returns a round.
type side func(*env) func(*env) sample

// A sample is the figure of a round, and the latencies behind it if it has any.
type sample struct {
	value    float64
	p50, p99 time.Duration
	details  map[string]float64 // further figures, by their units
}

// An env runs the cleanups of what was started in it.
type env struct {
	ctx      context.Context
	cleanups []func()
}

func withEnv(f func(*env)) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	e := &env{ctx: ctx}
	defer cancel()
	defer e.runCleanups()
	f(e)
}

func (e *env) runCleanups() {
	for _, cleanup := range slices.Backward(e.cleanups) {
		cleanup()
	}
}

func (e *env) addCleanup(f func()) { e.cleanups = append(e.cleanups, f) }

func (e *env) closeAtEnd(c io.Closer) { e.addCleanup(func() { c.Close() }) }

func (e *env) tempDir() string {
	dir := must(os.MkdirTemp("", "acp-bench-"))
	e.addCleanup(func() { os.RemoveAll(dir) })
	return dir
}

// newStatelessSide makes a side that shares nothing between its rounds.
func newStatelessSide(round func(*env) sample) side {
	return func(*env) func(*env) sample { return round }
}

type result struct {
	workload
	ours, rival sample
}

func (r result) ratio() float64 {
	if r.lowerIsBetter {
		return r.rival.value / r.ours.value
	}
	return r.ours.value / r.rival.value
}

// measure interleaves the rounds of the two sides, so that noise hits both.
func (w workload) measure() result {
	sides := []side{w.ours, w.rival}
	if w.rival == nil || *profile != "" {
		sides = sides[:1]
	}
	// With a heap of a few megabytes a side would be timed on the collector. This gives both that of a small service.
	defer runtime.KeepAlive(make([]byte, 64<<20))
	var medians [2]sample
	withEnv(func(e *env) {
		var runs []func(*env) sample
		for _, s := range sides {
			runs = append(runs, s(e))
		}
		if *profile != "" {
			file := must(os.Create(*profile))
			e.closeAtEnd(file)
			check(pprof.StartCPUProfile(file))
			defer pprof.StopCPUProfile()
			allocs := must(os.Create(*profile + ".allocs"))
			e.closeAtEnd(allocs)
			defer func() { check(pprof.Lookup("allocs").WriteTo(allocs, 0)) }()
		}
		samples := make([][]sample, len(runs))
		for range min(*rounds, cmp.Or(w.maxRoundCount, *rounds)) {
			for i, run := range runs {
				runtime.GC()
				withEnv(func(e *env) { samples[i] = append(samples[i], run(e)) })
			}
		}
		for i, s := range samples {
			slices.SortFunc(s, func(a, b sample) int { return cmp.Compare(a.value, b.value) })
			medians[i] = s[len(s)/2]
		}
	})
	return result{w, medians[0], medians[1]}
}

func printJSON(w io.Writer, r result) {
	line := struct {
		Workload string  `json:"workload"`
		Ours     float64 `json:"ours"`
		Rival    float64 `json:"rival,omitzero"`
		Ratio    float64 `json:"ratio,omitzero"`
		Goal     float64 `json:"goal,omitzero"`
		Unit     string  `json:"unit"`
		P50      float64 `json:"p50_ms,omitzero"`
		P99      float64 `json:"p99_ms,omitzero"`

		Details      map[string]float64 `json:"details,omitzero"`
		RivalDetails map[string]float64 `json:"rival_details,omitzero"`
	}{r.name, r.ours.value, r.rival.value, 0, r.goal, r.unit, r.ours.p50.Seconds() * 1000, r.ours.p99.Seconds() * 1000, r.ours.details, r.rival.details}
	if r.rival.value != 0 {
		line.Ratio = r.ratio()
	}
	fmt.Fprintf(w, "%s\n", must(json.Marshal(line, json.Deterministic(true))))
}

func printRow(w io.Writer, r result) {
	var p50, p99, rival, ratio, goal string
	if r.ours.p50 != 0 {
		p50, p99 = formatNumber(r.ours.p50.Seconds()*1000)+" ms", formatNumber(r.ours.p99.Seconds()*1000)+" ms"
	}
	if r.rival.value != 0 {
		rival, ratio = formatNumber(r.rival.value), formatNumber(r.ratio())+"x"
	}
	if r.goal != 0 && r.rival.value != 0 {
		if goal = fmt.Sprintf("%gx, met", r.goal); r.ratio() < r.goal {
			goal = fmt.Sprintf("%gx, missed", r.goal)
		}
	}
	var details []string
	for _, unit := range slices.Sorted(maps.Keys(r.ours.details)) {
		text := formatNumber(r.ours.details[unit])
		if value, ok := r.rival.details[unit]; ok {
			text += " (" + formatNumber(value) + ")"
		}
		details = append(details, text+" "+unit)
	}
	fmt.Fprintf(w, "| `%s` | %s | %s | %s | %s | %s | %s | %s | %s | %s |\n", r.name, r.unit, formatNumber(r.ours.value), p50, p99, r.rivalName, rival, ratio, goal, strings.Join(details, ", "))
}
