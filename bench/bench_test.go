package main

import (
	"os"
	"strings"
	"testing"
	"time"
)

// TestEveryWorkloadRuns keeps the benchmark working. It checks what the workloads check, and no speed.
func TestEveryWorkloadRuns(t *testing.T) {
	*rounds, *roundTime, *scale = 1, 20*time.Millisecond, 0.002
	for _, w := range workloads {
		t.Run(w.name, func(t *testing.T) {
			if w.requiredVariable != "" && os.Getenv(w.requiredVariable) == "" && os.Getenv("CI") == "" {
				t.Skip("needs " + w.requiredVariable)
			}
			if r := w.measure(); r.ours.value <= 0 || w.rival != nil && r.rival.value <= 0 {
				t.Errorf("no figure: %+v, %+v", r.ours, r.rival)
			}
		})
	}
}

func TestChartIsWellFormed(t *testing.T) {
	svg := string(drawChart([]result{{workload{name: "row", goal: 4}, sample{value: 20}, sample{value: 2}}}))
	if strings.Contains(svg, "%!") || !strings.Contains(svg, `<text x="440" y="78" text-anchor="middle">10x</text>`) {
		t.Error(svg)
	}
}
