package acp

import (
	"cmp"
	"context"
	"crypto"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/acp/acp/internal/clock"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/disconnect"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/notice"
	"github.com/acp/acp/internal/quota"
	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/scheduler"
	"github.com/acp/acp/internal/wait"
)

// ServerOptions configure a [Server]. Store and Authorize are required.
type ServerOptions struct {
	// Store holds the dialogs. Any number of servers may share it. The server does not close it.
	Store Store
	// Authorize says who may speak to the agent.
	Authorize Authorizer

	// Identity is the agent's identity on listeners whose certificate holds none, as with Web PKI.
	Identity Identity
	// IdentityKey is the Ed25519 key with which the server proves its identity to a client that was shown a
	// certificate without it, as behind a proxy that ends TLS. Default: the listener's own, or else Signatures.Signer.
	IdentityKey crypto.Signer
	// VerifyProof lets clients authenticate in band, as browsers and those behind a proxy must.
	VerifyProof ProofVerifier
	// VerifyToken makes every request need a bearer token. Without it, Authorization is ignored.
	VerifyToken TokenVerifier
	// ResolveAccount makes new dialogs belong to accounts, which any of their devices may use. [TokenAccount] is the usual one.
	// The Identity limits then apply to each account. Dialogs that are already stored stay with their devices.
	ResolveAccount AccountResolver
	// HideDialogs answers 404 in place of 403, so that nobody learns that another's dialog exists.
	HideDialogs bool
	// Signatures signs the agent's entries, and checks the principals'.
	Signatures Signatures

	// Modalities lists the media types that the agent supports, such as "image/*". Empty means all.
	Modalities []string
	// CheckpointEvery is the number of entries between checkpoints. Default: 1024.
	CheckpointEvery int
	// Discard drops the entries before a checkpoint once a client has stored it.
	Discard bool
	Limits  Limits
	// TurnTimeout aborts a turn whose attempt has run that long. Default: none.
	TurnTimeout time.Duration

	// OnTurnClosed is called for each closed turn, in order within a dialog, and at least once, also across crashes and replicas.
	// After an error or a panic it is called again, with backoff, for up to a day. Its context ends after 20 s.
	OnTurnClosed func(context.Context, ClosedTurn) error

	// Logger gets the errors of agents and of the store. Without one they are not logged.
	Logger *slog.Logger
	Hooks  Hooks
}

// Limits bound what a [Server] gives its clients. A zero field takes its default.
// Past a limit a request gets 413 or 429, with a Reason that names the limit.
type Limits struct {
	// Body is the size of the largest entry. Default: 16 MiB.
	Body int
	// TTL is the longest Session-TTL that a dialog is granted. Default: 366 days.
	TTL time.Duration
	// Turns is how many turns run at once on this server; more wait. Default: 20,000.
	// The slots are shared fairly between owners: one alone gets 7/8 of them, and never the last.
	Turns int
	// TurnBytes is the memory for the inputs and unfinished output of the running turns, beyond 16 KiB of each.
	// Past it, turns wait to start and writes wait. Default: 128 MiB.
	TurnBytes int64
	// InboundBytes is the memory for entries above 64 KiB that are being received and committed. Default: 128 MiB.
	InboundBytes int64
	// OutboundBytes is the memory for entries above 1 MiB that are being delivered. Past it, they wait. Default: 128 MiB.
	OutboundBytes int64
	// LogBytes is the space for the logs of all dialogs. Setting it makes the server read every head once a minute. Default: no limit.
	LogBytes int64
	// Connections is how many connections the server serves; more are refused and closed. Default: 100,000.
	Connections int

	// DialogTurns is how many inputs of one dialog may be unanswered. Default: 256; at most 4,096.
	DialogTurns int
	// DialogStateBytes is the space for the private state, the timers and the early signals of one dialog. Default: 32 MiB.
	DialogStateBytes int64
	// DialogDevices is how many connections may be attached to one dialog. Default: 256.
	DialogDevices int

	// IdentityDialogs is how many dialogs one principal may have in the store. Default: 250,000.
	IdentityDialogs int
	// IdentityAttachments is how many dialogs one principal may have attached, on one connection or many. Default: 250,000.
	IdentityAttachments int
	// IdentityConnections is how many connections of one principal are served. Default: 10,000.
	IdentityConnections int
	// IdentityTurns is how many inputs of one principal may be unanswered on this server. Default: 10,000.
	IdentityTurns int
	// IdentityAssets is the space for the assets of one principal's dialogs. Default: 16 GiB.
	IdentityAssets int64
	// IdentityLogBytes is the space for the logs of one principal's dialogs. Default: 4 GiB.
	IdentityLogBytes int64
	// IdentityTurnBytes is one principal's share of TurnBytes. Default: 48 MiB.
	IdentityTurnBytes int64
	// IdentityInboundBytes is one principal's share of InboundBytes. Default: 32 MiB.
	IdentityInboundBytes int64
	// IdentityOutboundBytes is one principal's share of OutboundBytes. Default: 32 MiB.
	IdentityOutboundBytes int64
}

