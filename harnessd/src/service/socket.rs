//! The control socket, and the lock that allows only one daemon for each state directory.

use std::{
    fs::{
        File, Permissions, TryLockError, {self},
    },
    os::unix::{
        fs::{FileTypeExt, PermissionsExt},
        net::UnixStream,
    },
    path::PathBuf,
};

use harness_proto::{Error, ErrorContext, Result, app_paths::AppPaths};
use tokio::net::UnixListener;

use crate::util::files;

/// Removes the socket file on drop, and then releases the lock.
pub struct DaemonInstanceLock {
    socket: PathBuf,
    _lock: File,
}

pub fn bind_control_socket(paths: &AppPaths) -> Result<(UnixListener, DaemonInstanceLock)> {
    let socket = &paths.socket;
    let socket_display = paths.socket.display();
    let already_running_error = || {
        Error::busy("Another harnessd is running for this user")
            .with_hint("`harnessctl status` shows it.")
    };
    // Created in advance so that sandboxes hide these directories. Otherwise a room with write
    // access to a parent directory could create one.
    [
        &paths.state_directory,
        &paths.runtime_directory,
        &paths.config_directory(),
        &paths.pairings_directory(),
    ]
    .into_iter()
    .try_for_each(|directory| files::create_private_directory(directory))?;
    let lock = File::create(paths.state_directory.join("lock")).context(format_args!(
        "Cannot write in {}",
        paths.state_directory.display()
    ))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return Err(already_running_error()),
        lock_result => lock_result.context("Cannot lock the state directory")?,
    }
    if UnixStream::connect(socket).is_ok() {
        return Err(already_running_error());
    }
    if fs::symlink_metadata(socket).is_ok_and(|metadata| metadata.file_type().is_socket()) {
        files::remove_path_recursively(socket)?;
    }
    socket
        .parent()
        .map_or(Ok(()), files::create_private_directory)?;
    let listener = UnixListener::bind(socket).and_then(|listener| {
        fs::set_permissions(socket, Permissions::from_mode(0o600)).map(|()| listener)
    });
    let listener = listener.map_err(|error| {
        Error::invalid_usage(format!("Cannot listen on {socket_display}: {error}"))
            .with_hint("Specify another path with --socket.")
            .with_source(error)
    })?;
    Ok((
        listener,
        DaemonInstanceLock {
            socket: socket.clone(),
            _lock: lock,
        },
    ))
}

impl Drop for DaemonInstanceLock {
    fn drop(&mut self) {
        fs::remove_file(&self.socket).ok();
    }
}
