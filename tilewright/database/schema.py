"""The tables of a tuning database. docs/database.md describes them for users of plain SQL."""

from .tables import TABLES

APPLICATION_ID = 0x54575254
"""The bytes `TWRT`, which tell our files from other SQLite databases."""

FORMAT = 2

_MEASUREMENT = """
    id TEXT NOT NULL UNIQUE,
    key INTEGER NOT NULL REFERENCES keys,
    schedule TEXT NOT NULL,
    seconds REAL,
    ratio REAL,
    samples TEXT NOT NULL DEFAULT '[]',
    anchor_samples TEXT NOT NULL DEFAULT '[]',
    anchor_version INTEGER NOT NULL,
    generator_version INTEGER NOT NULL,
    code_hash TEXT,
    workspace_bytes INTEGER,
    machine TEXT NOT NULL,
    created TEXT NOT NULL
"""

FORMAT_1 = (
    """CREATE TABLE keys (
        key INTEGER PRIMARY KEY,
        workload TEXT NOT NULL,
        target TEXT NOT NULL,
        threads INTEGER NOT NULL,
        cache TEXT NOT NULL,
        UNIQUE (workload, target, threads, cache)
    )""",
    "CREATE TABLE machines (machine TEXT PRIMARY KEY, description TEXT NOT NULL)",
    f"""CREATE TABLE trials ({_MEASUREMENT},
        status TEXT NOT NULL,
        detail TEXT NOT NULL,
        strategy TEXT NOT NULL,
        searched_within INTEGER
    )""",
    f"CREATE TABLE retimings ({_MEASUREMENT}, status TEXT NOT NULL, detail TEXT NOT NULL)",
    f"""CREATE TABLE promotions ({_MEASUREMENT},
        objective TEXT NOT NULL,
        max_workspace INTEGER,
        default_ratio REAL,
        trials INTEGER NOT NULL,
        replaces TEXT NOT NULL,
        model TEXT NOT NULL DEFAULT ''
    )""",
    """CREATE TABLE uses (
        id TEXT NOT NULL UNIQUE,
        key INTEGER NOT NULL REFERENCES keys,
        count INTEGER NOT NULL,
        name TEXT NOT NULL,
        created TEXT NOT NULL
    )""",
    "CREATE INDEX trials_by_key ON trials (key)",
    "CREATE INDEX trials_by_workspace ON trials (key, workspace_bytes, searched_within)",
    "CREATE INDEX trials_by_time ON trials (created, id)",
    "CREATE INDEX retimings_by_key ON retimings (key)",
    "CREATE INDEX promotions_by_key ON promotions (key)",
    "CREATE VIEW log AS SELECT * FROM keys JOIN trials USING (key)",
    # Of the promotions that no other replaces, the best by a ranking that no order of merging can change.
    """CREATE VIEW contenders AS
        SELECT * FROM promotions AS own WHERE model = '' AND NOT EXISTS (
            SELECT 1 FROM promotions AS later, json_each(later.replaces)
            WHERE later.key = own.key AND json_each.value = own.id
        )""",
    """CREATE VIEW winners AS
        SELECT * FROM keys JOIN promotions AS own USING (key) WHERE own.id = (
            SELECT id FROM contenders AS rival
            WHERE rival.key = own.key AND rival.objective = own.objective
                AND rival.max_workspace IS own.max_workspace
            ORDER BY rival.ratio IS NULL, rival.anchor_version DESC, rival.ratio, rival.id LIMIT 1
        )""",
    # What timing a whole model chose for it alone. Of one key's, the latest holds.
    """CREATE VIEW overrides AS
        SELECT * FROM keys JOIN promotions AS own USING (key) WHERE model != '' AND NOT EXISTS (
            SELECT 1 FROM promotions AS later
            WHERE later.key = own.key AND later.model = own.model AND later.objective = own.objective
                AND later.max_workspace IS own.max_workspace AND (later.created, later.id) > (own.created, own.id)
        )""",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
"""The statements that make a database of the first format. A new one starts so, and is then migrated like any other."""

LATER_TABLES = {
    # What the spec of a user's own kernel does not say. Format 1 has this table only if it has such a kernel.
    "kernels": "(workload TEXT PRIMARY KEY, flops INTEGER NOT NULL)",
    **{name: table.definition for name, table in TABLES.items()},
}
"""The definitions of the tables that format 2 adds, by name. It changes nothing else."""

RECORD_TABLES = ("trials", "retimings", "promotions", "uses")
KEY_COLUMNS = ("workload", "target", "threads", "cache")


def counts_within(cap: str) -> str:
    """SQL for whether a trial counts for a goal with this cap: it fits, and came from no narrower search."""
    return f"coalesce(workspace_bytes <= {cap}, 1) AND coalesce(searched_within >= {cap}, searched_within IS NULL)"
