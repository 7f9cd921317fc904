//! Restarts a scope's branch from the base, after the branch's pull request was merged.
//!
//! The upstream is not changed. If the upstream keeps the merged branch, the gateway hides that
//! branch from the scope, and the scope's next push replaces the branch.

use std::{fmt::Write, sync::Arc, time::Duration};

use harness_proto::{Error, Result, text};

use super::project::RoomCloneWithMirror;
use crate::{
    git::{GitAccessLevel, GitProgressSender},
    launch::launch_command,
    rooms::{RoomSpec, SharedRoomServices},
    sandbox::Sandbox,
    secrets::Redactor,
};

const RESTART_SCRIPT: &str = include_str!("scripts/restart_branch.sh");
const RESTART_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub struct BranchRestart {
    pub branch: String,
    pub base: String,
    /// The commit of the upstream's branch, which the scope's next push replaces.
    pub replaced_commit: Option<String>,
    pub carried_commit_count: usize,
    /// The local branch that has the earlier state, if the work did not apply cleanly.
    pub backup_branch: Option<String>,
    pub conflicting_paths: Vec<String>,
}

/// Moves the scope's branch to the newest commit of the base. Carries over the commits after
/// `merged_head`, and the staged, unstaged and untracked changes. No turn of the scope may run.
///
/// Returns `None` if the scope has no repository, or has already restarted after `merged_head`.
/// After an error, a cancellation or a crash, no work is lost, and the call can be repeated.
pub async fn restart_branch_after_merge(
    services: &SharedRoomServices,
    spec: &Arc<RoomSpec>,
    sandbox: &Sandbox,
    merged_head: &str,
) -> Result<Option<BranchRestart>> {
    if merged_head.len() != 40 || !merged_head.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Error::failed(format!(
            "The merged head {merged_head:?} is not a commit id"
        )));
    }
    let policy = super::project::build_branch_push_policy(spec);
    if policy.has_restarted_after(merged_head).await? {
        return Ok(None);
    }
    super::start::create_room_directory(spec.clone()).await?;
    let progress = GitProgressSender::default();
    let Some(project) =
        RoomCloneWithMirror::ensure_room_git_clone(services, spec, sandbox, &progress).await?
    else {
        return Ok(None);
    };
    let upstream_tip = project.mirror.fetch_scope_branch_tip(&policy).await?;
    let mut restart = BranchRestart {
        branch: spec.get_branch_name(),
        base: project.clone.base.clone(),
        replaced_commit: upstream_tip.clone(),
        ..BranchRestart::default()
    };

    let mut launch_spec = project
        .build_clone_update_launch_spec(
            services,
            spec,
            sandbox,
            RESTART_SCRIPT,
            GitAccessLevel::Fetch,
        )
        .await?;
    let variables = [
        ("BRANCH", restart.branch.as_str()),
        ("BASE", &restart.base),
        ("MERGED_HEAD", merged_head),
        ("UPSTREAM_TIP", upstream_tip.as_deref().unwrap_or_default()),
    ];
    let variables = variables.map(|(name, value)| (name.into(), value.into()));
    launch_spec.env.extend(variables);
    let output = launch_command(&services.gateway, launch_spec)
        .await?
        .run_to_completion(&[], 1 << 20, tokio::time::sleep(RESTART_TIMEOUT))
        .await;
    if !output.exit.status.is_some_and(|status| status.success()) {
        return Err(Error::failed(format!(
            "Cannot restart {} from {}: git {}",
            restart.branch,
            restart.base,
            output.exit.format_exit_summary(&Redactor::default())
        )));
    }
    policy.record_restart(merged_head, upstream_tip).await?;
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let line = text::escape_to_single_line(text::truncate_chars(line, 300));
        match line.split_once(' ') {
            Some(("carried", count)) => restart.carried_commit_count = count.parse().unwrap_or(0),
            Some(("backup", branch)) => restart.backup_branch = Some(branch.into()),
            Some(("conflict", path)) => restart.conflicting_paths.push(path.into()),
            _ => {}
        }
    }
    Ok(Some(restart))
}

