package acpa2a

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/acp/acp"
)

const (
	defaultPageSize = 50
	maxPageSize     = 100
	// countedDialogs is how many dialogs are read for totalSize, even if the page needs fewer.
	countedDialogs = 200
	// clockTolerance is how far the times of a dialog may differ from those of its entries.
	clockTolerance = 5 * time.Second
)

// A listPosition orders tasks: the newest first.
type listPosition struct {
	time time.Time
	id   a2a.TaskID
}

func (p listPosition) compare(other listPosition) int {
	return cmp.Or(other.time.Compare(p.time), cmp.Compare(other.id, p.id))
}

func (p listPosition) formatToken() string { return fmt.Sprintf("%d_%s", p.time.UnixMilli(), p.id) }

func parsePageToken(token string) (listPosition, error) {
	number, id, _ := strings.Cut(token, "_")
	milliseconds, err := strconv.ParseInt(number, 10, 64)
	if _, _, idErr := parseTaskID(a2a.TaskID(id)); err != nil || idErr != nil {
		return listPosition{}, fmt.Errorf("pageToken %.100q is not from an earlier response: %w", token, a2a.ErrInvalidParams)
	}
	return listPosition{time.UnixMilli(milliseconds), a2a.TaskID(id)}, nil
}

// ListTasks implements [a2asrv.RequestHandler].
func (h *handler) ListTasks(ctx context.Context, request *a2a.ListTasksRequest) (_ *a2a.ListTasksResponse, err error) {
	defer convertError(&err)
	caller, err := h.authenticate(ctx)
	if err = cmp.Or(err, checkHistoryLength(request.HistoryLength)); err != nil {
		return nil, err
	}
	response := &a2a.ListTasksResponse{Tasks: []*a2a.Task{}, PageSize: cmp.Or(request.PageSize, defaultPageSize)}
	if response.PageSize < 1 || response.PageSize > maxPageSize {
		return nil, fmt.Errorf("pageSize must be 1 to %d, got %d: %w", maxPageSize, request.PageSize, a2a.ErrInvalidParams)
	}
	page, totalSize, err := h.findTasks(ctx, caller, request, response.PageSize+1)
	if err != nil {
		return nil, err
	}
	if response.TotalSize = totalSize; len(page) > response.PageSize {
		page = page[:response.PageSize]
		response.NextPageToken = page[len(page)-1].formatToken()
	}
	for _, position := range page {
		dialogID, seq, _ := parseTaskID(position.id)
		t, err := readTask(ctx, h.server.DialogForCaller(caller, dialogID), seq)
		if errors.Is(err, a2a.ErrTaskNotFound) { // it has just been deleted
			continue
		} else if err != nil {
			return nil, err
		}
		task := t.getTask(request.HistoryLength)
		if !request.IncludeArtifacts {
			task.Artifacts = nil
		}
		response.Tasks = append(response.Tasks, task)
	}
	return response, nil
}

// findTasks returns up to limit matching tasks after the request's page token, and how many match in the dialogs that it has read.
func (h *handler) findTasks(ctx context.Context, caller acp.Caller, request *a2a.ListTasksRequest, limit int) (page []listPosition, matchCount int, err error) {
	var after listPosition
	if request.PageToken != "" {
		if after, err = parsePageToken(request.PageToken); err != nil {
			return nil, 0, err
		}
	}
	since := *cmp.Or(request.StatusTimestampAfter, &time.Time{})
	dialogCount := 0
	for info, err := range h.listContexts(ctx, caller, request.ContextID) {
		if err != nil {
			return nil, 0, err
		}
		if dialogCount++; dialogCount > countedDialogs {
			if latest := info.LastActivity.Add(clockTolerance); latest.Before(since) || len(page) == limit && latest.Before(page[limit-1].time) {
				break
			} else if after.id != "" && info.Created.After(after.time.Add(clockTolerance)) { // its tasks were on earlier pages
				continue
			}
		}
		tasks, err := h.summaries.listTasks(ctx, h.server.DialogForCaller(caller, info.ID))
		if isHidden(err) {
			continue
		} else if err != nil {
			return nil, 0, err
		}
		isPageFull := len(page) == limit
		for _, task := range tasks {
			if task.time.Before(since) || request.Status != a2a.TaskStateUnspecified && request.Status != task.state {
				continue
			}
			matchCount++
			if isPageFull && task.time.Before(page[limit-1].time) || after.id != "" && task.time.After(after.time) { // that saves formatting its ID
				continue
			}
			if position := (listPosition{task.time, formatTaskID(info.ID, task.seq)}); after.id == "" || position.compare(after) > 0 {
				page = append(page, position)
			}
		}
		slices.SortFunc(page, listPosition.compare)
		page = page[:min(len(page), limit)]
	}
	return page, matchCount, nil
}

// listContexts yields the caller's dialog for a context ID, or else all that are not archived, the newest activity first.
func (h *handler) listContexts(ctx context.Context, caller acp.Caller, contextID string) iter.Seq2[acp.DialogInfo, error] {
	return func(yield func(acp.DialogInfo, error) bool) {
		if contextID != "" {
			if _, info, err := h.findContext(ctx, caller, contextID); err != nil || !info.ID.IsZero() {
				yield(info, err)
			}
			return
		}
		for opts := (acp.ListOptions{Limit: countedDialogs}); ; {
			page, err := h.server.ListForCaller(ctx, caller, &opts)
			if err != nil {
				yield(acp.DialogInfo{}, err)
				return
			}
			for _, info := range page.Dialogs {
				if !yield(info, nil) {
					return
				}
			}
			if opts.Cursor = page.Next; opts.Cursor == "" {
				return
			}
		}
	}
}

// readIndex indexes the tasks that begin in a range of a log.
func readIndex(ctx context.Context, log logReader, r acp.Range) (*taskIndex, error) {
	index := newTaskIndex()
	for e, err := range log.History(ctx, r) {
		if err != nil {
			return nil, err
		}
		index.addEntry(e)
	}
	return index, nil
}
