"""The job database's format, as the steps that lead to it from an empty file.

Triggers keep the graph of jobs consistent, so that each change is one statement. These hold:

- `unmet` counts a job's dependencies that are not done. Only a job with none is started.
- No queued job depends on one that ended without a result. It is `failed` instead, and its
  `blocked_by` is the id of the job where the trouble began.
"""

APPLICATION_ID = int.from_bytes(b"dfjq")

WITHOUT_RESULT = "('failed', 'runaway', 'cancelled')"

# Values have tables of their own, as SQLite rewrites a whole row to change one column.
_JOBS = f"""
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE CHECK (id != '' AND id NOT GLOB '*[^0-9a-f]*'),
    status TEXT NOT NULL DEFAULT 'queued',
    target TEXT NOT NULL,
    retries INTEGER NOT NULL,
    timeout REAL,
    lease INTEGER NOT NULL DEFAULT 0,     -- Rises at each claim, and never falls.
    attempts INTEGER NOT NULL DEFAULT 0,
    failures INTEGER NOT NULL DEFAULT 0,  -- Attempts that raised.
    deaths INTEGER NOT NULL DEFAULT 0,    -- Workers that died while they held it.
    crashes INTEGER NOT NULL DEFAULT 0,   -- Deaths of a process that ran nothing else.
    submitted_at REAL NOT NULL, started_at REAL, finished_at REAL, not_before REAL,
    worker TEXT, run_id TEXT, progress TEXT, forecast TEXT, note TEXT, error TEXT, report TEXT
);
CREATE INDEX jobs_by_status ON jobs (status, number);
CREATE TABLE arguments (
    job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, data BLOB NOT NULL
);
CREATE TABLE results (
    job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE, stored_at REAL NOT NULL,
    data BLOB NOT NULL
);
CREATE TRIGGER a_result_ends_its_job AFTER INSERT ON results BEGIN
    UPDATE jobs SET status = 'done', finished_at = new.stored_at, forecast = NULL, error = NULL
    WHERE number = new.job;
END;
CREATE VIEW submissions AS
    SELECT id, target, retries, timeout, submitted_at, data
    FROM jobs JOIN arguments ON job = number;
CREATE TRIGGER submit INSTEAD OF INSERT ON submissions BEGIN
    INSERT INTO jobs (id, target, retries, timeout, submitted_at)
    VALUES (new.id, new.target, new.retries, new.timeout, new.submitted_at);
    INSERT INTO arguments VALUES (last_insert_rowid(), new.data);
END;
PRAGMA application_id = {APPLICATION_ID};
"""

