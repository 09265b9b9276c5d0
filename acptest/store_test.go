package acptest_test

import (
	"testing"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

func TestMemoryStore(t *testing.T) {
	acptest.TestStore(t, func(*testing.T) acp.Store { return acp.NewMemoryStore() })
}
