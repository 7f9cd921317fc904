//! The installed skills, in a workspace's `.privos/` directory, which no room can write.

use std::{
    collections::BTreeMap,
    fs::{
        File, {self},
    },
    io::{
        Write, {self},
    },
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use harness_proto::{Error, ErrorContext, Result};
use serde::{Deserialize, Serialize};

use super::SkillsBundle;
use crate::util::{files, sha256};

const INSTALL_RECORD_FILE: &str = ".skills-manifest.json";
const SKILL_DIRECTORIES: [&str; 2] = ["skills", "skill-sdk"];
const STAGING_DIRECTORY: &str = ".staging";
const COMMITTED_DIRECTORY: &str = ".ready";
const SKILL_DIRECTORY_PLACEHOLDER: &str = "${PRIVOS_SKILL_DIR}";

/// The install policy for files of the installed bundle that the user has edited.
#[derive(Clone, Copy, PartialEq)]
pub enum EditedSkillFilePolicy {
    Refuse,
    Overwrite,
}

#[derive(Clone)]
pub struct SkillStore(pub PathBuf);

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SkillsInstallRecord {
    sandbox_version: String,
    files: BTreeMap<String, String>,
}

impl SkillStore {
    pub fn read_installed_bundle_version(&self) -> Option<String> {
        self.read_skills_install_record()
            .map(|record| record.sandbox_version)
    }

    /// Returns each skill's name and bundle version. The version is `None` for a user's own skill.
    pub fn list_skills(&self) -> Vec<(String, Option<String>)> {
        let record = self.read_skills_install_record().unwrap_or_default();
        let entries = fs::read_dir(self.0.join("skills"))
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.path().is_dir());
        let describe = |name: String| {
            let is_bundled = record
                .files
                .keys()
                .any(|path| path.starts_with(&format!("skills/{name}/")));
            (name, is_bundled.then(|| record.sandbox_version.clone()))
        };
        let mut skills: Vec<_> = entries
            .map(|entry| describe(entry.file_name().to_string_lossy().into()))
            .collect();
        skills.sort();
        skills
    }

    /// Installs `bundle`. The caller must ensure that no turn and no other install is running.
    pub fn install_skills_bundle(
        &self,
        bundle: &SkillsBundle,
        edited_files: EditedSkillFilePolicy,
    ) -> Result<()> {
        self.finish_or_discard_pending_install()?;
        let staging = self.0.join(STAGING_DIRECTORY);
        let edited = self
            .stage_skills_bundle(bundle, &staging)
            .context("Cannot prepare the skills")
            .inspect_err(|_| drop(files::remove_path_recursively(&staging)))?;
        if !edited.is_empty() && edited_files == EditedSkillFilePolicy::Refuse {
            files::remove_path_recursively(&staging)?;
            return Err(Error::busy(format!(
                "The update would overwrite locally edited files: {}",
                edited.join(", ")
            ))
            .with_hint("Keep a copy, then run `harnessctl skills update --force`."));
        }
        fs::rename(&staging, self.0.join(COMMITTED_DIRECTORY))
            .and_then(|()| fsync_path(&self.0))
            .context("Cannot install the skills")?;
        self.finish_or_discard_pending_install()
    }

    /// Completes a committed swap, and discards an uncommitted one. Each step is idempotent.
    pub fn finish_or_discard_pending_install(&self) -> Result<()> {
        let committed = self.0.join(COMMITTED_DIRECTORY);
        for name in SKILL_DIRECTORIES
            .iter()
            .chain([&INSTALL_RECORD_FILE])
            .filter(|name| committed.join(name).exists())
        {
            let swap = || {
                if fs::symlink_metadata(self.0.join(name)).is_ok() {
                    fs::rename(self.0.join(name), committed.join(format!("old{name}")))?;
                }
                fs::rename(committed.join(name), self.0.join(name))
                    .and_then(|()| fsync_path(&self.0))
            };
            swap().context("Cannot install the skills")?;
        }
        files::remove_path_recursively(&committed).and(files::remove_path_recursively(
            &self.0.join(STAGING_DIRECTORY),
        ))
    }

    fn read_skills_install_record(&self) -> Option<SkillsInstallRecord> {
        serde_json::from_str(
            &files::read_optional_text_file(&self.0.join(INSTALL_RECORD_FILE)).ok()??,
        )
        .ok()
    }

    /// Builds the new trees in `staging`, including the user's own files. Returns the edited files
    /// that the install would overwrite.
    fn stage_skills_bundle(
        &self,
        bundle: &SkillsBundle,
        staging: &Path,
    ) -> io::Result<Vec<String>> {
        let mut record = SkillsInstallRecord {
            sandbox_version: bundle.version.clone(),
            files: BTreeMap::new(),
        };
        SKILL_DIRECTORIES
            .iter()
            .try_for_each(|tree| fs::create_dir_all(staging.join(tree)))?;
        for (path, contents) in &bundle.files {
            let expanded = self.resolve_skill_directory(path).map(|directory| {
                String::from_utf8_lossy(contents).replace(SKILL_DIRECTORY_PLACEHOLDER, &directory)
            });
            let contents = expanded.as_ref().map_or(&contents[..], String::as_bytes);
            write_skill_file(&staging.join(path), contents)?;
            record
                .files
                .insert(path.clone(), sha256::compute_sha256_hex(contents));
        }
        write_skill_file(
            &staging.join(INSTALL_RECORD_FILE),
            &serde_json::to_vec_pretty(&record)?,
        )?;

        let old_record = self.read_skills_install_record().unwrap_or_default();
        let mut edited = Vec::new();
        for entry in SKILL_DIRECTORIES
            .iter()
            .map(|tree| self.0.join(tree))
            .filter(|tree| tree.exists())
            .flat_map(walkdir::WalkDir::new)
        {
            let file = entry?.path().to_owned();
            let Ok(relative) = file.strip_prefix(&self.0) else {
                continue;
            };
            if fs::symlink_metadata(&file)?.is_dir()
                || relative.iter().any(|part| part == "__pycache__")
            {
                continue;
            }
            let path = relative.to_string_lossy();
            let staged = staging.join(relative);
            if !old_record.files.contains_key(&*path) && !staged.exists() {
                staged
                    .parent()
                    .map_or(Ok(()), fs::create_dir_all)
                    .and_then(|()| fs::hard_link(&file, &staged))?;
            } else if ![&old_record, &record]
                .iter()
                .filter_map(|known| known.files.get(&*path))
                .any(|digest| self.installed_file_matches_digest(&path, digest))
            {
                edited.push(path.into());
            }
        }
        // Syncs after all writes, so that the file system can commit the writes together.
        let directories = walkdir::WalkDir::new(staging)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir());
        let written = record
            .files
            .keys()
            .map(String::as_str)
            .chain([INSTALL_RECORD_FILE])
            .map(|path| staging.join(path));
        written
            .chain(directories.map(|directory| directory.path().to_owned()))
            .try_for_each(|path| fsync_path(&path))?;
        Ok(edited)
    }

    /// Whether the installed file at `path` has the digest `expected_digest`.
    fn installed_file_matches_digest(&self, path: &str, expected_digest: &str) -> bool {
        fs::read(self.0.join(path))
            .is_ok_and(|contents| sha256::compute_sha256_hex(contents) == expected_digest)
    }

    /// If `path` is a `SKILL.md`, returns the absolute path of that skill's directory.
    fn resolve_skill_directory(&self, path: &str) -> Option<String> {
        let (name, _) = path
            .strip_prefix("skills/")
            .filter(|path| path.ends_with("/SKILL.md"))?
            .split_once('/')?;
        Some(self.0.join("skills").join(name).display().to_string())
    }
}

fn write_skill_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let is_script = path
        .extension()
        .is_some_and(|extension| ["js", "sh", "py"].iter().any(|script| extension == *script));
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    // Set after creation, so that the umask does not apply.
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(if is_script {
        0o755
    } else {
        0o644
    }))?;
    file.write_all(contents)
}

fn fsync_path(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