func (l *Limits) applyDefaults() error {
	err := cmp.Or(
		applyDefault("Limits.Body", &l.Body, DefaultMaxBody),
		applyDefault("Limits.TTL", &l.TTL, 366*24*time.Hour),
		applyDefault("Limits.Turns", &l.Turns, 20_000),
		applyDefault("Limits.Connections", &l.Connections, 100_000),
		applyDefault("Limits.DialogTurns", &l.DialogTurns, 256),
		applyDefault("Limits.DialogStateBytes", &l.DialogStateBytes, 32<<20),
		applyDefault("Limits.DialogDevices", &l.DialogDevices, 256),
		applyDefault("Limits.IdentityDialogs", &l.IdentityDialogs, 250_000),
		applyDefault("Limits.IdentityAttachments", &l.IdentityAttachments, 250_000),
		applyDefault("Limits.IdentityConnections", &l.IdentityConnections, 10_000),
		applyDefault("Limits.IdentityTurns", &l.IdentityTurns, 10_000),
		applyDefault("Limits.IdentityAssets", &l.IdentityAssets, 16<<30),
		applyDefault("Limits.TurnBytes", &l.TurnBytes, 128<<20),
		applyDefault("Limits.InboundBytes", &l.InboundBytes, 128<<20),
		applyDefault("Limits.LogBytes", &l.LogBytes, 0),
		applyDefault("Limits.IdentityLogBytes", &l.IdentityLogBytes, 4<<30),
		applyDefault("Limits.IdentityTurnBytes", &l.IdentityTurnBytes, 48<<20),
		applyDefault("Limits.OutboundBytes", &l.OutboundBytes, 128<<20),
		applyDefault("Limits.IdentityOutboundBytes", &l.IdentityOutboundBytes, 32<<20),
		applyDefault("Limits.IdentityInboundBytes", &l.IdentityInboundBytes, 32<<20),
	)
	switch {
	case err != nil:
		return err
	case l.TTL < time.Second:
		return fmt.Errorf("acp: Limits.TTL must be >= 1s, got %v", l.TTL)
	case l.DialogTurns > maxOpenInputs:
		return fmt.Errorf("acp: Limits.DialogTurns must be <= %d, got %d", maxOpenInputs, l.DialogTurns)
	}
	return nil
}

// A Server hosts an agent, and decides the order of its dialogs' logs.
type Server struct {
	agent         Agent
	opts          ServerOptions
	modalities    string
	startTime     clock.Instant
	clock         *clock.Monitor
	clockWentBack chan struct{}

	logger        *errorLogger
	store         *storage
	bus           *notice.Bus // nil if the store has none
	dialogs       *mailbox.Registry[ADID, *serverActor]
	scheduler     *scheduler.Scheduler
	outbound      *scheduler.Scheduler // of large deliveries
	frames        datagram.Hub
	delegates     delegateSet
	callbackCount atomic.Int64 // of the dialogs whose OnTurnClosed is running
	totals        runs.Totals

	disconnections disconnectionCache

	quota                                              quota.Tracker
	connectionCounts, attachmentCounts, openTurnCounts quota.Counter[Identity]
	inboundBytes                                       quota.Counter[Identity] // allOwners has the total
	uploadBytes                                        quota.Counter[Identity] // of unfinished uploads from callers
	acceptedConnections, rejectedConnections           *semaphore.Weighted

	ctx        context.Context // ends when the server has stopped
	cancel     context.CancelFunc
	isDraining atomic.Bool
	hasHandler atomic.Bool
	stopOnce   sync.Once
	stopped    chan struct{}
	workers    sync.WaitGroup

	mu            sync.Mutex
	conns         map[*serverConn]struct{}
	listenerCount int
}

