package authtest

import (
	"testing"
	"time"
)

// WaitUntil polls condition, and fails the test if it is still false after a minute.
func WaitUntil(t testing.TB, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the condition was still false after a minute")
		}
	}
}
