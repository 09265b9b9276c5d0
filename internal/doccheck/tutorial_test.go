package doccheck

import (
	"go/ast"
	"go/parser"
	"go/types"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// TestTutorialCompiles type-checks the reader's programs as they are at the end of each part.
// A listing replaces the file that its first line names.
func TestTutorialCompiles(t *testing.T) {
	text, err := os.ReadFile("../../docs/tutorial.md")
	require.NoError(t, err)
	c := newChecker(t, "os/signal")
	programs := map[string]map[string]*ast.File{"server": {}, "client": {}}
	for part := range strings.SplitSeq(string(text), "\n## ") {
		heading, _, _ := strings.Cut(part, "\n")
		for _, block := range goBlockPattern.FindAllStringSubmatch(part, -1) {
			name, _, _ := strings.Cut(strings.TrimPrefix(block[1], "// "), "\n")
			require.Contains(t, programs, path.Dir(name), heading)
			programs[path.Dir(name)][name], err = parser.ParseFile(c.files, name, block[1], 0)
			require.NoError(t, err, heading)
		}
		for directory, files := range programs {
			_, err := (&types.Config{Importer: c.importer}).Check(directory, c.files, slices.Collect(maps.Values(files)), nil)
			assert.NoError(t, err, heading)
		}
	}
	assert.Contains(t, programs["server"], "server/main.go")
	assert.Contains(t, programs["client"], "client/main.go")
}
