//! `phoenix image vm`: images that boot under QEMU's emulation, with OVMF and a software TPM.

mod lab;

use std::fs;

use fixtures::{KeyType, tool};
use lab::{FIRMWARE, Lab, OUTSIDE, Vm, build, has_inputs};
use serde_json::Value;

use crate::harness::{
    Haystack, Origin, Relay, Setup, assert_contains, canary, checkout, files_under, run,
};

#[track_caller]
fn assert_predicted(predicted: &Value, seen: &Value) {
    assert_eq!(predicted["build"], seen["build"]);
    assert_eq!(predicted["tpm"]["pcr4"], seen["pcrs"]["4"]);
    assert_eq!(predicted["tpm"]["pcr9"][0], seen["pcrs"]["9"]);
}

/// A copy of the image, in the folder `file`, with one byte of that file changed.
fn tamper(setup: &Setup, file: &str, at: usize) {
    run(setup.program("cp").args(["-r", "image", file])).success();
    let mut bytes = fs::read(setup.path(file).join(file)).unwrap();
    bytes[at] += 1;
    fs::write(setup.path(file).join(file), bytes).unwrap();
}

/// One test, because each boot is dear and all need the policy that the first one completes.
#[test]
fn an_edge_gets_a_site_under_any_settings_but_not_with_one_byte_of_its_image_changed() {
    let Some(lab) = Lab::new("1G") else { return };
    let (fleet, setup, [page, path]) = (&lab.fleet, &lab.fleet.setup, [canary(), canary()]);
    let (body, leaf) = (page.clone(), fleet.ca.issue(&["origin.test"], KeyType::P256));
    let origin = Origin::options().tls(&leaf);
    let origin = origin.start(move |x| x.reply(200, &["cache-control: max-age=3600"], &body));
    let outside = [(7443, fleet.replica(0)), (443, origin.address)];
    let boot = |name: &str, disks: (&str, &str), [lines, options, port]: [&str; 3]| {
        let (token, time) = (fleet.token(), &lab.time);
        let table = format!("provisioners = '{OUTSIDE}:7443'\njoin_token = '{token}'\n{lines}");
        setup.write("edge.toml", format!("[edge]\ncache.disk = '16MiB'\n{table}\n{time}"));
        let line = format!("image config edge.toml --out {name}.config{options}");
        fleet.run("operator", &line).success();
        lab.boot(name, disks, port, &outside)
    };
    let curl = |vm: &Vm, domain: &str| {
        let mut curl = setup.program("curl");
        curl.args(["-sS", "--cacert", "ca.pem", "-m", "100", "--connect-to"]);
        run(curl.arg(format!("::{}", vm.address)).arg(format!("https://{domain}/{path}")))
    };
    let fetch = |vm: &Vm, domain: &str| {
        vm.line_after("phoenix: ready");
        vm.until("the page", || (curl(vm, domain).stdout == page).then_some(()));
    };
    let await_refusal = |vm: &Vm, domain: &str, cause: &str| {
        vm.line_after("phoenix: ready");
        let status = || fleet.json("ann", &format!("site status {domain}"));
        vm.until(cause, || status()["problems"].to_string().contains(cause).then_some(()));
        assert_ne!(curl(vm, domain).code, Some(0));
        status()["edges"].as_array().unwrap().clone()
    };
    let assert_shut_out = |vm: Vm, good: &Value| {
        let seen = vm.evidence();
        assert_eq!((&seen["root"], &seen["build"]), (&good["root"], &good["build"]));
        for (number, value) in seen["pcrs"].as_object().unwrap() {
            assert_eq!(*value == good["pcrs"][number], number != "9", "PCR {number}");
        }
        let cause = format!("identity is {}", seen["identity"].as_str().unwrap());
        let holders = await_refusal(&vm, "pinned.test", &cause);
        assert!(holders.iter().all(|edge| edge["identity"] == good["identity"]));
        vm.console()
    };

    setup.write("owners.toml", format!("[edge]\n{}", lab.time)).write("ca.pem", fleet.ca.pem());
    setup.write("operators.toml", format!("[edge]\nworkers = 9\n{}", lab.time));
    build(setup, "operators.toml --out image").success();
    // Both still boot: one asks for a larger window to unpack in, the other for the same panic.
    let line = fs::read_to_string(setup.path("image/cmdline")).unwrap();
    tamper(setup, "initrd", 5);
    tamper(setup, "cmdline", line.find("panic=-1").unwrap() + 7);
    fs::create_dir(setup.path("spare.files")).unwrap();
    std::os::unix::fs::symlink("/run", setup.path("spare.files/cache")).unwrap();
    ["data", "spare"].into_iter().for_each(|disk| lab.new_disk(disk));

    let first = boot("first", ("image", "data"), ["", "", ":443"]);
    let changed = boot("initrd", ("initrd", "spare"), ["name = 'changed'", "", ":443"]);
    let good = first.evidence();
    assert_predicted(&lab.json("image/measurements.json"), &good);
    fleet.admit("ann", "test");
    let line = format!("owners.toml --evidence first.log --firmware {FIRMWARE}");
    build(setup, &format!("{line} --out rebuilt")).success();
    build(setup, &format!("{line} --out signed --release 3 --state ann")).success();
    for name in ["kernel", "initrd", "cmdline"] {
        let read = |image| fs::read(setup.path(image).join(name)).unwrap();
        assert!(read("image") == read("rebuilt"), "{name} differs");
    }
    let site = |domain: &str, image: &str| {
        lab.accept(image, &format!("{image}.toml"));
        let files = setup.write_leaf(domain, &fleet.ca.issue(&[domain], KeyType::P256));
        format!(
            "[[site]]\ndomains = '{domain}'\n{files}policy = '{image}.toml'\norigin_ca = 'ca.pem'\n\
             origin = {{ url = 'https://origin.test', address = '{OUTSIDE}:443' }}\n"
        )
    };
    setup.write("ann.toml", site("pinned.test", "rebuilt") + &site("signed.test", "signed"));
    // An edge that has joined refuses one site or both, and the push says so.
    fleet.push("ann");
    assert_contains(&fleet.run("ann", "site list").success(), "signed.test");
    fetch(&first, "pinned.test");
    assert!(await_refusal(&first, "signed.test", "release_key is missing").is_empty());
    // The link on its data disk was not followed.
    assert_contains(&assert_shut_out(changed, &good), "the disk cache is off");
    first.power_off();

    lab.new_disk("spare");
    let signed = "platform.release = 'signed/release'";
    let lines = format!("name = 'second'\nlisten = '10.0.2.77:8443'\n{signed}");
    let network = " --address 10.0.2.77/24 --gateway 10.0.2.2 --dns 10.0.2.3 --mtu 1400 \
                   --address fec0::77/64 --gateway fec0::2";
    let second = boot("second", ("image", "data"), [&lines, network, "10.0.2.77:8443"]);
    let changed = boot("cmdline", ("cmdline", "spare"), [signed, "", ":443"]);
    assert_eq!(second.evidence()["identity"], good["identity"]);
    fetch(&second, "pinned.test");
    assert_eq!(origin.requests().len(), 1, "the page was on the data disk");
    fetch(&second, "signed.test");
    await_refusal(&changed, "signed.test", "release_key is missing");
    assert_contains(&assert_shut_out(changed, &good), "it has no signature for the identity");
    second.power_off();

    let disk = Haystack::files([setup.path("data")]);
    let key = fs::read_to_string(setup.path("pinned.test.key")).unwrap();
    let secrets = [&page[..], &path, "pinned.test", "max-age", key.lines().nth(2).unwrap()];
    assert!(disk.holds("cache") && !secrets.iter().any(|secret| disk.holds(secret)));
}

