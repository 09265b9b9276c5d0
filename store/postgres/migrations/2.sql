-- Commits lock this table first, so this order cannot deadlock with a running process.
LOCK TABLE acp_dialogs, acp_records, acp_items, acp_blobs, acp_owners, acp_format;

-- A process of the first release checks the format only when it starts. Without these
-- names it can neither read nor write a head or a blob.
ALTER TABLE acp_dialogs RENAME version TO head_version;
ALTER TABLE acp_blobs RENAME piece TO piece_index;
DROP FUNCTION IF EXISTS acp_commit, acp_remove_blobs;

-- An UPDATE can return only the new row, and the owner's total needs the change of size.
ALTER TABLE acp_dialogs ADD previous_size bigint;

-- Secondary indexes are partial, or the planner would read all of one to find a dialog in a table that was small when analyzed.
DROP INDEX acp_dialogs_by_owner;
CREATE INDEX acp_dialogs_by_owner ON acp_dialogs (owner, id) WHERE owner IS NOT NULL;

-- Purged dialogs that still have rows. Readers ignore those rows, and acp_purge deletes them in steps.
CREATE TABLE acp_purges (dialog uuid PRIMARY KEY);

-- These are not columns of acp_dialogs, where every update of a row would add to their index.
CREATE TABLE acp_index_keys (dialog uuid, name text COLLATE "C", rank bigint NOT NULL, PRIMARY KEY (dialog, name))
WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
INSERT INTO acp_index_keys SELECT id, 'migration', 1 FROM acp_dialogs;
CREATE INDEX acp_index_keys_by_rank ON acp_index_keys (name, rank, dialog) WHERE rank <> 0;

-- Any role may LISTEN and NOTIFY on any channel, so notices are encrypted with this key.
CREATE TABLE acp_notice_key (key bytea NOT NULL);
INSERT INTO acp_notice_key VALUES (sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())));

-- Setting it writes to the write-ahead log without a row lock or a dead row.
CREATE SEQUENCE acp_write_probe;

-- There are no policies, so only the owner has access, whatever is granted by default.
ALTER TABLE acp_format ENABLE ROW LEVEL SECURITY;
ALTER TABLE acp_dialogs ENABLE ROW LEVEL SECURITY;
ALTER TABLE acp_records ENABLE ROW LEVEL SECURITY;
ALTER TABLE acp_items ENABLE ROW LEVEL SECURITY;
ALTER TABLE acp_owners ENABLE ROW LEVEL SECURITY;
ALTER TABLE acp_blobs ENABLE ROW LEVEL SECURITY;
ALTER TABLE acp_purges ENABLE ROW LEVEL SECURITY;
ALTER TABLE acp_index_keys ENABLE ROW LEVEL SECURITY;
ALTER TABLE acp_notice_key ENABLE ROW LEVEL SECURITY;

-- The first statement waits for pieces that are being written, so that the second sees them.
CREATE FUNCTION acp_delete_blobs(id uuid, pattern text) RETURNS void LANGUAGE sql AS $delete$
	DELETE FROM acp_blobs WHERE dialog = id AND name LIKE pattern AND piece_index = 0;
	DELETE FROM acp_blobs WHERE dialog = id AND name LIKE pattern;
$delete$;

-- acp_purge deletes about budget bytes of a dialog's rows, and returns the remaining budget.
-- If that is not positive, the dialog is left in acp_purges. A row counts as 1000 bytes plus its value.
CREATE FUNCTION acp_purge(id uuid, budget bigint) RETURNS bigint LANGUAGE plpgsql AS $purge$
DECLARE
	r record;
