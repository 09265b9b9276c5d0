package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// buildPage makes with Go alone what an application gets from npm and its bundler.
// esbuild, which is written in Go, is pinned in tools.mod so that it stays out of go.mod.
func buildPage(ctx context.Context, site string) error {
	site, err := filepath.Abs(site)
	if err != nil {
		return err
	}
	found, err := exec.CommandContext(ctx, "go", "list", "-f", "{{.Module.Dir}}\n{{context.GOROOT}}", "github.com/acp/acp").Output()
	if err != nil {
		return fmt.Errorf("this example builds its page from source, so run it in the checkout, with go on the PATH: %w", err)
	}
	root, goroot, _ := strings.Cut(strings.TrimSpace(string(found)), "\n")
	run := func(env []string, args ...string) error {
		cmd := exec.CommandContext(ctx, "go", args...)
		cmd.Dir, cmd.Env, cmd.Stderr = root, append(os.Environ(), env...), os.Stderr
		if err := cmd.Run(); err != nil {
			return fmt.Errorf("%s: %w", cmd, err)
		}
		return nil
	}

	if err := run([]string{"GOOS=js", "GOARCH=wasm"},
		"build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", "-o", filepath.Join(site, "acp.wasm"), "./web/wasm"); err != nil {
		return err
	}
	if err := run(nil, "tool", "-modfile=examples/web/tools.mod", "esbuild",
		"index=examples/web/page/index.html", "icon=examples/web/page/icon.svg", "style=examples/web/page/style.css",
		"main=examples/web/page/main.ts", "worker=web/src/worker.ts",
		"--bundle", "--format=esm", "--loader:.html=copy", "--loader:.svg=copy", "--log-level=warning", "--outdir="+site,
		"--alias:@acp/acp=./web/src/index.ts", "--external:*wasm_exec.js"); err != nil {
		return err
	}
	glue, err := os.ReadFile(filepath.Join(goroot, "lib", "wasm", "wasm_exec.js"))
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(site, "wasm_exec.js"), glue, 0o644)
}
