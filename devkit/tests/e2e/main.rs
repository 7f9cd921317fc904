//! End-to-end tests that use the real binaries, sockets, sandboxes and adapters. Tests marked
//! `ignore` need root.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod adapters;
mod chat_commands;
mod cli;
mod container;
mod control_api;
mod credentials;
mod data_leaks;
mod durability;
mod engines;
mod fault_injection;
mod gateway;
mod http_services;
mod hub_access;
mod hub_connection;
mod inspection;
mod instructions;
mod isolation;
mod layering;
mod limits;
mod migration;
mod models;
mod operations;
mod outbox;
mod project_context;
mod projects;
mod proposals;
mod pull_requests;
mod resources;
mod sandbox_escapes;
mod service;
mod settings;
mod skills;
mod task_confinement;
mod task_examples;
mod task_proofs;
mod task_repairs;
mod tasks;
mod threads;
mod token_usage;
mod toolchains;
mod top;
mod trash;
mod turns;
mod upgrade;

/// Asserts that `text` contains every string in `substrings`.
#[track_caller]
fn assert_contains_all(text: impl ToString, substrings: &[&str]) {
    let text = text.to_string();
    for substring in substrings {
        assert!(
            text.contains(substring),
            "missing {substring:?} in:\n{text}"
        );
    }
}

/// Asserts that `text` contains no string in `substrings`.
#[track_caller]
fn assert_contains_none(text: impl ToString, substrings: &[&str]) {
    let text = text.to_string();
    for substring in substrings {
        assert!(
            !text.contains(substring),
            "unexpected {substring:?} in:\n{text}"
        );
    }
}

/// Defines a module `$check` with one test per case. Each test calls the function `$check` with
/// `$case` in a network namespace that has only loopback.
macro_rules! offline_for_each {
    ($check:ident: $($name:ident = $case:expr),+) => {
        mod $check {
            $(#[test]
            fn $name() {
                devkit::machine::run_test_in_offline_namespace(|| super::$check($case));
            })+
        }
    };
}
use offline_for_each;
