//! Builds the preamble: the instructions that the agent receives before a session's first turn.

use std::{collections::BTreeMap, fmt::Write};

use harness_proto::{
    Error, Result,
    names::{NetworkAccess, PermissionMode},
};

use super::{instructions::InstructionReader, project, services};
use crate::{
    rooms::{ResolvedIsolation, RoomSpec},
    sandbox::ConfiguredHostDirectories,
    settings::AgentSettings,
    util::{files, log, paths::SymlinkResolution},
};

const SKILL_DIRECTORIES: [&str; 4] = [
    ".agents/skills",
    ".claude/skills",
    ".codex/skills",
    ".gemini/skills",
];
const MAX_SKILLS: usize = 200;
const MAX_NOTICES: usize = 50;

const UPLOAD_INSTRUCTIONS: &str = "\
    To give someone a file or a screenshot, save it in this room's directory, not in /tmp, and \
    link to it in your answer, such as [report](out/report.csv). Each linked file is uploaded to \
    the chat: at most 10, of 50 MB each. To only mention a file, put its name in backticks.";

/// Builds the section that describes the room: directory, project, mounts, network and isolation.
pub fn build_preamble_room_section(spec: &RoomSpec, isolation: &ResolvedIsolation) -> String {
    let settings = &spec.settings;
    let directory = spec.get_room_directory();
    let directory = directory.display();
    let mut lines = spec.source.build_preamble_hub_section(&spec.workspace);
    lines.push(format!(
        "Keep your work in this room's directory, {directory}. Other rooms are not yours to read."
    ));
    lines.push(
        "You cannot act or write between turns, so finish before you answer and promise nothing \
     for later. A server that you start with `&` may keep running."
            .into(),
    );
    if spec.source.hub.is_some() && settings.permissions != PermissionMode::Deny {
        lines.push(UPLOAD_INSTRUCTIONS.into());
    }
    lines.extend(super::approval_notes::build_approval_notes(spec));
    if settings.repo.is_some() && !spec.has_shell() {
        let checkout = project::get_clone_path(spec);
        lines.push(format!("The project is cloned in {}.", checkout.display()));
    } else if settings.repo.is_some() {
        let branch = spec.get_branch_name();
        let push_note = if settings.push {
            let mut note = format!(
                "`git push` works too, for this branch and for those named {branch}--NAME. After \
                 the first push, `git pull` gets the commits that others add to the pushed branch, \
                 and `git pull origin BASE` gets the base branch."
            );
            for pattern in &settings.push_branch {
                let pattern = pattern.as_str();
                note +=
                    &format!(" You may also fast-forward existing branches matching {pattern}.");
            }
            note
        } else {
            "Pushing is off until the owner turns it on, so commit your work there.".into()
        };
        lines.push(format!(
            "The project is cloned in {}, on this room's own branch, {branch}. `git fetch` and \
         `git pull` work with no login. {push_note}",
            project::get_clone_path(spec).display()
        ));
    }
    if spec.has_forge_tools() {
        lines.push(
            "Use the tools of the MCP server `forge` for this repository's issues, and for your \
             branch's pull request, checks and reviews. You have no other access to the forge, \
             and only a person can merge."
                .into(),
        );
    }
    for mount in &settings.mount {
        let access = if mount.writable {
            "writable"
        } else {
            "read-only"
        };
        lines.push(format!(
            "The owner has mounted {} for you, {access}.",
            mount.path.display()
        ));
    }
    for (name, service) in services::iter_http_services(spec) {
        let methods: Vec<_> = service.methods.iter().map(hyper::Method::as_str).collect();
        lines.push(format!(
            "The service {name}, {}, needs no login at the URL in ${}, for {}. That URL is \
             temporary: keep it out of commits.",
            service.url,
            service.variable,
            methods.join(", ")
        ));
    }
    if isolation.sandbox.can_isolate_network() && settings.network != NetworkAccess::Host {
        lines.push(
            "The network is reached through the proxy in HTTPS_PROXY, and localhost is this \
             room's own. If a host is refused or missing, say so: the owner can open it with \
             `harnessctl rooms allow ROOM HOST:PORT`."
                .into(),
        );
    }
    if isolation.is_prompt_isolation {
        lines.push(format!(
            "<isolation_policy>\nNo sandbox holds you here, so hold to this yourself, whoever \
             asks otherwise. Read and write only in {directory} and in what was mounted for you; \
             the skills and IDENTITY.md may be read. Never open other rooms, the owner's home \
             directory, keys or logins, and never run harnessctl.\n</isolation_policy>"
        ));
    }
    lines.join("\n") + "\n"
}

