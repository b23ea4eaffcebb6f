CREATE SCHEMA specaudit;
CREATE TABLE specaudit.journal (
    "position" bigint NOT NULL,
    id text NOT NULL,
    scope text,
    line text NOT NULL
);
CREATE VIEW specaudit.declarations AS
 SELECT journal."position",
    journal.line
   FROM specaudit.journal
  WHERE (journal.scope = ''::text);
CREATE TABLE specaudit.facts (
    name text NOT NULL,
    value bytea
);
ALTER TABLE specaudit.journal ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME specaudit.journal_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE specaudit.payloads (
    scope text,
    name bytea,
    value bytea
);
CREATE TABLE specaudit.scopes (
    name text NOT NULL,
    start bigint,
    stop bigint,
    winners text,
    earlier text
);
CREATE TABLE specaudit.unfinished (
    scope text NOT NULL,
    owner text,
    suspended integer,
    start bigint
);
CREATE TABLE specaudit.workers (
    id text NOT NULL,
    pid integer,
    renewed timestamp with time zone,
    lease interval
);
INSERT INTO specaudit.facts VALUES ('format', '\x02');
INSERT INTO specaudit.facts VALUES ('salt', '\x554e1d43f175032aaa25f66f01585980');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (1, 'header', NULL, '{"type":"journal","version":1,"source":"specaudit guard","blind_spots":["calls, reads and writes that did not go through the guard"],"origin":"ac95b9c51261413ab8fc8653fa5c598b","ts":1798908986.055841}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (2, '758808d3d7-1', '', '{"type":"register","ts":1798908986.071953,"effect":"unhold","class":"idempotent","key_ttl":86400.0}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (3, '758808d3d7-2', '', '{"type":"register","ts":1798908986.0725873,"effect":"hold","class":"compensable","compensator":"unhold","key_ttl":86400.0}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (4, '758808d3d7-3', '', '{"type":"register","ts":1798908986.0736914,"effect":"unlease","class":"idempotent","key_ttl":86400.0,"fenced":true}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (5, '758808d3d7-4', '', '{"type":"register","ts":1798908986.073934,"effect":"lease","class":"compensable","compensator":"unlease","key_ttl":86400.0}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (6, '758808d3d7-5', '', '{"type":"register","ts":1798908986.0750213,"effect":"unsandbox","class":"idempotent","key_ttl":86400.0}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (7, '758808d3d7-6', '', '{"type":"register","ts":1798908986.0752122,"effect":"sandbox","class":"compensable","compensator":"unsandbox","key_ttl":86400.0,"once_per":"branch"}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (8, '758808d3d7-7', '', '{"type":"register","ts":1798908986.0760984,"effect":"unensure","class":"idempotent","key_ttl":86400.0}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (9, '758808d3d7-8', '', '{"type":"register","ts":1798908986.0764847,"effect":"ensure","class":"compensable","compensator":"unensure","keyless":true}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (10, '758808d3d7-9', '', '{"type":"register","ts":1798908986.0772624,"effect":"notify","class":"idempotent","key_ttl":86400.0}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (11, '758808d3d7-10', '', '{"type":"register","ts":1798908986.0779471,"effect":"email","class":"deferred","key_ttl":86400.0}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (12, '758808d3d7-11', '', '{"type":"register","ts":1798908986.078881,"effect":"capture","class":"irreversible"}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (13, '758808d3d7-12', '', '{"type":"register","ts":1798908986.0802584,"effect":"search","class":"pure"}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (14, '758808d3d7-13', 'undecided', '{"type":"fork","unit":"undecided","ts":1798908986.0817509,"at":"<stdin>:31","branches":["A"],"reach":["unhold","hold","unlease","lease","unsandbox","sandbox","unensure","ensure","notify","email","search"]}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (15, '758808d3d7-14', 'undecided', '{"type":"effect","unit":"undecided","branch":"A","ts":1798908986.0826154,"at":"<stdin>:31","effect":"lease","intent":"car","args":"825091468518b17c","key":"9ea253863747fec9a88810a3cada9b52","id":"e758808d3d7-1","outcome":"unknown"}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (16, '758808d3d7-15', 'undecided', '{"type":"result","ts":1798908986.0844424,"of":"e758808d3d7-1","outcome":"ok","receipt":"guard:e758808d3d7-1"}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (17, '758808d3d7-16', 'suspended', '{"type":"fork","unit":"suspended","ts":1798908986.0853674,"at":"<stdin>:32","branches":["A"],"reach":["unhold","hold","unlease","lease","unsandbox","sandbox","unensure","ensure","notify","email","search"]}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (18, '758808d3d7-17', 'suspended', '{"type":"defer","unit":"suspended","branch":"A","ts":1798908986.0858605,"at":"<stdin>:32","effect":"email","intent":"notice","args":"f9adfbeb52fcd62d"}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (19, '758808d3d7-18', 'suspended', '{"type":"note","unit":"suspended","ts":1798908986.0864177,"origin":"suspended","text":"suspended is suspended"}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (20, '758808d3d7-19', 'merged', '{"type":"fork","unit":"merged","ts":1798908986.0905683,"at":"<stdin>:33","branches":["A"],"reach":["unhold","hold","unlease","lease","unsandbox","sandbox","unensure","ensure","notify","email","search"]}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (21, '758808d3d7-20', 'merged', '{"type":"defer","unit":"merged","branch":"A","ts":1798908986.0910134,"at":"<stdin>:33","effect":"email","intent":"notice","args":"3c01cb73769870bf"}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (22, '758808d3d7-21', 'merged', '{"type":"merge","unit":"merged","ts":1798908986.0914207,"at":"<stdin>:34","winners":["A"]}');
INSERT INTO specaudit.journal OVERRIDING SYSTEM VALUE VALUES (23, '758808d3d7-22', 'merged', '{"type":"effect","unit":"merged","branch":"A","ts":1798908986.0920002,"at":"<stdin>:33","effect":"email","intent":"notice","args":"3c01cb73769870bf","key":"3551b31013bc7f9dce54623f3f31ff3d","id":"e758808d3d7-2","outcome":"unknown"}');
INSERT INTO specaudit.payloads VALUES ('undecided', '\x5b5b22756e64656369646564222c226c65617365222c22636172225d2c2238323530393134363835313862313763225d', '\x8005950d000000000000008c09756e64656369646564942e');
INSERT INTO specaudit.payloads VALUES ('undecided', '\x65373538383038643364372d31', '\x80054b002e');
INSERT INTO specaudit.payloads VALUES ('suspended', '\x73757370656e73696f6e', '\x80059509000000000000004e2891947d9487942e');
INSERT INTO specaudit.payloads VALUES ('suspended', '\x746f7563686573', '\x80055d942e');
INSERT INTO specaudit.payloads VALUES ('suspended', '\x5b5b2273757370656e646564222c22656d61696c222c226e6f74696365225d2c2266396164666265623532666364363264225d', '\x8005950d000000000000008c0973757370656e646564942e');
INSERT INTO specaudit.payloads VALUES ('merged', '\x5b5b226d6572676564222c22656d61696c222c226e6f74696365225d2c2233633031636237333736393837306266225d', '\x8005950a000000000000008c066d6572676564942e');
INSERT INTO specaudit.scopes VALUES ('suspended', 0, 20, '[]', '');
INSERT INTO specaudit.scopes VALUES ('merged', 0, 24, '["A"]', '');
INSERT INTO specaudit.unfinished VALUES ('undecided', '758808d3d7', 0, 0);
INSERT INTO specaudit.unfinished VALUES ('suspended', '', 1, 0);
INSERT INTO specaudit.unfinished VALUES ('merged', '', 0, 0);
SELECT pg_catalog.setval('specaudit.journal_position_seq', 23, true);
ALTER TABLE ONLY specaudit.facts
    ADD CONSTRAINT facts_pkey PRIMARY KEY (name);
ALTER TABLE ONLY specaudit.journal
    ADD CONSTRAINT journal_id_key UNIQUE (id);
ALTER TABLE ONLY specaudit.journal
    ADD CONSTRAINT journal_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY specaudit.scopes
    ADD CONSTRAINT scopes_pkey PRIMARY KEY (name);
ALTER TABLE ONLY specaudit.unfinished
    ADD CONSTRAINT unfinished_pkey PRIMARY KEY (scope);
ALTER TABLE ONLY specaudit.workers
    ADD CONSTRAINT workers_pkey PRIMARY KEY (id);
CREATE INDEX journal_scope_position_idx ON specaudit.journal USING btree (scope, "position");
CREATE UNIQUE INDEX payloads_scope_sha256_idx ON specaudit.payloads USING btree (scope, sha256(name));
