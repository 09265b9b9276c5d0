package postgres

import (
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/acp/acp"
	"github.com/acp/acp/internal/pgtest"
	"github.com/acp/acp/store/internal/disktest"
)

func TestHealthFailsOnAFullDisk(t *testing.T) {
	t.Parallel()
	disktest.Run(t, 32<<20, func(disk disktest.Disk) {
		db := pgtest.NewCluster(t)
		db.CreateDatabase("small", disk.Directory)
		s, w := open(t, strings.Replace(db.URL, "/postgres?", "/small?", 1)), nextWrite(&acp.Head{ID: acp.NewADID()})
		requireUsable(t, s)
		w.Records = []acp.Record{{Seq: 1, Data: make([]byte, 1<<20)}}

		free := disk.Fill()
		err := commitOne(t.Context(), s, w)
		require.ErrorContains(t, err, "No space left")
		require.ErrorIs(t, err, syscall.ENOSPC)
		require.ErrorContains(t, checkHealth(t, s), "No space left")
		free()
		require.NoError(t, checkHealth(t, s))
		require.NoError(t, commitOne(t.Context(), s, w))
	})
}
