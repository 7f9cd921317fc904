//! Starts the real adapter in a temporary room and opens a session, with no prompt or model call.
//!
//! `doctor` uses the probe to check the adapter. The probe also fills Node's compile cache. No room
//! may write that cache, because every room executes the cached code.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use harness_proto::{Error, Result};
use tokio::{sync::watch, time::timeout};

use super::{
    AgentConfig, SharedRoomServices,
    isolation::create_temporary_room,
    process::{
        adapter::FatalAdapterError,
        start::{AdapterStartOptions, start_adapter},
    },
    turn::meter::TokenMeter,
};
use crate::{
    domain::history::HistoryEventScope,
    rooms,
    util::{files, log, sha256},
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// Node writes the compile cache on exit.
const EXIT_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// Marker files for which this process has tried to fill the compile cache. Prevents retries after
/// a failure.
static ATTEMPTED_MARKERS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

pub async fn probe_adapter_in_temporary_room(
    config: &AgentConfig,
    services: &SharedRoomServices,
) -> Result<()> {
    let isolation = rooms::resolve_isolation(config, &services.host).await?;
    let (spec, host) = (config.build_default_room_spec(), services.host.clone());
    let (_temporary_directory, mut spec) = files::run_blocking(move || {
        files::create_private_directory(&spec.workspace.compile_cache_directory())?;
        create_temporary_room(spec, &host)
    })
    .await?;
    spec.settings.permissions = config.get_effective_permission_mode(None);
    spec.settings.repo = None;
    spec.settings.mcp_servers.clear();
    spec.settings.services.clear();
    spec.settings.mount.clear();
    let origin = HistoryEventScope::from_agent(&config.agent);
    let options = AdapterStartOptions {
        origin: watch::channel(origin).1,
        progress: &Default::default(),
        // A meter with no turn rejects every model call.
        observer: Arc::new(TokenMeter::new(
            services.journal.clone(),
            spec.agent.clone(),
            spec.room.clone(),
        )),
        compile_cache: (
            config.workspace.compile_cache_directory(),
            crate::sandbox::PathAccess::Write,
        ),
    };
    let mut adapter = start_adapter(services, &Arc::new(spec), isolation, options).await?;
    let session_future = timeout(PROBE_TIMEOUT, async {
        adapter.initialize_acp_connection().await?;
        adapter.open_probe_session().await
    });
    match session_future.await.unwrap_or_else(|_| {
        Err(FatalAdapterError::Other(Error::failed(format!(
            "The adapter opened no session in {} s",
            PROBE_TIMEOUT.as_secs()
        ))))
    }) {
        Ok(()) => {
            adapter.shut_down(EXIT_GRACE_PERIOD).await;
            Ok(())
        }
        Err(failure) => Err(adapter.shut_down_with_error(failure).await),
    }
}

/// Fills the compile cache, unless already filled for these versions of the adapter and Node.
pub(super) async fn fill_adapter_compile_cache(
    config: Arc<AgentConfig>,
    services: Arc<SharedRoomServices>,
) {
    let shared_config = config.clone();
    let claim_marker = move || {
        let config = shared_config;
        if config
            .choose_default_engine()
            .is_some_and(|choice| choice.cli.is_ok())
        {
            return Ok(None);
        }
        let spec = config.build_default_room_spec();
        let versions = format!(
            "{:?} {:?}",
            spec.read_adapter_version(),
            spec.get_program_search_path()
                .find_program("node")
                .and_then(|node| node.metadata().ok()?.modified().ok())
        );
        let marker_path = config
            .workspace
            .compile_cache_directory()
            .join(sha256::compute_short_sha256_hex(versions));
        let is_needed = spec.read_adapter_version().is_some() && !marker_path.exists();
        let is_first_attempt = is_needed
            && ATTEMPTED_MARKERS
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .insert(marker_path.clone());
        Ok(is_first_attempt.then_some(marker_path))
    };
    let Ok(Some(marker_path)) = files::run_blocking(claim_marker).await else {
        return;
    };
    let result = match probe_adapter_in_temporary_room(&config, &services).await {
        Ok(()) => files::run_blocking(move || files::write_file_durably(&marker_path, "")).await,
        failed => failed,
    };
    result.unwrap_or_else(|error| {
        log::info(format_args!(
            "Rooms start without a cache of compiled code: {error}"
        ))
    });
}
