package sim

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// A simulation is the run of one seed: random faults and actions, a period without faults, and the checks.
type simulation struct {
	plan
	scheduleRandom *lockedRand // for the main goroutine alone, so that a seed fixes what it does
	random         *lockedRand // for all others

	ctx       context.Context
	running   sync.WaitGroup
	startTime time.Time

	net              *acptest.Network
	disk             *disk // the servers'
	subscribers      sync.Map
	closingCallbacks sync.Map // by turnID
	backups          []journal
	hasRevivedWrites bool // a restore has brought back writes that an earlier one had undone
	hasLiveRestore   bool // which a running turn can outlive, without the entries that it had committed
	servers          []*node
	devices          []*device
	dialogs          []*dialog

	serverIDs                      sync.Map // from a *dialog to its ADID at the server
	committedEntries               sync.Map // from a digest to each entry that a server has ever committed
	messageCount, pendingCallCount atomic.Int64
	faultsDisabled, restored       atomic.Bool

	mu         sync.Mutex // for what follows, and for what devices, dialogs, sessions and events note
	clock      int        // orders the calls of Send
	sessions   []*session
	events     map[string]*event // by body
	savedViews map[viewKey]savedView
	runs       runRecords

	recorder
}

type device struct {
	name  string
	disk  *disk
	nodes []*node

	powerCutCount int
}

type dialog struct {
	id                                acp.ADID // on the first device, which composes it
	events                            []*event
	acknowledgedAppends               []acp.Entry // what the agent was told it had appended
	metadataKeys                      []string    // that an update was accepted for
	cancelling, terminating, deleting bool        // somebody has tried
	terminated, deleted               bool        // and was told that it will happen
}

// simulate runs a seed. It must be called in a bubble.
func simulate(seed uint64) *simulation {
	sim := &simulation{
		scheduleRandom: newLockedRand(seed, 1), random: newLockedRand(seed, 2), startTime: time.Now(), net: acptest.NewNetwork(seed), disk: newDisk(),
		events: map[string]*event{}, savedViews: map[viewKey]savedView{},
	}
	sim.plan, sim.eventCounts = newPlan(sim.scheduleRandom), map[string]int{}
	if seed%4 == 0 {
		sim.Devices, sim.RecentCount = 2, pickOne(sim.scheduleRandom, 1, 2, 5)
	}
	sim.Runs = seed%5 == 4 // not drawn, so that the other seeds keep their schedules
	var end context.CancelFunc
	sim.ctx, end = context.WithCancel(context.Background())
	sim.createNodes()

	sim.setFaults(sim.Net, sim.ServerDisk, sim.ClientDisk)
	for range sim.Steps {
		time.Sleep(sim.scheduleRandom.pickDuration(sim.MaxStepInterval))
		sim.runRandomAction()
		if sim.ClockJumps && sim.scheduleRandom.chance(0.2) {
			sim.setClockOffset(pickOne(sim.scheduleRandom, 0, 0, -time.Hour, acp.DefaultTTL+time.Hour))
		}
	}
	if sim.ClockJumps {
		sim.setClockOffset(pickOne(sim.scheduleRandom, 0, -time.Hour))
	}

	sim.recordEvent("sim", "", "disables faults")
	sim.faultsDisabled.Store(true)
	sim.setFaults(acptest.Faults{Latency: sim.Net.Latency, Jitter: sim.Net.Jitter, Rate: sim.Net.Rate}, diskFaults{}, diskFaults{})
	if sim.FrequentAppends {
		sim.checkNoStarvation()
	}
	if sim.waitForQuiescence() {
		sim.checkInvariants()
	}
	sim.stopRecording()
	end()
	sim.running.Wait()
	return sim
}