#[test]
fn the_redis_example_boots_and_is_provisioned_and_leaves_no_plaintext_on_its_disk() {
    let (Some(lab), Some(_)) = (Lab::new("3G"), tool("redis-server")) else { return };
    let (fleet, setup, [value, password]) = (&lab.fleet, &lab.fleet.setup, [canary(), canary()]);
    let example = fs::read_to_string(checkout("examples/conclaves/redis/conclave.toml")).unwrap();
    let write = |lines: &str| {
        let heading = format!("provisioners = '{OUTSIDE}:7443'\npolicy = 'accepted.toml'\n{lines}");
        // Without a password, Redis answers only its own machine.
        let guarded = format!("'--requirepass', '{password}', \"--port\"");
        let example = example.replace("256MiB", "16MiB").replace("\"--port\"", &guarded);
        setup.write("conclave.toml", format!("[conclave]\n{heading}\n{}{example}", lab.time));
    };
    setup.write_leaf("site", &fleet.ca.issue(&["localhost"], KeyType::P256));
    setup.write("ca.pem", fleet.ca.pem());
    fleet.admit("ann", "test");
    // The id is known only after a push, and the TPM's key only after a boot.
    let none = "0".repeat(64);
    let nobody = format!("platform = 'tpm'\nroot = 'sha256:{none}'\nidentity = '{none}'");
    setup.write("accepted.toml", format!("[[conclave]]\n{nobody}"));
    write("");
    let id = fleet.run("ann", "conclave push conclave.toml").success();
    write(&format!("id = '{}'", id.trim()));
    fleet.run("operator", "image config conclave.toml --out redis.config").success();
    build(setup, "conclave.toml --out image --state operator").success();
    lab.new_disk("data");
    let provisioner = Relay::default();
    let vm =
        lab.boot("redis", ("image", "data"), ":6379", &[(7443, provisioner.listen("127.0.0.1"))]);
    assert_predicted(&lab.json("image/measurements.json"), &vm.evidence());

    build(setup, "conclave.toml --out rebuilt --evidence redis.log --state ann").success();
    lab.accept("rebuilt", "accepted.toml");
    assert_eq!(fleet.run("ann", "conclave push conclave.toml").success(), id);
    provisioner.point_at(Some(fleet.replica(0)));
    vm.line_after("phoenix: ready");
    let ask = |words: &[&str]| {
        let (host, port) = (vm.address.ip().to_string(), vm.address.port().to_string());
        let mut client = setup.program("redis-cli");
        client.args(["--tls", "--cacert", "ca.pem", "-h", &host, "-p", &port, "-a", &password]);
        client.args(words);
        run(&mut client).stdout.trim().to_owned()
    };
    vm.until("Redis to load", || (ask(&["set", "key", &value]) == "OK").then_some(()));
    assert_eq!(ask(&["get", "key"]), value);
    vm.power_off();
    let disks = Haystack::files(["data", "redis.config"].map(|name| setup.path(name)));
    assert!(disks.holds("volumes"));
    assert!(![&value, &password, "appendonly"].iter().any(|secret| disks.holds(secret)));
}

