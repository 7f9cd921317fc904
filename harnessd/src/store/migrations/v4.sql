-- `history` looks up the turn of each push.
CREATE INDEX turns_by_id ON turns (agent, id);

-- A push that changes protected files. `is_approved` is NULL until the owner decides.
CREATE TABLE push_proposals (
    id TEXT PRIMARY KEY,
    push TEXT NOT NULL UNIQUE,
    created_ms INTEGER NOT NULL,
    shown TEXT NOT NULL,
    conversation TEXT NOT NULL,
    is_approved INTEGER
) STRICT;

-- A session expires `history-days` after its last use. Existing sessions count from the upgrade.
ALTER TABLE sessions ADD COLUMN last_used_ms INTEGER NOT NULL DEFAULT 0;
UPDATE sessions SET last_used_ms = unixepoch() * 1000;

-- The owner of each object on the hub that a call can address by id. `room` is NULL for a post of
-- the daemon.
CREATE TABLE hub_objects (
    agent TEXT NOT NULL,
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    room TEXT,
    created_ms INTEGER NOT NULL,
    PRIMARY KEY (agent, kind, id)
) STRICT, WITHOUT ROWID;

-- The key of a thread that has a directory of its own, or ''. In `rooms`, `room` is then ROOM/THREAD.
ALTER TABLE turns ADD COLUMN thread TEXT NOT NULL DEFAULT '';
ALTER TABLE events ADD COLUMN thread TEXT NOT NULL DEFAULT '';

-- The daemon's undelivered posts, as JSON. The three tables share one sequence of ids.
CREATE TABLE outbox_posts (id INTEGER PRIMARY KEY, agent TEXT NOT NULL, post TEXT NOT NULL) STRICT;
-- The SHA-256 digest of each deduplication key.
CREATE TABLE outbox_keys (id INTEGER PRIMARY KEY, agent TEXT NOT NULL, digest TEXT NOT NULL) STRICT;
-- Text for the start of a scope's next prompt.
CREATE TABLE agent_notices (
    id INTEGER PRIMARY KEY,
    agent TEXT NOT NULL,
    scope TEXT NOT NULL,
    text TEXT NOT NULL,
    created_ms INTEGER NOT NULL
) STRICT;

-- The failures that persist until the owner acts.
CREATE TABLE conditions (
    agent TEXT NOT NULL,
    kind TEXT NOT NULL,
    inputs_digest TEXT NOT NULL,
    message TEXT NOT NULL,
    hint TEXT,
    raised_ms INTEGER NOT NULL,
    expires_ms INTEGER,
    PRIMARY KEY (agent, kind, inputs_digest)
) STRICT, WITHOUT ROWID;

-- The digest of each shell command that the owner approved for a whole conversation.
CREATE TABLE approved_commands (
    agent TEXT NOT NULL,
    session TEXT NOT NULL,
    digest TEXT NOT NULL,
    created_ms INTEGER NOT NULL,
    PRIMARY KEY (agent, session, digest)
) STRICT, WITHOUT ROWID;

-- The refused destinations that were posted to the owner.
CREATE TABLE refused_hosts (
    agent TEXT NOT NULL,
    id TEXT NOT NULL,
    room TEXT NOT NULL,
    scope TEXT NOT NULL,
    destination TEXT NOT NULL,
    is_allowed INTEGER NOT NULL,
    created_ms INTEGER NOT NULL,
    PRIMARY KEY (agent, id)
) STRICT, WITHOUT ROWID;

-- The pull requests that the daemon follows or has followed. `record` is JSON.
CREATE TABLE pull_requests (
    agent TEXT NOT NULL,
    scope TEXT NOT NULL,
    repository TEXT NOT NULL,
    number INTEGER NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (agent, scope, repository, number)
) STRICT;
