name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1" # each Monday
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for PyTorch and vLLM, which take about 15 GB
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup

      - name: Test the locked releases
        if: github.event_name != 'schedule'
        run: .ci/run
      - name: Keep the docs site
        if: github.event_name != 'schedule'
        uses: actions/upload-artifact@v6
        with:
          name: site
          path: build/site

      - name: Test the newest release of every dependency
        if: github.event_name == 'schedule'
        run: pip install -c locks/venv.txt nox && nox -s newest
