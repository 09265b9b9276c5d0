package main

import (
	"fmt"
	"math"
	"slices"
)

// drawChart draws a bar from 1x to each ratio, on a logarithmic scale, and a tick at its goal.
func drawChart(results []result) []byte {
	const top, rowHeight = 34, 26
	results = slices.DeleteFunc(slices.Clone(results), func(r result) bool { return r.goal == 0 || r.rival.value == 0 })
	x := func(ratio float64) float64 { return 290 + 150*math.Log10(ratio) }
	bottom := top + rowHeight*len(results)
	svg := fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="720" height="%d" font-family="sans-serif" font-size="13">`+"\n", bottom+28)
	line := func(format string, args ...any) { svg = append(fmt.Appendf(svg, format, args...), '\n') }
	line(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	line(`<text x="10" y="20">Our figure over the rival's. The tick is the goal; grey misses it.</text>`)
	for _, ratio := range []float64{0.1, 1, 10, 100} {
		line(`<path d="M%.0f %dV%d" stroke="#ccc"/><text x="%.0[1]f" y="%[4]d" text-anchor="middle">%gx</text>`, x(ratio), top, bottom, bottom+18, ratio)
	}
	for i, r := range results {
		y, colour := top+rowHeight*i, "#0f766e"
		if r.ratio() < r.goal {
			colour = "#9ca3af"
		}
		line(`<text x="10" y="%d">%s</text><text x="710" y="%[1]d" text-anchor="end">%[3]sx</text>`, y+17, r.name, formatNumber(r.ratio()))
		line(`<path d="M%.0f %dH%.0f" stroke="%s" stroke-width="14"/>`, x(1), y+13, x(r.ratio()), colour)
		line(`<path d="M%.0f %dv20" stroke="#000" stroke-width="2"/>`, x(r.goal), y+3)
	}
	return append(svg, "</svg>\n"...)
}
