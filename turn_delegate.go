package acp

import (
	"context"
	"errors"
	"slices"

	"github.com/acp/acp/internal/runs"
	"github.com/acp/acp/internal/signature"
)

// Delegate asks another agent, in a child dialog that c opens in this one's name, and returns its reply.
// When the turn runs again it finds the same child by name, and does not ask twice.
// If the turn is cancelled or its dialog terminated, the child is stopped too: see [Server.RegisterClient].
//
// The child belongs to the run. To ask it again, use the same name and give each content a Key. If the
// reply is a question or lists waits, pass that on with [Await], and then send the child the answer.
func (t *Turn) Delegate(ctx context.Context, c *Client, name, address string, content Content) (_ Entry, err error) {
	t.server.RegisterClient(c)
	opened, err, _ := t.delegating.Do(name, func() (any, error) { return t.openChild(ctx, c, name, address) })
	if err != nil {
		return Entry{}, err
	}
	id := opened.(ADID)
	child, _, err := c.openOrCreateReplica(ctx, address, id, replicaOptions{})
	if err != nil {
		return Entry{}, err
	}
	t.watchChild(id, true)
	// If this call returns before the child has answered, the child is watched until the turn ends.
	var out *Outgoing
	release := func() {
		defer child.Close()
		if cause := context.Cause(t.ctx); errors.Is(cause, ErrCancelled) || errors.Is(cause, ErrTerminated) || errors.Is(cause, ErrTurnTimeout) {
			if err := stopChild(t.ctx, child, out); err != nil {
				t.server.logger.Warn("a cancel could not be passed on", "dialog", t.id, "child", id, "error", err)
			}
		}
	}
	defer func() {
		if err == nil || t.ctx.Err() != nil {
			release()
		} else {
			context.AfterFunc(t.ctx, release)
		}
	}()
	if err := child.awaitAligned(ctx); err != nil {
		return Entry{}, err
	}
	if content.Key == "" {
		content.Key = t.computeStepKey("delegate/" + name)
	}
	// The input is queued even if the turn has just ended: an earlier attempt may have sent it.
	if out, err = child.Send(context.WithoutCancel(ctx), content); err != nil {
		return Entry{}, err
	}
	reply, err := out.Answer(ctx)
	if reply.IsQuestion() || reply.Link().Kind == LinkWaiting {
		t.watchChild(id, false) // its work continues without this attempt, so an abort has to terminate it
	}
	return reply, err
}

// openChild returns the ADID of the child with a name, and records where it is before anything is sent to it.
func (t *Turn) openChild(ctx context.Context, c *Client, name, address string) (ADID, error) {
	t.mayHaveItems.Store(true) // this attempt may have opened it
	id, err := runStep(ctx, t, "delegate/"+name, RetryPolicy{}, func(ctx context.Context, _ string, _ *StepOutput) (ADID, error) {
		child, err := c.Initiate(context.WithValue(ctx, parentProverKey{}, t), address, &DialogOptions{Parent: t.id})
		if err != nil {
			return ADID{}, err
		}
		defer child.Close()
		info, err := child.Info(ctx)
		return info.ServerID, err // another server's client knows it by no other name
	})
	if err != nil {
		return ADID{}, err
	}
	return id, t.update(ctx, func(_ *serverActor, tx *serverTransaction) error {
		putTurnItem(tx, runs.FormatItem(t.runID, childItems+id.String()), &childRecord{id, address})
		return nil
	})
}

// proveParent implements parentProver.
func (t *Turn) proveParent(parent ADID) string {
	if parent != t.id {
		return ""
	}
	return signature.FormatParentProof(parent, t.leaseID)
}

// stopChild stores the request to stop a child's turn. Without out it is unknown
// what an earlier attempt has asked, so the child is terminated.
func stopChild(ctx context.Context, child *Dialog, out *Outgoing) error {
	if out != nil {
		return out.Cancel(context.WithoutCancel(ctx))
	}
	if err := child.Terminate(ctx, reasonCancelled); !errors.Is(err, ErrQueued) {
		return err
	}
	return nil
}

// RegisterClient tells the server of a client that its agent passes to [Turn.Delegate], which registers it too.
//
// If a turn is aborted while no attempt waits for its child, as just after a restart, the server stores that
// and terminates the child through a registered client. Call RegisterClient at start-up, so that this
// does not have to wait for the next Delegate.
func (s *Server) RegisterClient(c *Client) {
	c = c.root // the views of Client.ForUser are not counted
	s.delegates.mu.Lock()
	defer s.delegates.mu.Unlock()
	clients := slices.DeleteFunc(slices.Clone(s.delegates.clients), func(old delegate) bool { return old == c || old.isStopped() })
	s.delegates.clients = append(clients[max(0, len(clients)+1-maxDelegateClients):], c)
}

// terminateChild implements delegate.
func (c *Client) terminateChild(ctx context.Context, child childRecord) error {
	dialog, err := c.Resume(ctx, child.address, child.id)
	if err != nil {
		return err
	}
	defer dialog.Close()
	return dialog.Terminate(ctx, reasonCancelled)
}

// isStopped implements delegate.
func (c *Client) isStopped() bool { return c.ctx.Err() != nil }
