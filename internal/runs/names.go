package runs

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
)

// MaxSteps bounds the steps of a run, and likewise its waits and its takes.
const MaxSteps = 10_000

// A NameSet holds the names that one attempt has used for one kind of thing. Its methods may be called concurrently.
type NameSet struct {
	Kind string // such as "step"

	mu        sync.Mutex
	running   map[string]bool
	succeeded map[string]bool
}

// Begin refuses a name that is running or has succeeded, since it would get the result of the other.
func (s *NameSet) Begin(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.running[name] || s.succeeded[name]:
		return fmt.Errorf("acp: the %s name %q is already used in this turn: each %s needs a unique name", s.Kind, name, s.Kind)
	case len(s.running)+len(s.succeeded) >= MaxSteps:
		return newLimitError("a turn may have %d %ss", MaxSteps, s.Kind)
	case s.running == nil:
		s.running, s.succeeded = map[string]bool{}, map[string]bool{}
	}
	s.running[name] = true
	return nil
}

// End releases a name, unless it has succeeded.
func (s *NameSet) End(name string, succeeded bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.running, name)
	if succeeded {
		s.succeeded[name] = true
	}
}

// FormatRunning returns the names that are running as one string.
func (s *NameSet) FormatRunning() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return strings.Join(slices.Sorted(maps.Keys(s.running)), " ")
}

// UsedNames are the names that have succeeded within one try of a step. Its methods may be called concurrently.
type UsedNames struct {
	mu    sync.Mutex
	names []usedName
}

type usedName struct {
	set  *NameSet
	name string
}

// Add records a name that has succeeded.
func (u *UsedNames) Add(set *NameSet, name string) { u.add(usedName{set, name}) }

// Adopt takes over the names of an inner step that has succeeded.
func (u *UsedNames) Adopt(inner *UsedNames) { u.add(inner.removeAll()...) }

// Release lets the names be used again, after the try has failed.
func (u *UsedNames) Release() {
	for _, used := range u.removeAll() {
		used.set.mu.Lock()
		delete(used.set.succeeded, used.name)
		used.set.mu.Unlock()
	}
}

func (u *UsedNames) add(names ...usedName) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.names = append(u.names, names...)
}

func (u *UsedNames) removeAll() (names []usedName) {
	u.mu.Lock()
	defer u.mu.Unlock()
	names, u.names = u.names, nil
	return names
}
