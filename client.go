package acp

import (
	"cmp"
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/acp/acp/internal/backoff"
	"github.com/acp/acp/internal/datagram"
	"github.com/acp/acp/internal/didkey"
	"github.com/acp/acp/internal/fingerprint"
	"github.com/acp/acp/internal/mailbox"
	"github.com/acp/acp/internal/metadata"
	"github.com/acp/acp/internal/reconnect"
	"github.com/acp/acp/internal/syntax"
	"github.com/acp/acp/internal/wirejson"
)

// ClientOptions configure a [Client]. Store is required.
type ClientOptions struct {
	// Store holds the replicas and the pending events. Several processes may share it. The client does not close it.
	Store Store

	// Prover authenticates in band, on a binding that carries no client certificate.
	// Beside a certificate it must have the same identity.
	Prover Prover
	// TrustOrigin accepts a server whose certificate is valid for the address's host, without proof of the identity in it.
	TrustOrigin bool
	// Token gives each request a bearer token. While it fails or the server refuses its tokens, calls wait for up to 30 s.
	Token TokenSource
	// Signatures signs the principal's entries, and checks those that arrive.
	Signatures Signatures

	// MaxBody is the size of the largest entry to send or accept. Default: 16 MiB.
	MaxBody int
	// Discard drops the entries before a checkpoint once both sides have stored it.
	Discard bool

	// Logger gets the errors of the store and, at debug level, of connections.
	Logger *slog.Logger
	Hooks  Hooks
}

// A Client acts for a principal. It keeps one connection to each address, reconnects and aligns by
// itself, and finishes what its store still has queued, even in dialogs that nobody has opened.
type Client struct {
	*clientEngine
	user string // of a view
}

// A clientEngine is what a Client shares with its views.
type clientEngine struct {
	root    *Client // that NewClient returned
	binding Binding
	opts    ClientOptions
	logger  *errorLogger
	store   *storage
	dialogs *mailbox.Registry[ADID, *clientActor]
	links   *reconnect.Pool[Address, *clientConn]
	frames  datagram.Hub

	resumePoints resumePointSet

	ctx       context.Context // ends when the client is closed
	cancel    context.CancelFunc
	closeOnce sync.Once
	workerMu  sync.Mutex // orders additions to workers with cancel
	workers   sync.WaitGroup
}

// NewClient returns a client that reaches agents through a binding. Close it when done.
func NewClient(binding Binding, opts *ClientOptions) (*Client, error) {
	switch {
	case binding == nil:
		return nil, errors.New("acp: NewClient needs a binding")
	case opts == nil || opts.Store == nil:
		return nil, errors.New("acp: a client needs ClientOptions.Store, such as sqlite.Open or acp.NewMemoryStore")
	}
	c := &Client{clientEngine: &clientEngine{binding: binding, opts: *opts, logger: newErrorLogger(opts.Logger)}}
	c.root = c
	if err := cmp.Or(applyDefault("ClientOptions.MaxBody", &c.opts.MaxBody, DefaultMaxBody), opts.Signatures.validate()); err != nil {
		return nil, err
	}
	c.dialogs = mailbox.New(c.newActor, ErrClosed)
	c.store = newStorage(opts.Store, &c.opts.Hooks, &c.dialogs.Pool)
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.links = reconnect.NewPool(reconnect.Host[Address, *clientConn]{
		Context: c.ctx, StartWorker: c.startWorker, Connect: c.connect, WakeDialog: func(id [16]byte) { c.dialogs.Wake(id) },
	})
	c.workers.Go(func() { c.store.pollVersions(c.ctx, c.dialogs, (*clientActor).invalidate) })
	c.workers.Go(func() {
		c.store.sweepDue(c.ctx, c.dialogs, func(Head) bool { return true }, func(*clientActor) {}, c.logger)
	}) // reconciling does the work
	return c, nil
}

// Close suspends all dialogs. What is queued stays in the store, and turns continue at the server.
// For a view from [Client.ForUser] it does nothing.
func (c *Client) Close() error {
	if c != c.root {
		return nil
	}
	c.closeOnce.Do(func() {
		c.dialogs.Close(func(a *clientActor) { a.isClosed = true })
		c.workerMu.Lock()
		c.cancel()
		c.workerMu.Unlock()
		c.links.StopTimers()
		c.workers.Wait()
	})
	return nil
}

