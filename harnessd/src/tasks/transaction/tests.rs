//! Seeded property tests of whole transactions, with a concurrent writer and kills.

use std::{
    cell::Cell,
    fs,
    io::Write,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    rc::Rc,
};

use proptest::prelude::*;

use super::{
    backup::PreAttemptFileBackup,
    commit::{FAULT_HOOK, FileCommitOutcome},
    store::TaskRunUndoStore,
    view::{StagedFilesystemView, StagingLayerKind},
};
use crate::{
    sandbox::launcher::overlay::SubstituteMountSource,
    tasks::definition::deadline::TaskRunDeadline,
    workspace::directory::force_remove_directory_tree,
};

const RUN_ID: &str = "run";
const OWNER_TEXT: &str = "OWNER-WORK";

type DirectoryTreeContents = Vec<(PathBuf, u32, Vec<u8>)>;

/// Returns the path, mode and contents of each entry under `root`. Shares no code with the commit.
fn read_directory_tree_contents(root: &Path) -> DirectoryTreeContents {
    let describe_entry = |entry: walkdir::DirEntry| {
        let contents = match fs::read_link(entry.path()) {
            Ok(target) => target.as_os_str().as_bytes().into(),
            Err(_) => fs::read(entry.path()).unwrap_or_default(),
        };
        let mode = entry.path().symlink_metadata().unwrap().mode();
        (
            entry.path().strip_prefix(root).unwrap().into(),
            mode,
            contents,
        )
    };
    let entries = walkdir::WalkDir::new(root).sort_by_file_name().into_iter();
    entries.map(Result::unwrap).map(describe_entry).collect()
}

/// Generates a shell script of file commands, many of which fail.
fn generate_file_mutation_script() -> impl Strategy<Value = String> {
    let path = "(a/|b/|a/b/)?[abx]";
    let command =
        (0_usize..13, path, path, "[a-c]{0,2}").prop_map(|(kind, first, second, text)| {
            let commands = [
                format!("printf '{text}' >{first}"),
                format!("printf '{text}' >>x"),
                format!("printf '{text}' >{first}$(printf '\\377')"),
                format!("mkdir -p {first}"),
                format!("rm -rf {first}"),
                format!("mv {first} {second}"),
                format!("cp -a {first} {second}"),
                format!("ln -sfn missing/{text} {first}"),
                format!("rm -rf {first}; echo >{first}"),
                format!("chmod 500 {first}"),
                format!("chmod 751 {first}"),
                format!("truncate -s 1 {first}"),
                "chmod 555 .".into(),
            ];
            commands[kind].clone()
        });
    prop::collection::vec(command, 1..10).prop_map(|commands| commands.join("\n"))
}

fn run_shell_script(directory: &Path, script: &str) {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script])
        .current_dir(directory)
        .stderr(Stdio::null())
        .status()
        .unwrap();
}

/// Runs `operation`, and calls `fault` at fault point `index`. Returns `None` after a simulated
/// kill.
fn run_with_injected_fault<T>(
    index: usize,
    mut fault: impl FnMut() + 'static,
    operation: impl FnOnce() -> T,
) -> Option<T> {
    let mut indices = 0..;
    FAULT_HOOK.set(Box::new(move || {
        if indices.next() == Some(index) {
            fault();
        }
    }));
    let output = catch_unwind(AssertUnwindSafe(operation));
    FAULT_HOOK.set(Box::new(|| ()));
    match output {
        Err(panic) if !panic.is::<SimulatedKill>() => resume_unwind(panic),
        output => output.ok(),
    }
}

struct SimulatedKill;

fn simulate_kill() {
    resume_unwind(Box::new(SimulatedKill));
}

struct FileTransactionFixture {
    root: PathBuf,
    reach: PathBuf,
    store: TaskRunUndoStore,
    deadline: TaskRunDeadline,
}

