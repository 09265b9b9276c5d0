// Package overloadtest tests a server with default limits in its own process, on SQLite and
// loopback, where its peak memory can be measured and SIGKILL can end it. It has only tests.
package overloadtest
