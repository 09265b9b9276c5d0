package acpa2a

import (
	"slices"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2aevent"
)

// A taskUpdater is [a2aevent.ApplyShallowUpdate] for the successive versions of one task.
// That function copies all parts of an artifact for each chunk, which is quadratic in the length of an answer.
type taskUpdater struct {
	buffers map[a2a.ArtifactID]partBuffer
}

// A partBuffer has the parts of the newest version of an artifact, with capacity for more.
type partBuffer struct {
	artifact *a2a.Artifact
	parts    a2a.ContentParts
}

// applyUpdate returns the next version of task. It changes neither task nor update.
func (u *taskUpdater) applyUpdate(task *a2a.Task, update a2a.Event) (*a2a.Task, error) {
	chunk, isChunk := update.(*a2a.TaskArtifactUpdateEvent)
	index := slices.IndexFunc(task.Artifacts, func(artifact *a2a.Artifact) bool { return isChunk && chunk.Append && artifact.ID == chunk.Artifact.ID })
	if index < 0 {
		return a2aevent.ApplyShallowUpdate(task, update)
	}
	previous := task.Artifacts[index]
	emptied, emptiedArtifact := *task, *previous
	emptied.Artifacts = slices.Clone(task.Artifacts)
	emptied.Artifacts[index], emptiedArtifact.Parts = &emptiedArtifact, nil
	updated, err := a2aevent.ApplyShallowUpdate(&emptied, update)
	if err != nil {
		return nil, err
	}
	parts := slices.Clip(previous.Parts)
	if buffer := u.buffers[previous.ID]; buffer.artifact == previous {
		parts = buffer.parts
	} else if u.buffers == nil {
		u.buffers = map[a2a.ArtifactID]partBuffer{}
	}
	artifact := updated.Artifacts[index]
	parts = append(parts, artifact.Parts...)
	artifact.Parts, u.buffers[previous.ID] = slices.Clip(parts), partBuffer{artifact, parts}
	return updated, nil
}
