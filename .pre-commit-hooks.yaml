- id: specaudit
  name: specaudit
  description: Audit the journals of speculative agent runs.
  # pre-commit passes only the files that changed.
  entry: specaudit check --partial
  language: python
  files: (?i)\.jsonl(\.gz|\.zst)?$
  require_serial: true
