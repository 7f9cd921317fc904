-- The command that would allow what was refused.
ALTER TABLE events ADD COLUMN remedy TEXT NOT NULL DEFAULT '';
UPDATE events
SET remedy = 'harnessctl rooms allow ' || room || ' ' || substr(detail, 1, instr(detail, ' ') - 1) || ' --agent ' || agent
WHERE kind = 'refused' AND instr(detail, ':') BETWEEN 1 AND instr(detail, ' ');

CREATE INDEX events_stopped ON events (at_ms) WHERE kind = 'stopped';
CREATE INDEX events_pushed ON events (at_ms) WHERE kind = 'push';

-- These ids are of the owner's own Goose state. In a room's state they would name other conversations.
DELETE FROM sessions WHERE adapter = 'goose';

ALTER TABLE sessions ADD COLUMN in_clone INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN preamble TEXT;
ALTER TABLE sessions ADD COLUMN cost_usd REAL;

ALTER TABLE turns ADD COLUMN sender_id TEXT NOT NULL DEFAULT '';
ALTER TABLE turns ADD COLUMN sender_username TEXT NOT NULL DEFAULT '';
ALTER TABLE turns ADD COLUMN cache_read_tokens INTEGER;
ALTER TABLE turns ADD COLUMN cache_write_tokens INTEGER;
ALTER TABLE turns ADD COLUMN reply TEXT NOT NULL DEFAULT '';

-- The day is the machine's own.
CREATE TABLE spending (
    day TEXT NOT NULL,
    agent TEXT NOT NULL,
    room TEXT NOT NULL,
    sender_id TEXT NOT NULL,
    sender TEXT NOT NULL,
    input INTEGER NOT NULL,
    output INTEGER NOT NULL,
    cache_read INTEGER NOT NULL,
    cache_write INTEGER NOT NULL,
    PRIMARY KEY (day, agent, room, sender_id)
) STRICT, WITHOUT ROWID;
