package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"unicode"

	"github.com/clipperhouse/uax29/v2/graphemes"

	"github.com/acp/acp"
)

// An assetSource is a dialog, as either side has it.
type assetSource interface {
	OpenAsset(context.Context, acp.Asset) (io.ReadCloser, error)
}

// saveAssets writes a peer's assets to new files in dir, and returns the paths of those that are whole.
func saveAssets(ctx context.Context, from assetSource, assets []acp.Asset, dir string) (paths []string, err error) {
	saved := map[acp.Digest]string{}
	for _, a := range assets {
		path := findFreePath(dir, a.Name)
		if first, ok := saved[a.Ref]; ok {
			err = os.Link(first, path) // a thousand references must not fill the disk with copies
		} else {
			saved[a.Ref], err = path, saveAsset(ctx, from, a, path)
		}
		if err != nil {
			return paths, fmt.Errorf("saving the attachment %q: %w", a.Name, err)
		}
		paths = append(paths, path)
	}
	return paths, nil
}

func saveAsset(ctx context.Context, from assetSource, a acp.Asset, path string) error {
	src, err := from.OpenAsset(ctx, a)
	if err != nil {
		return err
	}
	defer src.Close()
	dst, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { dst.Close() })()
	_, err = io.Copy(dst, src)
	if err = errors.Join(err, dst.Close()); err != nil {
		os.Remove(path)
	}
	return err
}

// maxFileName is the limit of common file systems, in bytes.
const maxFileName = 255

// findFreePath returns an unused path in dir, as close to the name that a peer gave as is safe.
// The file is not hidden, and no command takes its name for an option.
func findFreePath(dir, name string) string {
	name = strings.Map(func(r rune) rune {
		if unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control) || strings.ContainsRune(`/\:*?"<>|`, r) {
			return '_'
		}
		return r
	}, name)
	if name = strings.TrimLeft(name, ".- "); !filepath.IsLocal(name) {
		name = "attachment"
	}
	path := filepath.Join(dir, truncateFileName(name))
	for n := 2; exists(path); n++ {
		path = filepath.Join(dir, truncateFileName(fmt.Sprintf("%d-%s", n, name)))
	}
	return path
}

var extensionPattern = regexp.MustCompile(`(\.tar)?\.[^.]{1,16}$`)

// truncateFileName cuts a name to maxFileName before its extension, between grapheme clusters.
func truncateFileName(name string) string {
	if len(name) <= maxFileName {
		return name
	}
	extension := extensionPattern.FindString(name)
	maxStem, end := maxFileName-len(extension), 0
	for clusters := graphemes.FromString(name); clusters.Next() && clusters.End() <= maxStem; {
		end = clusters.End()
	}
	if end < maxStem/2 { // one huge cluster
		return strings.ToValidUTF8(name[:maxStem], "") + extension
	}
	return name[:end] + extension
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
