# .github/workflows/specaudit.yml
name: specaudit
on: [pull_request, push]

permissions:
  contents: read

jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install pytest "git+https://github.com/OWNER/specaudit@REVISION"
      - run: python -m pytest --specaudit-journals journals
      - uses: OWNER/specaudit@REVISION
        if: ${{ !cancelled() }}
        with:
          paths: journals
