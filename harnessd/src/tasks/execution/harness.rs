//! The harness: a vendor's CLI, run once for each prompt, in a sandbox and with no tools.

use std::sync::Arc;

use harness_proto::{
    Error, Result,
    names::{HARNESS_KINDS, PermissionMode},
};
use serde_json::Value;
use tokio::sync::watch;

use super::executor::TaskCommandExecutor;
use crate::{
    adapters::{AdapterLaunchConfig, AdapterLaunchContext, ModelAccount},
    domain::{
        task_run::{TaskRunStep, redact_secrets_and_url_credentials},
        token_usage::TokenUsage,
    },
    gateway::{ModelCallEvent, ModelCallObserver, ModelError},
    launch::{AgentLaunchSpec, ProcessOutput},
    sandbox::{ConfiguredHostDirectories, HostContext, ProgramSearchPath},
    secrets,
    settings::TaskHarnessSettings,
    tasks::{
        authorization::{
            leaf_executables::LeafExecutable,
            scope::{CommandSandboxPermissions, CommandWithWorkingDirectory},
        },
        definition::answer::HarnessRepairResponse,
    },
    util::{env::EnvVariableMap, files},
};

/// The limit on a CLI's stdout. Only the answer counts against `limits.output-bytes`.
const MAX_STDOUT_BYTES: usize = 8 << 20;

/// Fails if `harness` is unusable or has bounds that cannot be enforced.
pub fn validate_harness_settings(
    harness: &TaskHarnessSettings,
    host_paths: &ConfiguredHostDirectories,
) -> Result<()> {
    if !HARNESS_KINDS.contains(&harness.kind.to_string().as_str()) {
        return Err(
            Error::invalid_usage(format!("{} cannot be the harness", harness.kind))
                .with_hint("Use claude, codex or gemini."),
        );
    }
    let path = host_paths.build_trusted_search_path(harness.path.as_deref());
    if ProgramSearchPath::new(None)
        .find_program(&harness.executable.to_string_lossy())
        .is_none()
    {
        return Err(Error::invalid_usage(format!(
            "{} is not an executable file",
            harness.executable.display()
        ))
        .with_hint("Give the path of the CLI, or a name on your PATH."));
    }
    if let Some(root) = harness.allow_path.iter().find(|root| !root.exists()) {
        return Err(Error::invalid_usage(format!(
            "The allowed path {} does not exist",
            root.display()
        ))
        .with_hint("Create the directory first."));
    }
    for name in &harness.allow_leaf_executable {
        LeafExecutable::resolve_leaf_executable(name, &path).map_err(|reason| {
            Error::invalid_usage(format!("`{name}` cannot be a leaf executable: it {reason}"))
                .with_hint(
                    "Allow only programs that start no other program, or move this command to the \
                task's `actions`.",
                )
        })?;
    }
    Ok(())
}

/// Returns the vendor account of `harness`. Fails if the account has no credential.
pub async fn load_harness_model_account(
    harness: &TaskHarnessSettings,
    variables: &EnvVariableMap,
    trusted_path: ProgramSearchPath,
    host_context: &Arc<HostContext>,
) -> Result<ModelAccount> {
    let kind = harness.kind;
    let program = harness.executable.to_string_lossy();
    let account = ModelAccount::new(
        kind,
        variables,
        (harness.model_url.as_ref(), harness.model.as_deref()),
        &program,
        trusted_path,
        host_context,
    )?;
    match account.read_credential().await? {
        Some(_) => Ok(account),
        None => Err(
            Error::action_required(format!("The {kind} harness is not logged in"))
                .with_hint(account.get_driver().get_adapter_info().login_hint),
        ),
    }
}

/// Counts tokens, and detects a rejected account, which a CLI would retry for minutes.
struct HarnessModelCallObserver {
    rejection: watch::Sender<Option<&'static str>>,
    on_usage: Box<dyn Fn(TokenUsage) + Send + Sync>,
}

impl ModelCallObserver for HarnessModelCallObserver {
    fn admit_model_call(&self) -> Result<(), String> {
        Ok(())
    }

    fn record_token_usage(&self, tokens: TokenUsage) {
        (self.on_usage)(tokens);
    }

