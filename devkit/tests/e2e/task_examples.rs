//! Runs the task files in `examples/`. The service example is tested in `service.rs`.

use devkit::{
    environment::TestEnvironment,
    machine,
    server::{TestCa, TestHttpServer},
};
use serde_json::json;

use crate::{
    assert_contains_all, offline_for_each,
    tasks::{TaskFixture, build_file_edit_json, build_proposal_action_json},
};

offline_for_each!(example_unit_test_converges_on_second_edit:
    claude = "claude", codex = "codex", gemini = "gemini");

fn example_unit_test_converges_on_second_edit(kind: &str) {
    let fixture = TaskFixture::new(kind, TestEnvironment::default())
        .start_daemon("agent-apply", "--allow-edit");
    fixture
        .env
        .write_file("site/calc.py", "def add(a, b):\n    return a - b\n");
    fixture.env.write_file(
        "site/tests/test_calc.py",
        "import unittest, calc\nclass Sums(unittest.TestCase):\n    def test_add(self):\n        \
         self.assertEqual(calc.add(2, 3), 5)\n",
    );
    fixture.env.run_host_shell("git init -q site");
    let responses = [
        json!({"read": ["calc.py"]}),
        build_file_edit_json("calc.py", "a - b", "a * b"),
        build_file_edit_json("calc.py", "a - b", "a + b"),
    ];
    assert_contains_all(
        fixture
            .run_example_task("site/unit-test.toml", &responses)
            .assert_exit_code(0),
        &["-1 != 5", "6 != 5", "+    return a + b"],
    );
    assert!(fixture.model.has_received_text("return a - b"));
}

#[test]
fn example_config_key_changes_only_that_key() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = TaskFixture::new("claude", TestEnvironment::default());
        fixture
            .env
            .write_file(".gitconfig", "# Mine\n[init]\n\tdefaultBranch = master\n");
        let fixture = fixture.start_daemon("agent-apply", "--allow-edit --allow-path .gitconfig");
        fixture
            .run_example_task(
                "config-key.toml",
                &[
                    json!({"read": ["~/.gitconfig"]}),
                    build_file_edit_json("~/.gitconfig", "master", "main"),
                ],
            )
            .assert_exit_code(0);
        assert_eq!(
            fixture.env.read_file(".gitconfig"),
            "# Mine\n[init]\n\tdefaultBranch = main\n"
        );
    });
}

#[test]
fn example_dotfile_links_with_harness_in_home_converges() {
    machine::run_test_in_offline_namespace(|| {
        let fixture = TaskFixture::new("codex", TestEnvironment::default());
        let env = &fixture.env;
        env.run_host_shell(
            "mkdir -p dotfiles .local/bin old; touch dotfiles/vimrc dotfiles/zshrc; echo mine >.zshrc; \
             ln -s /gone .vimrc
            ln -s $(which codex) $(which node) .local/bin/",
        );
        let url = format!("{}/v1", fixture.model.server.url);
        let mut fixture = fixture.start_daemon("agent-apply", "");
        fixture.env.set_env(
            "PATH",
            format!(
                "{}/.local/bin:{}:/usr/bin:/bin",
                fixture.env.home.display(),
                devkit::environment::find_binary_directory().display()
            ),
        );
        fixture.env.run_host_shell(&format!(
            "harnessctl agent harness codex --executable codex --model gpt-5.5 --model-url {url} \
             --allow-path ~ --allow-leaf-executable ln --allow-leaf-executable mv"
        ));
        let replace_shell_response =
            json!({"actions": [build_proposal_action_json("ln -sf /bin/true .local/bin/sh")]});
        assert_contains_all(
            fixture
                .run_example_task("dotfile-links.toml", &[replace_shell_response])
                .assert_exit_code(3),
            &["a program that the run relies on"],
        );
        let actions = [
            "ln -sfn ~/dotfiles/vimrc ~/.vimrc",
            "mv .zshrc .zshrc.old",
            "ln -s ~/dotfiles/zshrc .zshrc",
        ]
        .map(build_proposal_action_json);
        fixture
            .run_example_task("dotfile-links.toml", &[json!({"actions": actions})])
            .assert_exit_code(0);
        assert_eq!(
            fixture
                .env
                .run_host_shell("LC_ALL=C ls -A . .config | grep -v notifications | xargs"),
            ".: .config .local .privos .vimrc .zshrc .zshrc.old \
             dotfile-links.toml dotfiles old site .config: harnessd\n"
        );
        fixture
            .env
            .run_harnessctl_expecting_success(&["task", "undo", "dotfile-links"]);
        assert_eq!(
            fixture.env.run_host_shell("cat .zshrc; readlink .vimrc"),
            "mine\n/gone\n"
        );
    });
}

#[test]
fn example_tool_installed_converges() {
    machine::run_test_in_offline_namespace(|| {
        let mut env = TestEnvironment::default();
        let ca = TestCa::default();
        let registry = TestHttpServer::start_file_server(env.home.join("web"), Some(&ca));
        let mut package =
            json!({"name": "prettier", "version": "3.0.0", "bin": {"prettier": "cli.js"}});
        env.write_file("package/package.json", package.to_string());
        env.write_file(
            "package/cli.js",
            "#!/usr/bin/env node\nconsole.log(require('./package.json').version)",
        );
        package["dist"] = json!({"tarball": format!("{}/prettier.tgz", registry.url)});
        let tags = json!({"latest": "3.0.0"});
        let index = json!({"name": "prettier", "dist-tags": tags, "versions": {"3.0.0": package}});
        env.write_file("web/prettier", index.to_string());
        env.run_host_shell("tar -czf web/prettier.tgz package; mkdir tools");
        env.trust_ca(&ca);
        let bound_flags = format!(
            "--allow-path tools --allow-leaf-executable npm --allow-origin {}",
            registry.url
        );
        let fixture = TaskFixture::new("gemini", env).start_daemon("agent-apply", &bound_flags);
        let file = fixture.write_example_task_file(
            "tool-installed.toml",
            &[json!({"actions": [build_proposal_action_json("npm install --prefix ~/tools prettier@3")]})],
        );
        fixture.env.write_file(
            file,
            fixture
                .env
                .read_file(file)
                .replace("https://packages.example.com", &registry.url),
        );
        assert_contains_all(
            fixture
                .env
                .run_harnessctl_expecting_success(&["task", "run", file]),
            &["Converged"],
        );
        assert!(fixture.model.has_received_text("--no-package-lock"));
    });
}
