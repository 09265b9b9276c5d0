//go:build unix

package main

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/scaletest"
)

const benchmarkWorker = `
import asyncio
from acp_worker import serve_agent

async def get_result(key):
    return "result " * 80

async def respond(turn):
    verb, _, count = turn.text.partition(" ")
    if verb == "context":
        await turn.get_messages()
    for i in range(int(count) if verb == "steps" else 0):
        await turn.run_step(f"step-{i}", get_result)
    for _ in range(int(count) if verb == "words" else 100):
        turn.write("refund ")

asyncio.run(serve_agent(respond))
`

func BenchmarkWorker(b *testing.B) {
	requireProgram(b, "python3")
	b.Setenv(asCommand, "1") // the supervisor of the worker is this executable
	b.Setenv("PYTHONPATH", pythonExample)
	b.Setenv("PYTHONDONTWRITEBYTECODE", "1")
	p, err := newProgram(b.Context(), []string{"python3", "-c", benchmarkWorker})
	require.NoError(b, err)
	b.Cleanup(p.Close)
	w, err := startWorker(b.Context(), p, func() *acp.Server { return nil })
	require.NoError(b, err)
	b.Cleanup(w.stop)
	f := scaletest.Start(b, w)
	scaletest.RunSizes(b, "turns", 100, func(b *testing.B, turnCount int) {
		dialog := f.CreateDialogs(b, 1, turnCount)[0]
		scaletest.RunOperation(b, "context-turn", func() error { return scaletest.Ask(b.Context(), dialog, "context") })
	})
	for unit, usualSize := range map[string]int{"steps": 20, "words": 2000} {
		scaletest.RunSizes(b, unit, usualSize, func(b *testing.B, size int) {
			scaletest.RunOperation(b, "turn", func() error {
				return scaletest.Ask(b.Context(), f.CreateDialogs(b, 1, 0)[0], fmt.Sprint(unit, " ", size))
			})
		})
	}
}
