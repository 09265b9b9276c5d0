// Package memstore keeps the heads, records, items and blobs of dialogs in memory.
package memstore

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/acp/acp/internal/blocklog"
	"github.com/acp/acp/internal/quota"
)

// A Head is the value that every write to a dialog replaces. Its Version is 0 if the dialog does not exist.
type Head[ID ~[16]byte, Owner ~string] struct {
	ID      ID
	Version uint64
	Owner   Owner
	Due     time.Time
	Size    int64
	State   []byte
}

// An Item is a value with a key.
type Item struct {
	Key   string
	Value []byte
}

// Contents are what a dialog has besides its head and its blobs.
type Contents struct {
	Records blocklog.Log
	items   map[string][]byte
}

// SetItem stores a copy of value, or for nil removes the item.
func (c *Contents) SetItem(key string, value []byte) {
	if value == nil {
		delete(c.items, key)
		return
	}
	if c.items == nil {
		c.items = map[string][]byte{}
	}
	c.items[key] = bytes.Clone(value)
}

type dialog[ID ~[16]byte, Owner ~string] struct {
	head Head[ID, Owner]
	Contents
}

// cloneHead copies the head for a reader, as the next write overwrites State.
func (d *dialog[ID, Owner]) cloneHead() Head[ID, Owner] {
	h := d.head
	h.State = bytes.Clone(h.State)
	return h
}

// A Store holds dialogs. Its methods may be called concurrently.
type Store[ID ~[16]byte, Owner ~string] struct {
	mu          sync.Mutex
	dialogs     map[ID]*dialog[ID, Owner]
	blobs       map[ID]map[string][]byte
	usage       map[Owner]quota.Usage
	earliestDue time.Time // nothing is due before this, which saves most searches
}

// New returns an empty Store.
func New[ID ~[16]byte, Owner ~string]() *Store[ID, Owner] {
	return &Store[ID, Owner]{dialogs: map[ID]*dialog[ID, Owner]{}, blobs: map[ID]map[string][]byte{}, usage: map[Owner]quota.Usage{}}
}

// GetHead returns the head of a dialog.
func (s *Store[ID, Owner]) GetHead(id ID) Head[ID, Owner] {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.dialogs[id]; d != nil {
		return d.cloneHead()
	}
	return Head[ID, Owner]{ID: id}
}

// Update replaces a head and calls edit, atomically. It does nothing, and reports false, unless the stored version is expectedVersion.
// With purge it first erases the contents and the blobs. A head with Version 0 removes the dialog.
func (s *Store[ID, Owner]) Update(expectedVersion uint64, head *Head[ID, Owner], purge bool, edit func(*Contents)) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	d, exists := s.dialogs[head.ID]
	if !exists {
		d = new(dialog[ID, Owner])
	}
	if d.head.Version != expectedVersion {
		return false
	}
	s.updateUsage(&d.head, head)
	buffer := d.head.State[:0]
	if cap(buffer) < len(head.State) {
		buffer = nil // growing it would double it
	}
	d.head = *head
	d.head.State = append(buffer, head.State...)
	if due := head.Due; !due.IsZero() && due.Before(s.earliestDue) {
		s.earliestDue = due
	}
	if purge {
		d.Contents = Contents{}
		delete(s.blobs, head.ID)
	}
	if head.Version == 0 {
		delete(s.dialogs, head.ID)
	} else if !exists {
		s.dialogs[head.ID] = d
	}
	edit(&d.Contents)
	return true
}

// updateUsage adjusts the usage of the owner when a head is replaced.
func (s *Store[ID, Owner]) updateUsage(old, head *Head[ID, Owner]) {
	delta := quota.Usage{Dialogs: int(min(head.Version, 1)) - int(min(old.Version, 1)), AssetBytes: head.Size - old.Size}
	if delta == (quota.Usage{}) {
		return
	}
	owner := cmp.Or(old.Owner, head.Owner)
	s.usage[owner] = s.usage[owner].Plus(delta)
	if s.usage[owner].Dialogs == 0 {
		delete(s.usage, owner)
	}
}

// Usage returns how many dialogs have an owner, and the sum of their Size.
func (s *Store[ID, Owner]) Usage(_ context.Context, owner Owner) (dialogs int, size int64, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.usage[owner].Dialogs, s.usage[owner].AssetBytes, nil
}

// GetRecords returns the records of a dialog. Later writes do not change the result.
func (s *Store[ID, Owner]) GetRecords(id ID) (records blocklog.Log) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.dialogs[id]; d != nil {
		records = d.Records
	}
	return records
}

// Item returns the value of an item, or nil if there is none.
func (s *Store[ID, Owner]) Item(_ context.Context, id ID, key string) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.dialogs[id]; d != nil {
		return d.items[key], nil
	}
	return nil, nil
}

// ListItems returns the items of a dialog whose keys have a prefix, in the order of the keys.
func (s *Store[ID, Owner]) ListItems(id ID, prefix string) (items []Item) {
	s.mu.Lock()
	defer s.mu.Unlock()
	d := s.dialogs[id]
	if d == nil {
		return nil
	}
	for key, value := range d.items {
		if strings.HasPrefix(key, prefix) {
			items = append(items, Item{key, value})
		}
	}
	slices.SortFunc(items, func(a, b Item) int { return strings.Compare(a.Key, b.Key) })
	return items
}

// ListByID returns the heads of those of some dialogs that exist.
func (s *Store[ID, Owner]) ListByID(ids []ID) (heads []Head[ID, Owner]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range ids {
		if d := s.dialogs[id]; d != nil {
			heads = append(heads, d.cloneHead())
		}
	}
	return heads
}

// ListByOwner returns the heads of an owner, or for "" of all, whose IDs are above after, in order.
func (s *Store[ID, Owner]) ListByOwner(owner Owner, after ID) (heads []Head[ID, Owner]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, d := range s.dialogs {
		if (owner == "" || d.head.Owner == owner) && bytes.Compare(id[:], after[:]) > 0 {
			heads = append(heads, d.cloneHead())
		}
	}
	slices.SortFunc(heads, func(a, b Head[ID, Owner]) int { return bytes.Compare(a.ID[:], b.ID[:]) })
	return heads
}

// ListDue returns the heads that are due at or before a time, the earliest first.
func (s *Store[ID, Owner]) ListDue(by time.Time) (heads []Head[ID, Owner]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if by.Before(s.earliestDue) {
		return nil
	}
	s.earliestDue = by.Add(time.Hour)
	for _, d := range s.dialogs {
		due := d.head.Due
		if !due.IsZero() && due.Before(s.earliestDue) {
			s.earliestDue = due
		}
		if !due.IsZero() && !due.After(by) {
			heads = append(heads, d.cloneHead())
		}
	}
	slices.SortFunc(heads, func(a, b Head[ID, Owner]) int { return a.Due.Compare(b.Due) })
	return heads
}
