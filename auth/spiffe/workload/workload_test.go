package workload_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"testing"
	"time"

	pb "github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/acp/acp"
	"github.com/acp/acp/auth/spiffe/workload"
	"github.com/acp/acp/internal/authtest"
	"github.com/acp/acp/internal/tlsid"
)

// workloadAPI serves the Workload API from a channel.
type workloadAPI struct {
	pb.UnimplementedSpiffeWorkloadAPIServer
	updates chan *pb.X509SVIDResponse
}

func (a *workloadAPI) FetchX509SVID(_ *pb.X509SVIDRequest, stream grpc.ServerStreamingServer[pb.X509SVIDResponse]) error {
	for {
		select {
		case update := <-a.updates:
			if err := stream.Send(update); err != nil {
				return err
			}
		case <-stream.Context().Done():
			return nil
		}
	}
}

func startWorkloadAPI(t *testing.T) (address string, updates chan *pb.X509SVIDResponse) {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server, a := grpc.NewServer(), &workloadAPI{updates: make(chan *pb.X509SVIDResponse, 1)}
	pb.RegisterSpiffeWorkloadAPIServer(server, a)
	go func() { _ = server.Serve(ln) }()
	t.Cleanup(server.Stop)
	return "tcp://" + ln.Addr().String(), a.updates
}

func TestRotationAndFederation(t *testing.T) {
	const id, partner acp.Identity = "spiffe://a.example/agent", "spiffe://b.example/alice"
	a, b := authtest.NewDomain(t, "a.example"), authtest.NewDomain(t, "b.example")
	address, updates := startWorkloadAPI(t)
	issue := func(federated map[string][]byte) []byte {
		cert, key, err := a.SVID(id, time.Hour).MarshalRaw()
		require.NoError(t, err)
		svid := &pb.X509SVID{SpiffeId: string(id), X509Svid: cert, X509SvidKey: key, Bundle: a.Root.Raw}
		updates <- &pb.X509SVIDResponse{Svids: []*pb.X509SVID{svid}, FederatedBundles: federated}
		return cert
	}
	issue(nil)
	source, err := workload.Connect(t.Context(), address)
	require.NoError(t, err)
	defer source.Close()
	require.Equal(t, id, source.Identity())
	conf := source.TLS()
	peer := tls.ConnectionState{PeerCertificates: []*x509.Certificate{b.SVID(partner, time.Hour).Certificates[0]}}
	require.Equal(t, acp.Endpoints{Local: id}, tlsid.Endpoints(conf, peer))

	next := issue(map[string][]byte{"spiffe://b.example": b.Root.Raw})
	authtest.WaitUntil(t, func() bool { return tlsid.Endpoints(conf, peer).Peer == partner })
	cert, err := conf.GetCertificate(nil)
	require.NoError(t, err)
	require.Equal(t, next, cert.Certificate[0])
}

func TestNoSVID(t *testing.T) {
	address, _ := startWorkloadAPI(t)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := workload.Connect(ctx, address)
	require.ErrorContains(t, err, "is this workload registered")
}
