-- An agent with no row is stopped: its pairing was made by another program.
CREATE TABLE agents (
    id TEXT PRIMARY KEY,
    started INTEGER NOT NULL,
    ended_because TEXT
) STRICT;

-- Recent upgrade attempts by a digest of the token, so that restarts also keep to the hub's limit.
CREATE TABLE attempts (
    token_digest TEXT NOT NULL,
    at_ms INTEGER NOT NULL
) STRICT;

CREATE TABLE sessions (
    agent TEXT NOT NULL,
    session_key TEXT NOT NULL,
    acp_id TEXT NOT NULL,
    adapter TEXT,
    folder TEXT,
    prompted INTEGER NOT NULL,
    PRIMARY KEY (agent, session_key)
) STRICT;

-- Folders whose sessions were forgotten. An adopted session that names no folder is not reopened in one of these.
CREATE TABLE reset_folders (
    agent TEXT NOT NULL,
    folder TEXT NOT NULL,
    PRIMARY KEY (agent, folder)
) STRICT, WITHOUT ROWID;

-- Outlasts the turns below, so that pruning and keep-warm know rooms older than the history.
CREATE TABLE rooms (
    agent TEXT NOT NULL,
    room TEXT NOT NULL,
    session_key TEXT NOT NULL,
    last_turn_ms INTEGER NOT NULL,
    PRIMARY KEY (agent, room)
) STRICT, WITHOUT ROWID;

CREATE TABLE turns (
    id TEXT NOT NULL,
    agent TEXT NOT NULL,
    room TEXT NOT NULL,
    sender TEXT NOT NULL,
    asked TEXT NOT NULL,
    started_ms INTEGER NOT NULL,
    ended_ms INTEGER,
    status TEXT NOT NULL,
    error TEXT NOT NULL DEFAULT '',
    input_tokens INTEGER,
    output_tokens INTEGER,
    cost_usd REAL
) STRICT;
CREATE INDEX turns_running ON turns (agent, id) WHERE status = 'running';

CREATE TABLE events (
    at_ms INTEGER NOT NULL,
    agent TEXT NOT NULL,
    room TEXT NOT NULL,
    turn TEXT NOT NULL,
    kind TEXT NOT NULL,
    detail TEXT NOT NULL
) STRICT;
CREATE INDEX events_refused ON events (at_ms) WHERE kind = 'refused';
CREATE INDEX events_between_turns ON events (at_ms) WHERE kind = 'call' AND turn = '';

-- `shown` and `record` are the API's Proposal and Run as JSON.
CREATE TABLE proposals (
    id TEXT PRIMARY KEY,
    task TEXT NOT NULL UNIQUE,
    shown TEXT NOT NULL,
    payload TEXT NOT NULL
) STRICT;

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    started_ms INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    record TEXT NOT NULL
) STRICT;
CREATE INDEX runs_running ON runs (id) WHERE outcome = 'running';

CREATE TABLE schedules (
    task TEXT PRIMARY KEY,
    recurrence TEXT NOT NULL,
    file TEXT NOT NULL
) STRICT;
