package webtransport_test

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	wt "github.com/quic-go/webtransport-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/auth"
	"github.com/acp/acp/binding/webtransport"
	bt "github.com/acp/acp/internal/bindingtest"
	"github.com/acp/acp/internal/quicnet"
	"github.com/acp/acp/internal/streams"
)

// A rawClient writes arbitrary bytes on a session.
type rawClient struct {
	*testing.T
	ctx     context.Context
	session *wt.Session
	control *wt.Stream
	answers *acp.Reader
	address acp.Address
	from    acp.Identity
	growth  int64 // the most that the heap may grow
}

func (r *rawClient) write(w io.Writer, text string) {
	_, err := io.WriteString(w, text)
	require.NoError(r, err)
}

func (r *rawClient) initiate(cseq int) string {
	return fmt.Sprintf("INITIATE %s ACP/1.0\r\nCSeq: %d INITIATE\r\nADID: %s\r\nFrom: %s\r\nTo: %s\r\n\r\n", r.address.URI, cseq, acp.NewADID(), r.from, r.address.Agent)
}

// entry returns the start of a log stream, up to the body.
func (r *rawClient) entry(length int) string {
	head := fmt.Sprintf("APPEND %s ACP/1.0\r\nCSeq: 2 APPEND\r\nADID: %s\r\nSequence: 1\r\nPrev-Hash: %[3]s\r\nEntry-Hash: %[3]s\r\n", r.address.URI, acp.NewADID(), acp.Digest{})
	return acp.LogChannel.Preamble() + head + fmt.Sprintf("Entry-Type: meta\r\nAuthor: %s\r\nTimestamp: 2030-01-02T03:04:05Z\r\nContent-Length: %d\r\n\r\n", r.from, length)
}

func (r *rawClient) open() *wt.SendStream {
	stream, err := r.session.OpenUniStreamSync(r.ctx)
	require.NoError(r, err)
	return stream
}

func (r *rawClient) expectResponse(status int, reason string) {
	r.Helper()
	m, err := r.answers.ReadMessage()
	require.NoError(r, err)
	require.Equal(r, status, m.Status, m.Get("Reason"))
	assert.Contains(r, m.Get("Reason"), reason)
}

// flood writes until the server stops reading or refuses, and fails if it never does.
func (r *rawClient) flood(next func() string) {
	for sent := 0; sent < 256<<20; {
		_ = r.control.SetWriteDeadline(time.Now().Add(500 * time.Millisecond))
		n, err := io.WriteString(r.control, next())
		if sent += n; err != nil {
			return
		}
	}
	r.Fatal("the server reads without bound")
}

