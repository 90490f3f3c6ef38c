//! A conclave that starts from a provisioner.

use fixtures::{eventually, tool};
use notation::ConfigFile;
use protocol::deposit::Intent;
use secret::Key;

use super::*;
use crate::harness::Fleet;

/// An owner named `alice`, and a provisioner.
pub(super) fn fleet() -> Option<(Fleet, Phoenix)> {
    fixtures::root("make namespaces and mount FUSE").then(|| {
        let fleet = Fleet::new(1, 0);
        let provisioner = fleet.provisioner(0);
        certify(fleet.setup.clone());
        fleet.admit("alice", "example.com");
        (fleet, provisioner)
    })
}

pub(super) fn heading(fleet: &Fleet) -> String {
    format!(
        "[conclave]\nplatform = 'sim'\nprovisioners = '{}'\npolicy = 'accepted.toml'\n",
        fleet.replica(0)
    )
}

#[test]
fn arguments_and_secrets_come_from_the_owner_and_only_to_the_measured_files() {
    let Some((fleet, _provisioner)) = fleet() else { return };
    let (setup, secret) = (&fleet.setup, canary());
    setup.write("page", "measured").write("pass", &secret);
    setup.write(
        "hosts.toml",
        heading(&fleet)
            + &script("app", "echo from the host")
            + "files = 'page'\nenv = { P = 'host' }",
    );
    let owners =
        script("app", "read line; read page <page; echo $line $P $page; ls") + "files = 'page'\n";
    setup
        .write("owners.toml", heading(&fleet) + &owners + "secrets = { file = 'pass', env = 'P' }");
    setup.write("accepted.toml", fleet.run("state", "run hosts.toml --print-policy").success());
    let id = fleet.run("alice", "conclave push owners.toml").success();
    fs::remove_file(setup.path("pass")).unwrap();

    let arguments = ["run", "hosts.toml", "--id", id.trim(), "--state", "state"];
    let mut conclave = ready(Phoenix::spawn(setup, setup.command(&arguments)));
    let console = conclave.line_after("phoenix: console on ");
    assert_contains(
        &setup.run(&["attach", "app", "--state", "state"]).failure(1),
        "the console did not open",
    );
    let printed = type_in(setup, &["app", "--address", &console, "--state", "alice"], "typed\n");
    assert_eq!(printed.stdout, format!("typed {secret} measured\n"));
    assert_contains(&printed.failure(127), "ls: not found");
    assert_eq!(conclave.wait().code(), Some(127));
    assert!(!hosts_files(setup).holds(&secret));

    setup.write("page", "changed");
    assert_contains(&setup.run(&arguments).failure(1), "identity");
}

#[test]
fn an_older_copy_of_the_whole_state_folder_is_refused_until_the_owner_accepts_it() {
    let (Some((fleet, _provisioner)), Some(_)) = (fleet(), tool("redis-server")) else { return };
    let setup = &fleet.setup;
    copy_example(setup, "redis");
    edit(setup, "conclave.toml", "127.0.0.1:16379", "127.0.0.1:0");
    edit(setup, "conclave.toml", "[[member]]", &(heading(&fleet) + "[[member]]"));
    setup.write("accepted.toml", fleet.run("state", "run conclave.toml --print-policy").success());
    let id = fleet.run("alice", "conclave push conclave.toml").success();
    edit(setup, "conclave.toml", "[conclave]", &format!("[conclave]\nid = '{}'", id.trim()));
    let swap = |value: &str| {
        let mut conclave = start(setup);
        let ask = |words: &[&str]| redis(setup, address_of(&conclave, 6379).port(), words);
        eventually("Redis to load", || (ask(&["ping"]) == "PONG").then_some(()));
        let old = ask(&["getset", "key", value]);
        conclave.stop();
        old
    };
    let shell = |line: &str| run(setup.program("sh").args(["-c", line])).success();
    assert_eq!(swap("first"), "");
    shell("cp -a state older");
    assert_eq!(swap("second"), "first");

    shell("rm -r state/data");
    assert_contains(&setup.run(&RUN).failure(1), "cannot open the volume data");
    shell("rm -r state && mv older state");
    assert_contains(&setup.run(&RUN).failure(1), "older");
    fleet.run("alice", "conclave push conclave.toml --accept data").success();
    assert_eq!(swap("third"), "first");
}

#[test]
fn the_same_programs_under_another_owners_plan_do_not_open_a_volume() {
    #[derive(serde::Deserialize)]
    struct Tables {
        member: Vec<startup::MemberTable>,
        volume: Vec<startup::VolumeTable>,
    }
    let Some((fleet, _provisioner)) = fleet() else { return };
    let (setup, _) = (&fleet.setup, fleet.admit("host", "example.net"));
    let file = script("app", "echo >/v/f") + "volumes = 'v'\n" + &volume("v", "/v", "vericrypt");
    setup.write("conclave.toml", heading(&fleet) + &file);
    setup.write("accepted.toml", fleet.run("state", "run conclave.toml --print-policy").success());
    let start = |id: &str| fleet.run("state", &format!("run conclave.toml --id {}", id.trim()));
    let pushed = fleet.run("alice", "conclave push conclave.toml").success();
    setup.write("alone.toml", &file).run(&["run", "alone.toml", "--state", "state"]).success();
    assert_contains(&start(&pushed).failure(1), "made with no provisioner");
    fs::remove_dir_all(setup.path("state/data")).unwrap();
    start(&pushed).success();

    let read = |name| ConfigFile::read(&setup.path(name)).unwrap();
    let mut policy: tee::Policy = read("accepted.toml").parse().unwrap();
    let file = read("conclave.toml");
    let Tables { member, volume } = file.parse().unwrap();
    let described = startup::Description::new(file, None, member, volume).unwrap();
    let mut forged = described.startup(&Key::generate(), true).unwrap();
    let (volumes, hosts) = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut session = async |who| {
            let home = owner::Home::in_state(&setup.path(who));
            let contact = home.contact().unwrap().unwrap();
            policy.provisioner = contact.policy.provisioner.clone();
            owner::Session::open(&home, &contact, &clock::Clock::host()).await.unwrap()
        };
        let (alice, host) = (session("alice").await, session("host").await);
        // The host reads this id in the provisioner's store.
        let id = alice.deposit_volume("app/v", &policy, Intent::Store).await.unwrap();
        forged.plan.volumes[0].deposit = Some(startup::Deposited::new(id.0, &Key::generate()));
        (id, host.deposit("forged", &policy, forged.encode(), Intent::Store).await.unwrap())
    });
    assert_contains(&start(&hosts.0.to_string()).failure(1), "not from the volume's owner");
    assert_contains(&start(&volumes.0.to_string()).failure(1), "the id is not a conclave's");
}
