package sim

import (
	"context"
	"fmt"
	"time"

	"github.com/acp/acp"
)

// runRandomAction runs one of the actions that the plan allows. Each has its own random source,
// so that the state that one action finds does not change the later ones.
func (sim *simulation) runRandomAction() {
	type action struct {
		allowed bool
		weight  int
		do      func(*lockedRand)
	}
	var choices []func(*lockedRand)
	for _, a := range []action{
		{true, 24, sim.inSession((*session).sendNew)},
		{true, 4, sim.appendOutsideTurn},
		{true, 1, sim.inSession((*session).reopen)},
		{true, 1, sim.inSession((*session).checkpoint)},
		{sim.RecentCount > 0, 3, sim.inSession((*session).readEarlierEntries)},
		{sim.RecentCount > 0, 3, sim.inSession((*session).updateMetadata)},
		{sim.Runs, 14, sim.inSession((*session).startRun)},
		{sim.Runs, 4, sim.updateState},
		{sim.Runs, 3, sim.scheduleTimer},
		{sim.Keys, 6, sim.inSession((*session).sendAgain)},
		{sim.Cancels, 2, sim.inSession((*session).cancelTurn)},
		{sim.Cancels, 5, sim.inSession((*session).withdraw)},
		{sim.Terminates, 1, sim.inSession((*session).terminate)},
		{sim.Terminates, 1, sim.terminate},
		{sim.Deletes, 1, sim.inSession((*session).delete)},
		{sim.FrequentAppends, 1, sim.appendBurst},
		{sim.Net.Rate > 0, 4, sim.createBacklog},
		{sim.Outages, 3, sim.causeOutage},
		{sim.ServerCrashes, 3, sim.crashServer},
		{sim.ClientCrashes, 3, sim.crashClient},
		{sim.Restores, 3, sim.createBackup},
		{sim.Restores, 3, sim.restore},
	} {
		for i := 0; a.allowed && i < a.weight; i++ {
			choices = append(choices, a.do)
		}
	}
	pickOne(sim.scheduleRandom, choices...)(newLockedRand(uint64(sim.scheduleRandom.nextInt(1<<50)), 0))
}

// inSession makes an action of what an application does with an open dialog.
func (sim *simulation) inSession(do func(*session, *lockedRand)) func(*lockedRand) {
	return func(random *lockedRand) {
		if open := sim.getOpenSessions(); len(open) > 0 {
			sim.goTracked(func() { do(pickOne(random, open...), random) })
		}
	}
}

// goTracked runs work that must finish before the simulation is quiescent.
func (sim *simulation) goTracked(work func()) {
	sim.pendingCallCount.Add(1)
	sim.running.Go(func() {
		defer sim.pendingCallCount.Add(-1)
		work()
	})
}

func (sim *simulation) pickServer(random *lockedRand) *process {
	return pickOne(random, sim.servers...).current.Load()
}

// appendOutsideTurn lets the agent append outside a turn.
func (sim *simulation) appendOutsideTurn(random *lockedRand) {
	p, dialog := sim.pickServer(random), pickOne(random, sim.dialogs...)
	sim.goTracked(func() { p.appendUniqueEntry(p.ctx, p.server.Dialog(sim.getServerID(dialog)), dialog) })
}

// createBacklog leaves more to replay than a slow network carries within T2.
func (sim *simulation) createBacklog(random *lockedRand) {
	for range 14 {
		sim.appendOutsideTurn(newLockedRand(uint64(random.nextInt(1<<50)), 0))
	}
	sim.net.Break()
}

func (sim *simulation) appendBurst(random *lockedRand) {
	ctx, cancel := context.WithTimeout(sim.ctx, random.pickDuration(time.Second))
	sim.goTracked(func() {
		defer cancel()
		sim.appendPeriodically(ctx, pickOne(random, sim.dialogs...), 30*time.Millisecond)
	})
}

func (sim *simulation) appendPeriodically(ctx context.Context, dialog *dialog, every time.Duration) {
	for sleep(ctx, every) {
		p := sim.pickServer(sim.random)
		p.appendUniqueEntry(ctx, p.server.Dialog(sim.getServerID(dialog)), dialog)
	}
}

