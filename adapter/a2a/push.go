package acpa2a

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"golang.org/x/net/http/httpguts"

	"github.com/acp/acp"
)

const pushTimeout = 10 * time.Second

// A Pusher sends push notifications to the origins that the operator allows. Set it as [Options.Pusher],
// and its OnTurnClosed as that of [acp.ServerOptions], on every server of a store.
type Pusher struct {
	// Transport sends the requests. Default: [http.DefaultTransport]. Set it before the server starts.
	Transport http.RoundTripper

	origins  []string
	bindOnce sync.Once
	bound    chan struct{} // closed when server is set
	server   *acp.Server
}

// NewPusher returns a Pusher for origins such as "https://hooks.example.com". It refuses any other URL, and follows no redirect.
func NewPusher(origins ...string) (*Pusher, error) {
	p := &Pusher{bound: make(chan struct{})}
	for _, origin := range origins {
		if normalized := getOrigin(origin); normalized == "" || !strings.EqualFold(normalized, origin) || strings.Contains(origin, "*") {
			return nil, fmt.Errorf("acpa2a: an origin must be http(s)://host[:port] without a wildcard or a default port, got %q", origin)
		}
		p.origins = append(p.origins, getOrigin(origin))
	}
	return p, nil
}

// getOrigin returns the scheme and host of an HTTP URL without user information, or "".
func getOrigin(rawURL string) string {
	u, err := url.Parse(rawURL)
	if err != nil || u.User != nil || u.Hostname() == "" || strings.ContainsFunc(u.Host, func(r rune) bool { return r > '~' }) {
		return ""
	}
	defaultPort, isHTTP := map[string]string{"http": ":80", "https": ":443"}[u.Scheme]
	if !isHTTP {
		return ""
	}
	return u.Scheme + "://" + strings.TrimSuffix(strings.ToLower(u.Host), defaultPort)
}

func (p *Pusher) bindServer(server *acp.Server) error {
	if p.bound == nil {
		return errors.New("acpa2a: Options.Pusher must come from NewPusher")
	}
	p.bindOnce.Do(func() {
		p.server = server
		close(p.bound)
	})
	if p.server != server {
		return errors.New("acpa2a: Options.Pusher belongs to another server")
	}
	return nil
}

// checkConfig refuses a configuration that p, which may be nil, would not send to.
func (p *Pusher) checkConfig(config *a2a.PushConfig) error {
	if p == nil {
		return a2a.ErrPushNotificationNotSupported
	}
	authorization := formatAuthorization(config)
	switch size := len(config.ID) + len(config.URL) + len(config.Token) + len(config.Tenant) + len(authorization); {
	case size > maxPushConfigBytes:
		return fmt.Errorf("a push configuration may have %d bytes, got %d: %w", maxPushConfigBytes, size, a2a.ErrInvalidParams)
	case !slices.Contains(p.origins, getOrigin(config.URL)):
		return fmt.Errorf("the url %.200q is not at an origin that the operator allows for push notifications: %w", config.URL, a2a.ErrInvalidParams)
	case !httpguts.ValidHeaderFieldValue(config.Token + authorization):
		return fmt.Errorf("token and authentication must be valid in an HTTP header: %w", a2a.ErrInvalidParams)
	}
	return nil
}

func formatAuthorization(config *a2a.PushConfig) string {
	if config.Auth == nil {
		return ""
	}
	return strings.TrimSpace(config.Auth.Scheme + " " + config.Auth.Credentials)
}

// OnTurnClosed posts the task of a closed turn to each of its configurations. It returns an error if the server should try again.
func (p *Pusher) OnTurnClosed(ctx context.Context, closed acp.ClosedTurn) error {
	select {
	case <-p.bound:
	case <-ctx.Done():
		return errors.New("acpa2a: the Pusher has not been passed to NewHandler")
	}
	d := p.server.Dialog(closed.Dialog)
	if hasConfigs, err := d.GetState[bool](ctx, pushStateKey); err != nil || !hasConfigs {
		return err
	}
	start, err := findTaskStart(ctx, d, closed.Entry.Seq)
	if err != nil {
		return err
	}
	index, err := readIndex(ctx, d, acp.Range{From: start, To: closed.Entry.Seq})
	if err != nil || index.bySeq[closed.Entry.Seq] == nil {
		return err
	}
	record := index.bySeq[closed.Entry.Seq]
	configs, err := readPushConfigs(ctx, d, record.inputKey)
	if err != nil || len(configs) == 0 {
		return err
	}
	info, err := d.Info(ctx)
	if err != nil {
		return err
	}
	info.Terminated = false // the notification is of this entry
	view := newTaskView(d, func(asset acp.Asset) (io.ReadCloser, error) { return d.OpenAsset(ctx, asset) }, info, record.seq)
	if err := view.load(ctx, info, closed.Entry.Seq); err != nil {
		return err
	}
	body, err := encodeJSON(a2a.StreamResponse{Event: view.getTask(new(0))})
	if err != nil {
		return err
	}
	var group sync.WaitGroup
	failures := make([]error, len(configs))
	for i, config := range configs {
		if p.checkConfig(&config) == nil { // the operator may have removed its origin
			group.Go(func() { failures[i] = p.post(ctx, &config, body) })
		}
	}
	group.Wait()
	return errors.Join(failures...)
}

// findTaskStart follows the links from a closing entry backwards, and returns a Sequence at or before its task's first input.
func findTaskStart(ctx context.Context, log logReader, closing uint64) (start uint64, err error) {
	linkedSeq, linkedHash := closing, ""
	for e, err := range log.History(ctx, acp.Range{To: closing, Reverse: true}) {
		if err != nil {
			return 0, err
		}
		if start = e.Seq; e.Seq != linkedSeq && (linkedHash == "" || e.Hash.String() != linkedHash) {
			continue
		}
		link := e.Link()
		linkedSeq, linkedHash = cmp.Or(e.Target, link.Run, link.Seq), ""
		if linkedSeq == 0 && link.Kind == acp.LinkAnswer {
			linkedHash = getParam(e.ContentType, "acp-answers")
		} else if linkedSeq == 0 {
			break
		}
	}
	return start, nil
}

// post sends one notification. A redirect or a refusal is final.
func (p *Pusher) post(ctx context.Context, config *a2a.PushConfig, body []byte) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, config.URL, bytes.NewReader(body))
	if err != nil {
		return err
	}
	for name, value := range map[string]string{"Content-Type": "application/a2a+json", "A2A-Notification-Token": config.Token, "Authorization": formatAuthorization(config)} {
		if value != "" {
			request.Header.Set(name, value)
		}
	}
	client := http.Client{Transport: p.Transport, Timeout: pushTimeout, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	response, err := client.Do(request)
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return fmt.Errorf("acpa2a: push to %s: %w", getOrigin(config.URL), urlErr.Err) // the path may be a secret
	}
	response.Body.Close()
	if status := response.StatusCode; status >= 500 || status == http.StatusRequestTimeout || status == http.StatusTooManyRequests {
		return fmt.Errorf("acpa2a: push to %s: status %d", getOrigin(config.URL), status)
	}
	return nil
}