BEGIN
	PERFORM FROM acp_purges WHERE dialog = id FOR UPDATE; -- before any of its rows, to avoid deadlocks
	<<deletion>>
	BEGIN
		EXIT deletion WHEN budget <= 0;

		FOR r IN SELECT seq, octet_length(data) AS size FROM acp_records WHERE dialog = id ORDER BY seq LOOP
			budget := budget - r.size - 1000;
			EXIT WHEN budget <= 0;
		END LOOP;
		IF FOUND THEN
			DELETE FROM acp_records WHERE dialog = id AND seq <= r.seq;
		END IF;
		EXIT deletion WHEN budget <= 0;

		FOR r IN SELECT key, octet_length(value) AS size FROM acp_items WHERE dialog = id ORDER BY key LOOP
			budget := budget - r.size - 1000;
			EXIT WHEN budget <= 0;
		END LOOP;
		IF FOUND THEN
			DELETE FROM acp_items WHERE dialog = id AND key <= r.key;
		END IF;
		EXIT deletion WHEN budget <= 0;

		FOR r IN SELECT name, piece_index, octet_length(data) AS size FROM acp_blobs WHERE dialog = id ORDER BY name, piece_index LOOP
			budget := budget - r.size - 1000;
			IF budget <= 0 THEN
				DELETE FROM acp_blobs WHERE dialog = id AND (name, piece_index) <= (r.name, r.piece_index);
				EXIT deletion;
			END IF;
		END LOOP;
		PERFORM acp_delete_blobs(id, '%');

		DELETE FROM acp_purges WHERE dialog = id;
		RETURN budget;
	END;
	INSERT INTO acp_purges VALUES (id) ON CONFLICT DO NOTHING;
	RETURN budget;
END
$purge$;

-- acp_commit applies a batch of writes, and returns for each whether the version was as expected.
-- Each group of arrays is a table, or NULL if that is empty: starting a statement costs as much as several rows.
-- Records, items and index keys name their write by its position.
--
-- The writes come sorted by id. The store's settings leave the planner one way to join, a lookup for each
-- write in turn, so all replicas lock rows in the same order, whatever the statistics say. Joins
-- use = ANY, because for = the planner would also consider reading all of a table that was small when analyzed.
CREATE FUNCTION acp_commit(
	format integer, lazy boolean, purge_budget bigint,
	ids uuid[], expects bigint[], versions bigint[], dues bigint[], sizes bigint[], owners text[], states bytea[],
	purges boolean[], drop_belows bigint[], drop_froms bigint[],
	record_writes integer[], record_seqs bigint[], record_data bytea[],
	item_writes integer[], item_keys bytea[], item_values bytea[], removal_writes integer[], removal_keys bytea[],
	index_writes integer[], index_names text[], index_ranks bigint[]
) RETURNS boolean[] LANGUAGE plpgsql
AS $commit$
DECLARE
	applied boolean[] := array_fill(false, ARRAY[cardinality(ids)]);
	changed_owners text[];
	added_dialogs bigint[];
	added_sizes bigint[];
	stored_format integer;
	has_purges boolean;
	w record;