// maxRejectedConnections bounds the connections past Limits.Connections that stay long enough to be told why.
const maxRejectedConnections = 1024

// NewServer returns a server for an agent. At once it resumes the turns that its store has open,
// and it runs until [Server.Shutdown] or [Server.Close].
func NewServer(agent Agent, opts *ServerOptions) (*Server, error) {
	switch {
	case agent == nil:
		return nil, errors.New("acp: NewServer needs an agent")
	case opts == nil || opts.Store == nil:
		return nil, errors.New("acp: a server needs ServerOptions.Store, such as sqlite.Open or acp.NewMemoryStore")
	case opts.Authorize == nil:
		return nil, errors.New("acp: a server needs ServerOptions.Authorize, such as auth.Allow")
	}
	modalities, err := joinModalities(opts.Modalities)
	s := &Server{
		agent: agent, opts: *opts, modalities: modalities, logger: newErrorLogger(opts.Logger),
		stopped: make(chan struct{}), conns: map[*serverConn]struct{}{},
	}
	if err := cmp.Or(err, s.opts.Limits.applyDefaults(), applyDefault("ServerOptions.CheckpointEvery", &s.opts.CheckpointEvery, 1024),
		applyDefault("ServerOptions.TurnTimeout", &s.opts.TurnTimeout, 0), s.opts.Signatures.validate(), checkEd25519("ServerOptions.IdentityKey", opts.IdentityKey)); err != nil {
		return nil, err
	}

	s.dialogs = mailbox.New(s.newActor, ErrClosed)
	s.store = newStorage(opts.Store, &s.opts.Hooks, &s.dialogs.Pool)
	s.startTime = s.store.getTime()
	s.clock, s.clockWentBack = clock.NewMonitor(s.store.getTime, s.handleClockJump), make(chan struct{}, 1)
	limits := &s.opts.Limits
	s.scheduler = scheduler.New(scheduler.Limits{Slots: limits.Turns, Bytes: limits.TurnBytes, OwnerBytes: limits.IdentityTurnBytes})
	s.outbound = scheduler.New(scheduler.Limits{Slots: math.MaxInt, Bytes: limits.OutboundBytes, OwnerBytes: limits.IdentityOutboundBytes})
	s.quota.Measure = s.measureUsage
	s.acceptedConnections = semaphore.NewWeighted(int64(s.opts.Limits.Connections))
	s.rejectedConnections = semaphore.NewWeighted(maxRejectedConnections)
	if _, err := s.store.getBlobStore(); err != nil {
		s.logger.Warn("the server will refuse assets", "cause", err)
	}

	s.ctx, s.cancel = context.WithCancel(context.Background())
	if bus, ok := StoreAs[Bus](opts.Store); ok {
		s.bus = notice.NewBus(bus, newRandomID())
		s.workers.Go(func() { s.bus.Receive(s.ctx, s.handleNotice) })
	}
	s.workers.Go(func() { s.store.pollVersions(s.ctx, s.dialogs, (*serverActor).invalidate) })
	s.workers.Go(func() { s.store.sweepDue(s.ctx, s.dialogs, s.needsMaintenance, (*serverActor).handleDueTime, s.logger) })
	s.workers.Go(s.monitorClock)
	s.workers.Go(s.pollDisconnections)
	return s, nil
}

// Serve takes connections from ln until that fails or the server stops, and then closes ln.
// After [Server.Shutdown] or [Server.Close] it returns [ErrClosed]. A server may have many listeners.
func (s *Server) Serve(ln Listener) error {
	if !s.addWorker(func() { s.listenerCount++ }) {
		ln.Close()
		return ErrClosed
	}
	defer s.removeWorker(func() { s.listenerCount-- })
	defer ln.Close()
	if publisher, ok := ln.(LogPublisher); ok {
		publisher.Bind(logSource{s})
	}
	for {
		conn, err := ln.Accept(s.ctx)
		if s.ctx.Err() != nil && err != nil {
			return ErrClosed
		} else if err != nil {
			return fmt.Errorf("acp: accepting a connection: %w", err)
		}
		go s.serveConn(conn)
	}
}

