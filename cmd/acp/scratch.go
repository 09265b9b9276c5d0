package main

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/acp/acp"
)

const scratchDirectory = "server-turns"

// A scratch is a server's private directory for the files that its programs read.
// It lies in the home, because the system's temporary directory may be in memory.
type scratch struct {
	dir  string
	lock *flock.Flock // shared by the servers that are running
}

func newScratch() (_ *scratch, err error) {
	all, err := getHomePath(scratchDirectory)
	if err != nil {
		return nil, err
	}
	s := &scratch{lock: flock.New(all + ".lock")}
	// With no other server running, whatever is there was left by a power cut.
	if alone, _ := s.lock.TryLock(); alone {
		if err := errors.Join(os.RemoveAll(all), s.lock.Unlock()); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(s.lock.RLock(), os.MkdirAll(all, 0o700)); err != nil {
		return nil, err
	}
	s.dir, err = os.MkdirTemp(all, "")
	return s, err
}

func (s *scratch) close() {
	os.RemoveAll(s.dir)
	s.lock.Close()
}

// removeScratchFiles removes a dialog's files, whose names start with its ADID, from the directories of all servers.
func removeScratchFiles(id acp.ADID) error {
	root, err := getHomePath(scratchDirectory)
	if err != nil {
		return err
	}
	paths, err := fs.Glob(os.DirFS(root), "*/"+id.String()+"-*")
	for _, path := range paths {
		err = errors.Join(err, os.RemoveAll(filepath.Join(root, path)))
	}
	return err
}
