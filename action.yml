name: gradproof
description: Stop the merge on a wrong gradient, a refuted claim or a stale report.
inputs:
  working-directory:
    description: The folder that holds checks/.
    default: .
  install:
    description: Install this version of gradproof with pip. Set to "false" if the project already has it.
    default: "true"
  build:
    description: Run `gradproof build --check`. Set to "false" if the project has no formulas.
    default: "true"
  effort:
    description: quick or thorough. Overrides pyproject.toml.
    default: ""
  require-devices:
    description: Devices on which a check must pass, such as "cuda". Overrides pyproject.toml.
    default: ""
  pytest-args:
    description: Further arguments for pytest.
    default: ""
runs:
  using: composite
  # Inputs reach the shell as variables, so that they are never read as script.
  steps:
    - if: inputs.install != 'false'
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - if: inputs.build != 'false'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      run: python -m gradproof build --check
    - if: ${{ !cancelled() }}
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        EFFORT: ${{ inputs.effort }}
        DEVICES: ${{ inputs.require-devices }}
        ARGS: ${{ inputs.pytest-args }}
      run: |
        export PYTEST_ADDOPTS="${PYTEST_ADDOPTS:-} $ARGS"
        python -m gradproof check ${EFFORT:+--effort "$EFFORT"} ${DEVICES:+--require-devices "$DEVICES"}
