//! The context of one `harnessctl` invocation: global options and the connection to the daemon.

use std::{
    env,
    io::{
        IsTerminal, {self},
    },
    path::PathBuf,
    sync::Once,
    time::Duration,
};

use clap::Args;
use harness_proto::{
    Error, ErrorCategory, RESTART_HINT, Result, VERSION, VERSION_HEADER,
    app_paths::AppPaths,
    v1::{AgentRequest, Caller, Done, RoomRequest, harness_client::HarnessClient},
};
use indicatif::ProgressBar;
use serde::Serialize;
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};
use tower::util::MapResponse;

use crate::output;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalCliOptions {
    /// The agent's id or name [default: the sole paired agent]
    #[arg(long, global = true, value_name = "ID")]
    pub agent: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// Never prompt for input
    #[arg(long, global = true)]
    pub no_input: bool,
    /// The daemon's control socket
    #[arg(
        long,
        global = true,
        env = "HARNESSD_SOCKET",
        hide_env_values = true,
        value_name = "PATH"
    )]
    pub socket: Option<PathBuf>,
}

pub type DaemonGrpcClient = HarnessClient<MapResponse<Channel, fn(HttpResponse) -> HttpResponse>>;
type HttpResponse = tonic::codegen::http::Response<tonic::body::Body>;

/// Prints a warning, once per process, if the daemon's version differs from this client's.
fn warn_on_version_mismatch(response: HttpResponse) -> HttpResponse {
    static WARNED: Once = Once::new();
    let version = response
        .headers()
        .get(VERSION_HEADER)
        .and_then(|version| version.to_str().ok());
    if version != Some(VERSION) {
        let warning = format!(
            "harnessd is {} and harnessctl is {VERSION}. {RESTART_HINT}",
            version.unwrap_or("older")
        );
        WARNED.call_once(|| output::print_stderr(output::WARNING, "Warning: ", &warning));
    }
    response
}

pub struct CliContext {
    pub app_paths: AppPaths,
    /// The value of `--agent`, or empty if the flag is absent.
    pub agent: String,
    pub json: bool,
    /// Whether the command may prompt the user.
    pub interactive: bool,
}

impl CliContext {
    pub fn new(
        GlobalCliOptions {
            agent,
            json,
            no_input,
            socket,
        }: GlobalCliOptions,
    ) -> Result<Self> {
        let interactive =
            !no_input && !json && io::stdin().is_terminal() && io::stderr().is_terminal();
        Ok(Self {
            app_paths: AppPaths::from_environment(socket.as_deref())?,
            agent: agent.unwrap_or_default(),
            json,
            interactive,
        })
    }

    pub async fn connect_to_daemon(&self) -> Result<DaemonGrpcClient> {
        self.connect_with_version_check(!self.json).await
    }

    /// If `check_version` is true, a version mismatch prints a warning to standard error.
    pub async fn connect_with_version_check(
        &self,
        check_version: bool,
    ) -> Result<DaemonGrpcClient> {
        let socket = self.app_paths.socket.display();
        let channel = async {
            Endpoint::from_shared(format!("unix://{socket}"))?
                .connect()
                .await
        };
        let channel = channel.await.map_err(|_| {
            Error::new(
                ErrorCategory::Unreachable,
                format!("harnessd does not answer on {socket}"),
            )
            .with_hint(
                "Start it with `harnessctl service install`, or run `harnessd`. If it is \
                 installed, `harnessctl service logs` shows why it stopped.",
            )
        })?;
        let channel = MapResponse::new(
            channel,
            if check_version {
                warn_on_version_mismatch
            } else {
                std::convert::identity
            },
        );
        // The daemon's own limits bound each reply.
        Ok(HarnessClient::new(channel).max_decoding_message_size(usize::MAX))
    }

    pub fn build_agent_selector_request(&self) -> AgentRequest {
        AgentRequest {
            agent: self.agent.clone(),
        }
    }

    pub fn build_room_selector_request(&self, room: impl Into<Option<String>>) -> RoomRequest {
        RoomRequest {
            agent: self.agent.clone(),
            force: false,
            room: room.into().unwrap_or_default(),
        }
    }

    pub fn capture_caller_environment(&self) -> Option<Caller> {
        // The umask can be read only by setting a new value, so restore the old value afterwards.
        let umask = rustix::process::umask(rustix::fs::Mode::RWXG | rustix::fs::Mode::RWXO);
        rustix::process::umask(umask);
        Some(Caller {
            umask: Some(umask.bits() as _),
            directory: env::current_dir()
                .unwrap_or_else(|_| self.app_paths.home.clone())
                .display()
                .to_string(),
            home: self.app_paths.home.display().to_string(),
            path: env::var("PATH").unwrap_or_default(),
        })
    }

    /// Prints `result` as JSON under `--json`, and otherwise with `render`.
    pub fn print_as_json_or_text<T: Serialize>(&self, result: &T, render: impl FnOnce(&T)) {
        if self.json {
            output::print_json(result)
        } else {
            render(result)
        }
    }

    /// Prints a successful `reply`, or returns the daemon's error.
    pub fn print_rpc_response<T: Serialize>(
        &self,
        reply: Result<Response<T>, Status>,
        render: impl FnOnce(&T),
    ) -> Result<()> {
        self.print_as_json_or_text(reply?.get_ref(), render);
        Ok(())
    }

    pub fn print_rpc_confirmation(&self, reply: Result<Response<Done>, Status>) -> Result<()> {
        self.print_rpc_response(reply, |done| {
            output::print_line(&done.message);
            output::print_severity_notes(&done.notes, "");
        })
    }

    /// Awaits `call` while showing a spinner with `message`.
    pub async fn call_with_spinner<T>(
        &self,
        message: &'static str,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T> {
        let _spinner = self.start_spinner(message);
        Ok(call.await?.into_inner())
    }

    /// Shows a spinner, on a terminal only, until the returned value is dropped.
    pub fn start_spinner(&self, message: &str) -> Option<ProgressBar> {
        let is_enabled = !self.json
            && anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never;
        let spinner = is_enabled
            .then(ProgressBar::new_spinner)?
            .with_message(harness_proto::text::escape_to_single_line(message))
            .with_finish(indicatif::ProgressFinish::AndClear);
        spinner.enable_steady_tick(Duration::from_millis(100));
        Some(spinner)
    }
}
