//! Captures the README's screenshot from a running `harnessctl top`.

use std::fmt::Write;

use serde_json::json;

use crate::{
    environment::{MODEL_KEY, TestEnvironment},
    model::MockModel,
    script::{AgentScriptStep, build_shell_step, build_text_step, encode_script_as_prompt},
    terminal::TestTerminal,
    wait::wait_until,
};

const CELL_SIZE: (f32, f32) = (8.4, 18.0);
const BACKGROUND_COLOR: &str = "#16181d";
const FOREGROUND_COLOR: &str = "#d7dae0";

/// Starts turns in three rooms, and returns the screen of `harnessctl top` as SVG.
pub fn capture_top_screenshot_svg() -> String {
    let mut env = TestEnvironment::default();
    let model = MockModel::start();
    env.set_env("ANTHROPIC_API_KEY", MODEL_KEY);
    let hub = env.start_daemon_and_pair_hub(&["--model-url", &model.server.url]);
    env.run_harnessctl_expecting_success(&["rooms", "set", "fixes", "--permissions", "ask"]);
    let call_model = build_shell_step(concat!(
        r#"curl -so /dev/null -H "x-api-key: $ANTHROPIC_API_KEY" "#,
        r#"-d '{"messages":[]}' $ANTHROPIC_BASE_URL/v1/messages"#,
    ));
    let diff = json!({
       "type": "diff",
       "path": "add.sh",
       "oldText": "#!/bin/sh\necho $(($1 - $2))\n",
       "newText": "#!/bin/sh\necho $(($1 + $2))\n",
    });
    let edit_tool_call =
        json!({"toolCallId": "1", "kind": "edit", "title": "Edit add.sh", "content": [diff]});
    let test_tool_call = json!({
       "sessionUpdate": "tool_call",
       "toolCallId": "2",
       "kind": "execute",
       "title": "npm test",
       "rawInput": {"command": "npm test"},
    });
    for (room, sender, final_steps) in [
        (
            "docs",
            "writer",
            vec![build_text_step("The page is updated.")],
        ),
        (
            "fixes",
            "tester",
            vec![AgentScriptStep::RequestPermissionBatch(edit_tool_call, 1)],
        ),
        (
            "release",
            "owner",
            vec![
                AgentScriptStep::SendUpdate(test_tool_call),
                AgentScriptStep::WaitForInterrupt,
            ],
        ),
    ] {
        let steps = [vec![call_model.clone()], final_steps].concat();
        let turn = hub.start_turn(
            room,
            &encode_script_as_prompt(&steps),
            json!({"sender": {"_id": sender, "username": sender, "name": sender}}),
        );
        if room == "docs" {
            turn.expect_completed_reply();
        }
    }
    wait_until("the proposal", || {
        env.run_harnessctl_expecting_success(&["proposals"])
            .contains("add.sh")
    });
    let mut top = TestTerminal::spawn(&env, &["env", "--unset=NO_COLOR", "harnessctl", "top"]);
    wait_until("each room's memory usage", || {
        top.get_screen().contents().matches("iB ").count() == 3
    });
    top.wait_for_screen_text("Waiting for you: 1")
        .wait_for_screen_text("npm test")
        .send_keys("k")
        .wait_for_screen_text("+echo");
    render_terminal_screen_svg(&top.get_screen())
}

fn render_terminal_screen_svg(screen: &vt100::Screen) -> String {
    let (rows, columns) = screen.size();
    let [rows, columns] = [rows, columns].map(u16::from);
    let (width, height) = (
        f32::from(columns + 2) * CELL_SIZE.0,
        f32::from(rows + 1) * CELL_SIZE.1,
    );
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width:.0} {height:.0}\" \
        width=\"{width:.0}\" font-family=\"monospace\" font-size=\"14\">\n\
        <rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"{BACKGROUND_COLOR}\"/>\n"
    );
    let get_style = |cell: &vt100::Cell| (cell.fgcolor(), cell.bold(), cell.dim(), cell.inverse());
    for row in 0..rows {
        let cells: Vec<_> = (0..columns)
            .filter_map(|column| screen.cell(row, column))
            .collect();
        let mut x = CELL_SIZE.0;
        let y = (f32::from(row) + 0.5) * CELL_SIZE.1;
        for span in cells.chunk_by(|previous, next| get_style(previous) == get_style(next)) {
            let (color, is_bold, is_dim, is_inverse) = get_style(span[0]);
            let text: String = span
                .iter()
                .map(|cell| {
                    if cell.has_contents() {
                        cell.contents()
                    } else {
                        " "
                    }
                })
                .collect();
            let mut fill = match color {
                vt100::Color::Idx(1) => "#ef7b85",
                vt100::Color::Idx(2) => "#98c379",
                vt100::Color::Idx(3) => "#e5c07b",
                vt100::Color::Idx(6) => "#56b6c2",
                _ if is_dim => "#8a909c",
                _ => FOREGROUND_COLOR,
            };
            let length = span.len() as f32 * CELL_SIZE.0;
            if is_inverse {
                writeln!(
                    svg,
                    "<rect x=\"{x:.1}\" y=\"{y}\" width=\"{length:.1}\" height=\"{}\" \
                     fill=\"{fill}\"/>",
                    CELL_SIZE.1
                )
                .unwrap();
                fill = BACKGROUND_COLOR;
            }
            if !text.trim().is_empty() {
                let text = text
                    .replace('&', "&amp;")
                    .replace('<', "&lt;")
                    .replace(' ', "\u{a0}");
                let weight = if is_bold { "bold" } else { "normal" };
                writeln!(
                    svg,
                    "<text x=\"{x:.1}\" y=\"{}\" textLength=\"{length:.1}\" \
                     fill=\"{fill}\" font-weight=\"{weight}\">{text}</text>",
                    y + 14.0
                )
                .unwrap();
            }
            x += length;
        }
    }
    svg + "</svg>"
}