impl FileTransactionFixture {
    fn new(script: &str) -> Self {
        // As in the daemon, modes apply even to root.
        #[cfg(target_os = "linux")]
        crate::sandbox::launcher::drop_linux_capabilities().unwrap();
        // Use tmpfs, where fsync is fast.
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir());
        let root = directory.unwrap().keep().canonicalize().unwrap();
        let reach = root.join("reach");
        fs::create_dir_all(reach.join("a/b")).unwrap();
        run_shell_script(&reach, &format!("echo old | tee x >a/x\n{script}"));
        Self {
            store: TaskRunUndoStore::new(&root, Vec::new()),
            deadline: TaskRunDeadline::new(600, &Default::default()),
            reach,
            root,
        }
    }

    /// Runs `script` in a new view, and returns the view and the resulting tree.
    fn run_script_in_private_view(
        &self,
        script: &str,
    ) -> (StagedFilesystemView, DirectoryTreeContents) {
        let directory = self.store.allocate_staging_directory_path().unwrap();
        let roots = [(self.reach.clone(), StagingLayerKind::Copy)];
        let mut view =
            StagedFilesystemView::create_staged_view(directory, &roots, &[], &self.deadline)
                .unwrap();
        let SubstituteMountSource::Path(copy) = view.list_mount_sources().remove(0).1 else {
            panic!("expected a copy");
        };
        run_shell_script(&copy, script);
        view.scan_newly_changed_paths(&self.deadline).unwrap();
        (view, read_directory_tree_contents(&copy))
    }

    /// Returns whether the commit was applied and confirmed.
    fn commit_staged_changes(&self, view: &StagedFilesystemView) -> bool {
        let commit = view.build_commit_from_staged_changes(
            self.store.locate_run_undo_directory(RUN_ID),
            &self.deadline,
        );
        match view
            .commit_to_live_files(commit.unwrap(), &self.deadline)
            .unwrap()
        {
            FileCommitOutcome::Committed(mut commit) => {
                commit.mark_commit_permanent().map(|()| true).unwrap()
            }
            FileCommitOutcome::Conflict(_) => false,
        }
    }

    fn undo_run_file_changes(&self) {
        let record = self.store.load_undo_record(RUN_ID).unwrap();
        record.map(|record| record.undo_file_changes().unwrap());
    }

    fn roll_back_unfinished_runs(&self) {
        self.store
            .list_runs_needing_rollback()
            .iter()
            .for_each(|_| self.undo_run_file_changes());
    }

    fn create_backup(&self) -> PreAttemptFileBackup {
        let roots = std::slice::from_ref(&self.reach);
        PreAttemptFileBackup::create_full_backup(
            self.store.locate_run_undo_directory(RUN_ID),
            roots,
            &[],
            &self.deadline,
        )
        .unwrap()
    }
}

