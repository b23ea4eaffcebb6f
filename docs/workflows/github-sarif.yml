# .github/workflows/specaudit.yml, with code scanning alerts too
name: specaudit
on: [pull_request, push]

permissions:
  contents: read
  security-events: write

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
      - id: specaudit
        uses: OWNER/specaudit@REVISION
        if: ${{ !cancelled() }}
        with:
          paths: journals
          sarif-file: specaudit.sarif
      # An incomplete audit is not uploaded: it would close the alerts that it did not get to.
      - uses: github/codeql-action/upload-sarif@v4
        if: ${{ !cancelled() && contains(fromJSON('["pass", "fail"]'), steps.specaudit.outputs.verdict) }}
        with:
          sarif_file: specaudit.sarif
