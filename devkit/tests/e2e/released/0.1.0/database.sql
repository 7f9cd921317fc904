BEGIN TRANSACTION;
CREATE TABLE agents (
    id TEXT PRIMARY KEY,
    started INTEGER NOT NULL,
    ended_because TEXT
) STRICT;
INSERT INTO "agents" VALUES('quill',1,NULL);
CREATE TABLE attempts (
    token_digest TEXT NOT NULL,
    at_ms INTEGER NOT NULL
) STRICT;
INSERT INTO "attempts" VALUES('cbf7d915081df1296aa48d894cff19c04288c32c018c7a86f4f4e4adfa8d5a32',1799077826532);
CREATE TABLE events (
    at_ms INTEGER NOT NULL,
    agent TEXT NOT NULL,
    room TEXT NOT NULL,
    turn TEXT NOT NULL,
    kind TEXT NOT NULL,
    detail TEXT NOT NULL
) STRICT;
INSERT INTO "events" VALUES(1799077826665,'quill','a','turn-fe1466f92d39','refused','localhost:9 (the owner''s own machine is closed unless the owner allows it)');
CREATE TABLE proposals (
    id TEXT PRIMARY KEY,
    task TEXT NOT NULL UNIQUE,
    shown TEXT NOT NULL,
    payload TEXT NOT NULL
) STRICT;
INSERT INTO "proposals" VALUES('9bde8da1','t','{"agent":"","created_ms":1799077826443,"detail":"in @ROOT@/home: /usr/bin/cp @ROOT@/home/w/keep @ROOT@/home/w/copy\n","id":"9bde8da1","kind":"task","room":"","summary":"Repair it.","task":"t"}','{"task":{"version":1,"name":"t","goal":"","evidence":"","directory":"@ROOT@/home","actions":[],"reach":{"paths":["@ROOT@/home/w"],"read":[],"executables":["cp","mv","rm","ln","chmod","sleep"],"origins":[],"services":[]},"forbid":["elevation","login","restart","reboot"],"limits":{"seconds":300,"input-bytes":1048576,"output-bytes":65536},"proof":{"command":["test","-e","@ROOT@/home/w/copy"],"exit-code":0,"stdout-contains":"","files":[]},"policy":null,"source":"@ROOT@/home/task.json"},"path":"@PATH@","approved":[{"summary":"","actions":[{"executable":"cp","arguments":["@ROOT@/home/w/keep","@ROOT@/home/w/copy"],"workingDirectory":null,"paths":["@ROOT@/home/w/copy"],"origins":[],"capabilities":[]}]},"in @ROOT@/home: /usr/bin/cp @ROOT@/home/w/keep @ROOT@/home/w/copy\n"]}');
CREATE TABLE reset_folders (
    agent TEXT NOT NULL,
    folder TEXT NOT NULL,
    PRIMARY KEY (agent, folder)
) STRICT, WITHOUT ROWID;
CREATE TABLE rooms (
    agent TEXT NOT NULL,
    room TEXT NOT NULL,
    session_key TEXT NOT NULL,
    last_turn_ms INTEGER NOT NULL,
    PRIMARY KEY (agent, room)
) STRICT, WITHOUT ROWID;
INSERT INTO "rooms" VALUES('quill','a','key:a',1799077826669);
CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    started_ms INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    record TEXT NOT NULL
) STRICT;
INSERT INTO "runs" VALUES('03bcb712',1799077826383,'human-action-required','{"ended_ms":1799077826444,"fix":"See it with `harnessctl proposals show 9bde8da1`, then `approve` or `reject` it.","id":"03bcb712","outcome":"human-action-required","proposal":"9bde8da1","reason":"A proposal waits for you","started_ms":1799077826383,"steps":[{"command":["test","-e","@ROOT@/home/w/copy"],"created":[],"deleted":[],"exit_code":1,"kind":"verify","modified":[],"stderr":"","stdout":"","unlisted":0},{"command":["@ROOT@/home/.local/bin/harness"],"created":[],"deleted":[],"exit_code":0,"kind":"harness","modified":[],"stderr":"","stdout":"{\"actions\":[{\"arguments\":[\"@ROOT@/home/w/keep\",\"@ROOT@/home/w/copy\"],\"capabilities\":[],\"executable\":\"cp\",\"origins\":[],\"paths\":[\"@ROOT@/home/w/copy\"],\"workingDirectory\":null}],\"summary\":\"Repair it.\"}","unlisted":0}],"task":"t"}');
CREATE TABLE schedules (
    task TEXT PRIMARY KEY,
    recurrence TEXT NOT NULL,
    file TEXT NOT NULL
) STRICT;
INSERT INTO "schedules" VALUES('t','daily at 03:00','@ROOT@/home/task.json');
CREATE TABLE sessions (
    agent TEXT NOT NULL,
    session_key TEXT NOT NULL,
    acp_id TEXT NOT NULL,
    adapter TEXT,
    folder TEXT,
    prompted INTEGER NOT NULL,
    PRIMARY KEY (agent, session_key)
) STRICT;
INSERT INTO "sessions" VALUES('quill','key:a','0b9a5ac07418e241','claude','@ROOT@/home/privos-harness/quill/rooms/a',1);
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
INSERT INTO "turns" VALUES('turn-fe1466f92d39','quill','a','Room Owner','fetch it',1799077826567,1799077826668,'completed','',NULL,NULL,NULL);
INSERT INTO "turns" VALUES('turn-38347c297c3c','quill','a','Room Owner','report',1799077826669,1799077826670,'completed','',NULL,NULL,NULL);
CREATE INDEX turns_running ON turns (agent, id) WHERE status = 'running';
CREATE INDEX events_refused ON events (at_ms) WHERE kind = 'refused';
CREATE INDEX events_between_turns ON events (at_ms) WHERE kind = 'call' AND turn = '';
CREATE INDEX runs_running ON runs (id) WHERE outcome = 'running';
COMMIT;
PRAGMA user_version = 1;