BEGIN
	IF lazy THEN
		SET LOCAL synchronous_commit = off;
	ELSIF current_setting('synchronous_commit') = 'off' THEN
		SET LOCAL synchronous_commit = on;
	END IF;

	IF 0 = ANY (expects) THEN
		FOR w IN
			INSERT INTO acp_dialogs
			SELECT id, version, due, size, owner, state
			FROM unnest(ids, expects, versions, dues, sizes, owners, states) AS u (id, expect, version, due, size, owner, state)
			WHERE expect = 0
			ON CONFLICT DO NOTHING
			RETURNING array_position(ids, id) AS n, owner, size
		LOOP
			applied[w.n] := true;
			changed_owners := changed_owners || w.owner;
			added_dialogs := added_dialogs || (versions[w.n] <> 0)::integer;
			added_sizes := added_sizes || w.size;
		END LOOP;
	END IF;
	FOR w IN
		UPDATE acp_dialogs SET head_version = versions[n], due = dues[n], size = sizes[n], state = states[n], previous_size = size
		FROM (SELECT generate_series(1, cardinality(ids)) AS n) AS u
		WHERE id = ANY (ARRAY[ids[n]]) AND head_version = nullif(expects[n], 0)
		RETURNING n, owner, head_version AS version, size - previous_size AS added_size
	LOOP
		applied[w.n] := true;
		IF w.version = 0 OR w.added_size <> 0 THEN
			changed_owners := changed_owners || w.owner;
			added_dialogs := added_dialogs || -(w.version = 0)::integer;
			added_sizes := added_sizes || w.added_size;
		END IF;
	END LOOP;

	-- The heads are locked now, so this sees every purge and migration that came before.
	SELECT version, EXISTS (SELECT FROM acp_purges) INTO stored_format, has_purges FROM acp_format;
	IF stored_format IS DISTINCT FROM format THEN
		RAISE 'the store has format %, and this program knows only format %: upgrade the program', stored_format, format;
	END IF;

	IF true = ANY (purges) OR 0 <> ANY (drop_belows) OR 0 <> ANY (drop_froms) THEN
		FOR i IN 1 .. cardinality(ids) LOOP
			CONTINUE WHEN NOT applied[i];
			IF purges[i] THEN
				purge_budget := acp_purge(ids[i], purge_budget);
				has_purges := has_purges OR purge_budget <= 0;
				DELETE FROM acp_index_keys WHERE dialog = ids[i];
				DELETE FROM acp_dialogs WHERE id = ids[i] AND head_version = 0;
			END IF;
			IF drop_belows[i] <> 0 THEN
				DELETE FROM acp_records WHERE dialog = ids[i] AND seq < drop_belows[i];
			END IF;
			IF drop_froms[i] <> 0 THEN
				DELETE FROM acp_records WHERE dialog = ids[i] AND seq >= drop_froms[i];
			END IF;
		END LOOP;
	END IF;

	IF has_purges THEN -- an unfinished purge would delete new rows too
		PERFORM acp_purge(dialog, 1::bigint << 62) FROM (
			SELECT dialog FROM acp_purges
			WHERE dialog = ANY (ARRAY(SELECT ids[n] FROM unnest(record_writes || item_writes) AS n WHERE applied[n]))
			FOR UPDATE
		) AS unfinished;
	END IF;

	IF record_writes IS NOT NULL THEN
		INSERT INTO acp_records
		SELECT ids[n], seq, data FROM (SELECT unnest(record_writes), unnest(record_seqs), unnest(record_data)) AS u (n, seq, data) WHERE applied[n];
	END IF;
	IF removal_writes IS NOT NULL THEN
		DELETE FROM acp_items USING (SELECT unnest(removal_writes), unnest(removal_keys)) AS u (n, k)
		WHERE applied[n] AND dialog = ANY (ARRAY[ids[n]]) AND key = k;
	END IF;
	IF item_writes IS NOT NULL THEN
		INSERT INTO acp_items
		SELECT ids[n], k, v FROM (SELECT unnest(item_writes), unnest(item_keys), unnest(item_values)) AS u (n, k, v) WHERE applied[n]
		ON CONFLICT (dialog, key) DO UPDATE SET value = excluded.value;
	END IF;

	IF 0 = ANY (index_ranks) THEN
		FOR i IN 1 .. cardinality(index_writes) LOOP
			CONTINUE WHEN index_ranks[i] <> 0 OR NOT applied[index_writes[i]];
			DELETE FROM acp_index_keys WHERE dialog = ids[index_writes[i]] AND name = index_names[i];
		END LOOP;
	END IF;
	IF 0 <> ANY (index_ranks) THEN
		INSERT INTO acp_index_keys
		SELECT ids[n], k, r FROM unnest(index_writes, index_names, index_ranks) AS u (n, k, r) WHERE applied[n] AND r <> 0
		ON CONFLICT (dialog, name) DO UPDATE SET rank = excluded.rank;
	END IF;

	IF changed_owners IS NOT NULL THEN
		INSERT INTO acp_owners AS o
		SELECT owner, sum(dialogs), sum(size) FROM unnest(changed_owners, added_dialogs, added_sizes) AS u (owner, dialogs, size)
		GROUP BY owner ORDER BY owner
		ON CONFLICT (owner) DO UPDATE SET dialogs = o.dialogs + excluded.dialogs, size = o.size + excluded.size;
		DELETE FROM acp_owners WHERE owner = ANY (changed_owners) AND dialogs = 0;
	END IF;
	RETURN applied;
END
$commit$;