// addWorker makes the server's shutdown wait for the caller, unless the server has stopped. register runs under s.mu.
func (s *Server) addWorker(register func()) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return false
	}
	s.workers.Add(1)
	register()
	return true
}

func (s *Server) removeWorker(unregister func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	unregister()
	s.workers.Done()
}

// startWorker runs f on a goroutine that shutdown waits for. It reports false if the server has stopped.
func (s *Server) startWorker(f func()) bool {
	return s.addWorker(func() {
		go func() {
			defer s.workers.Done()
			f()
		}()
	})
}

func (s *Server) serveConn(conn Conn) {
	c := newServerConn(s, conn)
	if s.isDraining.Load() || !s.addWorker(func() { s.conns[c] = struct{}{} }) {
		conn.Close()
		return
	}
	defer s.removeWorker(func() { delete(s.conns, c) })
	if s.acceptedConnections.TryAcquire(1) {
		defer s.acceptedConnections.Release(1)
		c.serve()
		return
	}
	limit := s.opts.Limits.Connections
	s.logger.Warn("too many connections", "limit", limit)
	c.rejectionError = s.refuseOverLimit("Connections", "this server may have %d connections", limit)
	if s.rejectedConnections.TryAcquire(1) {
		defer s.rejectedConnections.Release(1)
		defer time.AfterFunc(T1, func() { c.close(ErrLimit) }).Stop()
	} else {
		c.close(ErrLimit)
	}
	c.serve()
}

// allOwners is the key of the server's total in a quota.
const allOwners = ""

// measureUsage reads an owner's usage. The store sums assets and logs together, so an exact figure for each takes a scan.
func (s *Server) measureUsage(owner string, isExact bool) (usage quota.Usage, err error) {
	if !isExact && owner != allOwners {
		dialogs, size, err := s.store.Usage(context.Background(), Identity(owner))
		return quota.Usage{Dialogs: dialogs, AssetBytes: size, LogBytes: size}, s.store.wrapError(err)
	}
	for head, err := range s.store.List(context.Background(), Filter{Owner: Identity(owner)}) {
		if err != nil {
			return usage, s.store.wrapError(err)
		}
		var record serverRecord
		if decodeHead(head, &record) != nil {
			record = serverRecord{} // it counts as an empty dialog
		}
		usage = usage.Plus(record.getUsage())
	}
	return usage, nil
}

// checkLogQuota refuses an entry that the principal causes, if the logs would exceed a multiple of their limits.
// What the agent writes counts, but is never refused: a turn must be able to close.
func (s *Server) checkLogQuota(record *serverRecord, size int, multiple int64) error {
	limits, delta := &s.opts.Limits, quota.Usage{LogBytes: int64(size)}
	scale := func(limit int64) quota.Usage {
		return quota.Usage{LogBytes: min(limit, math.MaxInt64/multiple) * multiple}
	}
	if used, ok, err := s.quota.Check(string(record.getOwner()), delta, scale(limits.IdentityLogBytes)); !ok && err != nil {
		return err
	} else if !ok {
		return s.refuseOverLimit("IdentityLogBytes", "an identity may have %d bytes of logs, and this one has %d: delete a dialog", limits.IdentityLogBytes, used.LogBytes)
	}
	if limits.LogBytes == 0 {
		return nil
	}
	if _, ok, err := s.quota.Check(allOwners, delta, scale(limits.LogBytes)); !ok && err != nil {
		return err
	} else if !ok {
		return s.refuseOverLimit("LogBytes", "the server may have %d bytes of logs", limits.LogBytes)
	}
	return nil
}

// reserveQuota adds to the usage of the dialog's owner if tx commits, or names the limit that this would exceed.
func (s *Server) reserveQuota(tx *serverTransaction, delta quota.Usage) error {
	owner, limits := string(tx.record.getOwner()), &s.opts.Limits
	switch used, ok, err := s.quota.Reserve(owner, delta, quota.Usage{Dialogs: limits.IdentityDialogs, AssetBytes: limits.IdentityAssets}); {
	case err != nil:
		return err
	case !ok && delta.Dialogs > 0:
		return s.refuseOverLimit("IdentityDialogs", "an identity may have %d dialogs", limits.IdentityDialogs)
	case !ok:
		return s.refuseOverLimit("IdentityAssets", "an identity may have %d bytes of assets, and this one has %d", limits.IdentityAssets, used.AssetBytes)
	}
	tx.afterRollback(func() {
		if tx.isSubmitted { // it may have been written
			s.quota.Forget(owner)
		} else {
			s.quota.Add(owner, delta.Negate())
		}
	})
	return nil
}