#[test]
#[ignore = "one more boot, for which CI has no time"]
fn a_provisioner_boots_under_its_predicted_policy_and_keeps_its_store_over_a_restart() {
    let Some(lab) = Lab::new("1G") else { return };
    let (fleet, setup) = (&lab.fleet, &lab.fleet.setup);
    let operator = fleet.init("chief");
    setup.write("p.toml", format!("[provisioner]\noperator_key = '{operator}'\n{}", lab.time));
    build(setup, "p.toml --out image").success();
    lab.new_disk("data");
    for name in ["first", "second"] {
        fleet.run("chief", &format!("image config p.toml --out {name}.config")).success();
        let vm = lab.boot(name, ("image", "data"), ":7443", &[]);
        assert_predicted(&lab.json("image/measurements.json"), &vm.evidence());
        vm.line_after("phoenix: ready");
        build(setup, "p.toml --out image --evidence first.log").success();
        let line = format!("owner init --policy image/policy.toml --provisioner {}", vm.address);
        fleet.run("chief", &line).success();
        if name == "first" {
            fleet.run("chief", &format!("fleet admit {operator} --domain kept.test")).success();
        }
        assert_contains(&fleet.run("chief", "fleet status").success(), "kept.test");
        vm.power_off();
    }
}

#[test]
fn debians_firmware_is_refused_for_tdx_and_snp_because_it_would_leave_the_kernel_unmeasured() {
    if !has_inputs() {
        return;
    }
    let setup = Setup::new();
    setup.write("edge.toml", "[edge]");
    let line = format!("edge.toml --out image --firmware {FIRMWARE} --platform tdx --platform snp");
    let refusal = build(&setup, &line).failure(1);
    assert_contains(&refusal, "snp: it would leave the kernel unmeasured");
    assert_contains(&refusal, "tdx: it would leave the kernel unmeasured");
    assert_eq!(files_under(&setup.path("")), [setup.path("edge.toml")]);
}

#[test]
fn a_name_that_the_edge_would_refuse_costs_no_boot() {
    let setup = Setup::new();
    setup.write("edge.toml", "edge.name = 'a b'");
    let refusal = setup.run(&["image", "config", "edge.toml", "--out", "disk"]).failure(2);
    assert_contains(&refusal, "is not a name or a label");
}
