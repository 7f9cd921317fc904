//! The API key in a vendor's settings file. The file can have many megabytes and is read for each
//! turn and each status, so the file is parsed again only after a change.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufReader, Read},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use serde_json::value::RawValue;

use crate::secrets::Secret;

const MAX_SETTINGS_BYTES: u64 = 64 << 20;
/// A second write within this time of the first could leave a file's timestamps unchanged.
const TIMESTAMP_GRANULARITY: Duration = Duration::from_secs(2);

/// A file's inode and change time.
type FileFingerprint = (u64, i64, i64);
type CachedKeys = BTreeMap<SettingsKeyLocation, (FileFingerprint, Option<Secret>)>;

static CACHED_KEYS: Mutex<CachedKeys> = Mutex::new(BTreeMap::new());

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SettingsKeyLocation {
    pub file: PathBuf,
    pub field: &'static str,
}

impl SettingsKeyLocation {
    /// Blocks on file I/O.
    pub fn read_key(&self) -> Option<String> {
        let file = File::open(&self.file).ok()?;
        let metadata = file.metadata().ok()?;
        let fingerprint = (metadata.ino(), metadata.ctime(), metadata.ctime_nsec());
        let lock_cache = || CACHED_KEYS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, key)) = lock_cache()
            .get(self)
            .filter(|entry| entry.0 == fingerprint)
        {
            return key.as_ref().map(|key| key.expose_plaintext().into());
        }
        let is_settled = SystemTime::now()
            .duration_since(metadata.modified().ok()?)
            .is_ok_and(|age| age > TIMESTAMP_GRANULARITY);
        let key = self.parse_key(file);
        if is_settled {
            lock_cache().insert(self.clone(), (fingerprint, key.clone().map(Into::into)));
        }
        key
    }

    fn parse_key(&self, file: File) -> Option<String> {
        let mut fields: BTreeMap<String, Box<RawValue>> =
            serde_json::from_reader(BufReader::new(file.take(MAX_SETTINGS_BYTES))).ok()?;
        serde_json::from_str::<String>(fields.remove(self.field)?.get())
            .ok()
            .filter(|key| !key.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_key_after_file_change_is_read_again() {
        let directory = tempfile::tempdir().unwrap();
        let location = SettingsKeyLocation {
            file: directory.path().join("settings"),
            field: "key",
        };
        let replace_file = |contents: &str| {
            let file = tempfile::NamedTempFile::new_in(&directory).unwrap();
            std::fs::write(&file, contents).unwrap();
            file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            file.persist(&location.file).unwrap();
        };
        replace_file(r#"{"key": "made-up-first-key"}"#);
        assert_eq!(location.read_key().unwrap(), "made-up-first-key");
        assert!(CACHED_KEYS.lock().unwrap().contains_key(&location));
        assert_eq!(location.read_key().unwrap(), "made-up-first-key");
        replace_file("{}");
        assert_eq!(location.read_key(), None);
    }
}
