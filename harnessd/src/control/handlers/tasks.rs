//! Handlers for Agent Tasks.

use futures_util::StreamExt;
use harness_proto::v1::*;
use tonic::Response;

use crate::{
    control::{
        convert::{self, convert_caller_environment, convert_vec_items},
        service::{ControlGrpcService, RpcResult, RpcStream, to_rpc_result},
    },
    daemon::TaskRunTrigger,
    tasks::TaskRecurrence,
};

impl ControlGrpcService {
    pub async fn handle_task_harness(
        &self,
        request: TaskHarnessRequest,
    ) -> RpcResult<TaskHarnessReply> {
        let TaskHarnessRequest {
            harness,
            caller: client,
        } = request;
        let client = convert_caller_environment(client);
        let edits = harness.map(|bounds| convert::build_harness_setting_edits(bounds, &client));
        let harness = self
            .daemon
            .update_task_harness_settings(edits, client)
            .await;
        to_rpc_result(harness.map(|harness| TaskHarnessReply {
            harness: harness.map(Into::into),
        }))
    }

    pub async fn handle_follow_task(
        &self,
        request: RunTaskRequest,
    ) -> RpcResult<RpcStream<RunEvent>> {
        let RunTaskRequest {
            file,
            caller: client,
            if_due,
        } = request;
        let trigger = match if_due {
            true => TaskRunTrigger::Timer,
            false => TaskRunTrigger::Manual,
        };
        let events = self
            .daemon
            .run_task(&file, convert_caller_environment(client), trigger)
            .await;
        to_rpc_result(events.map(|events| {
            events
                .map(|event| to_rpc_result(event).map(Response::into_inner))
                .boxed()
        }))
    }

    pub async fn handle_check_task(&self, request: RunTaskRequest) -> RpcResult<DoctorReply> {
        let RunTaskRequest {
            file,
            caller: client,
            ..
        } = request;
        let checks = self
            .daemon
            .run_task_doctor_checks(&file, convert_caller_environment(client))
            .await;
        to_rpc_result(checks.map(|checks| DoctorReply {
            checks: convert_vec_items(checks),
        }))
    }

    pub async fn handle_undo_run(&self, request: IdRequest) -> RpcResult<Run> {
        to_rpc_result(self.daemon.tasks.undo_task_run_changes(request.id).await)
    }

    pub async fn handle_trust_task(&self, request: IdRequest) -> RpcResult<Done> {
        to_rpc_result(self.daemon.trust_task_agent_changes(request.id).await)
    }

    pub async fn handle_list_tasks(&self, _: Empty) -> RpcResult<TaskList> {
        let journal = &self.daemon.services.journal;
        let result = tokio::try_join!(
            journal.list_task_schedules(),
            journal.list_recent_task_runs(),
            self.daemon.tasks.list_task_summaries()
        );
        to_rpc_result(result.map(|(schedules, runs, tasks)| TaskList {
            tasks: convert_vec_items(tasks),
            schedules: convert_vec_items(schedules),
            runs: convert_vec_items(runs),
        }))
    }

    pub async fn handle_show_run(&self, request: IdRequest) -> RpcResult<Run> {
        to_rpc_result(
            self.daemon
                .services
                .journal
                .find_task_run(request.id, None)
                .await,
        )
    }

    pub async fn handle_schedule_task(&self, request: ScheduleRequest) -> RpcResult<Done> {
        let ScheduleRequest {
            file,
            every_seconds,
            daily,
            caller: client,
            harnessctl,
        } = request;
        let recurrence = TaskRecurrence::new(every_seconds, &daily)?;
        to_rpc_result(
            self.daemon
                .schedule_task(
                    &file,
                    recurrence,
                    &harnessctl,
                    convert_caller_environment(client),
                )
                .await,
        )
    }

    pub async fn handle_unschedule_task(&self, request: IdRequest) -> RpcResult<Done> {
        to_rpc_result(self.daemon.unschedule_task(request.id).await)
    }
}
