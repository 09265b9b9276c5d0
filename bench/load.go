package main

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

const bodySize = 256

// A failed step makes a figure meaningless, so it ends the run.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func expectEqual(got, expected []byte) {
	if !bytes.Equal(got, expected) {
		panic(fmt.Sprintf("the %d received bytes differ from the %d expected", len(got), len(expected)))
	}
}

// generateText returns letters, which every rival can carry as they are.
func generateText(size int) []byte {
	b := make([]byte, size)
	random := rand.New(rand.NewPCG(1, uint64(size)))
	for i := range b {
		b[i] = 'a' + byte(random.IntN(26))
	}
	return b
}

func scaleCount(n int) int { return max(1, int(float64(n)**scale)) }

// scaleTurnWorkload scales the numbers of a turn workload that are above the usual.
func scaleTurnWorkload(dialogs, size int) (int, int) {
	if dialogs > 64 {
		dialogs = scaleCount(dialogs)
	}
	if size > 4<<10 {
		size = scaleCount(size)
	}
	return dialogs, size
}

// runParallel calls f for 0 to n-1, many at a time.
func runParallel(n int, f func(i int)) {
	var g errgroup.Group
	g.SetLimit(256)
	for i := range n {
		g.Go(func() error { f(i); return nil })
	}
	check(g.Wait())
}

// measureRate runs op in a closed loop on each of n workers, first to warm up, and returns operations a second.
func measureRate(n int, op func(worker int)) sample {
	loop := func(length time.Duration) (latencies []time.Duration, took time.Duration) {
		var isFinished atomic.Bool
		var wg sync.WaitGroup
		each := make([][]time.Duration, n)
		start := time.Now()
		time.AfterFunc(length, func() { isFinished.Store(true) })
		for i := range n {
			wg.Go(func() {
				for first := true; first || !isFinished.Load(); first = false {
					began := time.Now()
					op(i)
					each[i] = append(each[i], time.Since(began))
				}
			})
		}
		wg.Wait()
		took = time.Since(start)
		return slices.Concat(each...), took
	}
	loop(*roundTime / 5)
	latencies, took := loop(*roundTime)
	return withLatencies(float64(len(latencies))/took.Seconds(), latencies)
}

func withLatencies(value float64, latencies []time.Duration) sample {
	slices.Sort(latencies)
	return sample{value: value, p50: latencies[len(latencies)/2], p99: latencies[len(latencies)*99/100]}
}

// measureThroughput times one run of f, which does n things.
func measureThroughput(n int, f func()) sample {
	start := time.Now()
	f()
	return sample{value: float64(n) / time.Since(start).Seconds()}
}

// measureMemoryPerItem returns the KiB of heap and stacks that each of the n things that f makes keeps in use.
func measureMemoryPerItem(n int, f func()) sample {
	before := measureMemory()
	f()
	return sample{value: (measureMemory() - before) / float64(n) / 1024}
}

// measureMemory returns the bytes of live heap and stacks.
func measureMemory() float64 {
	runtime.GC()
	runtime.GC() // the second empties the pools
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return float64(m.HeapAlloc + m.StackInuse)
}

// formatNumber shows three significant digits.
func formatNumber(v float64) string {
	if v == 0 {
		return "0"
	}
	digits := int(math.Floor(math.Log10(max(v, 1e-9)))) + 1
	unit := math.Pow10(digits - 3)
	s := strconv.FormatFloat(math.Round(v/unit)*unit, 'f', max(0, 3-digits), 64)
	for i := len(s) - 3; digits > 3 && i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}