// List returns a page of an owner's dialogs, the most recently active first. owner is a [DialogInfo.Owner], such as an [Account.Identity].
func (s *Server) List(ctx context.Context, owner Identity, opts *ListOptions) (DialogPage, error) {
	if owner == "" {
		return DialogPage{}, errors.New("acp: Server.List needs an owner; Server.ListAll lists the dialogs of all")
	}
	return s.listPage(ctx, owner, opts)
}

// ListAll is [Server.List] for the dialogs of all owners.
func (s *Server) ListAll(ctx context.Context, opts *ListOptions) (DialogPage, error) {
	return s.listPage(ctx, "", opts)
}

func (s *Server) listPage(ctx context.Context, owner Identity, opts *ListOptions) (DialogPage, error) {
	query, err := newDialogQuery(opts)
	if err != nil {
		return DialogPage{}, err
	}
	list, err := s.listByActivity(ctx, query, []Identity{owner}, func(*serverRecord) bool { return true })
	return list.toPage(), err
}

// listByActivity completes a query, and leaves out the dialogs that have expired.
func (s *Server) listByActivity(ctx context.Context, query dialogQuery, owners []Identity, isVisible func(*serverRecord) bool) (dialogList, error) {
	now := s.store.getTime()
	query.owners = owners
	query.isVisible = func(record *serverRecord) bool { return isVisible(record) && !s.isExpired(record, now) }
	query.startWorker = func(work func(context.Context)) bool { return s.startWorker(func() { work(s.ctx) }) }
	return s.store.listByActivity(ctx, query)
}

// eraseWidth is how many dialogs Erase deletes at once.
const eraseWidth = 64

// Disconnect ends the access of an owner or a device, on every server that shares the store. A device's connections
// are closed, and an owner's dialogs detached. Turns continue. It returns after 1 s, which is enough for every server that reaches the store.
//
// For seven days, tokens that were issued before the call are refused for id: see [Grant.Issued]. A sender with a newer
// token, or on a server without tokens, can connect again unless the [Authorizer] refuses it.
func (s *Server) Disconnect(ctx context.Context, id Identity) error {
	switch {
	case id == "" || len(id) > 2*maxURI:
		return fmt.Errorf("acp: the identity to disconnect must have 1 to %d bytes, got %d", 2*maxURI, len(id))
	case s.ctx.Err() != nil:
		return ErrClosed
	}
	err := ErrConflict
	for errors.Is(err, ErrConflict) {
		err = disconnect.Append(ctx, disconnectionStorage{s.store}, string(id), s.store.getTime)
	}
	if err != nil {
		return fmt.Errorf("acp: storing the disconnection of %s: %w", id, wrapDisconnectionError(err))
	}
	if !wait.For(ctx, disconnect.Delay) {
		return fmt.Errorf("%w: %w", ErrQueued, context.Cause(ctx))
	}
	return nil
}

// Erase is [Server.Disconnect], and then deletes all dialogs of an owner, with their assets. Their turns are stopped.
// owner is an [Account.Identity], or a device or workload, which owns the dialogs that it began without an account.
// After an error some may remain: call it again.
func (s *Server) Erase(ctx context.Context, owner Identity) error {
	if err := s.Disconnect(ctx, owner); errors.Is(err, ErrQueued) {
		return context.Cause(ctx)
	} else if err != nil {
		return err
	}
	filter := Filter{Owner: owner}
	if !strings.HasPrefix(string(owner), accountScheme) {
		filter = Filter{} // each subject of a workload has a Head.Owner of its own, also if another server verified its token
	}
	// A fork can appear behind the listing. It completes only while its source exists, so the next pass finds it.
	for onlyForks := false; ; onlyForks = true {
		if count, err := s.eraseListed(ctx, filter, owner, onlyForks); count == 0 || err != nil {
			return err
		}
	}
}

