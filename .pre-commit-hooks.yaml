- id: gradproof-build
  name: gradproof build --check
  description: Fail if reference/ or reports/ is stale, or a claim is not proved.
  entry: gradproof build --check
  # The project's own gradproof: another version may generate other files.
  language: system
  pass_filenames: false
  # A filter on file names would miss a deleted formula.
  always_run: true
