package webtransport_test

import (
	"testing"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
)

func BenchmarkBinding(b *testing.B) {
	bt.Benchmark(b, func(b *testing.B) (acp.Binding, acp.Listener, acp.Address) {
		ln := listen(b)
		return webtransport.New(auth.Generate().TLS()), ln, ln.Address("/agent")
	})
}