// eraseListed erases the owner's dialogs in one listing, and returns how many it has found.
func (s *Server) eraseListed(ctx context.Context, filter Filter, owner Identity, onlyForks bool) (count int, _ error) {
	erasing, eraseCtx := errgroup.WithContext(ctx)
	erasing.SetLimit(eraseWidth)
	for head, err := range s.store.List(eraseCtx, filter) {
		if err != nil {
			return count, cmp.Or(erasing.Wait(), s.store.wrapReadError(ctx, err))
		} else if head.Owner != owner && !strings.HasPrefix(string(head.Owner), string(owner)+" ") {
			continue
		}
		if record := new(serverRecord); !onlyForks || decodeHead(head, record) == nil && record.summary.origin != nil {
			count++
			erasing.Go(func() error { return s.eraseDialog(eraseCtx, head) })
		}
	}
	return count, erasing.Wait()
}

func (s *Server) eraseDialog(ctx context.Context, head Head) error {
	err := s.Dialog(head.ID).update(ctx, func(a *serverActor, tx *serverTransaction) error {
		if tx.record.getOwner() != head.Owner { // it was deleted, and its ADID used again
			return nil
		}
		tx.removeDialog()
		return a.terminateChildrenAfterDelete(tx)
	})
	switch {
	case errors.Is(err, ErrNotFound):
		return nil
	case errors.Is(err, ErrDamaged):
		return s.store.purgeDamaged(head)
	}
	return err
}

// RegisterHandler makes [Server.Ready] succeed without a listener, and has no other effect. Call it if your own handler
// passes requests to [Server.DialogForCaller]. The handlers of the packages acphttp and adapter/a2a call it themselves.
func (s *Server) RegisterHandler() { s.hasHandler.Store(true) }

// Ready reports why the server should not be sent clients: it has no listener and no handler,
// it is shutting down, or its store does not answer or cannot commit.
func (s *Server) Ready(ctx context.Context) error {
	s.mu.Lock()
	isReachable := s.listenerCount > 0 || s.hasHandler.Load()
	s.mu.Unlock()
	switch {
	case s.isDraining.Load():
		return errDraining
	case !isReachable:
		return newRefusal(StatusUnavailable, "the server has no listener")
	}
	if err := s.store.checkHealth(ctx); err != nil {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return nil
}

var errDraining = newRefusal(StatusUnavailable, "the server is shutting down")

// storeStallTimeout is how long Shutdown waits past its deadline for a store that completes no commit.
const storeStallTimeout = 500 * time.Millisecond

// Shutdown stops the server. It starts no more turns, and lets those that run finish until ctx ends.
// The rest are released to run elsewhere or later: none is aborted, and none counts as a crash.
//
// It returns the context's error if any had to be released. If the store stalls, it
// returns soon after ctx ends, and the server finishes stopping in the background.
func (s *Server) Shutdown(ctx context.Context) (err error) {
	s.isDraining.Store(true)
	if drained, busy := s.scheduler.Close(); busy {
		select {
		case <-drained:
			wait.For(ctx, 100*time.Millisecond) // for the last replies to be sent; a client that misses one resumes
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	s.stopOnce.Do(func() { go s.stop() })
	select {
	case <-s.stopped:
		return err
	case <-ctx.Done():
	}
	for workerDeadline := time.Now().Add(4 * storeStallTimeout); ; {
		commitCount := s.store.commitCount.Load()
		select {
		case <-s.stopped:
			return err
		case <-time.After(storeStallTimeout):
		}
		// Once the actors have stopped, only connections and uploads remain, which make no commits.
		if s.store.commitCount.Load() == commitCount && (s.ctx.Err() == nil || time.Now().After(workerDeadline)) {
			return ctx.Err()
		}
	}
}

func (s *Server) stop() {
	s.dialogs.Close((*serverActor).shutDown)
	s.mu.Lock()
	s.cancel()
	for c := range s.conns {
		c.close(ErrClosed)
	}
	s.mu.Unlock()
	s.workers.Wait()
	close(s.stopped)
}

// Close is [Server.Shutdown] that waits for the store, and not for turns. Their contexts end, but an agent may still be running.
func (s *Server) Close() error {
	s.isDraining.Store(true)
	s.scheduler.Close()
	s.stopOnce.Do(func() { go s.stop() })
	<-s.stopped
	return nil
}
