-- The tables of the first release. Its functions are omitted, because the next migration replaces them.
CREATE TABLE acp_format (version integer NOT NULL);
INSERT INTO acp_format VALUES (0);

-- Every write leaves a dead row here, so vacuum goes by their number and not by the table's size.
CREATE TABLE acp_dialogs (
	id      uuid PRIMARY KEY,
	version bigint NOT NULL,
	due     bigint NOT NULL, -- Unix milliseconds, or 0
	size    bigint NOT NULL,
	owner   text COLLATE "C" NOT NULL,
	state   bytea
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
CREATE INDEX acp_dialogs_by_owner ON acp_dialogs (owner, id);
CREATE INDEX acp_dialogs_by_due ON acp_dialogs (due, id) WHERE due <> 0;

CREATE TABLE acp_records (dialog uuid, seq bigint, data bytea NOT NULL, PRIMARY KEY (dialog, seq));
CREATE TABLE acp_items (dialog uuid, key bytea, value bytea NOT NULL, PRIMARY KEY (dialog, key));
CREATE TABLE acp_owners (owner text COLLATE "C" PRIMARY KEY, dialogs bigint NOT NULL, size bigint NOT NULL);
CREATE TABLE acp_blobs (dialog uuid, name text COLLATE "C", piece bigint, data bytea NOT NULL, PRIMARY KEY (dialog, name, piece));

-- Compressing a large value takes longer than writing it.
ALTER TABLE acp_records ALTER data SET STORAGE EXTERNAL;
ALTER TABLE acp_items ALTER value SET STORAGE EXTERNAL;
ALTER TABLE acp_blobs ALTER data SET STORAGE EXTERNAL;
