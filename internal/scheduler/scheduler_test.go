package scheduler

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// acquireMany asks for count slots, and appends each ticket to granted when it has one.
func acquireMany(s *Scheduler, owner string, count int, bytes int64, granted *[]*Ticket) {
	for range count {
		var ticket *Ticket
		ticket, isGranted := s.Acquire(owner, bytes, func() bool { *granted = append(*granted, ticket); return true })
		if isGranted {
			*granted = append(*granted, ticket)
		}
	}
}

func TestOwnersLeaveSlotsForOthersAndConvergeOnEqualShares(t *testing.T) {
	s := New(Limits{Slots: 64})
	var first, second, third []*Ticket
	acquireMany(s, "first", 1000, 0, &first)
	require.Len(t, first, 56)
	acquireMany(s, "second", 1000, 0, &second)
	acquireMany(s, "third", 1, 0, &third)
	require.Len(t, third, 1)
	for range 200 {
		for _, running := range []*[]*Ticket{&first, &second} {
			oldest := (*running)[0]
			*running = (*running)[1:]
			oldest.Release()
			oldest.Release()
		}
	}
	require.InDelta(t, len(first), len(second), 2)
	require.Greater(t, len(first)+len(second), 56)
}

func TestByteBudgetsDelayOnlyLargeTurns(t *testing.T) {
	s := New(Limits{Slots: 64, Bytes: 50, OwnerBytes: 40})
	var first, second, small []*Ticket
	acquireMany(s, "first", 5, 20, &first)
	acquireMany(s, "second", 1, 20, &second)
	acquireMany(s, "small", 1, 0, &small)
	require.Equal(t, []int{2, 0, 1}, []int{len(first), len(second), len(small)})
	first[0].Release()
	first[1].Release()
	require.Equal(t, []int{3, 1}, []int{len(first), len(second)})
}

func TestOneTurnAtATimeGrowsPastTheBudget(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(Limits{Slots: 8, Bytes: 100, OwnerBytes: 10})
		var tickets []*Ticket
		acquireMany(s, "first", 2, 0, &tickets)
		acquireMany(s, "second", 1, 0, &tickets)
		require.NoError(t, tickets[0].Grow(t.Context(), 20))
		grown := make(chan error, 1)
		go func() { grown <- tickets[1].Grow(t.Context(), 20) }()
		require.NoError(t, tickets[2].Grow(t.Context(), 20))
		require.NoError(t, tickets[0].Grow(t.Context(), 200))
		synctest.Wait()
		require.Empty(t, grown)
		tickets[0].Release()
		require.NoError(t, <-grown)
	})
}

func TestCancelEndsAQueuedOrAGrantedTicket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(Limits{Slots: 1})
		var tickets [4]*Ticket
		for i := range tickets {
			tickets[i], _ = s.Acquire("owner", 0, nil)
		}
		require.NoError(t, tickets[0].Wait(t.Context()))
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		require.ErrorIs(t, tickets[1].Wait(ctx), context.DeadlineExceeded)
		for _, index := range []int{2, 1, 0} {
			tickets[index].Cancel()
		}
		require.NoError(t, tickets[3].Wait(t.Context()))
		tickets[3].Cancel()
		require.Empty(t, s.owners)
		require.Zero(t, s.rotation.Len())
	})
}