// TestBounds lets a client misbehave on a real socket. The heap of both ends
// together must stay small, and an honest client must still be served.
func TestBounds(t *testing.T) {
	const dialogs, maxBody = 200, 1 << 20
	for name, misbehave := range map[string]func(*rawClient){
		"a huge declared length": func(r *rawClient) {
			stream := r.open()
			r.write(stream, r.entry(1<<50))
			r.expectResponse(413, "the limit is 65536")
			piece := strings.Repeat("x", 1<<20)
			for range 24 {
				r.write(stream, piece)
			}
		},
		"endless fields": func(r *rawClient) {
			r.write(r.control, strings.TrimSuffix(r.initiate(1), "\r\n")+strings.Repeat("Name: value\r\n", 10_000))
			r.expectResponse(413, "fields")
			bt.Next(r, r.session.Context().Done())
		},
		"a trickling sender": func(r *rawClient) {
			r.write(r.control, r.initiate(1))
			r.expectResponse(200, "")
			for range 200 { // would be 200 MiB, if memory followed the declared lengths
				r.write(r.open(), r.entry(maxBody)+"x")
			}
		},
		"streams that never end": func(r *rawClient) {
			r.write(r.control, r.initiate(1))
			r.expectResponse(200, "")
			unfinished := []byte(r.entry(maxBody) + strings.Repeat("x", maxBody-1))
			for range 60 {
				go func(stream io.Writer) { _, _ = stream.Write(unfinished) }(r.open())
			}
			r.expectResponse(429, "unfinished messages")
			r.growth = 80 << 20 // the budget, bodies that grow in steps, and QUIC's window
		},
		"hundreds of streams that never end": func(r *rawClient) {
			r.write(r.control, r.initiate(1))
			r.expectResponse(200, "")
			unfinished := []byte(r.entry(maxBody) + strings.Repeat("x", maxBody-1))
			for range 240 {
				go func(stream io.Writer) { _, _ = stream.Write(unfinished) }(r.open())
			}
			_ = r.control.SetReadDeadline(time.Now().Add(acp.T2 / 2))
			r.expectResponse(429, "unfinished")
			r.growth = 80 << 20
		},
		"silent streams with more behind them": func(r *rawClient) {
			r.write(r.control, r.initiate(1)) // or control might be among those behind
			r.expectResponse(200, "")
			for range streams.MaxReading + 1 {
				r.write(r.open(), r.entry(100)+"x")
			}
			_ = r.control.SetReadDeadline(time.Now().Add(acp.T2 / 2))
			r.expectResponse(429, "unfinished streams")
		},
		"streams without number": func(r *rawClient) {
			for opened := 0; ; opened++ {
				stream, err := r.session.OpenUniStream()
				if err != nil {
					return
				}
				require.Less(r, opened, 512)
				r.write(stream, "ACP/")
			}
		},
		"an unknown channel": func(r *rawClient) {
			r.write(r.control, r.initiate(1))
			r.expectResponse(200, "")
			stream := r.open()
			r.write(stream, "ACP/1.0 gossip\r\n")
			bt.Next(r, stream.Context().Done())
			second, err := r.session.OpenStreamSync(r.ctx)
			require.NoError(r, err)
			r.write(second, acp.ControlChannel.Preamble())
			bt.Next(r, second.Context().Done())
			r.write(r.control, r.initiate(2))
			r.expectResponse(200, "")
		},
		"a stream cut short": func(r *rawClient) {
			stream := r.open()
			r.write(stream, r.entry(100)+"x")
			require.NoError(r, stream.Close())
			r.expectResponse(400, "ends inside a message")
		},
		"a reader that never reads": func(r *rawClient) {
			cseq := 0
			r.flood(func() string { cseq++; return r.initiate(cseq) })
		},
		"a flood of INITIATEs": func(r *rawClient) {
			const n = 10 * dialogs
			go func() {
				for i := range n {
					_, _ = io.WriteString(r.control, r.initiate(i+1))
				}
			}()
			statuses := map[int]int{}
			for range n {
				m, err := r.answers.ReadMessage()
				require.NoError(r, err)
				statuses[m.Status]++
			}
			assert.Equal(r, map[int]int{200: dialogs, 429: n - dialogs}, statuses)
		},
	} {
		t.Run(name, func(t *testing.T) {
			ln, key := listen(t), auth.Generate()
			r := &rawClient{T: t, ctx: bt.Context(t), address: ln.Address("/agent"), from: key.Identity(), growth: 16 << 20}
			// The server's budget would refuse first, and leave the binding's own limits untested.
			limits := acp.Limits{Body: maxBody, IdentityDialogs: dialogs, InboundBytes: 1 << 30, IdentityInboundBytes: 1 << 30}
			bt.Serve(t, bt.Echo, acp.ServerOptions{Limits: limits}, ln)
			before := bt.Heap()

			s, err := quicnet.Dial(r.ctx, key.TLS(), r.address, quicnet.ACP)
			require.NoError(t, err)
			defer s.Close()
			defer context.AfterFunc(r.ctx, func() { s.Close() })()
			r.session = s.Web
			r.control, err = s.Web.OpenStreamSync(r.ctx)
			require.NoError(t, err)
			r.answers = acp.NewReader(r.control)
			r.write(r.control, acp.ControlChannel.Preamble())
			misbehave(r)

			honest := bt.Client(t, webtransport.New(auth.Generate().TLS()), acp.ClientOptions{})
			bt.RequireEcho(t, bt.Initiate(t, honest, r.address), "still served")
			growth := bt.Heap() - before
			t.Logf("the heap grew by %d KiB", growth>>10)
			assert.Less(t, growth, r.growth)
		})
	}
}
