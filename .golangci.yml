version: "2"
run:
  allow-parallel-runners: true
linters:
  default: standard
  enable:
    - errorlint
    - misspell
    - nolintlint
    - unconvert
  settings:
    staticcheck:
      # The defaults, and QF1008: naming an embedded field often reads better.
      checks: [all, -ST1000, -ST1003, -ST1016, -ST1020, -ST1021, -ST1022, -QF1008]
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets:
      - std-error-handling
formatters:
  enable:
    - gofmt
