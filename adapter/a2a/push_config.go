package acpa2a

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/acp/acp"
)

// Push configurations have credentials, so they are in the dialog's private state and not in its log.

const (
	// pushStateKey is true in a dialog that has had a configuration. It also starts the keys of the tasks.
	pushStateKey       = "a2a.push"
	maxPushConfigs     = 10
	maxPushConfigBytes = 8 << 10
)

func formatPushKey(taskKey string) string {
	return fmt.Sprintf("%s/%.16x", pushStateKey, sha256.Sum256([]byte(taskKey)))
}

func readPushConfigs(ctx context.Context, d *acp.ServerDialog, taskKey string) ([]a2a.PushConfig, error) {
	return d.GetState[[]a2a.PushConfig](ctx, formatPushKey(taskKey))
}

func removePushConfig(configs []a2a.PushConfig, id string) []a2a.PushConfig {
	return slices.DeleteFunc(configs, func(config a2a.PushConfig) bool { return config.ID == id })
}

// savePushConfig adds a configuration, or replaces the one with its ID. The default ID depends on the content, so a repetition adds nothing.
func savePushConfig(ctx context.Context, d *acp.ServerDialog, taskKey string, config a2a.PushConfig) (*a2a.PushConfig, error) {
	if config.ID == "" {
		config.ID = fmt.Sprintf("%.16x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", config.URL, config.Token, formatAuthorization(&config))))
	}
	if err := d.SetState(ctx, pushStateKey, true); err != nil {
		return nil, toPublicError(err)
	}
	isFull := false
	err := d.UpdateState(ctx, formatPushKey(taskKey), func(configs []a2a.PushConfig) []a2a.PushConfig {
		configs = removePushConfig(configs, config.ID)
		if isFull = len(configs) >= maxPushConfigs; isFull {
			return configs
		}
		return append(configs, config)
	})
	if err == nil && isFull {
		return nil, fmt.Errorf("a task may have %d push configurations: %w", maxPushConfigs, a2a.ErrInvalidParams)
	}
	return &config, toPublicError(err)
}

// toPublicError hides an error from the agent's side of a dialog, unless it is a refusal: it may describe the store.
func toPublicError(err error) error {
	if _, isRefusal := errors.AsType[*acp.Error](err); err == nil || isRefusal {
		return err
	}
	return acp.ErrUnavailable
}

// CreateTaskPushConfig implements [a2asrv.RequestHandler].
func (h *handler) CreateTaskPushConfig(ctx context.Context, config *a2a.PushConfig) (_ *a2a.PushConfig, err error) {
	defer convertError(&err)
	t, err := h.openTask(ctx, config.TaskID)
	if err != nil {
		return nil, err
	}
	if err := h.opts.Pusher.checkConfig(config); err != nil {
		return nil, err
	}
	return savePushConfig(ctx, h.server.Dialog(t.info.ID), t.getRecord().inputKey, *config)
}

// ListTaskPushConfigs implements [a2asrv.RequestHandler]. A task has so few that they are always one page.
func (h *handler) ListTaskPushConfigs(ctx context.Context, request *a2a.ListTaskPushConfigRequest) (_ *a2a.ListTaskPushConfigResponse, err error) {
	defer convertError(&err)
	t, err := h.openTask(ctx, request.TaskID)
	if err != nil {
		return nil, err
	}
	configs, err := readPushConfigs(ctx, h.server.Dialog(t.info.ID), t.getRecord().inputKey)
	if err != nil {
		return nil, toPublicError(err)
	}
	response := &a2a.ListTaskPushConfigResponse{Configs: []*a2a.PushConfig{}}
	for _, config := range configs {
		config.TaskID = request.TaskID
		response.Configs = append(response.Configs, &config)
	}
	return response, nil
}

// GetTaskPushConfig implements [a2asrv.RequestHandler].
func (h *handler) GetTaskPushConfig(ctx context.Context, request *a2a.GetTaskPushConfigRequest) (*a2a.PushConfig, error) {
	list, err := h.ListTaskPushConfigs(ctx, &a2a.ListTaskPushConfigRequest{TaskID: request.TaskID})
	if err != nil {
		return nil, err
	}
	for _, config := range list.Configs {
		if config.ID == request.ID {
			return config, nil
		}
	}
	return nil, fmt.Errorf("the task has no push configuration %.100q: %w", request.ID, a2a.ErrTaskNotFound)
}

// DeleteTaskPushConfig implements [a2asrv.RequestHandler].
func (h *handler) DeleteTaskPushConfig(ctx context.Context, request *a2a.DeleteTaskPushConfigRequest) (err error) {
	defer convertError(&err)
	t, err := h.openTask(ctx, request.TaskID)
	if err != nil {
		return err
	}
	return toPublicError(h.server.Dialog(t.info.ID).UpdateState(ctx, formatPushKey(t.getRecord().inputKey), func(configs []a2a.PushConfig) []a2a.PushConfig {
		return removePushConfig(configs, request.ID)
	}))
}
