package runs

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A Journal is what one attempt at a turn has read and waits for. Its methods may be called concurrently.
//
// A read must give the same result when the run is replayed. It is stored with the next step or suspension, and
// not at once: if the attempt crashes before that, nothing durable depends on it.
type Journal struct {
	Takes TakeTracker

	mu      sync.Mutex
	reads   map[string]Content // by name
	unsaved []string
	counts  map[string]int
	waits   []Wait
}

// FormatReadItem returns the key of the item that holds a read of a run.
func FormatReadItem(run uint64, name string) string { return FormatItem(run, "read/"+name) }

// FindRead returns a read of this attempt.
func (j *Journal) FindRead(name string) (Content, bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	value, found := j.reads[name]
	return value, found
}

// AddRead records a read, and returns the first one with its name.
func (j *Journal) AddRead(name string, value Content, isSaved bool) Content {
	j.mu.Lock()
	defer j.mu.Unlock()
	if first, found := j.reads[name]; found {
		return first
	}
	if j.reads == nil {
		j.reads = map[string]Content{}
	}
	j.reads[name] = value
	if !isSaved {
		j.unsaved = append(j.unsaved, name)
	}
	return value
}

// Save puts the reads that are not stored. The caller calls markSaved, unless it is nil, once that has committed.
func (j *Journal) Save(run uint64, items Items) (markSaved func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	count := len(j.unsaved)
	if count == 0 {
		return nil
	}
	for _, name := range j.unsaved {
		items.Put(FormatReadItem(run, name), new(j.reads[name]))
	}
	return func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.unsaved = j.unsaved[count:]
	}
}

// NumberOccurrence returns name with how often it has been given, so that it names one event in every attempt.
func (j *Journal) NumberOccurrence(name string) string {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.counts == nil {
		j.counts = map[string]int{}
	}
	j.counts[name]++
	return name + "/" + strconv.Itoa(j.counts[name])
}

// SetWait records a wait as open, or as settled.
func (j *Journal) SetWait(w Wait, isOpen bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.waits = slices.DeleteFunc(j.waits, func(other Wait) bool { return other.Name == w.Name })
	if isOpen {
		j.waits = append(j.waits, w)
	}
}

// ListWaits returns the open waits.
func (j *Journal) ListWaits() []Wait {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.waits)
}

// A Stage holds the writes of a run, or of one try of a step, until that succeeds. A replay makes them again, so
// they are stored only with a step, whose code does not run again. Its methods may be called concurrently.
type Stage struct {
	Parent *Stage // nil for that of the run

	mu      sync.Mutex
	writes  map[string]Write
	version int
}

// Find returns the last write to an item, here or in a parent, with the version of s for Swap.
func (s *Stage) Find(item string) (w Write, found bool, version int) {
	s.mu.Lock()
	w, found = s.writes[item]
	version = s.version
	s.mu.Unlock()
	if !found && s.Parent != nil {
		w, found, _ = s.Parent.Find(item)
	}
	return w, found, version
}

// Add stages writes.
func (s *Stage) Add(writes ...Write) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.add(writes...)
}

// Swap stages a write unless s has changed since a version, and reports whether it did.
func (s *Stage) Swap(version int, w Write) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.version != version {
		return false
	}
	s.add(w)
	return true
}

func (s *Stage) add(writes ...Write) {
	for _, w := range writes {
		if s.writes == nil {
			s.writes = map[string]Write{}
		}
		s.writes[w.Item] = w
		s.version++
	}
}

// List returns the writes, in the order of their items.
func (s *Stage) List() Writes {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.writes) == 0 {
		return nil
	}
	return slices.SortedFunc(maps.Values(s.writes), func(a, b Write) int { return strings.Compare(a.Item, b.Item) })
}
