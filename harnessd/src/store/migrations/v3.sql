-- When a schedule last ran, or was made.
ALTER TABLE schedules ADD COLUMN last_ms INTEGER NOT NULL DEFAULT 0;
UPDATE schedules SET last_ms = coalesce(
    (SELECT max(started_ms) FROM runs WHERE record ->> '$.task' = schedules.task),
    unixepoch() * 1000
);

CREATE INDEX runs_by_task ON runs (record ->> '$.task', started_ms);

-- A digest of how the proof failed when the owner rejected the task's proposal.
CREATE TABLE rejections (
    task TEXT PRIMARY KEY,
    failure TEXT NOT NULL
) STRICT;
