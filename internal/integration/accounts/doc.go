// Package accounts tests accounts, clients with many users, disconnection, erasure and key rotation, through the public API and the wire.
package accounts
