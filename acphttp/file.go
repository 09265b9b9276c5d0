package acphttp

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/acp/acp"
	"github.com/acp/acp/chat"
)

// How files become assets, and assets URLs.

const (
	maxMessageParts = 100
	binaryType      = "application/octet-stream"
)

// An upload is an asset that a message refers to: its bytes, or else the dialog that has them.
type upload struct {
	ref    acp.Digest
	data   []byte
	source *acp.CallerDialog
}

// joinParts returns the parts of a user's message as one event, in which each file with
// data is an asset. It stores nothing. source has the assets that the parts already refer to.
func (x *exchange) joinParts(parts chat.Parts, source *acp.CallerDialog) (acp.Content, []upload, error) {
	if len(parts) == 0 || len(parts) > maxMessageParts {
		return acp.Content{}, nil, newError(http.StatusBadRequest, "a message must have 1 to %d parts, got %d", maxMessageParts, len(parts))
	}
	var uploads []upload
	joined := make(chat.Parts, len(parts))
	for i, part := range parts {
		joined[i] = part
		file, isFile := part.(chat.File)
		if !isFile {
			continue
		}
		asset := acp.Asset{ContentType: cmp.Or(file.ContentType, binaryType), Name: file.Name}
		switch {
		case file.Asset != nil:
			content, size, err := source.OpenAsset(x.ctx, file.Asset.Ref)
			if errors.Is(err, acp.ErrNotFound) {
				err = newError(http.StatusUnprocessableEntity, "the dialog has no asset %s", file.Asset.Ref)
			}
			if err != nil {
				return acp.Content{}, nil, err
			}
			content.Close()
			asset.Ref, asset.Size = file.Asset.Ref, size
			uploads = append(uploads, upload{ref: asset.Ref, source: source})
		case file.URL == "":
			asset.Ref, asset.Size = sha256.Sum256(file.Data), int64(len(file.Data))
			uploads = append(uploads, upload{ref: asset.Ref, data: file.Data})
		default:
			continue
		}
		joined[i] = chat.File{ContentType: asset.ContentType, Name: asset.Name, Asset: &asset}
	}
	return chat.Join(joined...), uploads, nil
}

func listAssets(parts chat.Parts, source *acp.CallerDialog) (uploads []upload) {
	for _, part := range parts {
		if file, ok := part.(chat.File); ok && file.Asset != nil {
			uploads = append(uploads, upload{ref: file.Asset.Ref, source: source})
		}
	}
	return uploads
}

func (x *exchange) storeUploads(d *acp.CallerDialog, uploads []upload) (err error) {
	for _, u := range uploads {
		content := io.NopCloser(bytes.NewReader(u.data))
		if u.source != nil && u.source.ID() == d.ID() {
			continue
		} else if u.source != nil {
			if content, _, err = u.source.OpenAsset(x.ctx, u.ref); err != nil {
				return err
			}
		}
		_, err = d.Attach(x.ctx, content, acp.Asset{})
		if content.Close(); err != nil {
			return err
		}
	}
	return nil
}

var assetPath = regexp.MustCompile(`/dialogs/[0-9a-f-]{36}/assets/(sha256-[\w-]{43})$`)

// parseFileURL returns the file at a URL from a client. No URL is ever fetched.
func parseFileURL(text, contentType, name string) (file chat.File, err error) {
	file = chat.File{ContentType: contentType, Name: name}
	if rest, isData := strings.CutPrefix(text, "data:"); isData {
		header, data, _ := strings.Cut(rest, ",")
		declaredType, isBase64 := strings.CutSuffix(header, ";base64")
		file.ContentType = cmp.Or(contentType, declaredType)
		if data, err = url.PathUnescape(data); isBase64 && err == nil {
			file.Data, err = base64.StdEncoding.DecodeString(data)
		} else {
			file.Data = []byte(data)
		}
		if err != nil {
			return file, newError(http.StatusBadRequest, "the data URL of the file %.100q is malformed: %v", name, err)
		}
		return file, nil
	}
	if match := assetPath.FindStringSubmatch(text); match != nil {
		if ref, err := acp.ParseDigest(match[1]); err == nil {
			file.Asset = &acp.Asset{Ref: ref}
			return file, nil
		}
	}
	if u, err := url.Parse(text); err != nil || u.Scheme != "https" && u.Scheme != "http" {
		return file, newError(http.StatusBadRequest, "the URL of a file must be a data, https or http URL, got %.100q", text)
	}
	file.URL = text
	return file, nil
}

// formatFileURL returns a URL for a file in a dialog.
func (x *exchange) formatFileURL(d *acp.CallerDialog, file chat.File) string {
	switch {
	case file.Asset != nil:
		return x.getMountPath() + "/dialogs/" + d.ID().String() + "/assets/" + file.Asset.Ref.String()
	case file.URL != "":
		return file.URL
	}
	return "data:" + strings.ReplaceAll(file.ContentType, " ", "") + ";base64," + base64.StdEncoding.EncodeToString(file.Data)
}

// getMountPath returns the prefix that http.StripPrefix has removed from the request's path.
func (x *exchange) getMountPath() string {
	if u, err := url.ParseRequestURI(x.r.RequestURI); err == nil {
		if prefix, ok := strings.CutSuffix(u.EscapedPath(), x.r.URL.EscapedPath()); ok {
			return prefix
		}
	}
	return ""
}

func (x *exchange) uploadAsset(d *acp.CallerDialog) error {
	asset, err := d.Attach(x.ctx, x.openBody(), acp.Asset{ContentType: x.r.Header.Get("Content-Type"), Name: x.r.URL.Query().Get("name")})
	if err != nil {
		return err
	}
	part, err := chat.MarshalPart(chat.File{ContentType: asset.ContentType, Name: asset.Name, Asset: &asset})
	if err == nil {
		x.writeBody(http.StatusCreated, jsonType, bytes.NewReader(append(part, '\n')))
	}
	return err
}

// downloadAsset sends an asset. Its bytes are a user's or a model's, so a browser
// may show them only as an image, audio or video, and never runs them in this origin.
func (x *exchange) downloadAsset(d *acp.CallerDialog) error {
	ref, err := acp.ParseDigest(x.r.PathValue("ref"))
	if err != nil {
		return newError(http.StatusBadRequest, "%v", err)
	}
	content, size, err := d.OpenAsset(x.ctx, ref)
	if err != nil {
		return err
	}
	defer content.Close()
	// The digest is verified at the end of the stream, so the last byte waits for that.
	body := bufio.NewReader(content)
	head, err := body.Peek(512)
	if err != nil && err != io.EOF { //nolint:errorlint // io.Reader returns it unwrapped
		return newError(http.StatusInternalServerError, "the asset cannot be read")
	}
	contentType, header := http.DetectContentType(head), x.w.Header()
	if kind, _, _ := strings.Cut(contentType, "/"); kind != "image" && kind != "audio" && kind != "video" {
		contentType = binaryType
		header.Set("Content-Disposition", "attachment")
	}
	header.Set("Content-Length", strconv.FormatInt(size, 10))
	header.Set("Content-Security-Policy", "sandbox; default-src 'none'")
	x.writeBody(http.StatusOK, contentType, io.MultiReader(io.LimitReader(body, size-1), readerFunc(func(p []byte) (int, error) {
		last, err := io.ReadAll(body)
		if err != nil {
			return 0, err
		}
		return copy(p, last), io.EOF
	})))
	return nil
}
