package sqlite

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"

	"github.com/acp/acp"
)

// A key seals what a dialog stores, so that a purge can make all of it unreadable.
//
// Deleting is not enough: when SQLite rebalances a table it leaves copies of rows in the unused
// part of a page, where not even secure_delete finds them. The table of keys never rebalances,
// because its rows are only appended, or overwritten with as many bytes. So each key is stored once.
//
// This hides nothing from someone who can read the file before the purge.
type key struct{ block cipher.Block }

const keySize = 16

func parseKey(secret []byte) (key, error) {
	if len(secret) != keySize {
		return key{}, acp.ErrDamaged
	}
	block, err := aes.NewCipher(secret)
	return key{block}, err
}

// seal returns a random counter block, and plain in AES-CTR, for the next statement on c.
func (k key) seal(c *conn, plain []byte) []byte {
	sealed := c.allocateParameter(aes.BlockSize + len(plain))
	return k.encrypt(sealed, plain)
}

// sealInPlace is seal that overwrites plain if that has the capacity, which saves a copy of a large record.
func (k key) sealInPlace(c *conn, plain []byte) []byte {
	if cap(plain) < aes.BlockSize+len(plain) {
		return k.seal(c, plain)
	}
	sealed := plain[:aes.BlockSize+len(plain)]
	copy(sealed[aes.BlockSize:], plain)
	return k.encrypt(sealed, sealed[aes.BlockSize:])
}

// encrypt fills sealed with a random IV and the ciphertext of plain.
func (k key) encrypt(sealed, plain []byte) []byte {
	_, _ = rand.Read(sealed[:aes.BlockSize]) // it never fails
	cipher.NewCTR(k.block, sealed[:aes.BlockSize]).XORKeyStream(sealed[aes.BlockSize:], plain)
	return sealed
}

// open undoes seal, in place.
func (k key) open(sealed []byte) []byte {
	if len(sealed) <= aes.BlockSize {
		return nil
	}
	plain := sealed[aes.BlockSize:]
	cipher.NewCTR(k.block, sealed[:aes.BlockSize]).XORKeyStream(plain, plain)
	return plain
}

// newKey stores a new key in a free row of keys, and returns the row.
func newKey(c *conn) (int64, key, error) {
	var n int64
	secret := make([]byte, keySize)
	_, _ = rand.Read(secret)
	k, err := parseKey(secret)
	if err == nil {
		err = c.scanRow("SELECT n FROM keys INDEXED BY free_keys WHERE key = "+noKey, nil, &n)
	}
	if err != nil {
		return 0, k, err
	}
	if n != 0 {
		return n, k, c.exec("UPDATE keys SET key = ? WHERE n = ?", secret, n)
	}
	result, err := c.execResult("INSERT INTO keys (key) VALUES (?)", secret)
	if err != nil {
		return 0, k, err
	}
	n, err = result.LastInsertId()
	return n, k, err
}

// rewriteKeysAfterVacuum rebuilds the table of keys if the schema version has changed. A VACUUM
// without secure_delete, as for a backup, leaves copies of keys in the unused part of its pages.
func rewriteKeysAfterVacuum(c *conn) error {
	var unchanged int64
	if err := c.scanRow("SELECT 1 FROM key_rewrite JOIN pragma_schema_version USING (schema_version)", nil, &unchanged); err != nil || unchanged != 0 {
		return err
	}
	return c.transactWrite(func() error {
		return c.execScript(`CREATE TEMP TABLE saved_keys AS SELECT * FROM keys;
			DELETE FROM keys;
			INSERT INTO keys SELECT * FROM saved_keys ORDER BY n;
			DROP TABLE saved_keys;
			UPDATE key_rewrite SET schema_version = (SELECT * FROM pragma_schema_version)`)
	})
}