func (sim *simulation) createNodes() {
	sim.disk.onWrite = sim.recordServerWrite
	for i := range sim.Devices {
		sim.devices = append(sim.devices, &device{name: fmt.Sprint("device", i), disk: newDisk()})
	}
	offline := must(acp.NewClient(sim.net.Binding(acptest.Principal), &acp.ClientOptions{Store: mount{&process{sim: sim, ctx: sim.ctx}, sim.devices[0].disk}}))
	for range sim.Dialogs {
		d := must(offline.Compose(sim.ctx, acptest.Address, &acp.DialogOptions{TTL: sim.TTL}))
		sim.dialogs = append(sim.dialogs, &dialog{id: d.ID()})
	}
	offline.Close()

	for i := range sim.Servers {
		sim.servers = append(sim.servers, sim.supervise(fmt.Sprint("server", i), sim.disk, sim.startServer))
	}
	for _, dev := range sim.devices {
		for i := range sim.Processes {
			startProgram := func(p *process) func() error { return sim.startClient(p, dev) }
			dev.nodes = append(dev.nodes, sim.supervise(fmt.Sprint(dev.name, ".", i), dev.disk, startProgram))
		}
	}
}

func (sim *simulation) setFaults(net acptest.Faults, server, client diskFaults) {
	sim.net.SetFaults(net)
	sim.disk.setFaults(server)
	for _, dev := range sim.devices {
		dev.disk.setFaults(client)
	}
}

func (sim *simulation) setClockOffset(offset time.Duration) {
	sim.recordEvent("disk", "clock jump", "has a clock offset of %v", offset)
	sim.disk.clockOffset.Store(int64(offset))
}

// getServerID returns a dialog's ADID at the server, or zero while the first device does not know that it has begun.
func (sim *simulation) getServerID(d *dialog) acp.ADID {
	id, _ := sim.serverIDs.Load(d)
	if id == nil {
		store, _ := sim.devices[0].disk.getSnapshot()
		info, err := acp.Inspect(sim.ctx, store, d.id)
		if err != nil || info.Principal == "" {
			return acp.ADID{}
		}
		id, _ = sim.serverIDs.LoadOrStore(d, info.ServerID)
	}
	return id.(acp.ADID)
}

// getLocalID returns a dialog's name on a device.
func (sim *simulation) getLocalID(dev *device, d *dialog) acp.ADID {
	if dev == sim.devices[0] {
		return d.id
	}
	return sim.getServerID(d)
}

func (sim *simulation) withLock(f func()) {
	sim.mu.Lock()
	defer sim.mu.Unlock()
	f()
}

// A recorder keeps the trace and the failures.
type recorder struct {
	mu          sync.Mutex
	stopped     bool
	trace       []traceLine
	eventCounts map[string]int // how often each kind of thing has happened
	failures    []string

	instant        time.Time
	storeCallCount int // of a disk, at that instant
}

type traceLine struct {
	at                  time.Time
	processName, format string
	args                []any
}

func (r *recorder) recordEvent(processName, kind, format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.stopped {
		r.trace = append(r.trace, traceLine{time.Now(), processName, format, args})
		r.eventCounts[kind]++
	}
}

// fail notes that a rule is broken.
func (r *recorder) fail(rule, format string, args ...any) {
	text := rule + ": " + fmt.Sprintf(format, args...)
	r.recordEvent("FAILURE", "", "%s", text)
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.stopped {
		r.failures = append(r.failures, text)
	}
}

func (r *recorder) stopRecording() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stopped = true
}

// countCall kills a process that loops without ever waiting, which would stop virtual time.
func (r *recorder) countCall(p *process) {
	r.mu.Lock()
	if now := time.Now(); !now.Equal(r.instant) {
		r.instant, r.storeCallCount = now, 0
	}
	r.storeCallCount++
	isBusyLooping := r.storeCallCount%20_000 == 0
	r.mu.Unlock()
	if isBusyLooping {
		r.fail("loop", "%s calls its store without end", p.name)
		p.kill()
		time.Sleep(time.Second)
	}
}

func (sim *simulation) formatTrace() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%+v\n", sim.plan)
	for _, l := range sim.trace[:min(len(sim.trace), 5000)] {
		fmt.Fprintf(&b, "%9.4f %-9s %s\n", l.at.Sub(sim.startTime).Seconds(), l.processName, fmt.Sprintf(l.format, l.args...))
	}
	return b.String()
}