// checkNoStarvation checks that every device can commit an entry while the agent appends faster than the round trip.
func (sim *simulation) checkNoStarvation() {
	net := sim.Net
	net.Latency, net.Jitter, net.Break = 100*time.Millisecond, min(net.Jitter, 100*time.Millisecond), 0
	sim.net.SetFaults(net)
	if !sim.waitForQuiescence() {
		return
	}
	ctx, cancel := context.WithTimeout(sim.ctx, acp.T2+4*acp.T1) // a hold that had lapsed costs T2
	defer cancel()
	dialog := sim.dialogs[0]
	sim.goTracked(func() { sim.appendPeriodically(ctx, dialog, 80*time.Millisecond) })
	time.Sleep(200 * time.Millisecond)
	for _, s := range sim.getOpenSessions() {
		if s.dialog != dialog || s.State() != acp.Active {
			continue
		}
		if out := s.send(sim.newEvent(dialog, "quick", acp.Content{ContentType: "text/plain"})); out != nil {
			if _, err := out.Wait(ctx); ctx.Err() != nil {
				sim.fail("starvation", "%s cannot commit while the agent appends: %v", s.name, err)
				return
			}
			s.recordEvent("commit under contention", "committed under contention")
		}
	}
}

func (sim *simulation) terminate(random *lockedRand) {
	p, dialog := sim.pickServer(random), pickOne(random, sim.dialogs...)
	sim.withLock(func() { dialog.terminating = true })
	sim.goTracked(func() {
		err := p.server.Dialog(sim.getServerID(dialog)).Terminate(p.ctx, "enough")
		p.recordEvent("", "terminates: %v", err)
		sim.withLock(func() { dialog.terminated = dialog.terminated || err == nil })
	})
}

// causeOutage breaks all connections, and perhaps keeps the network down for a while.
func (sim *simulation) causeOutage(random *lockedRand) {
	down := sim.Net
	down.Offline = true
	sim.net.SetFaults(down)
	sim.recordEvent("sim", "outage", "breaks all connections")
	sim.net.Break()
	for range pickOne(random, 0, 0, 2, 6) {
		time.Sleep(random.pickDuration(pickOne(random, sim.MaxStepInterval, 4*time.Second)))
		pickOne(random, sim.appendOutsideTurn, sim.inSession((*session).sendNew))(newLockedRand(uint64(random.nextInt(1<<50)), 0))
	}
	sim.net.SetFaults(sim.Net)
}

func (sim *simulation) crashServer(random *lockedRand) {
	p := sim.pickServer(random)
	switch random.nextInt(4) {
	case 0:
		p.recordEvent("server crash", "is killed")
		p.kill()
	case 1:
		p.recordEvent("shutdown", "shuts down")
		sim.goTracked(func() {
			ctx, cancel := context.WithTimeout(p.ctx, random.pickDuration(time.Second))
			defer cancel()
			_ = p.shutDown(ctx)
			p.kill()
		})
	case 2:
		killAll(sim.servers)
		fallthrough
	default: // a database on another machine can lose power alone
		undone := sim.disk.cutPower(random)
		sim.recordEvent("sim", "server power cut", "cuts the power of the servers' disk, which loses %d writes", len(undone))
		for _, write := range undone {
			if len(write.entries) > 0 {
				sim.fail("durability", "a power cut took %v from the server", entrySummary(write.entries[0]))
			}
		}
	}
}

func (sim *simulation) crashClient(random *lockedRand) {
	dev := pickOne(random, sim.devices...)
	if p := pickOne(random, dev.nodes...).current.Load(); random.chance(0.3) {
		p.recordEvent("client crash", "is killed")
		p.kill()
		return
	}
	killAll(dev.nodes)
	sim.withLock(func() { dev.powerCutCount++ })
	sim.recordEvent(dev.name, "client power cut", "loses power, and %d writes", len(dev.disk.cutPower(random)))
}

func killAll(nodes []*node) {
	for _, n := range nodes {
		n.current.Load().kill()
	}
}

func (sim *simulation) createBackup(*lockedRand) {
	_, backup := sim.disk.getSnapshot()
	sim.backups = append(sim.backups, backup)
}

// restore puts back any backup, also one from before another restore.
func (sim *simulation) restore(random *lockedRand) {
	if len(sim.backups) == 0 {
		return
	}
	kind := "restore under live servers"
	if random.chance(0.5) {
		kind = "restore"
		killAll(sim.servers)
	} else {
		sim.hasLiveRestore = true
	}
	backup := pickOne(random, sim.backups...)
	tails := ""
	for _, dialog := range sim.dialogs {
		log, exists := backup.getLog(sim.getServerID(dialog))
		tails += fmt.Sprint(" ", len(log), exists)
	}
	if _, now := sim.disk.getSnapshot(); len(backup) > len(now) || len(backup) > 0 && backup[len(backup)-1] != now[len(backup)-1] {
		sim.hasRevivedWrites = true
	}
	sim.restored.Store(true)
	sim.recordEvent("sim", kind, "%s, to%s", kind, tails)
	sim.disk.restore(backup)
}
