#!/bin/sh
# Checks the browser package and its example: "lint", "test", or both without an argument.
# Needs Go, golangci-lint, Node.js 26 or later, and chromium.
set -eu
cd "$(dirname "$0")"
if [ "${1-}" != test ]; then
	GOOS=js GOARCH=wasm go vet ./wasm ./internal/...
	GOOS=js GOARCH=wasm golangci-lint run ./wasm ./internal/...
fi
if [ "${1-}" != lint ]; then
	npm ci --no-audit --no-fund
	npm test
fi
