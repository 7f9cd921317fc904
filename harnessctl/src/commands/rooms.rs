//! `harnessctl rooms`: lists and manages rooms.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use harness_proto::{
    Error, Result,
    v1::{
        AllowHostRequest, BundleRequest, DiffRequest, Done, ExecRequest, Note, PruneRequest, Room,
        RoomList, RoomRequest, SetRoomRequest,
    },
};
use jiff::SignedDuration;

use super::{bundle, exec};
use crate::{context::CliContext, flags::RoomSettingFlags, formatting, output, scope};

#[derive(Args)]
pub struct RoomsArgs {
    #[command(subcommand)]
    subcommand: Option<RoomsSubcommand>,
}

#[derive(Subcommand)]
enum RoomsSubcommand {
    /// List the rooms and threads (the default)
    List,
    /// Override the agent's settings for one room
    Set {
        /// The room id, from `harnessctl rooms`
        room: String,
        #[command(flatten)]
        flags: RoomSettingFlags,
    },
    /// Allow a room to connect to a host
    Allow {
        /// The room id, from `harnessctl rooms`
        room: String,
        #[arg(value_name = "HOST[:PORT]")]
        host: String,
    },
    /// Cancel a room's running and queued turns
    Cancel {
        /// ROOM or ROOM/THREAD, from `harnessctl rooms`
        room: String,
    },
    /// Clear a room's sessions; keep the files
    Reset {
        /// ROOM or ROOM/THREAD, from `harnessctl rooms`
        room: String,
    },
    /// Run a command inside a room's sandbox
    Exec {
        /// ROOM or ROOM/THREAD, from `harnessctl rooms`
        room: String,
        /// The program and arguments, after `--`
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Show a room's committed and uncommitted changes against the base branch
    Diff {
        /// ROOM or ROOM/THREAD, from `harnessctl rooms`
        room: String,
        /// Show only the file names and the number of changed lines
        #[arg(long)]
        stat: bool,
    },
    /// Save a room's commits as a Git bundle, from which `git fetch` can read
    Bundle {
        /// ROOM or ROOM/THREAD, from `harnessctl rooms`
        room: String,
        /// The bundle file to write
        file: PathBuf,
        /// Save the full history of the repository at this path in the room
        #[arg(long, value_name = "PATH")]
        directory: Option<String>,
    },
    /// Move a room to the trash
    Remove {
        /// ROOM or ROOM/THREAD, from `harnessctl rooms`
        room: String,
        /// Delete the room permanently, even with unpushed work
        #[arg(long)]
        force: bool,
    },
    /// Restore a room from the trash
    Restore {
        /// The removed ROOM or ROOM/THREAD
        room: String,
    },
    /// Move inactive rooms to the trash
    Prune {
        /// The minimum time since a room's last turn, such as 30d
        #[arg(long, value_name = "AGE", value_parser = formatting::parse_duration)]
        older_than: SignedDuration,
        /// Delete the rooms permanently, even with unpushed work
        #[arg(long)]
        force: bool,
        /// Only list the rooms that would be removed
        #[arg(long)]
        dry_run: bool,
    },
}

impl RoomsArgs {
    pub async fn run(self, context: &CliContext) -> Result<()> {
        let mut api = context.connect_to_daemon().await?;
        let agent = context.agent.clone();
        context.print_rpc_confirmation(match self.subcommand {
            None | Some(RoomsSubcommand::List) => {
                return context.print_rpc_response(
                    api.list_rooms(context.build_agent_selector_request()).await,
                    print_rooms_table,
                );
            }
            Some(RoomsSubcommand::Set { room, flags }) => match flags.0 {
                edits if edits.is_empty() => {
                    return Err(Error::invalid_usage(
                        "`rooms set` needs at least one setting flag",
                    )
                    .with_hint("`harnessctl rooms set --help` lists the flags."));
                }
                edits => {
                    api.set_room(SetRoomRequest {
                        agent,
                        room,
                        edits,
                        caller: context.capture_caller_environment(),
                    })
                    .await
                }
            },
            Some(RoomsSubcommand::Allow { room, host }) => {
                api.allow_host(AllowHostRequest { agent, room, host }).await
            }
            Some(RoomsSubcommand::Cancel { room }) => {
                api.cancel_room(context.build_room_selector_request(room))
                    .await
            }
            Some(RoomsSubcommand::Reset { room }) => {
                api.reset_room(context.build_room_selector_request(room))
                    .await
            }
            Some(RoomsSubcommand::Exec { room, command }) => {
                let requests = exec::stream_stdin_as_exec_requests(ExecRequest {
                    agent,
                    room,
                    argv: command,
                    input: Vec::new(),
                });
                let code = exec::print_room_command_output(
                    context,
                    api.exec_in_room(requests).await?.into_inner(),
                )
                .await?;
                std::process::exit(code);
            }
            Some(RoomsSubcommand::Diff { room, stat }) => {
                let outputs = api
                    .diff_room(DiffRequest { agent, room, stat })
                    .await?
                    .into_inner();
                return match exec::print_room_command_output(context, outputs).await? {
                    0 => Ok(()),
                    _ => Err(Error::failed(
                        "Git cannot compare the room's clone with its base",
                    )),
                };
            }
            Some(RoomsSubcommand::Bundle {
                room,
                file,
                directory,
            }) => {
                let request = BundleRequest {
                    agent,
                    room,
                    directory,
                };
                let outputs = api.bundle_room(request).await?.into_inner();
                let warnings = bundle::save_git_bundle(outputs, &file).await?;
                let build_note = |text| Note {
                    level: "warning".into(),
                    text,
                };
                let path = file.to_string_lossy();
                let argument = shell_words::quote(&path);
                Ok(tonic::Response::new(Done {
                    message: format!(
                        "Wrote {path}. `git bundle list-heads {argument}` lists its refs, and \
                         `git fetch {argument} REF` fetches one."
                    ),
                    notes: warnings.into_iter().map(build_note).collect(),
                }))
            }
            Some(RoomsSubcommand::Restore { room }) => {
                api.restore_room(context.build_room_selector_request(room))
                    .await
            }
            Some(RoomsSubcommand::Remove { room, force }) => {
                api.remove_room(RoomRequest { agent, room, force }).await
            }
            Some(RoomsSubcommand::Prune {
                older_than,
                force,
                dry_run,
            }) => {
                api.prune_rooms(PruneRequest {
                    force,
                    dry_run,
                    agent,
                    older_than_ms: older_than.as_secs() * 1000,
                })
                .await
            }
        })
    }
}

fn print_rooms_table(RoomList { rooms }: &RoomList) {
    if rooms.is_empty() {
        return output::print_line("There are no rooms.");
    }
    let build_row = |room: &Room| {
        let state = if room.queued > 0 {
            format!("{} +{}", room.state, room.queued)
        } else {
            room.state.clone()
        };
        let last_turn = room
            .last_turn_ms
            .map_or_else(|| "-".into(), formatting::format_time_ago);
        let disk = formatting::format_byte_size(room.disk_bytes.unwrap_or(0));
        let [memory, cpu] = room.usage.map_or(["-".into(), "-".into()], |usage| {
            [
                formatting::format_byte_size(usage.memory_bytes),
                format!("{}%", usage.cpu_percent),
            ]
        });
        [
            room.agent.clone(),
            room.id.clone(),
            state,
            room.permissions.clone(),
            last_turn,
            format!("{memory:7}"),
            cpu,
            disk,
            formatting::format_pull_request(room),
            room.branch.clone(),
            room.first_message.clone(),
        ]
    };
    let mut rows: Vec<[String; 11]> = Vec::new();
    let mut previous_room = None;
    for room in rooms {
        let (room_id, is_thread) = scope::split_scope_id(&room.id);
        let mut row = build_row(room);
        if is_thread {
            row[1].insert_str(0, "  ");
        }
        // A room that has only threads gets a row as a heading.
        if previous_room.replace((&room.agent, room_id)) != Some((&room.agent, room_id))
            && is_thread
        {
            let mut heading: [String; 11] = Default::default();
            (heading[0], heading[1]) = (room.agent.clone(), room_id.into());
            rows.push(heading);
        }
        rows.push(row);
    }
    let has_threads = rooms.iter().any(|room| scope::split_scope_id(&room.id).1);
    let [branch, first_message] = match has_threads {
        true => ["BRANCH", "FIRST MESSAGE"],
        false => ["", ""],
    };
    let has_pull_requests = rooms.iter().any(|room| room.pull_request.is_some());
    let agent = output::get_agent_column_heading(rooms.iter().map(|room| &room.agent));
    output::print_table(
        [
            agent,
            "ROOM",
            "STATE",
            "PERMISSIONS",
            "LAST TURN",
            "MEMORY",
            "CPU",
            "DISK",
            if has_pull_requests {
                "PULL REQUEST"
            } else {
                ""
            },
            branch,
            first_message,
        ],
        rows,
    );
}
