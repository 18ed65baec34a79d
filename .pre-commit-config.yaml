# The quick part of `nox -s lint`. mypy and import-linter need PyTorch, so they run only there.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        types: [python]
        additional_dependencies: &ruff ["ruff==0.17.8"] # as in locks/lint.txt
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        types_or: [python, markdown]
        additional_dependencies: *ruff
