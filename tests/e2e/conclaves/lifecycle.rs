//! Starting, signalling, restarting and ending programs.

use fixtures::eventually;
use rustix::process::Signal;

use super::*;
use crate::harness::LyingHost;

#[test]
fn a_program_gets_its_own_environment_user_and_secrets_and_its_status_passes_through() {
    let Some(setup) = stage() else { return };
    let (setup, secret) = (setup.env("FROM_HOST", "leaked"), canary());
    setup.write("pass", format!("{secret}\r\n"));
    let file = script(
        "app",
        "echo $(id -un) $$ $A$FROM_HOST $P; cat /run/secrets/pass; echo no >/dev/stderr; exit 7",
    ) + "user = 'nobody'\nenv = { A = 'a' }\nsecrets = ['pass', { file = 'pass', env = 'P' }]\n";
    let ran = setup.write("conclave.toml", file).run(&RUN);
    assert!(ran.stdout.ends_with("phoenix: ready\n") && !format!("{ran:?}").contains(&secret));
    assert_contains(&ran.failure(7), "no protection");
    let console = setup.run(&["attach", "app", "--state", "state"]);
    assert_eq!(console.stdout, format!("nobody 2 a {secret}\n{secret}\r\n"));
    assert!(console.failure(7).ends_with("\nno\n"));
}

#[test]
fn signals_reach_the_programs_and_one_that_fails_is_restarted_or_stops_the_rest() {
    let Some(setup) = stage() else { return };
    let waits = "trap 'echo >/out/hup' HUP; trap 'exit 5' TERM; echo >/out/up; while :; do sleep 0.05; done";
    let twice =
        "echo life; test -e /tmp/lived && echo >/out/again && exit; touch /tmp/lived; exit 1";
    let out = volume("out", "/out", "plain") + "from = 'out'\n";
    let file = script("waits", waits)
        + "volumes = 'out'\n"
        + &script("twice", twice)
        + "volumes = 'out'\nrestart = 'on-failure'\n"
        + &out;
    let mut conclave = start(setup.write("conclave.toml", file));
    let appears = |name: &str| eventually(name, || setup.path(name).exists().then_some(()));
    ["out/up", "out/again"].into_iter().for_each(appears);
    assert_eq!(setup.run(&["attach", "twice", "--state", "state"]).success(), "life\nlife\n");
    conclave.process().signal(Signal::HUP);
    appears("out/hup");
    conclave.process().signal(Signal::TERM);
    assert_eq!(conclave.wait().code(), Some(5));

    let file = script("fails", "exit 3") + &script("idles", "exec sleep 600");
    assert_eq!(finish(&setup, &file, "fails").code, Some(3));
    assert_eq!(setup.run(&["attach", "idles", "--state", "state"]).code, Some(143));
}

#[test]
fn a_program_that_always_restarts_and_ignores_the_stop_ends_at_the_second_signal() {
    let Some(setup) = stage() else { return };
    let lines =
        "test -e /v/lived || exec touch /v/lived; trap 'echo >/out/asked' TERM; echo >/out/up
        while :; do sleep 0.05; done";
    let file = script("app", lines)
        + "restart = 'always'\nvolumes = ['v', 'out']\n"
        + &volume("v", "/v", "crypt")
        + &volume("out", "/out", "plain")
        + "from = 'out'\n";
    let mut conclave = start(setup.write("conclave.toml", file));
    for name in ["out/up", "out/asked"] {
        eventually(name, || setup.path(name).exists().then_some(()));
        conclave.process().signal(Signal::TERM);
    }
    assert_eq!(conclave.wait().code(), Some(1));
    assert_contains(&conclave.stderr(), "asked a second time");
}

#[test]
fn the_programs_end_with_any_member_of_their_conclave() {
    let Some(setup) = stage() else { return };
    let file = script("idles", "setsid sleep 600 & sleep 600")
        + "volumes = 'v'\n"
        + &volume("v", "/v", "vericrypt");
    setup.write("conclave.toml", file);
    for role in ["shield", "fsserver", "keyserver"] {
        let mut conclave = start(&setup);
        let sleepers = eventually("both sleepers", || {
            let mut all = conclave.process().descendants();
            all.retain(|process| process.read("comm") == "sleep\n");
            (all.len() == 2).then_some(all)
        });
        conclave.member(role).signal(Signal::KILL);
        assert_eq!(conclave.wait().code(), Some(1));
        assert_contains(
            &conclave.stderr(),
            &format!("the {role} ended, so the programs were killed"),
        );
        eventually("their end", || sleepers.iter().all(|it| !it.is_running()).then_some(()));
    }
}

#[test]
fn a_start_that_cannot_work_says_why() {
    let Some(setup) = stage() else { return };
    for (file, status, cause) in [
        (
            "[[member]]\nname = 'a'\ncommand = ['no-such-thing']".into(),
            2,
            "conclave.toml:3: no-such-thing is not installed",
        ),
        (script("a", "") + "user = 'no-one'", 1, "its `user` is not in its /etc/passwd"),
        (script("a", "") + "workdir = '/gone'", 1, "a: cannot enter its `workdir`"),
        (
            "[conclave]\nplatform = 'sim'\nprovisioners = '127.0.0.1:1'\n".to_owned()
                + &script("a", ""),
            2,
            "give the `id`",
        ),
    ] {
        assert_contains(&setup.write("conclave.toml", file).run(&RUN).failure(status), cause);
    }
}

#[test]
fn without_root_the_shields_are_the_same_and_the_user_stays_who_they_are() {
    let Some(setup) = stage().map(|setup| setup.user(65534)) else { return };
    if run(setup.program("unshare").args(["-U", "true"])).code != Some(0) {
        return fixtures::skip("this machine has no user namespaces");
    }
    let lines = "id -u; echo x >/e/f && cat /e/f; touch /etc/f 2>&1; grep CapEff /proc/self/status; ls /home /root 2>/dev/null; true";
    let may_fuse = run(setup.program("test").args(["-w", "/dev/fuse"])).code == Some(0);
    let protection = if may_fuse { "vericrypt" } else { "ephemeral" };
    let file = script("app", lines) + "volumes = 'e'\n" + &volume("e", "/e", protection);
    let printed = finish(&setup, &file, "app").success();
    assert_eq!(
        printed,
        "65534\nx\ntouch: cannot touch '/etc/f': Read-only file system\nCapEff:\t0000000000000000\n"
    );
    let other = setup.write("conclave.toml", script("app", "") + "user = 'root'").run(&RUN);
    assert_contains(&other.failure(1), "another `user` needs root");
}

/// The machine's own clock is never touched, so here it is the time server that differs from it.
#[test]
fn programs_read_signed_time_and_not_the_kernels() {
    let Some(setup) = stage() else { return };
    let elsewhere = Setup::new();
    let (host, year) = (LyingHost::new(&elsewhere), 365 * 86_400);
    host.set_clock_back(year);
    let server = crate::time::Timeserver::start(&host.under(&elsewhere));
    let file = crate::time::table(&[&server]) + &script("app", "date +%s; sleep 0.1; date +%s");
    let printed = finish(&setup, &file, "app").success();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    assert_eq!(printed.lines().count(), 2);
    assert!(
        printed.lines().all(|date| date.parse::<u64>().unwrap().abs_diff(now - year) < 3600),
        "{printed}"
    );
}
