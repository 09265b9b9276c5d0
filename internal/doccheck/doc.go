// Package doccheck has the tests that keep the manual true: its Go code compiles, and its links lead somewhere.
package doccheck
