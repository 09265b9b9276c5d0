// Package scheduler shares slots and bytes of memory fairly between owners. A server has one Scheduler for turns, and one for large deliveries.
package scheduler

import (
	"container/list"
	"context"
	"slices"
	"sync"
)

// shareFactor bounds an owner's slots to that many for each free one. So one owner
// alone gets 7/8 of the slots, and several busy ones still leave some for a new one.
const shareFactor = 7

// Limits bound the tickets that are held at once. One ticket alone may exceed a limit in bytes.
type Limits struct {
	Slots             int
	Bytes, OwnerBytes int64
}

// A Scheduler grants slots. The owner with the fewest goes first, equals in rotation, and the tickets of each in order of arrival.
type Scheduler struct {
	limits Limits

	mu       sync.Mutex
	total    usage
	owners   map[string]*owner // those with a ticket
	rotation list.List         // of the *owner values that wait
	released chan struct{}     // closed when bytes are next released, if anybody waits for that
	drained  chan struct{}     // set by Close, and closed when no slot is taken
}

type usage struct {
	slots int
	bytes int64
	// overdraft is the one ticket that may grow past the limit, so that some holder can always finish.
	overdraft *Ticket
}

type owner struct {
	name string
	usage
	queue   []*Ticket
	element *list.Element // in the rotation, while queue is not empty
}

// A Ticket is a claim to a slot and some bytes.
type Ticket struct {
	scheduler *Scheduler
	owner     *owner
	onGranted func() bool   // may be nil
	granted   chan struct{} // closed when a queued ticket is granted; nil if it never was in the queue
	bytes     int64
	isHeld    bool
}

// New returns a Scheduler.
func New(limits Limits) *Scheduler { return &Scheduler{limits: limits, owners: map[string]*owner{}} }

// Acquire asks for a slot and some bytes. If it reports false, the ticket waits, and onGranted
// is called when it has them. onGranted must not block, and returns false to decline. It may be nil; see [Ticket.Wait].
func (s *Scheduler) Acquire(ownerName string, bytes int64, onGranted func() bool) (t *Ticket, isGranted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	o := s.owners[ownerName]
	if o == nil {
		o = &owner{name: ownerName}
		s.owners[ownerName] = o
	}
	t = &Ticket{scheduler: s, owner: o, onGranted: onGranted, bytes: bytes}
	if len(o.queue) == 0 && s.canStart(t) {
		s.hold(t)
		return t, true
	}
	t.granted = make(chan struct{})
	o.queue = append(o.queue, t)
	if len(o.queue) == 1 {
		o.element = s.rotation.PushBack(o)
	}
	return t, false
}

// CountTickets returns how many tickets are held, and how many wait.
func (s *Scheduler) CountTickets() (held, queued int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for element := s.rotation.Front(); element != nil; element = element.Next() {
		queued += len(element.Value.(*owner).queue)
	}
	return s.total.slots, queued
}

func (s *Scheduler) canStart(t *Ticket) bool {
	o, free := t.owner, s.limits.Slots-s.total.slots
	hasSlot := free > 0 && (o.slots == 0 || free > 1 && o.slots/shareFactor < free)
	hasBytes := t.bytes == 0 || (o.bytes == 0 || o.bytes+t.bytes <= s.limits.OwnerBytes) && (s.total.bytes == 0 || s.total.bytes+t.bytes <= s.limits.Bytes)
	return s.drained == nil && hasSlot && hasBytes
}

func (s *Scheduler) hold(t *Ticket) {
	t.isHeld = true
	s.addUsage(t, 1, t.bytes)
}

func (s *Scheduler) addUsage(t *Ticket, slots int, bytes int64) {
	for _, u := range [...]*usage{&s.total, &t.owner.usage} {
		u.slots, u.bytes = u.slots+slots, u.bytes+bytes
		if slots < 0 && u.overdraft == t {
			u.overdraft = nil
		}
	}
}

// dispatch grants what has been released.
func (s *Scheduler) dispatch() {
	if s.released != nil {
		close(s.released)
		s.released = nil
	}
	for next := s.findNextOwner(); next != nil; next = s.findNextOwner() {
		o := next.Value.(*owner)
		t := o.queue[0]
		s.rotation.MoveToBack(next)
		s.dequeue(o, 0)
		if t.onGranted == nil || t.onGranted() {
			s.hold(t)
			close(t.granted)
		}
		s.forgetIfIdle(o)
	}
}

