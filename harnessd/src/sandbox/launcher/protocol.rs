//! The protocol between the daemon and a launcher, over a socket that is the launcher's standard
//! error.
//!
//! The daemon sends a [`LaunchPlan`], so that no variable is in a command line or visible to the
//! backend's program. The launcher responds with one [`READY_BYTE`] that carries the
//! [`SandboxFileDescriptors`]. Any other data on the socket is a program's error output. When the daemon's
//! end closes, for any reason, the process must exit.

use std::{
    fs::File,
    io::{
        IoSlice, IoSliceMut, Read, {self},
    },
    mem::MaybeUninit,
    net::TcpListener,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::FileTypeExt,
    },
    path::PathBuf,
};

use harness_proto::{RESTART_HINT, VERSION};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use tokio::{io::Interest, net::UnixStream};

use crate::util::env::EnvVariableMap;

pub const READY_BYTE: u8 = 0;
/// The most descriptors that Linux passes in one message.
const MAX_PASSED_DESCRIPTORS: usize = 253;
/// The format version of [`LaunchPlan`]. Increment when the plan's JSON or semantics change: after
/// an upgrade, the running daemon starts the newly installed binary as the launcher.
const PLAN_VERSION: u32 = 1;

#[derive(Serialize)]
struct VersionedLaunchPlan<'a> {
    version: u32,
    #[serde(flatten)]
    plan: &'a LaunchPlan,
}

/// The part of an encoded plan that every format version has.
#[derive(Deserialize)]
struct LaunchPlanVersionHeader {
    /// `None` in the plans of 0.2.0, whose format is version 1.
    version: Option<u32>,
}

/// Descriptors that can be opened only inside the sandbox's namespaces.
#[derive(Default)]
pub struct SandboxFileDescriptors {
    pub listeners: Vec<TcpListener>,
    /// The files in `/proc/sysvipc`, which list the objects of the opening process's IPC namespace.
    pub ipc_tables: Vec<File>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LaunchPlan {
    pub argv: Vec<String>,
    pub env: EnvVariableMap,
    pub directory: PathBuf,
    /// `None` inherits the daemon's umask.
    pub umask: Option<u16>,
    #[serde(rename = "role")]
    pub mode: LauncherMode,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum LauncherMode {
    /// Inside namespaces: bind `ports`, apply `restriction`, and `exec` the program. With
    /// `HostReadOnly`, the launcher supervises the program instead, as for `Supervise`.
    #[serde(rename = "Become")]
    Exec {
        ports: Vec<u16>,
        #[serde(rename = "limits")]
        restriction: LandlockRestriction,
    },
    /// Spawn the program as a child, and kill the process tree on exit.
    #[serde(rename = "Keep")]
    Supervise,
    /// Supervise one of the owner's own commands, which keeps the owner's privileges.
    #[serde(rename = "KeepOwner")]
    KeepOwner,
    /// Supervise a container engine's client, which keeps all privileges; then run `cleanup`.
    #[serde(rename = "KeepEngine")]
    SuperviseEngine { cleanup: Vec<String> },
}

/// Limits that mounts cannot express, and that Landlock enforces.
#[derive(Debug, Serialize, Deserialize)]
pub enum LandlockRestriction {
    None,
    SocketsOnlyIn(Vec<PathBuf>),
    /// The host's files and processes are visible. The process reads only under `readable`, opens
    /// no named socket, and signals only processes in the sandbox.
    #[serde(rename = "MachineView")]
    HostReadOnly {
        readable: Vec<PathBuf>,
    },
}

impl LauncherMode {
    /// Whether the launcher remains as the program's parent, and must survive to kill the tree.
    pub fn is_supervisor(&self) -> bool {
        match self {
            Self::Exec { restriction, .. } => {
                matches!(restriction, LandlockRestriction::HostReadOnly { .. })
            }
            Self::Supervise | Self::KeepOwner | Self::SuperviseEngine { .. } => true,
        }
    }
}

impl LaunchPlan {
    pub fn new_supervised(argv: Vec<String>, env: EnvVariableMap, directory: PathBuf) -> Self {
        Self {
            argv,
            env,
            directory,
            umask: None,
            mode: LauncherMode::Supervise,
        }
    }

    pub fn encode_launch_plan_frame(&self) -> io::Result<Vec<u8>> {
        let body = serde_json::to_vec(&VersionedLaunchPlan {
            version: PLAN_VERSION,
            plan: self,
        })?;
        Ok([&body.len().to_le_bytes()[..], &body].concat())
    }

    pub fn read_launch_plan_frame(mut socket: impl Read) -> io::Result<Self> {
        let mut length = [0; size_of::<usize>()];
        socket.read_exact(&mut length)?;
        let mut body = Vec::new();
        socket
            .take(usize::from_le_bytes(length) as u64)
            .read_to_end(&mut body)?;
        let header: LaunchPlanVersionHeader = serde_json::from_slice(&body)?;
        let version = header.version.unwrap_or(1);
        if version != PLAN_VERSION {
            return Err(io::Error::other(format!(
                "the running daemon sent launch plan version {version}, but the installed \
                 harnessd {VERSION} requires version {PLAN_VERSION}. {RESTART_HINT}"
            )));
        }
        Ok(serde_json::from_slice(&body)?)
    }
}

pub fn send_ready_with_descriptors(
    socket: impl AsFd,
    handles: SandboxFileDescriptors,
) -> io::Result<()> {
    let listeners = handles.listeners.iter().map(AsFd::as_fd);
    let ipc_tables = handles.ipc_tables.iter().map(AsFd::as_fd);
    let descriptors: Vec<BorrowedFd> = listeners.chain(ipc_tables).collect();
    let mut control_buffer =
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut control_buffer);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(&descriptors)) {
        return Err(io::Error::other("too many loopback ports are allowed"));
    }
    sendmsg(
        socket,
        &[IoSlice::new(&[READY_BYTE])],
        &mut control,
        SendFlags::empty(),
    )?;
    Ok(())
}

