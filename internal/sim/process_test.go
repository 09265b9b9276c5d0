package sim

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// A process is one run of a client or a server. From the moment it is killed, nothing that it does has an effect.
type process struct {
	sim      *simulation
	name     string
	ctx      context.Context
	kill     context.CancelFunc
	server   *acp.Server   // nil in a client
	stopping chan struct{} // a lock on shutting the server down, which unlike a mutex lets virtual time pass
}

func (p *process) isDead() bool { return p.ctx.Err() != nil }

func (p *process) recordEvent(kind, format string, args ...any) {
	p.sim.recordEvent(p.name, kind, format, args...)
}

// A node starts a process again whenever it has died.
type node struct {
	disk    *disk
	current atomic.Pointer[process]
}

// supervise runs a node. startProgram returns the program's cleanup.
func (sim *simulation) supervise(name string, disk *disk, startProgram func(*process) (cleanup func() error)) *node {
	n := &node{disk: disk}
	start := func() (*process, func() error) {
		p := &process{sim: sim, name: name, stopping: make(chan struct{}, 1)}
		p.ctx, p.kill = context.WithCancel(sim.ctx)
		cleanup := startProgram(p)
		n.current.Store(p)
		return p, cleanup
	}
	p, cleanup := start()
	sim.running.Go(func() {
		for {
			<-p.ctx.Done()
			_ = cleanup()
			if !sleep(sim.ctx, sim.random.pickDuration(pickOne(sim.random, 10*time.Millisecond, time.Second, 4*time.Second))) {
				return
			}
			sim.recordEvent(name, "", "starts")
			p, cleanup = start()
		}
	})
	return n
}

func (sim *simulation) startServer(p *process) func() error {
	m := mount{p, sim.disk}
	opts := &acp.ServerOptions{
		Store: m, Authorize: func(context.Context, acp.Request) error { return nil },
		Modalities: []string{"text/*"}, CheckpointEvery: sim.CheckpointEvery, Discard: sim.ServerDiscards,
		Limits: acp.Limits{Turns: sim.Limits.Turns, DialogTurns: sim.Limits.DialogTurns},
	}
	if sim.Runs {
		opts.OnTurnClosed = p.onTurnClosed
	}
	if sim.AddressedBus {
		opts.Store = addressedBusMount{busMount{m}}
	} else if sim.Bus {
		opts.Store = busMount{m}
	}
	p.server = must(acp.NewServer(agent{p}, opts))
	ln := tracedListener{sim.net.Listen(acptest.Agent), p}
	sim.running.Go(func() { _ = p.server.Serve(ln) })
	return func() error { return p.shutDown(p.ctx) }
}

func (p *process) shutDown(ctx context.Context) error {
	p.stopping <- struct{}{}
	defer func() { <-p.stopping }()
	return p.server.Shutdown(ctx)
}

func (sim *simulation) startClient(p *process, dev *device) func() error {
	client := must(acp.NewClient(tracedBinding{sim.net.Binding(acptest.Principal), p},
		&acp.ClientOptions{Store: mount{p, dev.disk}, Discard: sim.ClientDiscards}))
	for _, d := range sim.dialogs {
		sim.running.Go(func() { sim.keepDialogOpen(p, client, dev, d) })
	}
	return client.Close
}

type tracedListener struct {
	acp.Listener
	p *process
}

func (l tracedListener) Accept(ctx context.Context) (acp.Conn, error) {
	return l.p.traceConn(l.Listener.Accept(ctx))
}

type tracedBinding struct {
	acp.Binding
	p *process
}

func (b tracedBinding) Dial(ctx context.Context, address acp.Address) (acp.Conn, error) {
	return b.p.traceConn(b.Binding.Dial(ctx, address))
}

// A tracedConn traces its messages, and ends with its process.
type tracedConn struct {
	acp.Conn
	p *process
}

func (p *process) traceConn(conn acp.Conn, err error) (acp.Conn, error) {
	if err != nil {
		return nil, err
	}
	p.recordEvent("", "has a new connection")
	context.AfterFunc(p.ctx, func() { conn.Close() })
	return tracedConn{conn, p}, nil
}

func (c tracedConn) Send(ch acp.Channel, messages ...*acp.Message) error {
	if c.p.isDead() {
		return context.Canceled
	}
	for _, m := range messages {
		c.p.sim.messageCount.Add(1)
		kind := m.Get("Action")
		if m.Status == 429 {
			kind = "over a limit"
		}
		c.p.recordEvent(kind, "sends %v", messageSummary(*m))
	}
	return c.Conn.Send(ch, messages...)
}

// A messageSummary is a message in a trace.
type messageSummary acp.Message

func (m messageSummary) String() string {
	s := fmt.Sprintf("%.4s %d %s", m.ADID, m.CSeq.Number, m.CSeq.Method)
	if m.Status != 0 {
		s += fmt.Sprint(" -> ", m.Status)
	}
	if m.Seq != 0 {
		s += " " + entrySummary(m.Entry).String()
	}
	if m.HasTail {
		s += fmt.Sprintf(" tail=%d/%.4s min=%d", m.Tail.Seq, m.Tail.Hash.String()[7:], m.MinSeq)
	}
	return fmt.Sprintf("%s %.40v", s, m.Fields)
}

// An entrySummary is an entry in a trace.
type entrySummary acp.Entry

func (e entrySummary) String() string {
	return fmt.Sprintf("#%d/%.4s %s>%d %.24q", e.Seq, e.Hash.String()[7:], e.Type, e.Target, e.Body)
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// sleep waits, and reports false if ctx has ended.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