// ForUser returns a view of the client for one of its users. The view shares the client's connections and store, and
// finds only the dialogs that were begun or fetched through a view for that user. The client itself finds all.
//
// user is the application's own name for the person, of 1 to 2,048 bytes; with another, the view's methods fail.
// It is stored, never sent, and given to the [TokenSource] as [TokenRequest.User]. A view costs nothing to make or drop.
func (c *Client) ForUser(user string) *Client { return &Client{c.clientEngine, user} }

// checkUser refuses a view whose user is not valid. An empty one must not stand for all users.
func (c *Client) checkUser() error {
	if c != c.root && (c.user == "" || len(c.user) > maxURI) {
		return fmt.Errorf("acp: the user of Client.ForUser must have 1 to %d bytes, got %d", maxURI, len(c.user))
	}
	return nil
}

// canSee reports whether a replica is in the scope of c.
func (c *Client) canSee(record *clientRecord) bool { return c == c.root || record.user == c.user }

// getOwner returns the Head.Owner of the replicas in the scope of c, or "" for all.
func (c *Client) getOwner() Identity { return formatUserOwner(c.user) }

// replicaOptions apply to a replica that has no entries yet.
type replicaOptions struct {
	recentCount uint64
	subject     string
}

func (c *Client) resume(ctx context.Context, address string, id ADID, opts replicaOptions) (*Dialog, error) {
	d, isNew, err := c.openOrCreateReplica(ctx, address, id, opts)
	if err != nil {
		return nil, err
	}
	return d.activate(ctx, isNew)
}

func createReplica(tx *clientTransaction, id ADID, address Address) {
	tx.record = clientRecord{dialogRecord: dialogRecord{
		role: clientRole, uri: address.URI, agent: address.Agent, created: tx.now, updated: tx.now, log: *NewLog(id),
	}}
	tx.markDurable()
}

// openOrCreateReplica opens a dialog at an address, and makes a replica for it if the store has none.
func (c *Client) openOrCreateReplica(ctx context.Context, address string, id ADID, opts replicaOptions) (d *Dialog, isNew bool, err error) {
	parsed, err := parseClientAddress(address)
	if err != nil {
		return nil, false, err
	}
	if _, err := ParseADID(id.String()); err != nil {
		return nil, false, fmt.Errorf("acp: %w", err)
	}
	var hasOtherAgent atomic.Bool
	prepare := func(a *clientActor, tx *clientTransaction) error {
		switch record := &tx.record; {
		case !a.exists():
			createReplica(tx, id, parsed)
			record.initiation, record.subject = initiationComplete, opts.subject
		case record.isDeleted():
			return newNotStoredError(id)
		case !record.isAgent(parsed.Agent):
			hasOtherAgent.Store(true)
			return fmt.Errorf("%w: dialog %s is with %s, not %s", ErrIdentity, id, record.agent, parsed.Agent)
		case record.uri != parsed.URI && getURIPath(record.uri) != getURIPath(parsed.URI):
			return newRefusal(StatusBadRequest, "dialog %s began at the path %s", id, syntax.Quote(getURIPath(record.uri)))
		case record.getAddress() != parsed || record.isExpired:
			record.uri, record.agent, record.isExpired = parsed.URI, parsed.Agent, false
			tx.markDirty()
		}
		if record := &tx.record; record.log.tail.Seq == 0 && record.opening.recentCount != opts.recentCount {
			record.opening.recentCount = opts.recentCount
			tx.markDirty()
		}
		tx.afterCommit(a.failure.resetRetry)
		return nil
	}
	d, isNew, err = c.openDialog(ctx, id, true, prepare)
	if hasOtherAgent.Load() && strings.HasPrefix(string(parsed.Agent), didkey.Scheme) && c.learnSuccession(ctx, parsed, id) == nil {
		return c.openDialog(ctx, id, true, prepare) // the agent may have rotated its key
	}
	return d, isNew, err
}

