"""General tools asking two of our questions, in simplified form and with no validation.

1. Which intents were sent under more than one key?
2. Which reads saw a version that a rolled-back branch wrote?
"""

from benchmarks.measure import PYTHON

_JQ = """
[inputs | select(.type == "effect" or .type == "write" or .type == "read" or .type == "rollback")
 | {type, who: "\\(.unit) \\(.branch)", intent: "\\(.unit) \\(.effect) \\(.intent)", key,
    value: "\\(.resource) \\(.version)"}]
| (map(select(.type == "rollback") | {key: .who, value: true}) | from_entries) as $lost
| (map(select(.type == "write" and $lost[.who]) | {key: .value, value: true}) | from_entries)
  as $aborted
| (map(select(.type == "effect" and .key)) | group_by(.intent)
   | map(select(map(.key) | unique | length > 1)) | length),
  (map(select(.type == "read" and $aborted[.value] and ($lost[.who] | not))) | length)
"""

_DUCKDB = """
import duckdb, sys
names = "type unit branch effect intent key resource version".split()
db = duckdb.connect()
db.execute(
    "CREATE TABLE e AS FROM read_ndjson(?, columns = ?)",
    [sys.argv[1], dict.fromkeys(names, "VARCHAR")],
)
print(db.sql('''
    SELECT count(*) FROM (SELECT 1 FROM e WHERE type = 'effect'
    GROUP BY unit, effect, intent HAVING count(DISTINCT key) > 1)''').fetchall())
print(db.sql('''
    WITH lost AS (SELECT DISTINCT unit, branch FROM e WHERE type = 'rollback'),
    aborted AS (SELECT resource, version FROM e JOIN lost USING (unit, branch) WHERE type = 'write')
    SELECT count(*) FROM e SEMI JOIN aborted USING (resource, version)
    ANTI JOIN lost USING (unit, branch) WHERE type = 'read' ''').fetchall())
"""


def jq(path):
    return ["jq", "-n", _JQ, path]


def duckdb(path):
    return [PYTHON, "-c", _DUCKDB, path]
