# The tools come from uv.lock, so that a commit is held to the same versions as CI.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: uv run ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: uv run ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: uv run mypy, language: system, files: ^packages/.*\.pyi?$, pass_filenames: false }
