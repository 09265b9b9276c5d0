// Package integration tests package acp through its public API and its wire format.
// Most of the tests run a client and a server in virtual time.
package integration