impl BranchRestart {
    /// Describes the restart to the agent.
    pub fn format_agent_notice(&self) -> String {
        let mut notice = format!(
            "After the merge, harnessd restarted {} from the newest {}, and carried over {} and \
             all uncommitted changes. A plain `git push` starts the next pull request's branch.",
            self.branch,
            self.base,
            text::format_pluralized_count(self.carried_commit_count, "later commit")
        );
        if let Some(backup_branch) = &self.backup_branch {
            write!(
                notice,
                " Some work did not apply cleanly, and is now in the work tree as uncommitted \
                 changes. The local branch {backup_branch} has the exact earlier state; delete \
                 that branch once the work is committed."
            )
            .ok();
        }
        if !self.conflicting_paths.is_empty() {
            let paths = self.conflicting_paths.join(", ");
            write!(notice, " First resolve the conflicts in: {paths}").ok();
        }
        notice
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::util::files::TempDirectory;

    /// Squash-merges two commits of `room/a`, and then changes the base. Ends in the clone.
    const SETUP_SCRIPT: &str = r#"set -e
export BRANCH=room/a BASE=main UPSTREAM_TIP=
git config --global user.name Owner; git config --global user.email owner@example.org
git init -q -b main upstream; cd upstream
seq 9 >lines; echo .env >.gitignore; git add .; git commit -qm first
git clone -q . ../clone; cd ../clone; git checkout -qb room/a
for part in 1 2; do echo $part >>parts; git add .; git commit -qm part; done
git push -q origin HEAD; export MERGED_HEAD=$(git rev-parse HEAD)
cd ../upstream; git merge -q --squash room/a >/dev/null; git commit -qm squash
{ echo base; seq 2 9; } >lines; echo base >.env; git add -f .; git commit -qm later; cd ../clone
restart() { sh -c "$RESTART_SCRIPT"; }
show() { git status --short; git log --format='%s by %an' origin/main..room/a; }
"#;

    fn run_after_squash_merge(script: &str) -> String {
        let home = TempDirectory::new_in(&std::env::temp_dir(), "restart").unwrap();
        let output = Command::new("sh")
            .args(["-c", &format!("{SETUP_SCRIPT}{script}")])
            .current_dir(home.path())
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", home.path())
            .env("RESTART_SCRIPT", RESTART_SCRIPT)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn restart_keeps_commits_and_each_kind_of_uncommitted_change() {
        let output = run_after_squash_merge(
            "echo 3 >>parts; git commit -qam third --author 'Zoe <zoe@example.org>'
             echo 1 >staged; git add staged; echo 2 >>staged; echo 10 >>lines; echo >untracked
             restart; show; git show :staged; sed -n '1p;$p' lines; git branch",
        );
        assert_eq!(
            output,
            "carried 1\n M lines\nAM staged\n?? untracked\nthird by Zoe\n1\nbase\n10\n  main\n\
             * room/a\n"
        );
    }

    #[test]
    fn restart_carries_commit_that_only_upstream_branch_has() {
        let output = run_after_squash_merge(
            "echo >review; git add .; git commit -qm review; git push -q origin HEAD
             UPSTREAM_TIP=$(git rev-parse HEAD); git reset -q --hard HEAD~2; restart; show",
        );
        assert_eq!(output, "carried 1\nreview by Owner\n");
    }

    #[test]
    fn restart_with_conflict_keeps_backup_branch() {
        let output = run_after_squash_merge(
            "{ echo own; seq 2 9; } >lines; git commit -qam own; echo ignored >.env
             restart | grep -v ^backup; show; grep -x -e own -e base lines
             backup=$(git for-each-ref --format='%(refname)' 'refs/heads/room/a--backup-*')
             git show $backup:.env; git log -1 --format=%s $backup~2",
        );
        assert_eq!(
            output,
            "carried 0\nconflict .env\nconflict lines\n M .env\n M lines\nown\nbase\nignored\nown\n"
        );
    }

    #[test]
    fn restart_killed_after_any_git_command_is_completed_by_next_run() {
        for command in ["read-tree", "update-index", "update-ref", "config"] {
            let output = run_after_squash_merge(&format!(
                r#"echo 3 >>parts; git commit -qam third; echo 1 >untracked; echo 10 >>lines
                   kill_script='git() {{
                     command git "$@" || return
                     [ "$1" != {command} ] || [ ! -e "$plan_file" ] || kill -9 $$
                   }}'
                   if sh -c "$kill_script; $RESTART_SCRIPT" 2>/dev/null; then exit 1; fi
                   echo 2 >>untracked; restart; show; cat untracked; sed -n '1p;$p' lines"#
            ));
            assert_eq!(
                output, "carried 1\n M lines\n?? untracked\nthird by Owner\n1\n2\nbase\n10\n",
                "{command}"
            );
        }
    }
}
