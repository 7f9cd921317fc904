//! Prepares the scope's checkout in a task that can outlast a turn. Otherwise a `--setup` command
//! that takes longer than the hub's deadline would restart at each turn and never finish.

use std::sync::Arc;

use harness_proto::{Error, Result};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::RoomWorker;
use crate::{
    domain::turn::TurnOutcome,
    rooms::{
        RoomSpec,
        pool::setup::{self, SetupContext},
        turn::stop::TurnStopCause,
    },
    sandbox::Sandbox,
};

pub(super) type CheckoutTask = AbortOnDropHandle<Result<()>>;

impl RoomWorker {
    /// Starts the task that finishes the claim of a spare and runs the pending setup command, unless
    /// that task is running. `capped_spec` has the permissions that `sandbox` allows.
    pub(super) fn start_checkout_task(&mut self, capped_spec: Arc<RoomSpec>, sandbox: Sandbox) {
        if (self.checkout_task.as_ref()).is_some_and(|task| !task.is_finished()) {
            return;
        }
        let (services, spec) = (self.services.clone(), self.spec.clone());
        let (origin, progress) = (self.origin.clone(), self.progress.clone());
        let task = async move {
            let context = SetupContext {
                services: &services,
                sandbox: &sandbox,
                origin: &origin,
                progress: &progress,
            };
            if !setup::finish_spare_claim(context, &spec).await? {
                setup::run_pending_setup_command(context, &capped_spec).await?;
            }
            Ok(())
        };
        let task = tokio::spawn(task.in_current_span());
        self.checkout_task = Some(AbortOnDropHandle::new(task));
    }

    /// If the returned future is dropped, the task keeps running.
    pub(super) async fn wait_for_checkout_task(&mut self) -> Result<()> {
        let Some(task) = &mut self.checkout_task else {
            return Ok(());
        };
        let result = task.await;
        self.checkout_task = None;
        result.unwrap_or_else(|error| {
            Err(Error::failed(format!(
                "Cannot prepare the checkout: {error}"
            )))
        })
    }

    pub(super) async fn abort_checkout_task(&mut self) {
        if let Some(task) = self.checkout_task.take() {
            task.abort();
            task.await.ok();
        }
    }

    /// Returns the outcome of a turn that `stop` ended before the prompt. Aborts the task for every
    /// cause but the deadline.
    pub(super) async fn handle_stop_before_prompt(&mut self, stop: TurnStopCause) -> TurnOutcome {
        if stop != TurnStopCause::DeadlineBeforeStart {
            self.abort_checkout_task().await;
        }
        match self
            .checkout_task
            .as_ref()
            .filter(|task| !task.is_finished())
        {
            Some(_) => TurnOutcome::from_error(
                &Error::failed("The turn reached its deadline during the setup of the checkout")
                    .with_hint("The setup continues. Ask again."),
            ),
            None => stop.to_outcome(),
        }
    }
}
