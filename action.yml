name: specaudit
description: Audit the journals of speculative agent runs, with annotations and a job summary.

inputs:
  paths:
    description: The files, folders or globs to audit, one a line.
    required: true
  from:
    description: The record's format (langgraph, temporal or otlp), if it is not a journal.
    default: ""
  baseline:
    description: A baseline file, if the configuration names none.
    default: ""
  fail-on:
    description: hazard or harm, to override the configuration.
    default: ""
  sarif-file:
    description: Also write SARIF to this file.
    default: ""
  args:
    description: More options for `specaudit check`, split at white space.
    default: ""
  working-directory:
    description: Where the paths and the configuration are looked for.
    default: .

outputs:
  verdict:
    description: pass, fail or error.
    value: ${{ steps.audit.outputs.verdict }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.13"
        update-environment: false

    - id: install
      name: Install specaudit from this action's own checkout
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        venv=$(mktemp -d "$RUNNER_TEMP/specaudit.XXXXXX")
        # -I, so that no module of the audited project stands in for one of Python's.
        "$PYTHON" -I -m venv "$venv"
        installed="$venv/bin/python"
        [ -x "$installed" ] || installed="$venv/Scripts/python"
        "$installed" -I -m pip install -q --disable-pip-version-check --no-compile "$GITHUB_ACTION_PATH"
        echo "python=$installed" >> "$GITHUB_OUTPUT"

    - id: audit
      name: Audit
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      # Inputs arrive as variables, so that none is ever read as shell code.
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        PATHS: ${{ inputs.paths }}
        FROM: ${{ inputs.from }}
        BASELINE: ${{ inputs.baseline }}
        FAIL_ON: ${{ inputs.fail-on }}
        SARIF_FILE: ${{ inputs.sarif-file }}
        ARGS: ${{ inputs.args }}
      run: |
        options=(--format github --format "markdown=$GITHUB_STEP_SUMMARY")
        [ -z "$FROM" ] || options+=(--from "$FROM")
        [ -z "$BASELINE" ] || options+=(--baseline "$BASELINE")
        [ -z "$FAIL_ON" ] || options+=(--fail-on "$FAIL_ON")
        [ -z "$SARIF_FILE" ] || options+=(--format "sarif=$SARIF_FILE")
        set -f
        # shellcheck disable=SC2206
        options+=($ARGS)
        set +f
        shopt -s globstar 2> /dev/null || true
        IFS=$'\r\n'
        status=0
        # shellcheck disable=SC2086
        "$PYTHON" -I -m specaudit check "${options[@]}" -- $PATHS || status=$?
        case $status in
          0) verdict=pass ;;
          1) verdict=fail ;;
          *) verdict=error ;;
        esac
        echo "verdict=$verdict" >> "$GITHUB_OUTPUT"
        exit $status