// dequeue removes the ticket at index from o.queue.
func (s *Scheduler) dequeue(o *owner, index int) {
	if index == 0 { // without copying the queue
		o.queue[0], o.queue = nil, o.queue[1:]
	} else {
		o.queue = slices.Delete(o.queue, index, index+1)
	}
	if len(o.queue) == 0 {
		s.rotation.Remove(o.element)
	}
}

// findNextOwner returns the first of the owners with the fewest slots whose next ticket can start, or nil.
func (s *Scheduler) findNextOwner() (next *list.Element) {
	fewest := s.limits.Slots
	for e := s.rotation.Front(); e != nil && fewest > 0 && s.total.slots < s.limits.Slots; e = e.Next() {
		if o := e.Value.(*owner); o.slots < fewest && s.canStart(o.queue[0]) {
			next, fewest = e, o.slots
		}
	}
	return next
}

func (s *Scheduler) forgetIfIdle(o *owner) {
	if o.slots == 0 && len(o.queue) == 0 {
		delete(s.owners, o.name)
	}
}

// Release returns the ticket's slot and bytes. Further calls do nothing.
func (t *Ticket) Release() {
	s := t.scheduler
	s.mu.Lock()
	defer s.mu.Unlock()
	if !t.isHeld {
		return
	}
	t.isHeld = false
	s.addUsage(t, -1, -t.bytes)
	s.forgetIfIdle(t.owner)
	s.dispatch()
	if s.total.slots == 0 && s.drained != nil {
		close(s.drained)
	}
}

// Withdraw takes a ticket out of the queue. It reports false if the ticket has been granted.
func (t *Ticket) Withdraw() bool {
	s, o := t.scheduler, t.owner
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.Index(o.queue, t)
	if i < 0 {
		return false
	}
	s.dequeue(o, i)
	s.forgetIfIdle(o)
	s.dispatch()
	return true
}

// Cancel withdraws a queued ticket, and releases a granted one.
func (t *Ticket) Cancel() {
	if !t.Withdraw() {
		t.Release()
	}
}

// Wait blocks until the ticket has been granted, or ctx ends.
func (t *Ticket) Wait(ctx context.Context) error {
	if t.granted == nil {
		return nil
	}
	select {
	case <-t.granted:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Grow adds bytes to a granted ticket. It waits while a budget is exhausted and another ticket has the overdraft.
func (t *Ticket) Grow(ctx context.Context, bytes int64) error {
	for {
		released := t.tryGrow(bytes)
		if released == nil {
			return nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// tryGrow returns nil if it has added the bytes, and otherwise what to wait for.
func (t *Ticket) tryGrow(bytes int64) <-chan struct{} {
	s, o := t.scheduler, t.owner
	s.mu.Lock()
	defer s.mu.Unlock()
	if !t.isHeld {
		return nil
	}
	// The ticket with the total's overdraft waits for nobody, so that the two overdrafts cannot deadlock.
	exceedsOwner := o.bytes+bytes > s.limits.OwnerBytes && s.total.overdraft != t
	exceedsTotal := s.total.bytes+bytes > s.limits.Bytes
	if exceedsOwner && o.overdraft != nil && o.overdraft != t || exceedsTotal && s.total.overdraft != nil && s.total.overdraft != t {
		if s.released == nil {
			s.released = make(chan struct{})
		}
		return s.released
	}
	if exceedsOwner {
		o.overdraft = t
	}
	if exceedsTotal {
		s.total.overdraft = t
	}
	t.bytes += bytes
	s.addUsage(t, 0, bytes)
	return nil
}

// Shrink returns bytes that Grow has added.
func (t *Ticket) Shrink(bytes int64) {
	s := t.scheduler
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.isHeld && bytes > 0 {
		t.bytes -= bytes
		s.addUsage(t, 0, -bytes)
		if t.owner.overdraft == t && t.owner.bytes <= s.limits.OwnerBytes {
			t.owner.overdraft = nil
		}
		if s.total.overdraft == t && s.total.bytes <= s.limits.Bytes {
			s.total.overdraft = nil
		}
		s.dispatch()
	}
}

// Close grants no more slots. It returns a channel that is closed when all are back, and whether any is taken.
func (s *Scheduler) Close() (drained <-chan struct{}, busy bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.drained == nil {
		s.drained = make(chan struct{})
		if s.total.slots == 0 {
			close(s.drained)
		}
	}
	return s.drained, s.total.slots > 0
}
