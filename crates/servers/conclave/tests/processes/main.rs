//! Real conclaves, whose init and members are this test executable.

#![allow(clippy::unwrap_used)]

mod cases;
mod puppet;
mod stage;

use std::process::ExitCode;
use std::time::Duration;

/// Pairs each test with its name.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        [$((stringify!($name), (|| run(cases::$name())) as fn())),*]
    };
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["internal", "init"] => phoenix_conclave::run_init(),
        ["internal", "member", role] => {
            phoenix_conclave::run_member(role.parse().unwrap(), puppet::work)
        }
        ["internal", "parent"] => {
            run(cases::be_a_parent());
            ExitCode::SUCCESS
        }
        _ => run_tests(&arguments),
    }
}

fn run_tests(arguments: &[String]) -> ExitCode {
    let tests = tests![
        init_connects_only_those_that_the_manifest_names,
        init_stamps_the_role_and_measures_the_manifest,
        a_member_has_no_environment_and_cannot_be_dumped,
        a_member_reaches_only_its_own_folders,
        a_member_cannot_run_programs_or_touch_other_processes,
        only_a_networked_member_dials_out,
        a_panic_prints_no_payload,
        a_killed_member_comes_back_and_loses_no_queued_connection,
        a_reload_reaches_the_member_and_its_successor,
        a_member_that_fails_before_it_is_ready_fails_the_start,
        the_edge_stops_before_the_keyserver,
        a_member_that_does_not_stop_is_killed,
        signals_are_left_to_the_parent,
        no_member_outlives_init,
        init_does_not_outlive_its_parent,
    ];
    let has = |flag: &str| arguments.iter().any(|argument| argument == flag);
    let filters: Vec<_> = arguments.iter().filter(|word| !word.starts_with('-')).collect();
    let wanted = |name: &str| filters.is_empty() || filters.iter().any(|part| name.contains(*part));
    let (mut passed, mut failed) = (0, 0);
    for (name, test) in tests.into_iter().filter(|(name, _)| wanted(name) && !has("--ignored")) {
        if has("--list") {
            println!("{name}: test");
            continue;
        }
        let ok = std::panic::catch_unwind(test).is_ok();
        *(if ok { &mut passed } else { &mut failed }) += 1;
        println!("test {name} ... {}", if ok { "ok" } else { "FAILED" });
    }
    println!("\n{passed} passed; {failed} failed\n");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), test).await.unwrap() });
}
