//! Conversions for rooms.

use harness_proto::v1;

use super::common::to_string_or_empty;
use crate::{domain::status::RoomStatus, rooms::RoomCommandOutput};

impl From<RoomStatus> for v1::Room {
    fn from(room: RoomStatus) -> Self {
        let on_disk = room.on_disk.as_ref();
        Self {
            agent: room.agent.to_string(),
            id: room.id.to_string(),
            branch: room.branch.unwrap_or_default(),
            thread_id: room.thread_id.unwrap_or_default(),
            first_message: room.first_message,
            pull_request: room.pull_request.map(|pull| v1::PullRequest {
                number: pull.number,
                state: pull.state.to_string(),
                url: pull.url,
            }),
            state: room.state.to_string(),
            running: to_string_or_empty(room.running_turn),
            queued: room.queued_count as u32,
            permissions: room.permissions.to_string(),
            last_turn_ms: on_disk.and_then(|on_disk| on_disk.last_turn_ms),
            disk_bytes: on_disk.map(|on_disk| on_disk.size_bytes),
            folder: to_string_or_empty(on_disk.map(|on_disk| on_disk.directory.display())),
            usage: room.usage.map(|usage| v1::RoomUsage {
                memory_bytes: usage.memory_bytes,
                cpu_percent: usage.cpu_percent,
                written_bytes: usage.written_bytes,
            }),
        }
    }
}

impl From<RoomCommandOutput> for v1::CommandOutput {
    fn from(output: RoomCommandOutput) -> Self {
        match output {
            RoomCommandOutput::Stdout(stdout) => Self {
                stdout,
                ..Self::default()
            },
            RoomCommandOutput::Stderr(stderr) => Self {
                stderr,
                ..Self::default()
            },
            RoomCommandOutput::Exit(code) => Self {
                exit_code: Some(code),
                ..Self::default()
            },
        }
    }
}
