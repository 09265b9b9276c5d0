package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"mime"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/acp/acp"
)

// checkFiles finds a mistyped name before anything is stored.
func checkFiles(names []string) error {
	for _, name := range names {
		if info, err := os.Stat(name); err != nil {
			return err
		} else if info.IsDir() {
			return fmt.Errorf("%s is a directory; attach its files, or an archive of it", name)
		}
	}
	return nil
}

// attach stores files as assets of a dialog, which then sends them.
func attach(ctx context.Context, d *acp.Dialog, names []string) (assets []acp.Asset, _ error) {
	for _, name := range names {
		a, err := attachFile(ctx, d, name)
		if err != nil {
			return nil, fmt.Errorf("attaching %s: %w", name, err)
		}
		assets = append(assets, a)
	}
	return assets, nil
}

func attachFile(ctx context.Context, d *acp.Dialog, name string) (acp.Asset, error) {
	file, err := os.Open(name)
	if err != nil {
		return acp.Asset{}, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return acp.Asset{}, err
	}
	a := acp.Asset{Name: filepath.Base(name), ContentType: cmp.Or(mime.TypeByExtension(filepath.Ext(name)), "application/octet-stream")}
	m := newMeter("reading "+a.Name, info.Size())
	defer m.end()
	return d.Attach(ctx, io.TeeReader(file, m), a)
}

// splitAssets returns an entry's body without its references to assets, and those.
func splitAssets(e acp.Entry) (rest acp.Content, assets []acp.Asset) {
	parts, _ := e.Parts() // a body that is not well-formed refers to none
	if !slices.ContainsFunc(parts, func(p acp.Part) bool { return p.Asset != nil }) {
		return acp.Content{ContentType: e.ContentType, Body: e.Body}, nil
	}
	for _, p := range parts {
		if p.Asset != nil {
			assets = append(assets, *p.Asset)
		} else {
			rest.ContentType, rest.Body = cmp.Or(rest.ContentType, p.ContentType), append(rest.Body, p.Body...)
		}
	}
	return rest, assets
}

// reportTransfers prints the progress of assets, and refusals that the client retries, until stop is called.
func reportTransfers(ctx context.Context, d *acp.Dialog, verb string, assets []acp.Asset) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		var current acp.Digest
		m := &meter{}
		defer func() { m.end() }()
		for ev, err := range d.Events(ctx, math.MaxUint64) {
			if err != nil {
				return // whoever waits for the answer is told too
			}
			switch ev := ev.(type) {
			case acp.Transfer:
				i := slices.IndexFunc(assets, func(a acp.Asset) bool { return a.Ref == ev.Ref })
				if i < 0 {
					continue
				}
				if ev.Ref != current {
					m.end()
					current, m = ev.Ref, newMeter(verb+" "+assets[i].Name, ev.Size)
				}
				if m.set(ev.Done); ev.Done == ev.Size {
					m.end()
				}
			case acp.TurnQueued:
				if ev.IsQueued {
					printNotice(turnQueuedNotice)
				}
			case acp.StateChange:
				if isTransientRefusal(ev.Err) {
					printNotice("%v; still trying", ev.Err)
				}
			}
		}
	})
	return func() { cancel(); running.Wait() }
}

// A meter shows on standard error how far a long transfer has come. A short one shows nothing.
type meter struct {
	label      string
	done, size int64
	next       time.Time // of showing
	shown      bool
}

func newMeter(label string, size int64) *meter {
	return &meter{label: escapeControls(label), size: size, next: time.Now().Add(300 * time.Millisecond)}
}

func (m *meter) Write(p []byte) (int, error) {
	m.set(m.done + int64(len(p)))
	return len(p), nil
}

func (m *meter) set(done int64) {
	if m.done = done; time.Now().After(m.next) {
		m.show("")
	}
}

func (m *meter) end() {
	if m.shown {
		m.show("\n")
		m.shown = false
	}
}

func (m *meter) show(end string) {
	line := m.label + ": " + size(m.done)
	if m.done <= m.size && m.size > 0 { // a pipe has no size
		line += fmt.Sprintf(" of %s (%d%%)", size(m.size), 100*m.done/m.size)
	}
	pause := 2 * time.Second
	if isTerminal(os.Stderr) {
		line, pause = "\r"+line+"\x1b[K", 100*time.Millisecond
	} else {
		end = "\n"
	}
	fmt.Fprint(os.Stderr, line+end)
	m.shown, m.next = true, time.Now().Add(pause)
}
