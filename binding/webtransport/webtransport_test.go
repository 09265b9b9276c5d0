package webtransport_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
)

func listen(t testing.TB, opts ...webtransport.Option) *webtransport.Listener {
	ln, err := webtransport.Listen("127.0.0.1:0", auth.Generate().TLS(), opts...)
	require.NoError(t, err)
	t.Cleanup(func() { ln.Close() })
	return ln
}

func setup(opts ...webtransport.Option) acptest.BindingSetup {
	return func(t *testing.T) (acp.Binding, acp.Listener, acp.Address) {
		ln := listen(t, opts...)
		return webtransport.New(auth.Generate().TLS(), opts...), ln, ln.Address("/agent")
	}
}

func TestConn(t *testing.T) { acptest.TestConn(t, setup()) }

func TestBinding(t *testing.T) { acptest.TestBinding(t, setup()) }

func TestBindingWithoutLogRun(t *testing.T) {
	acptest.TestBinding(t, setup(webtransport.WithoutLogRun()))
}