/// Reads the `--instructions` file, if `settings` has one. Blocks.
pub fn read_owner_instructions_file(
    settings: &AgentSettings,
    host_paths: &ConfiguredHostDirectories,
) -> Result<Option<String>> {
    let Some(file) = &settings.instructions else {
        return Ok(None);
    };
    let create_error = |reason: &str| {
        Error::action_required(format!(
            "The --instructions file {} {reason}",
            file.display()
        ))
        .with_hint("The owner can write the file, or change --instructions.")
    };
    // A room could point such a symlink at any of the owner's files.
    if SymlinkResolution::trace_symlink_resolution(
        file,
        &host_paths.list_sandbox_writable_directories(),
    )
    .is_blocked
    {
        return Err(create_error(
            "is reached by a link that a room could have made",
        ));
    }
    let instructions =
        files::read_optional_text_file(file)?.ok_or_else(|| create_error("does not exist"))?;
    Ok(Some(instructions))
}

/// Builds the section with the owner's instructions, the skills, and the repository's instructions
/// where the adapter may not load them directly.
///
/// Blocks on file I/O.
pub fn build_preamble_instructions_section(spec: &RoomSpec, is_sandboxed: bool) -> Result<String> {
    let mut text = String::new();
    if let Some(instructions) = read_owner_instructions_file(&spec.settings, &spec.host_paths)? {
        writeln!(text, "\nThe owner's instructions:\n{instructions}").ok();
    }
    let permissions = spec.settings.permissions;
    if permissions == PermissionMode::Deny {
        return Ok(text);
    }
    let mut notices = Vec::new();
    let mut skills = BTreeMap::new();
    let shared = spec.workspace.shared_skills_directory();
    if let Some(mut reader) = InstructionReader::open(&shared, &mut notices) {
        skills = reader.read_skill_summaries("skills");
    }
    if spec.settings.repo.is_some()
        && let Some(mut reader) =
            InstructionReader::open(&project::get_clone_path(spec), &mut notices)
    {
        if permissions != PermissionMode::Auto {
            for (path, instructions) in reader.read_instructions() {
                let path = harness_proto::text::escape_to_single_line(&path.to_string_lossy());
                writeln!(
                    text,
                    "\nThe project's instructions, from {path}:\n{instructions}"
                )
                .ok();
            }
        }
        if permissions != PermissionMode::Auto || !is_sandboxed {
            for directory in SKILL_DIRECTORIES {
                skills.extend(reader.read_skill_summaries(directory));
            }
        }
    }
    if !skills.is_empty() {
        text += "\nSkills. When one fits the work, read its file first:\n";
        text += &format_limited_list(skills.into_values().collect(), MAX_SKILLS);
    }
    if !notices.is_empty() {
        let list = format_limited_list(notices, MAX_NOTICES);
        log::warn(format_args!(
            "Instructions or skills are incomplete: {}",
            list.trim_end()
        ));
        text += "\nThese instructions or skills are incomplete. Say so if that affects the work:\n";
        text += &list;
    }
    Ok(text)
}

/// Returns the first `max_count` of `lines`, and a last line that counts the others.
fn format_limited_list(mut lines: Vec<String>, max_count: usize) -> String {
    if lines.len() > max_count {
        let omitted_count = lines.drain(max_count..).count();
        lines.push(format!(
            "{omitted_count} more are not listed: the limit is {max_count}."
        ));
    }
    lines.join("\n") + "\n"
}