impl Drop for FileTransactionFixture {
    fn drop(&mut self) {
        force_remove_directory_tree(&self.root).unwrap();
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..crate::testing::create_proptest_config() })]

    #[test]
    fn commit_killed_anywhere_recovers_to_old_or_new_tree(
        initial in generate_file_mutation_script(),
        changes in generate_file_mutation_script(),
        kill_indices in [0_usize..40, 0_usize..20, 0_usize..20, 0_usize..20],
    ) {
        let fixture = FileTransactionFixture::new(&initial);
        let old_tree = read_directory_tree_contents(&fixture.reach);
        let (view, new_tree) = fixture.run_script_in_private_view(&changes);
        prop_assert_eq!(&read_directory_tree_contents(&fixture.reach), &old_tree);
        let commit = || fixture.commit_staged_changes(&view);
        if let Some(is_committed) = run_with_injected_fault(kill_indices[0], simulate_kill, commit) {
            prop_assert!(is_committed);
            fixture.roll_back_unfinished_runs();
            prop_assert_eq!(&read_directory_tree_contents(&fixture.reach), &new_tree);
            // Skip the first fault point: the undo is not yet recorded there.
            run_with_injected_fault(kill_indices[1] + 1, simulate_kill, || fixture.undo_run_file_changes());
        }
        for index in &kill_indices[2..] {
            run_with_injected_fault(*index, simulate_kill, || fixture.roll_back_unfinished_runs());
        }
        fixture.roll_back_unfinished_runs();
        prop_assert_eq!(read_directory_tree_contents(&fixture.reach), old_tree);
        prop_assert!(fixture.store.list_undoable_runs().is_empty());
    }

    #[test]
    fn commit_with_concurrent_writer_loses_no_write(
        changes in generate_file_mutation_script(),
        file in "(a/)?[xy]",
        write_index in 0_usize..10,
        saves_by_rename: bool,
    ) {
        let fixture = FileTransactionFixture::new("");
        let old_tree = read_directory_tree_contents(&fixture.reach);
        let (view, _) = fixture.run_script_in_private_view(&format!("echo new | tee x >a/x\n{changes}"));
        let has_written = Rc::new(Cell::new(false));
        let (flag, path) = (has_written.clone(), fixture.reach.join(&file));
        let temporary = fixture.root.join("editor-save");
        let write = move || {
            let written = if saves_by_rename {
                fs::write(&temporary, OWNER_TEXT).and_then(|()| fs::rename(&temporary, &path))
            } else {
                let opened = fs::File::options().create(true).append(true).open(&path);
                opened.and_then(|mut opened| opened.write_all(OWNER_TEXT.as_bytes()))
            };
            flag.set(written.is_ok());
        };
        let is_committed = run_with_injected_fault(write_index, write, || fixture.commit_staged_changes(&view));
        prop_assume!(has_written.get());
        let contents = fs::read_to_string(fixture.reach.join(&file)).unwrap_or_default();
        prop_assert!(contents.ends_with(OWNER_TEXT), "{:?}", read_directory_tree_contents(&fixture.root));
        if is_committed == Some(false) {
            let without_file = |mut tree: DirectoryTreeContents| {
                tree.retain(|(path, ..)| path != Path::new(&file));
                tree
            };
            prop_assert_eq!(without_file(read_directory_tree_contents(&fixture.reach)), without_file(old_tree));
        }
    }

    #[test]
    fn backup_after_any_changes_restores_tree(
        initial in generate_file_mutation_script(),
        changes in generate_file_mutation_script(),
        converges: bool,
    ) {
        let fixture = FileTransactionFixture::new(&initial);
        let old_tree = read_directory_tree_contents(&fixture.reach);
        let backup = fixture.create_backup();
        run_shell_script(&fixture.reach, &changes);
        match converges {
            true => backup.into_commit().unwrap().mark_commit_permanent().unwrap(),
            // Set the heartbeat later than every change, regardless of the test's duration.
            false => run_shell_script(&fixture.root, "touch -d 2100-01-01 undo/run/record.json"),
        }
        fixture.undo_run_file_changes();
        prop_assert_eq!(read_directory_tree_contents(&fixture.reach), old_tree);
    }
}

#[test]
fn backup_change_after_crash_preserves_both_versions() {
    let fixture = FileTransactionFixture::new("mkfifo a/pipe");
    fixture.create_backup();
    let script = "echo mine | tee x >new; rm -r a; touch -d 2001-01-01 ../undo/run/record.json";
    run_shell_script(&fixture.reach, script);
    let report = fixture
        .store
        .load_undo_record(RUN_ID)
        .unwrap()
        .unwrap()
        .undo_file_changes()
        .unwrap();
    let read = |name| fs::read_to_string(fixture.reach.join(name)).unwrap();
    assert_eq!(["x", "new", "a/x"].map(read), ["mine\n", "mine\n", "old\n"]);
    let preserved_directory = crate::workspace::directory::entry::nest_absolute_path_under(
        &report.preserved_directory.unwrap(),
        &fixture.reach,
    );
    assert_eq!(
        fs::read_to_string(preserved_directory.join("x")).unwrap(),
        "old\n"
    );
    assert!(!fixture.reach.join("a/pipe").is_symlink());
}

#[test]
fn store_unconfirmed_commit_never_expires() {
    let fixture = FileTransactionFixture::new("");
    let backup = fixture.create_backup();
    run_shell_script(&fixture.reach, "rm x");
    let mut commit = backup.into_commit().unwrap();
    let count_after_expiry = |cutoff| {
        fixture.store.delete_expired_undo_data(cutoff).unwrap();
        fixture.store.list_undoable_runs().len()
    };
    assert_eq!(count_after_expiry(jiff::Timestamp::MAX), 1);
    commit.mark_commit_permanent().unwrap();
    assert_eq!(count_after_expiry(jiff::Timestamp::UNIX_EPOCH), 1);
    assert_eq!(count_after_expiry(jiff::Timestamp::MAX), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn commit_file_open_for_writing_is_conflict() {
    let fixture = FileTransactionFixture::new("");
    let (view, _) = fixture.run_script_in_private_view("echo new >x");
    let log = fs::File::options()
        .append(true)
        .open(fixture.reach.join("x"))
        .unwrap();
    assert!(!fixture.commit_staged_changes(&view));
    assert_eq!(log.metadata().unwrap().nlink(), 1);
}
