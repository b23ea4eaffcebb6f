name: specaudit
description: Audit journals, or provoke faults in a program, with annotations and a job summary.

inputs:
  paths:
    description: The files, folders or globs to audit, one a line.
    default: ""
  provoke:
    description: A Python program to run under faults, with its arguments, split at white space.
    default: ""
  python:
    description: With provoke, the Python that has the program's dependencies. specaudit is added to it.
    default: python
  reset:
    description: With provoke, a shell command to run before each run.
    default: ""
  from:
    description: Read only this source (journal, record, temporal or otlp). By default each file tells its own.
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
    description: More options for the command, split at white space.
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
      if: inputs.provoke == ''
      uses: actions/setup-python@v6
      with:
        python-version: "3.13"
        update-environment: false

    - id: install
      name: Install specaudit from this action's own checkout
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        PROVOKE: ${{ inputs.provoke }}
        PROGRAMS_PYTHON: ${{ inputs.python }}
      run: |
        # -I, so that no module of the audited project stands in for one of Python's.
        if [ -n "$PROVOKE" ]; then
          # The recorder runs inside the program, so the two share an environment.
          installed=$("$PROGRAMS_PYTHON" -I -c 'import sys; print(sys.executable)')
          "$installed" -I -m pip --version > /dev/null 2>&1 || "$installed" -I -m ensurepip > /dev/null
        else
          venv=$(mktemp -d "$RUNNER_TEMP/specaudit.XXXXXX")
          "$PYTHON" -I -m venv "$venv"
          installed="$venv/bin/python"
          [ -x "$installed" ] || installed="$venv/Scripts/python"
        fi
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
        PROVOKE: ${{ inputs.provoke }}
        RESET: ${{ inputs.reset }}
        FROM: ${{ inputs.from }}
        BASELINE: ${{ inputs.baseline }}
        FAIL_ON: ${{ inputs.fail-on }}
        SARIF_FILE: ${{ inputs.sarif-file }}
        ARGS: ${{ inputs.args }}
      run: |
        options=(--format github --format "markdown=$GITHUB_STEP_SUMMARY")
        [ -z "$FROM" ] || options+=(--from "$FROM")
        [ -z "$RESET" ] || options+=(--reset "$RESET")
        [ -z "$BASELINE" ] || options+=(--baseline "$BASELINE")
        [ -z "$FAIL_ON" ] || options+=(--fail-on "$FAIL_ON")
        [ -z "$SARIF_FILE" ] || options+=(--format "sarif=$SARIF_FILE")
        set -f
        # shellcheck disable=SC2206
        options+=($ARGS)
        status=0
        if [ -n "$PROVOKE" ] && [ -n "$PATHS" ]; then
          echo "error: give either paths or provoke, in a step each" >&2
          status=2
        elif [ -n "$PROVOKE" ]; then
          # shellcheck disable=SC2086
          "$PYTHON" -I -m specaudit provoke "${options[@]}" -- $PROVOKE || status=$?
        else
          set +f
          shopt -s globstar 2> /dev/null || true
          IFS=$'\r\n'
          # shellcheck disable=SC2086
          "$PYTHON" -I -m specaudit check "${options[@]}" -- $PATHS || status=$?
        fi
        case $status in
          0) verdict=pass ;;
          1) verdict=fail ;;
          *) verdict=error ;;
        esac
        echo "verdict=$verdict" >> "$GITHUB_OUTPUT"
        exit $status
