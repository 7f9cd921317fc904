//! Refreshes a subscription's token through the vendor's CLI: shortly before expiry, and after the
//! service has rejected the token.

use std::{
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use futures_util::future::BoxFuture;
use harness_proto::{Error, ErrorContext, Result};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use tokio::{
    runtime,
    sync::{Semaphore, watch},
};

use super::ModelAccount;
use crate::{
    adapters::{CredentialSource, ModelCredential},
    sandbox::{Sandbox, SandboxProcessSpec},
    secrets::{Redactor, Secret},
    util::{files, log},
};

/// The vendors' programs refresh within five minutes of expiry, and not before.
const REFRESH_MARGIN: SignedDuration = SignedDuration::from_mins(4);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(60);
/// For this long after a refresh that a 401 caused, another 401 causes none.
const REFRESH_COOLDOWN: Duration = Duration::from_secs(60);

enum RefreshJob {
    Ready(Box<SandboxProcessSpec>),
    Unsupported,
    MissingProgram(&'static str),
}

/// A refresh token is single-use, so at most one refresh runs at a time.
static REFRESH_SEMAPHORE: Semaphore = Semaphore::const_new(1);
/// The access tokens from before and after each refresh that a 401 caused, with timestamps.
static RECENT_REFRESHES: Mutex<Vec<(Secret, Instant)>> = Mutex::new(Vec::new());

fn lock_recently_refreshed_tokens() -> MutexGuard<'static, Vec<(Secret, Instant)>> {
    let mut refreshes = RECENT_REFRESHES
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    refreshes.retain(|(_, time)| time.elapsed() < REFRESH_COOLDOWN);
    refreshes
}

/// Replaces the token that a gateway signs with.
#[derive(Clone)]
pub(super) struct GatewayTokenRenewer {
    pub account: ModelAccount,
    /// The kind of credential that the process was set up for.
    pub source: CredentialSource,
    pub token: watch::Sender<Secret>,
    /// The runtime that starts processes, which is not the gateway's.
    pub runtime: runtime::Handle,
}

impl GatewayTokenRenewer {
    /// Resolves to whether the token now differs from `rejected`.
    pub fn replace_rejected_token(&self, rejected: Secret) -> BoxFuture<'static, bool> {
        let renewer = self.clone();
        // A separate task, so that a client's disconnect does not cancel the refresh.
        let task = self.runtime.spawn(async move {
            let renewed = renewer.obtain_replacement_token(&rejected).await;
            let token = renewed.map_err(log::warn).ok().flatten();
            token.map(|token| renewer.token.send_replace(token))
        });
        Box::pin(async move { matches!(task.await, Ok(Some(_))) })
    }

    /// Returns the owner's current token, after a refresh if that token still equals `rejected`.
    async fn obtain_replacement_token(&self, rejected: &Secret) -> Result<Option<Secret>> {
        let read_token = async || -> Result<Option<Secret>> {
            let credential = self.account.read_credential().await?;
            let credential = credential.filter(|credential| credential.source == self.source);
            Ok(credential.map(|credential| credential.token))
        };
        let mut token = read_token().await?;
        if token.as_ref() == Some(rejected) && self.source == CredentialSource::TokenFile {
            let _refresh_permit = REFRESH_SEMAPHORE.acquire().await;
            token = read_token().await?;
            let is_recent = lock_recently_refreshed_tokens()
                .iter()
                .any(|(recent, _)| recent == rejected);
            if token.as_ref() == Some(rejected) && !is_recent {
                let outcome = self
                    .account
                    .refresh_token_via_vendor_cli()
                    .await
                    .unwrap_or_else(|error| error.message);
                token = read_token().await?;
                let tokens = token.iter().chain([rejected]);
                lock_recently_refreshed_tokens()
                    .extend(tokens.map(|token| (token.clone(), Instant::now())));
                if token.as_ref() == Some(rejected) {
                    let adapter = self.account.adapter;
                    log::warn(format_args!("The refresh of the {adapter} login {outcome}"));
                }
            }
        }
        Ok(token.filter(|token| token != rejected))
    }
}