/// Returns the next byte from the launcher, or `None` at EOF, and the accompanying handles.
pub async fn receive_byte_with_descriptors(
    socket: &UnixStream,
) -> io::Result<(Option<u8>, SandboxFileDescriptors)> {
    #[cfg(target_os = "linux")]
    const FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: RecvFlags = RecvFlags::empty();

    socket
        .async_io(Interest::READABLE, || {
            let mut byte = [0];
            let mut control_buffer =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PASSED_DESCRIPTORS))];
            let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
            let received = recvmsg(
                socket,
                &mut [IoSliceMut::new(&mut byte)],
                &mut control,
                FLAGS,
            )?;
            let mut handles = SandboxFileDescriptors::default();
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    for file in descriptors.map(File::from) {
                        if file.metadata()?.file_type().is_socket() {
                            handles.listeners.push(OwnedFd::from(file).into());
                        } else {
                            handles.ipc_tables.push(file);
                        }
                    }
                }
            }
            Ok(((received.bytes == 1).then_some(byte[0]), handles))
        })
        .await
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A failure means that the format changed: increment `PLAN_VERSION`, then update the JSON.
    #[test]
    fn launch_plan_current_version_round_trips() {
        let build_exec_mode = |limits| json!({"Become": {"ports": [1], "limits": limits}});
        for role in [
            json!("Keep"),
            json!("KeepOwner"),
            json!({"KeepEngine": {"cleanup": ["rm"]}}),
            build_exec_mode(json!("None")),
            build_exec_mode(json!({"SocketsOnlyIn": ["/a"]})),
            build_exec_mode(json!({"MachineView": {"readable": ["/a"]}})),
        ] {
            let expected = json!({
                "version": 1, "argv": ["true"], "env": {"A": "b"}, "directory": "/", "umask": 18,
                "role": role,
            });
            let body = expected.to_string().into_bytes();
            let frame = [&body.len().to_le_bytes()[..], &body].concat();
            let encoded = LaunchPlan::read_launch_plan_frame(&frame[..])
                .unwrap()
                .encode_launch_plan_frame()
                .unwrap();
            let actual: Value = serde_json::from_slice(&encoded[size_of::<usize>()..]).unwrap();
            assert_eq!(actual, expected);
        }
    }
}