// openDialog returns a Dialog once prepare has committed. isClaimed says that the application asks for it as the client's current user.
func (c *Client) openDialog(ctx context.Context, id ADID, isClaimed bool, prepare func(*clientActor, *clientTransaction) error) (_ *Dialog, isNew bool, _ error) {
	if err := c.checkUser(); err != nil {
		return nil, false, err
	}
	type result struct {
		dialog           *Dialog
		user             string
		address          Address
		isNew, noSubject bool
	}
	call := new(mailbox.Call[*clientActor, result])
	call.Job = func(a *clientActor) (opened result, err error) {
		if err := a.eraseReplica(func(record *clientRecord) bool { return isClaimed && !c.canSee(record) && a.isAbandoned() }); err != nil {
			return result{}, err
		}
		if err := a.update(func(tx *clientTransaction) error {
			opened.isNew = !a.exists()
			if a.exists() && !c.canSee(&tx.record) {
				return newNotStoredError(id)
			}
			if a.exists() && tx.record.log.id != id {
				tx.markDirty() // format 1 did not set replacedIDDue
			}
			err := prepare(a, tx)
			if opened.isNew {
				tx.record.user = c.user
			}
			return err
		}); err != nil {
			return result{}, err
		}
		a.handleCount++
		a.isClaimed = a.isClaimed || isClaimed
		a.publishStatus()
		return result{&Dialog{client: c, actor: a}, a.record.user, a.record.getAddress(), opened.isNew, a.record.subject == ""}, nil
	}
	call.Undo = func(a *clientActor, opened result) {
		if opened.isNew {
			a.removeIfUnused()
		}
		if opened.dialog != nil {
			a.handleCount--
		}
	}
	opened, err := c.dialogs.Submit(ctx, id, call)
	if err == nil && opened.noSubject && c.opts.Token != nil {
		if err := opened.dialog.recordFingerprint(ctx, opened.address, opened.user); err != nil {
			if opened.isNew {
				c.dialogs.Notify(id, (*clientActor).removeIfUnused)
			}
			opened.dialog.Close()
			return nil, false, err
		}
	}
	return opened.dialog, opened.isNew, err
}

// isAbandoned reports whether the replica is what a crash has left of a Resume that never attached.
// It must not keep the dialog from the user who does own it.
func (a *clientActor) isAbandoned() bool {
	record := &a.record
	return a.handleCount == 0 && record.initiation == initiationComplete && record.principal == "" && !record.hasWork() && a.queue.isEmpty()
}

// removeIfUnused removes a replica that has just been created for a call that failed. If that fails too, it stays, empty.
func (a *clientActor) removeIfUnused() {
	_ = a.update(func(tx *clientTransaction) error {
		if a.exists() && a.handleCount == 1 && !tx.record.hasWork() && a.queue.isEmpty() && tx.record.log.tail.Seq == 0 {
			tx.removeDialog()
		}
		return nil
	})
}

// recordFingerprint ties a dialog whose subject is unknown to the client's current token.
func (d *Dialog) recordFingerprint(ctx context.Context, address Address, user string) error {
	tokenCtx, cancel := context.WithTimeout(ctx, fingerprintTimeout)
	defer cancel()
	current := fingerprint.Unknown
	constraint := tokenConstraint{TokenRequest: TokenRequest{Dialog: d.ID(), User: user}}
	if token, err := constraint.getToken(tokenCtx, d.client.opts.Token, address); err == nil {
		current = fingerprint.Compute(token)
	}
	return d.client.dialogs.Do(ctx, d.ID(), func(a *clientActor) error {
		return a.update(func(tx *clientTransaction) error {
			record := &tx.record
			if !a.exists() || record.subject != "" || record.fingerprint != "" && record.hasWork() { // that work may be another user's
				return nil
			}
			tx.afterCommit(func() { a.isClaimed = true })
			if record.fingerprint != current && (!a.alignment.isAttached() || fingerprint.IsStable(current)) {
				record.fingerprint = current
				tx.markDirty() // the first queued event syncs it
			}
			return nil
		})
	})
}

// learnSuccession asks the server at an address whether its identity has succeeded that of a replica's agent, and stores that.
func (c *Client) learnSuccession(ctx context.Context, address Address, id ADID) error {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	l := c.links.Acquire(address)
	defer c.links.Release(l)
	request := &Message{Method: MethodIdentify}
	request.Set(fieldChallenge, newNonce())
	response, err := c.roundTrip(ctx, l, request, "")
	if err != nil {
		return err
	}
	return c.dialogs.Do(ctx, id, func(a *clientActor) error {
		return a.update(func(tx *clientTransaction) error {
			adoptSuccession(tx, response)
			return nil
		})
	})
}

