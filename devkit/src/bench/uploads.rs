//! Benchmarks the upload of a file that a reply links to, against `curl` on the host.

use serde_json::json;

use super::{measure_duration_ms, measure_median, print_benchmark_row};
use crate::{
    environment::TestEnvironment,
    script::{build_text_step, encode_script_as_prompt},
};

const RUN_COUNT: usize = 5;

pub fn bench_reply_uploads() {
    let (env, hub) = TestEnvironment::start_daemon_with_mock_hub(&[]);
    // With a secret in the room, each upload is scanned.
    env.store_secret("SERVICE_TOKEN", "made-up-service-token");
    let prompt = encode_script_as_prompt(&[build_text_step("[file](file.bin)")]);
    let curl = format!(
        "curl -sf -H 'Authorization: Bearer {}' -H Expect: -F roomId=a -F document=@{} \
         {}/api/v1/bot/sendDocument",
        hub.get_bot_token(),
        env.get_room_path("a").join("file.bin").display(),
        hub.server.url,
    );
    for megabytes in [5, 50] {
        hub.run_shell_in_room(
            "a",
            format!("head -c {megabytes}000000 /dev/urandom >file.bin"),
        );
        let measure_upload = |start_upload: &dyn Fn()| {
            measure_median(RUN_COUNT, |_| {
                hub.state.with_lock(|state| state.posts.clear());
                measure_duration_ms(|| {
                    start_upload();
                    hub.wait_for_room_post("a", 0)
                })
            })
        };
        let baseline = measure_upload(&|| drop(env.run_host_shell(&curl)));
        let measured =
            measure_upload(&|| drop(hub.start_turn("a", &prompt, json!({"threadId": "t"}))));
        let name = format!("turn with a file of {megabytes} MB, until the hub has it, ms");
        print_benchmark_row(&name, measured, baseline, 3.0 * baseline);
    }
}