_PIPELINES = f"""
ALTER TABLE jobs ADD name TEXT;
ALTER TABLE jobs ADD key TEXT;
ALTER TABLE jobs ADD priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD arguments TEXT NOT NULL DEFAULT '';
ALTER TABLE jobs ADD unmet INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD blocked_by TEXT;
CREATE UNIQUE INDEX jobs_by_key ON jobs (key) WHERE key IS NOT NULL;
CREATE INDEX ready_jobs ON jobs (priority DESC, number) WHERE status = 'queued' AND unmet = 0;
CREATE INDEX blocked_jobs ON jobs (blocked_by) WHERE blocked_by IS NOT NULL;
CREATE TABLE dependencies (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    needs INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    takes_result INTEGER NOT NULL,
    PRIMARY KEY (job, needs)
) WITHOUT ROWID;
CREATE INDEX dependents ON dependencies (needs);

-- An insert fails what is queued of job `number` and of all that wait for it, and blames `cause`.
CREATE VIEW blockages (number, cause) AS SELECT NULL, NULL WHERE false;
CREATE TRIGGER block INSTEAD OF INSERT ON blockages BEGIN
    UPDATE jobs SET status = 'failed', blocked_by = new.cause, not_before = NULL,
        (finished_at, error) = (
            SELECT max(cause.finished_at, jobs.submitted_at),
                'It waits for job ' || cause.id || coalesce(' (' || cause.name || ')', '')
                || CASE cause.status
                    WHEN 'failed' THEN ', which failed'
                    WHEN 'runaway' THEN ', which ran away'
                    ELSE ', which was cancelled'
                END || '. Retrying that job queues this one again.'
            FROM jobs AS cause WHERE cause.id = new.cause
        )
    WHERE number IN (
        WITH RECURSIVE waiting (number) AS (
            VALUES (new.number) UNION
            SELECT job FROM waiting CROSS JOIN dependencies ON needs = waiting.number
            CROSS JOIN jobs ON jobs.number = job WHERE status = 'queued'
        )
        SELECT number FROM waiting
    ) AND +status = 'queued';
END;

CREATE TRIGGER a_result_meets_dependencies AFTER INSERT ON results BEGIN
    UPDATE jobs SET unmet = unmet - 1
    WHERE number IN (SELECT job FROM dependencies WHERE needs = new.job);
END;
CREATE TRIGGER an_ending_blocks_dependents AFTER UPDATE OF status ON jobs
WHEN new.status IN {WITHOUT_RESULT} AND new.blocked_by IS NULL BEGIN
    INSERT INTO blockages VALUES (new.number, new.id);
END;
CREATE TRIGGER a_retry_frees_dependents AFTER UPDATE OF status ON jobs
WHEN old.status IN {WITHOUT_RESULT} AND new.status = 'queued' AND old.blocked_by IS NULL BEGIN
    UPDATE jobs SET status = 'queued', finished_at = NULL, error = NULL WHERE blocked_by = new.id;
    -- Some wait for a second job that has no result.
    INSERT INTO blockages
    SELECT DISTINCT needs, coalesce(needed.blocked_by, needed.id)
    FROM jobs AS freed CROSS JOIN dependencies ON job = freed.number
    CROSS JOIN jobs AS needed ON needed.number = needs
    WHERE freed.blocked_by = new.id AND needed.status IN {WITHOUT_RESULT};
    UPDATE jobs SET blocked_by = NULL WHERE blocked_by = new.id;
END;
-- A worker of format 1 may have had the file open since before the upgrade.
CREATE TRIGGER no_start_before_inputs BEFORE UPDATE OF status ON jobs
WHEN new.status = 'running' AND new.unmet > 0 BEGIN
    SELECT RAISE(ABORT, 'not so, but it was upgraded under this worker, which must be restarted');
END;

-- `after` is a JSON object. For the id of each dependency, it says whether its result is taken.
DROP VIEW submissions;
CREATE VIEW submissions (
    id, target, name, key, priority, retries, timeout, submitted_at, arguments, data, after
) AS SELECT {", ".join(["NULL"] * 11)} WHERE false;
CREATE TRIGGER submit INSTEAD OF INSERT ON submissions BEGIN
    INSERT INTO jobs (
        id, target, name, key, priority, retries, timeout, submitted_at, arguments, unmet
    ) VALUES (
        new.id, new.target, new.name, new.key, new.priority, new.retries, new.timeout,
        new.submitted_at, new.arguments,
        (
            SELECT count(*) FROM json_each(new.after) AS needed
            CROSS JOIN jobs ON jobs.id = needed.key WHERE status != 'done'
        )
    );
    INSERT INTO arguments VALUES (last_insert_rowid(), new.data);
    INSERT INTO dependencies SELECT last_insert_rowid(), number, needed.value
    FROM json_each(new.after) AS needed CROSS JOIN jobs ON jobs.id = needed.key;
    INSERT INTO blockages SELECT last_insert_rowid(), coalesce(blocked_by, jobs.id)
    FROM json_each(new.after) AS needed CROSS JOIN jobs ON jobs.id = needed.key
    WHERE status IN {WITHOUT_RESULT} LIMIT 1;
END;
"""

_STEPS = (_JOBS, _PIPELINES)

FORMAT_VERSION = len(_STEPS)


def upgrade_script(version: int) -> str:
    """The transaction that brings a file of this version, or with 0 an empty one, up to date."""
    steps = "".join(_STEPS[version:])
    first = "PRAGMA auto_vacuum = INCREMENTAL;" * (version == 0)
    return f"{first} BEGIN IMMEDIATE; {steps} PRAGMA user_version = {FORMAT_VERSION}; COMMIT;"