// EraseLocal erases this device's copy of the dialogs that c finds, as when a user signs out: the replicas, their assets, and
// whatever is still queued. The server keeps the dialogs. A [Dialog] that is open fails with [ErrNotFound] from then on.
func (c *Client) EraseLocal(ctx context.Context) error {
	if err := c.checkUser(); err != nil {
		return err
	}
	erasing, eraseCtx := errgroup.WithContext(ctx)
	erasing.SetLimit(sweepWidth)
	for head, err := range c.store.List(eraseCtx, Filter{Owner: c.getOwner()}) {
		if err != nil {
			return cmp.Or(erasing.Wait(), c.store.wrapReadError(ctx, err))
		}
		erasing.Go(func() error {
			err := c.dialogs.Do(eraseCtx, head.ID, func(a *clientActor) error { return a.eraseReplica(c.canSee) })
			if errors.Is(err, ErrDamaged) {
				return c.store.purgeDamaged(head)
			}
			return err
		})
	}
	return erasing.Wait()
}

// eraseReplica removes the replica if it matches, and tells the server nothing.
func (a *clientActor) eraseReplica(matches func(*clientRecord) bool) error {
	a.invalidate()
	return a.update(func(tx *clientTransaction) error {
		if a.exists() && matches(&tx.record) {
			tx.afterCommit(a.transfers.stopAll)
			tx.afterCommit(a.detach)
			tx.removeDialog()
			a.queue = newSendQueue()
		}
		return nil
	})
}

// addWorker makes Close wait for the caller, unless the client is closed.
func (c *Client) addWorker() bool {
	c.workerMu.Lock()
	defer c.workerMu.Unlock()
	if c.ctx.Err() != nil {
		return false
	}
	c.workers.Add(1)
	return true
}

// startWorker runs f on a goroutine that Close waits for. It reports false if the client is closed.
func (c *Client) startWorker(f func()) bool {
	isStarted := c.addWorker()
	if isStarted {
		go func() {
			defer c.workers.Done()
			f()
		}()
	}
	return isStarted
}

// tokenTimeout is how long a client with a TokenSource retries after a 401.
const tokenTimeout = 30 * time.Second

// isPermanent reports whether err is a refusal that ends the retries, given the failures before it.
func (c *Client) isPermanent(err error, retry *backoff.Backoff) bool {
	refusal := asRefusal(err)
	switch {
	case refusal == nil:
		return false
	case refusal.Status == StatusUnauthenticated: // the next credential may be a fresh one
		return retry.GetFailureCount() >= 2 && (c.opts.Token == nil || retry.HasFailedFor(tokenTimeout))
	}
	return !isRetryableStatus(refusal.Status)
}

// Dialogs yields the dialogs in the client's store, as [Dialogs] does. A view yields those of its user.
func (c *Client) Dialogs(ctx context.Context) iter.Seq2[DialogInfo, error] {
	if err := c.checkUser(); err != nil {
		return func(yield func(DialogInfo, error) bool) { yield(DialogInfo{}, err) }
	}
	return listDialogs(ctx, c.store.Store, Filter{Owner: c.getOwner()})
}

// List returns a page of the owner's dialogs on the server at an address, the most recently active first.
// While the server cannot be reached it keeps trying, until ctx ends: [Client.ListLocal] works offline.
// The dialogs need not be in the client's store: [Client.ResumeRecent] opens one.
func (c *Client) List(ctx context.Context, address string, opts *ListOptions) (DialogPage, error) {
	addr, badAddress := ParseAddress(address)
	query, badOptions := newDialogQuery(opts)
	if err := cmp.Or(badAddress, badOptions, c.checkUser()); err != nil {
		return DialogPage{}, err
	}
	l := c.links.Acquire(addr)
	defer c.links.Release(l)
	response, err := c.roundTrip(ctx, l, query.toRequest(), c.user)
	if err != nil {
		return DialogPage{}, err
	}
	var list wirejson.List
	if response.ContentType != wirejson.ListType {
		return DialogPage{}, newRefusal(StatusNotImplemented, "the server does not list dialogs by activity: use Client.Discover")
	} else if err := json.Unmarshal(response.Body, &list); err != nil {
		return DialogPage{}, fmt.Errorf("acp: the server's list is malformed: %w", err)
	}
	localIDs, err := c.readLocalIDs(ctx)
	if err != nil {
		return DialogPage{}, err
	}
	page := DialogPage{Next: list.Next}
	for _, item := range list.Dialogs {
		info, err := toDialogInfo(&item, addr)
		if err != nil {
			return DialogPage{}, err
		}
		info.ID = cmp.Or(localIDs[info.ID], info.ID)
		page.Dialogs = append(page.Dialogs, info)
	}
	if err := c.mergeReplicas(ctx, &page, list.Dialogs); err != nil {
		return DialogPage{}, err
	}
	page.Dialogs = slices.DeleteFunc(page.Dialogs, func(info DialogInfo) bool { return info.ID.IsZero() || info.Metadata.Archived != query.archived })
	return page, nil
}

