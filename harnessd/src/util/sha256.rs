//! SHA-256 digests. Their text forms are stored in file names and records, and must not change.

use sha2::{Digest, Sha256};

/// The number of hexadecimal digits that [`compute_short_sha256_hex`] returns.
const SHORT_HEX_LENGTH: usize = 16;

/// Computes a digest of input that arrives in parts.
#[derive(Default)]
pub struct Sha256Hasher(Sha256);

impl Sha256Hasher {
    pub fn update(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.update(bytes);
    }

    /// Returns the digest as 64 lowercase hexadecimal digits.
    pub fn into_hex(self) -> String {
        hex::encode(self.0.finalize())
    }
}

/// Returns the digest of `bytes` as 64 lowercase hexadecimal digits.
pub fn compute_sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    let mut hasher = Sha256Hasher::default();
    hasher.update(bytes);
    hasher.into_hex()
}

/// Returns a prefix of [`compute_sha256_hex`], for names that need no collision resistance.
pub fn compute_short_sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    compute_sha256_hex(bytes)[..SHORT_HEX_LENGTH].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sha256_standard_vector_matches() {
        assert_eq!(
            compute_sha256_hex("abc"),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
        );
        assert_eq!(compute_short_sha256_hex("abc"), "ba7816bf8f01cfea");
    }
}
