//! A short run of the fault injection test.

#[test]
#[ignore = "needs root"]
fn run_of_2000_turns_covers_every_outcome() {
    devkit::machine::run_test_in_system_namespace(|| {
        let statistics = devkit::faults::run_fault_injection_test(2000, 1);
        assert!(
            [
                "completed",
                "failed",
                "cancelled",
                "disconnected",
                "scenario: push",
                "scenario: attempt rolled back",
                "scenario: chat approval",
                "scenario: budget enforced"
            ]
            .iter()
            .all(|outcome| statistics.outcome_counts.contains_key(*outcome)),
            "{statistics:?}"
        );
    });
}