// mergeReplicas gives the replicas of listed dialogs their newer metadata, and gives the page what those still have queued.
// A dialog that waits to be deleted loses its ID.
func (c *Client) mergeReplicas(ctx context.Context, page *DialogPage, items []wirejson.Dialog) error {
	ids := make([]ADID, len(page.Dialogs))
	for i, info := range page.Dialogs {
		ids[i] = info.ID
	}
	for head, err := range c.store.List(ctx, Filter{IDs: ids}) {
		if err != nil {
			return c.store.wrapReadError(ctx, err)
		}
		var record clientRecord
		i := slices.Index(ids, head.ID)
		info, listed := &page.Dialogs[i], &items[i].State
		if decodeHead(head, &record) != nil || !c.canSee(&record) || !record.isAgent(info.Address.Agent) {
			continue
		}
		if record.isDeleted() {
			info.ID = ADID{}
			continue
		}
		info.Pending = int(record.pendingCount)
		info.Metadata = Metadata(metadata.Decode(metadata.Overlay(listed.EncodeMetadata(), record.queued.metadataSync.pending)))
		if listed.Revision > record.summary.revision {
			if err := c.dialogs.Do(ctx, head.ID, func(a *clientActor) error { return a.storeMetadata(listed, true) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// ListLocal is [Client.List] for the dialogs in the client's store, whatever their address, as this device last saw them.
func (c *Client) ListLocal(ctx context.Context, opts *ListOptions) (DialogPage, error) {
	query, err := newDialogQuery(opts)
	if err := cmp.Or(err, c.checkUser()); err != nil {
		return DialogPage{}, err
	}
	query.owners = []Identity{c.getOwner()}
	query.startWorker = func(work func(context.Context)) bool { return c.startWorker(func() { work(c.ctx) }) }
	list, err := c.store.listByActivity(ctx, query)
	return list.toPage(), err
}

// Discover yields the dialogs that the server at an address has with this principal, for a device
// that does not know them. Each has its ID, Address, Tail, times and Terminated set; [Client.Resume] fetches it.
func (c *Client) Discover(ctx context.Context, address string) iter.Seq2[DialogInfo, error] {
	return func(yield func(DialogInfo, error) bool) {
		if err := c.discover(ctx, address, func(info DialogInfo) bool { return yield(info, nil) }); err != nil {
			yield(DialogInfo{}, err)
		}
	}
}

func (c *Client) discover(ctx context.Context, address string, yield func(DialogInfo) bool) error {
	addr, err := ParseAddress(address)
	if err := cmp.Or(err, c.checkUser()); err != nil {
		return err
	}
	localIDs, err := c.readLocalIDs(ctx)
	if err != nil {
		return err
	}
	l := c.links.Acquire(addr)
	defer c.links.Release(l)
	for after := ""; ; {
		m := &Message{Method: MethodList}
		m.Set(fieldAfter, after)
		response, err := c.roundTrip(ctx, l, m, c.user)
		if err != nil {
			return err
		}
		for line := range strings.Lines(string(response.Body)) {
			info, err := parseListLine(line, addr)
			if err != nil {
				return err
			}
			info.ID = cmp.Or(localIDs[info.ID], info.ID)
			if !yield(info) {
				return nil
			}
		}
		next := response.Get(fieldAfter)
		if next <= after {
			return nil
		}
		after = next
	}
}

// readLocalIDs maps the ADID on the wire to the ID in the store, for the dialogs where they differ.
func (c *Client) readLocalIDs(ctx context.Context) (map[ADID]ADID, error) {
	localIDs := map[ADID]ADID{}
	for head, err := range c.store.List(ctx, Filter{DueBy: replacedIDDue.Time()}) {
		if err != nil {
			return nil, err
		}
		if info, _, err := decodeInfo(head); err == nil && info.ID != info.ServerID {
			localIDs[info.ServerID] = info.ID
		}
	}
	return localIDs, nil
}
