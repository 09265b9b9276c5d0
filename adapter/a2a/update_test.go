package acpa2a

import (
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2aevent"
	"github.com/stretchr/testify/require"
)

func TestUpdaterAgreesWithTheLibraryAndKeepsEarlierVersions(t *testing.T) {
	var updater taskUpdater
	random := rand.New(rand.NewPCG(1, 2))
	expected, actual := []*a2a.Task{{ID: "task"}}, []*a2a.Task{{ID: "task"}}
	for i := range 200 {
		update := &a2a.TaskArtifactUpdateEvent{TaskID: "task", Append: random.IntN(10) > 0, Artifact: &a2a.Artifact{
			ID: a2a.ArtifactID(strconv.Itoa(random.IntN(2))), Parts: a2a.ContentParts{a2a.NewTextPart(strconv.Itoa(i))}, Metadata: map[string]any{strconv.Itoa(i % 3): i},
		}}
		source := max(0, len(actual)-1-random.IntN(20)/19) // sometimes not the newest version
		expectedTask, expectedErr := a2aevent.ApplyShallowUpdate(expected[source], update)
		actualTask, err := updater.applyUpdate(actual[source], update)
		require.Equal(t, expectedErr, err)
		if err == nil {
			expected, actual = append(expected, expectedTask), append(actual, actualTask)
		}
	}
	require.Greater(t, len(actual), 100)
	require.Equal(t, expected, actual)
}