    fn record_model_call_event(&self, event: ModelCallEvent) {
        let reason = match event {
            ModelCallEvent::Failed(ModelError::Authentication) => "rejected its key or login",
            ModelCallEvent::Failed(ModelError::UsageLimit { .. }) => {
                "reports that the usage limit is reached"
            }
            ModelCallEvent::Failed(ModelError::InsufficientCredit) => {
                "reports that the account has no credit"
            }
            _ => return,
        };
        self.rejection.send_replace(Some(reason));
    }
}

/// Runs `harness` once on `prompt`, fills in `step`, and reports token usage to `on_usage`.
pub async fn run_harness_cli_prompt(
    executor: &TaskCommandExecutor,
    harness: &TaskHarnessSettings,
    prompt: &str,
    schema: &Value,
    step: &mut TaskRunStep,
    on_usage: Box<dyn Fn(TokenUsage) + Send + Sync>,
) -> Result<HarnessRepairResponse> {
    let kind = harness.kind;
    let program = harness.executable.display().to_string();
    let account = load_harness_model_account(
        harness,
        executor.scope().variables(),
        executor.scope().search_path().clone(),
        executor.scope().host(),
    )
    .await?;
    let vendor = account.get_driver();
    let temporary_directory = executor.create_temporary_directory().await?;
    let home = temporary_directory.path();
    let directory = temporary_directory.path().join("empty");
    let call = vendor
        .build_single_prompt_command(home, schema)
        .ok_or_else(|| Error::invalid_usage(format!("{kind} cannot be the harness")))?;
    let command = CommandWithWorkingDirectory {
        argv: [vec![program], call.arguments].concat(),
        directory: directory.clone(),
    };
    let launch_spec = executor
        .prepare_sandbox_launch_spec(&command, home, &CommandSandboxPermissions::default())
        .await?;
    let context = AdapterLaunchContext {
        home: home.into(),
        directory: directory.clone(),
        permissions: PermissionMode::Deny,
        is_sandboxed: false,
        has_mcp_servers: false,
        effort: None,
        uses_builtin_sandbox: false,
        can_read_ancestors: false,
        model: harness.model.clone(),
    };
    let home = home.to_owned();
    let prepare = Box::new(move |setup: &AdapterLaunchConfig| {
        files::create_private_directory(&directory)?;
        let mut required_files = setup.files.iter().chain(&call.files);
        required_files
            .try_for_each(|(name, contents)| files::write_file_durably(&home.join(name), contents))
    });
    let observer = Arc::new(HarnessModelCallObserver {
        rejection: watch::Sender::default(),
        on_usage,
    });
    let agent = AgentLaunchSpec {
        observer: Some(observer.clone()),
        account,
        uses_proxy_token: true,
        context,
        prepare_home: prepare,
    };

    let wait_for_rejection = async {
        drop(
            observer
                .rejection
                .subscribe()
                .wait_for(Option::is_some)
                .await,
        )
    };
    let ProcessOutput {
        stdout,
        exit: ended,
    } = executor
        .run_agent(
            launch_spec,
            agent,
            prompt.as_bytes(),
            MAX_STDOUT_BYTES,
            wait_for_rejection,
        )
        .await?;
    if let Some(reason) = *observer.rejection.borrow() {
        return Err(Error::action_required(format!(
            "The model service of the {kind} harness {reason}"
        ))
        .with_hint(vendor.get_adapter_info().login_hint));
    }
    let stdout_text = String::from_utf8_lossy(&stdout);
    let answer = (call.parse_response)(&stdout_text);
    step.exit_code = ended.status.and_then(|status| status.code());
    executor
        .charge_agent_output_limit(answer.as_ref().map_or(0, |answer| answer.to_string().len()))?;
    step.stdout = answer.clone().map_or_else(
        || {
            harness_proto::text::truncate_chars(
                &redact_secrets_and_url_credentials(&stdout_text),
                2000,
            )
            .into()
        },
        |answer| super::output::redact_json_strings(answer).to_string(),
    );
    if step.exit_code != Some(0) {
        return Err(Error::failed(format!(
            "The {kind} harness {}",
            ended.format_exit_summary(&secrets::Redactor::for_all_live_secrets())
        ))
        .with_hint("Check the credentials and the model with `harnessctl doctor`."));
    }
    let invalid_proposal_error = |why: String| {
        Error::failed(format!("The {kind} harness gave no valid proposal: {why}"))
            .with_hint("Run the task again.")
    };
    serde_json::from_value(
        answer.ok_or_else(|| invalid_proposal_error("its answer is not JSON".into()))?,
    )
    .map_err(|error| invalid_proposal_error(error.to_string()))
}
