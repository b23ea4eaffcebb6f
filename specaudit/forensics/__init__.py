"""The answers of `plan` and `trace`, as plain data: repairs in words, and stories."""
