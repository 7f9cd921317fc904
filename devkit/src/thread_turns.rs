//! Turns in a thread.

use serde_json::json;

use crate::hub::{MockHub, MockHubTurnHandle};
use crate::script::{build_shell_step, encode_script_as_prompt};

impl MockHub {
    pub fn start_thread_turn(
        &self,
        room: &str,
        thread_id: &str,
        prompt: &str,
    ) -> MockHubTurnHandle {
        let session_key = format!("key:{room}:{thread_id}");
        self.start_turn(
            room,
            prompt,
            json!({"sessionKey": session_key, "threadId": thread_id}),
        )
    }

    pub fn start_shell_in_thread(
        &self,
        room: &str,
        thread_id: &str,
        command: &str,
    ) -> MockHubTurnHandle {
        let prompt = encode_script_as_prompt(&[build_shell_step(command)]);
        self.start_thread_turn(room, thread_id, &prompt)
    }

    /// Runs `command` through the scripted agent, and returns the output.
    #[track_caller]
    pub fn run_shell_in_thread(&self, room: &str, thread_id: &str, command: &str) -> String {
        self.start_shell_in_thread(room, thread_id, command)
            .expect_completed_reply()
    }
}
