repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter, as CI runs them
        entry: make lint
        language: system
        pass_filenames: false
        always_run: true
