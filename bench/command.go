package main

import (
	"bufio"
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

func init() {
	workloads = append(workloads,
		workload{name: "command-ask", unit: "asks/s", ours: commandAsks(bodySize)},
		workload{name: "command-ask-8MiB", unit: "asks/s", ours: commandAsks(8 << 20)},
	)
}

// commandAsks runs "acp ask" against "acp serve -- cat". Each starts a process, connects and begins a dialog, with SQLite at both ends.
func commandAsks(size int) side {
	return func(e *env) func(*env) sample {
		program := filepath.Join(e.tempDir(), "acp")
		build := exec.Command("go", "build", "-C", "..", "-o", program, "./cmd/acp")
		build.Stderr = os.Stderr
		check(build.Run())
		return func(e *env) sample {
			home := "ACP_HOME=" + e.tempDir()
			command := func(args ...string) *exec.Cmd {
				cmd := exec.Command(program, args...)
				cmd.Env = append(os.Environ(), home)
				return cmd
			}
			serve := command("serve", "--listen", "127.0.0.1:0", "--", "cat")
			out := must(serve.StdoutPipe())
			check(serve.Start())
			e.addCleanup(func() {
				check(serve.Process.Kill())
				_ = serve.Wait() // it reports the kill
			})
			address, input := strings.TrimSpace(must(bufio.NewReader(out).ReadString('\n'))), generateText(size)
			return measureRate(1, func(int) {
				ask := command("ask", address)
				ask.Stdin = bytes.NewReader(input)
				expectEqual(must(ask.Output()), input)
			})
		}
	}
}
