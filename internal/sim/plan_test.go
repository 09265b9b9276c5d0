package sim

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/acp/acp"
	"github.com/acp/acp/acptest"
)

// A plan is the nodes and the faults of one seed. Each seed leaves most faults out,
// so that it exercises the remaining ones thoroughly, and so that stricter checks apply.
type plan struct {
	Servers, Devices, Processes, Dialogs int // Processes share each device's disk
	Steps                                int
	MaxStepInterval                      time.Duration // the longest pause between steps

	Net                    acptest.Faults
	ServerDisk, ClientDisk diskFaults
	Bus, AddressedBus      bool
	BusLoss                float64
	ListsChanges           bool // or else the lists of the disks are never complete

	ClockJumps bool // of the servers' store

	Outages, ServerCrashes, ClientCrashes, Restores     bool
	Cancels, Terminates, Deletes, Keys, FrequentAppends bool

	// RecentCount, unless 0, has the second device join late with ResumeRecent. Then devices also page back, and set metadata.
	RecentCount int

	// Runs adds waits, timers, state, steering, streamed steps and OnTurnClosed.
	Runs bool

	ServerDiscards, ClientDiscards bool
	CheckpointEvery                int
	TTL                            time.Duration
	Limits                         struct{ Turns, DialogTurns int }
}

func newPlan(random *lockedRand) plan {
	const ms = time.Millisecond
	p := plan{
		Servers: pickOne(random, 1, 1, 2), Devices: pickOne(random, 1, 2), Processes: pickOne(random, 1, 1, 2), Dialogs: pickOne(random, 1, 1, 1, 2),
		Steps: 10 + random.nextInt(40), MaxStepInterval: pickOne(random, 20*ms, 200*ms, 200*ms, 1500*ms),
		Net: acptest.Faults{
			Latency: pickOne(random, 0, ms, 20*ms, 100*ms), Jitter: pickOne(random, 0, 5*ms, 100*ms, 700*ms),
			Break: pickOne(random, 0, 0, 0.01, 0.05, 0.15), Notice: pickOne(random, 0, 100*ms, 2*time.Second, 8*time.Second),
			DatagramLoss: pickOne(random, 0, 0.2, 0.7),
		},
		ServerDisk: newDiskFaults(random), ClientDisk: newDiskFaults(random),
		Bus: random.chance(0.5), BusLoss: pickOne(random, 0, 0.3),
		Outages: random.chance(0.5), ServerCrashes: random.chance(0.4), ClientCrashes: random.chance(0.4), Restores: random.chance(0.3),
		Cancels: random.chance(0.5), Terminates: random.chance(0.15), Deletes: random.chance(0.07), Keys: random.chance(0.4), FrequentAppends: random.chance(0.15),
		ServerDiscards: random.chance(0.3), ClientDiscards: random.chance(0.2), CheckpointEvery: pickOne(random, 3, 8, 1024),
		TTL: pickOne(random, 8*time.Second, acp.DefaultTTL, acp.DefaultTTL, acp.DefaultTTL, acp.DefaultTTL, acp.DefaultTTL),
	}
	p.Limits.Turns, p.Limits.DialogTurns = pickOne(random, 0, 0, 0, 1), pickOne(random, 0, 0, 0, 2)
	if p.ServerCrashes {
		p.ServerDisk.Crash = pickOne(random, 0, 0.03)
	}
	if p.ClientCrashes {
		p.ClientDisk.Crash = pickOne(random, 0, 0.03)
	}
	if random.chance(0.04) { // each entry takes longer than T1, and a dozen longer than T2
		p.Net.Rate, p.Steps, p.MaxStepInterval, p.FrequentAppends = 70, 8+random.nextInt(10), 5*time.Second, false
	}
	p.ClockJumps = p.TTL == acp.DefaultTTL && random.chance(0.15)
	p.ListsChanges = pickOne(random, true, true, false)
	p.AddressedBus = p.Bus && random.chance(0.7)
	return p
}

func newDiskFaults(random *lockedRand) diskFaults {
	f := diskFaults{Latency: pickOne(random, 0, time.Millisecond, 30*time.Millisecond)}
	if random.chance(0.35) {
		f.Fail, f.Unknown, f.Stall = pickOne(random, 0, 0.01, 0.05), pickOne(random, 0, 0.03, 0.15), pickOne(random, 0, 0, 0.005)
	}
	return f
}

// A lockedRand is a random source that is safe for concurrent use.
type lockedRand struct {
	mu   sync.Mutex
	rand *rand.Rand
}

func newLockedRand(seed, stream uint64) *lockedRand {
	return &lockedRand{rand: rand.New(rand.NewPCG(seed, stream))}
}

func (random *lockedRand) nextFloat() float64 {
	random.mu.Lock()
	defer random.mu.Unlock()
	return random.rand.Float64()
}

func (random *lockedRand) chance(p float64) bool { return p > 0 && random.nextFloat() < p }
func (random *lockedRand) nextInt(n int) int     { return int(random.nextFloat() * float64(n)) }
func (random *lockedRand) pickDuration(limit time.Duration) time.Duration {
	return time.Duration(random.nextFloat() * float64(limit))
}

func pickOne[T any](random *lockedRand, choices ...T) T { return choices[random.nextInt(len(choices))] }
