//! Enforces a filesystem policy with a macOS Seatbelt profile, in which the last matching rule
//! applies.

use std::path::Path;

use super::{
    FilesystemPolicy, PathAccess, SandboxNetwork, SandboxProcessSpec,
    launcher::protocol::LaunchPlan,
};

const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";
const BASE_RULES: &str = include_str!("base.sb");
const HOST_READ_ONLY_RULES: &str = r#"(allow file-read-metadata process-info-listpids process-info-pidinfo)
(allow file-read-data (vnode-type DIRECTORY))
(allow sysctl-read (sysctl-name-prefix "kern.proc."))
(allow mach-lookup (global-name "com.apple.sysmond"))
"#;
const HOST_NETWORK_RULES: &str = r#"(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup (global-name "com.apple.SystemConfiguration.configd" "com.apple.dnssd.service"))
"#;

pub(super) fn build_seatbelt_launch_plan(
    job: SandboxProcessSpec,
    temp_directory: &Path,
) -> LaunchPlan {
    let SandboxProcessSpec {
        mut policy,
        argv,
        mut env,
        working_directory: directory,
        network,
        ..
    } = job;
    policy.grant_system_path_access();
    policy.grant_path_access(temp_directory, PathAccess::Write);
    // Claude and zsh use the host's /tmp unless these variables are set.
    for (name, path) in [
        ("TMPDIR", temp_directory),
        ("CLAUDE_CODE_TMPDIR", temp_directory),
        ("TMPPREFIX", &temp_directory.join("zsh")),
    ] {
        env.insert(name.into(), path.display().to_string());
    }
    let profile = build_seatbelt_profile(&policy, &network, &[&directory, temp_directory]);
    LaunchPlan::new_supervised(
        [
            vec![SANDBOX_EXEC.into(), "-p".into(), profile, "--".into()],
            argv,
        ]
        .concat(),
        env,
        directory,
    )
}

/// File rules do not prevent `connect`, so sockets are denied by default and allowed only in
/// `socket_directories`, of which the first is the working directory.
fn build_seatbelt_profile(
    policy: &FilesystemPolicy,
    network: &SandboxNetwork,
    socket_directories: &[&Path],
) -> String {
    let layout = policy.compute_mount_point_access();
    let mut rules = vec![BASE_RULES.to_owned()];
    rules.extend(
        (policy.root_mode == super::RootFilesystemMode::HostReadOnly)
            .then(|| HOST_READ_ONLY_RULES.into()),
    );
    for (path, access) in &layout {
        let path = quote_seatbelt_path(path);
        rules.push(match access {
            PathAccess::Symlink(_) => format!("(allow file-read* (literal {path}))\n"),
            PathAccess::Read => format!(
                "(allow file-read* file-map-executable (subpath \
                                     {path}))\n(deny file-write* (subpath {path}))\n"
            ),
            // Like a mount point, the directory itself cannot be moved or removed.
            PathAccess::Write => format!(
                "(allow file-read* file-map-executable file-write* (subpath {path}))\n\
                 (deny file-write-unlink (literal {path}))\n"
            ),
            PathAccess::Hidden => format!("(deny file-read* file-write* (subpath {path}))\n"),
        });
    }
    for prefix in policy.list_private_file_backup_prefixes() {
        let prefix = quote_seatbelt_path(&prefix);
        rules.push(format!("(deny file-read* file-write* (prefix {prefix}))\n"));
    }
    // Path resolution reads the metadata of each ancestor directory.
    let granted = layout
        .iter()
        .filter(|(_, access)| ***access != PathAccess::Hidden);
    let granted_ancestors: std::collections::BTreeSet<_> = granted
        .flat_map(|(path, _)| path.ancestors().skip(1))
        .collect();
    rules.extend(granted_ancestors.iter().map(|directory| {
        format!(
            "(allow file-read-metadata (literal {}))\n",
            quote_seatbelt_path(directory)
        )
    }));
    // Claude may clear PATH if the working directory's ancestors cannot be listed.
    let working_directory_ancestors = socket_directories
        .iter()
        .take(1)
        .flat_map(|directory| directory.ancestors().skip(1));
    rules.extend(working_directory_ancestors.map(|directory| {
        format!(
            "(allow file-read-data (literal {}))\n",
            quote_seatbelt_path(directory)
        )
    }));
    rules.extend(socket_directories.iter().map(|directory| {
        format!(
            "(allow network-bind network-outbound (subpath {}))\n",
            quote_seatbelt_path(directory)
        )
    }));
    if network.is_isolated {
        rules.extend(
            network.ports.iter().map(|port| {
                format!("(allow network-outbound (remote tcp \"localhost:{port}\"))\n")
            }),
        );
    } else {
        rules.push(HOST_NETWORK_RULES.into());
    }
    rules.concat()
}

fn quote_seatbelt_path(path: &Path) -> String {
    format!(
        "\"{}\"",
        path.display()
            .to_string()
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profile_for_room_matches_snapshot() {
        let room = "/Users/me/privos-harness/a/rooms/r1";
        let policy = FilesystemPolicy::from_entries(&[
            ("/etc", PathAccess::Symlink("private/etc".into())),
            ("/usr", PathAccess::Read),
            ("/Users/me", PathAccess::Write),
            ("/Users/me/.ssh", PathAccess::Hidden),
            ("/Users/me/privos-harness", PathAccess::Hidden),
            ("/Volumes/a \"b\") (allow default\\", PathAccess::Read),
            (room, PathAccess::Write),
        ]);
        let network = SandboxNetwork {
            is_isolated: true,
            ports: vec![50123, 11434],
            listener: None,
        };
        insta::assert_snapshot!(build_seatbelt_profile(
            &policy,
            &network,
            &[Path::new(room)]
        ));
        assert!(
            build_seatbelt_profile(&policy, &SandboxNetwork::HOST, &[])
                .ends_with(HOST_NETWORK_RULES)
        );
    }
}