impl ModelAccount {
    /// Reads the credential, after a refresh if the token expires within `REFRESH_MARGIN`.
    pub(super) async fn read_credential_refreshing_if_expiring(
        &self,
    ) -> Result<Option<ModelCredential>> {
        let expires_within = |credential: &Option<ModelCredential>, margin| {
            credential
                .as_ref()
                .and_then(|credential| credential.expires_at)
                .is_some_and(|expires_at| expires_at < Timestamp::now() + margin)
        };
        let credential = self.read_credential().await?;
        if !expires_within(&credential, REFRESH_MARGIN) {
            return Ok(credential);
        }
        // A separate task, so that a cancelled turn does not abort a refresh whose refresh token is
        // already consumed.
        let account = self.clone();
        let refresh_task = tokio::spawn(async move {
            let _refresh_permit = REFRESH_SEMAPHORE.acquire().await;
            if expires_within(&account.read_credential().await?, REFRESH_MARGIN) {
                account.refresh_token_via_vendor_cli().await
            } else {
                Ok(String::new())
            }
        });
        let outcome = refresh_task
            .await
            .context("The refresh of the login stopped")??;
        let credential = self.read_credential().await?;
        if expires_within(&credential, SignedDuration::ZERO) {
            log::warn(format_args!(
                "The refresh of the {} login {outcome}",
                self.adapter
            ));
            let message = format!(
                "The owner's {} login has expired and could not be refreshed",
                self.adapter
            );
            return Err(Error::action_required(message)
                .with_hint(self.get_driver().get_adapter_info().login_hint));
        }
        Ok(credential)
    }

    /// Finds the vendor's CLI, and writes the CLI's files to `directory`. Performs file I/O.
    fn prepare_refresh_job(&self, directory: &Path) -> Result<RefreshJob> {
        let schema = json!({"type": "object", "properties": {}, "additionalProperties": false});
        let Some(invocation) = self
            .get_driver()
            .build_single_prompt_command(directory, &schema)
        else {
            return Ok(RefreshJob::Unsupported);
        };
        for (name, contents) in &invocation.files {
            files::write_file_durably(&directory.join(name), contents)?;
        }
        let (cli, through_adapter) = invocation.cli;
        let through_adapter = || {
            Some((
                self.trusted_path.find_program(&self.program)?,
                through_adapter,
            ))
        };
        // The native executable needs no Node, unlike npm's launcher.
        let cli_info = self.get_driver().get_adapter_info().vendor_cli;
        let resolved_program = cli_info
            .and_then(|info| info.find_vendor_cli(&self.trusted_path).ok())
            .map(|vendor_cli| vendor_cli.executable)
            .or_else(|| self.trusted_path.find_program(cli))
            .map(|program| (program, &[][..]))
            .or_else(through_adapter);
        let Some((program, leading_arguments)) = resolved_program else {
            return Ok(RefreshJob::MissingProgram(cli));
        };
        let mut argv = vec![program.display().to_string()];
        argv.extend(
            leading_arguments
                .iter()
                .map(ToString::to_string)
                .chain(invocation.arguments),
        );
        argv.extend(
            invocation
                .ignore_settings_arguments
                .iter()
                .map(ToString::to_string),
        );
        let mut job = SandboxProcessSpec::new_for_host_program(argv, &self.trusted_path, directory);
        job.env.extend(self.env.clone());
        // The CLI holds the subscription's token, which goes only to the vendor's own host.
        for provider in self.get_driver().get_adapter_info().providers {
            job.env.remove(provider.url_variable);
        }
        Ok(RefreshJob::Ready(Box::new(job)))
    }

    /// Sends one fixed prompt through the vendor's CLI with the owner's real credential, which
    /// makes the CLI refresh the token. Returns a description of the outcome.
    async fn refresh_token_via_vendor_cli(&self) -> Result<String> {
        let account = self.clone();
        let (job, _temp_directory) = files::run_blocking(move || {
            let directory = account.host.create_temp_directory()?;
            Ok((account.prepare_refresh_job(directory.path())?, directory))
        })
        .await?;
        let job = match job {
            RefreshJob::Ready(job) => *job,
            RefreshJob::Unsupported => return Ok("is not possible".into()),
            RefreshJob::MissingProgram(cli) => return Ok(format!("needs `{cli}` on the PATH")),
        };
        let (process, pipes, _) = Sandbox::new_unsandboxed(&self.host)
            .spawn_sandbox_process(job)
            .await?;
        Ok(process
            .run_to_completion(
                pipes,
                b"Answer with an empty object.",
                1 << 20,
                tokio::time::sleep(REFRESH_TIMEOUT),
            )
            .await
            .1
            .format_exit_summary(&Redactor::for_all_live_secrets()))
    }
}
