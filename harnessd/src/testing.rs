//! Helpers shared by the unit tests.

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

use crate::domain::turn::Turn;

/// A property test fails if the code under test accepts fewer than one input in this many.
const MAX_REJECTS_PER_CASE: u32 = 200;

/// Returns the `parsed` value, or discards the test case if the code under test rejected the input.
/// A discarded case does not count, so the test's assertions run on the full number of cases.
pub fn require_accepted<T>(parsed: Option<T>) -> Result<T, TestCaseError> {
    parsed.ok_or_else(|| TestCaseError::reject("the code under test rejected the input"))
}

/// Returns a configuration with a fixed seed, unless `PROPTEST_RNG_SEED` is set. `PROPTEST_CASES`
/// sets the number of cases.
pub fn create_proptest_config() -> Config {
    let defaults = Config::default();
    let config = Config {
        failure_persistence: None,
        max_global_rejects: defaults.cases.saturating_mul(MAX_REJECTS_PER_CASE),
        ..defaults
    };
    match config.rng_seed {
        RngSeed::Random => Config {
            rng_seed: RngSeed::Fixed(1),
            ..config
        },
        RngSeed::Fixed(_) => config,
    }
}

/// A strategy that deletes, repeats or overwrites a few byte ranges of `sample`, or inserts tokens
/// that commonly break parsers.
pub fn mutate_bytes(sample: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    const TOKENS: [&str; 14] = [
        "\"", "\\", "\\ud83d", "null", "-1e999", "[", "{", "}", ",", "../", "/", "%", "\0", "é",
    ];
    prop::collection::vec(
        (
            any::<prop::sample::Index>(),
            0_usize..12,
            0_u8..4,
            any::<u8>(),
        ),
        0..5,
    )
    .prop_map(move |edits| {
        let mut bytes = sample.clone();
        for (position, length, kind, byte) in edits {
            let start = position.index(bytes.len() + 1);
            let span = start..bytes.len().min(start + length);
            let replacement = match kind {
                0 => Vec::new(),
                1 => bytes[span.clone()].repeat(2),
                2 => TOKENS[usize::from(byte) % TOKENS.len()].into(),
                _ => vec![byte; span.len()],
            };
            bytes.splice(span, replacement);
        }
        bytes
    })
}

pub fn create_turn(prompt: &str, user_text: &str) -> Turn {
    Turn {
        id: "t".parse().unwrap(),
        room: "r".parse().unwrap(),
        session_key: String::new(),
        thread: None,
        sender: Default::default(),
        prompt: String::new(),
        prompt_full: prompt.into(),
        user_text: user_text.into(),
        resume: true,
        deadline: jiff::Timestamp::MAX,
        attachments: Vec::new(),
    }
}
