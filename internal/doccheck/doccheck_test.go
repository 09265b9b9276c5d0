package doccheck

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var goBlockPattern = regexp.MustCompile("(?sm)^```go\n(.*?)^```")

// readPages returns the text of each page of the manual.
func readPages(t *testing.T) map[string]string {
	texts := map[string]string{}
	for _, pattern := range []string{"../../*.md", "../../docs/*.md", "../../web/*.md"} {
		names, err := filepath.Glob(pattern)
		require.NoError(t, err)
		for _, name := range names {
			text, err := os.ReadFile(name)
			require.NoError(t, err)
			texts[name] = string(text)
		}
	}
	return texts
}

// A checker type-checks a piece of code among the imports and variables of testdata/context.go.
type checker struct {
	files    *token.FileSet
	imports  string
	context  *ast.File
	importer types.Importer
}

func newChecker(t *testing.T, extraPackages ...string) *checker {
	c := &checker{files: token.NewFileSet()}
	var err error
	c.context, err = parser.ParseFile(c.files, "testdata/context.go", nil, 0)
	require.NoError(t, err)
	list := exec.Command("go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}")
	list.Args = append(list.Args, extraPackages...)
	for _, spec := range c.context.Imports {
		path, _ := strconv.Unquote(spec.Path.Value)
		list.Args, c.imports = append(list.Args, path), c.imports+"import "+spec.Path.Value+";"
	}
	list.Stderr = os.Stderr
	out, err := list.Output()
	require.NoError(t, err)
	exports := map[string]string{}
	for line := range strings.Lines(string(out)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		exports[path] = file
	}
	c.importer = importer.ForCompiler(c.files, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	return c
}

// check takes declarations, or else statements. What is declared and not used is no fault in an excerpt.
func (c *checker) check(page string, line int, code string) error {
	at := fmt.Sprintf("\n//line %s:%d\n%s", page, line, code)
	file, err := parser.ParseFile(c.files, "", "package docs;"+c.imports+at, 0)
	if err != nil {
		file, err = parser.ParseFile(c.files, "", "package docs;"+c.imports+"func _() error {"+at+"\nreturn nil}", 0)
	}
	if err != nil {
		return err
	}
	var typeErrors []error
	config := types.Config{Importer: c.importer, Error: func(err error) {
		if text := err.Error(); !strings.Contains(text, "and not used") && !strings.Contains(text, "no new variables") {
			typeErrors = append(typeErrors, err)
		}
	}}
	_, _ = config.Check("docs", c.files, []*ast.File{c.context, file}, nil) // faults has them all
	return errors.Join(typeErrors...)
}

func TestCodeCompiles(t *testing.T) {
	c := newChecker(t)
	require.ErrorContains(t, c.check("wrong.md", 1, `_, err := d.Ask(ctx, "text")`), "acp.Content")
	blocks := 0
	for page, text := range readPages(t) {
		if filepath.Base(page) == "tutorial.md" { // its listings are whole files: see TestTutorialCompiles
			continue
		}
		for _, at := range goBlockPattern.FindAllStringSubmatchIndex(text, -1) {
			assert.NoError(t, c.check(page, strings.Count(text[:at[2]], "\n")+1, text[at[2]:at[3]]))
			blocks++
		}
	}
	assert.Greater(t, blocks, 10)
}

// removeCodeBlocks drops the code, in which a generic call looks like a link and a comment like a heading.
func removeCodeBlocks(text string) string {
	return regexp.MustCompile("(?sm)^```.*?^```").ReplaceAllString(text, "")
}

// listAnchors returns the fragment that GitHub derives from each heading of a page.
func listAnchors(text string) (anchors []string) {
	punctuation := regexp.MustCompile(`[^\pL\pN_ -]`)
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(removeCodeBlocks(text), -1) {
		anchors = append(anchors, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading[1]), ""), " ", "-"))
	}
	return anchors
}

func TestLinkTargetsExist(t *testing.T) {
	pages := readPages(t)
	anchors := map[string][]string{}
	for page, text := range pages {
		anchors[page] = listAnchors(text)
	}
	for page, text := range pages {
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]+))?\)`).FindAllStringSubmatch(removeCodeBlocks(text), -1) {
			target, fragment := page, link[2]
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			assert.NoError(t, err, page)
			if _, isPage := pages[target]; isPage && fragment != "" {
				assert.Contains(t, anchors[target], fragment, "%s links to %s", page, target)
			}
		}
	}
}
