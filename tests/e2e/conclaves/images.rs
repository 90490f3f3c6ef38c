//! Container images, through stock tools.

use fixtures::{eventually, tool};

use super::pushed::{fleet, heading};
use super::*;
use crate::harness::Network;

/// Podman, buildah and skopeo keep all that they store in the scratch folder.
fn shell(setup: &Setup, line: &str) -> std::process::Command {
    let storage = "--root $PWD/engine --runroot $PWD/engine-run --storage-driver vfs";
    let podman = format!(
        "command podman {storage} --tmpdir $PWD/engine-tmp --runtime runc --cgroup-manager cgroupfs --events-backend none"
    );
    let mut command = setup.program("sh");
    let defined = format!(
        "podman() {{ {podman} \"$@\"; }}; buildah() {{ command buildah {storage} \"$@\"; }}"
    );
    command
        .env("TMPDIR", setup.path(""))
        .env("PATH", startup::SEARCH_PATH)
        .args(["-ec", &format!("{defined}; {line}")]);
    command
}

const CONTAINER: &str = "podman run --rm --network host --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 \
    --device /dev/fuse --cap-add SYS_ADMIN,NET_ADMIN,SYS_PTRACE --security-opt seccomp=unconfined \
    --security-opt apparmor=unconfined -v $PWD/state:/state";

#[test]
fn an_encrypted_image_goes_through_a_registry_and_runs_under_podman_from_a_provisioner() {
    let tools = ["podman", "runc", "skopeo", "docker-registry", "redis-server"];
    let Some(_network) =
        tools.iter().try_for_each(|name| tool(name).map(drop)).and_then(|()| Network::new(&[]))
    else {
        return;
    };
    let Some((fleet, _provisioner)) = fleet() else { return };
    let (setup, marker) = (&fleet.setup, canary());
    copy_example(setup, "redis");
    edit(setup, "conclave.toml", "[[member]]", &(heading(&fleet) + "[[member]]"));
    edit(
        setup,
        "conclave.toml",
        "only_measured = true",
        &format!("files = 'private'\nenv.PRIVATE = '{marker}'"),
    );
    setup.write("private", &marker);
    fleet.run("alice", "image oci conclave.toml --out image").success();
    let image = Haystack::files(files_under(&setup.path("image")));
    assert!(
        !image.holds(&marker) && !image.holds("redis-server") && image.holds("127.0.0.1:16379")
    );

    setup.write("registry.yml", "version: 0.1\nlog:\n  level: error\nstorage:\n  filesystem:\n    rootdirectory: registry\nhttp:\n  addr: 127.0.0.1:5000\n");
    let _registry = Phoenix::spawn(setup, shell(setup, "exec docker-registry serve registry.yml"));
    eventually("the registry", || std::net::TcpStream::connect("127.0.0.1:5000").ok());
    let name = "127.0.0.1:5000/redis:1";
    let ship = format!(
        "mkdir state; skopeo copy --preserve-digests --dest-tls-verify=false oci:image docker://{name}; podman pull --tls-verify=false {name}"
    );
    run(&mut shell(setup, &ship)).success();
    setup.write(
        "accepted.toml",
        run(&mut shell(setup, &format!("{CONTAINER} {name} --print-policy"))).success(),
    );
    let id = fleet.run("alice", "conclave push conclave.toml").success();

    let mut container =
        ready(Phoenix::spawn(setup, shell(setup, &format!("{CONTAINER} {name} --id {id}"))));
    eventually("Redis to load", || {
        (redis(setup, 16379, &["set", "key", "value"]) == "OK").then_some(())
    });
    assert_eq!(redis(setup, 16379, &["get", "key"]), "value");
    redis(setup, 16379, &["shutdown"]);
    assert!(container.wait().success());
}

#[test]
fn a_signed_image_takes_another_layer_before_it_is_encrypted_and_a_changed_file_stops_the_start() {
    let (Some(setup), Some(_)) = (stage(), tool("buildah")) else { return };
    setup.write("base", "base").write("more", "more");
    setup.write("base.toml", script("app", "") + "files = 'base'");
    setup
        .run(&["image", "oci", "base.toml", "--out", "signed", "--sign-only", "--state", "vendor"])
        .success();
    let extend = "c=$(buildah from oci:signed); buildah copy $c more /app/more; buildah config --env WORD=added $c; \
                  buildah commit --disable-compression $c oci:extended";
    run(&mut shell(&setup, extend)).success();

    let member =
        script("app", "read a <base; read b <more; echo $a $b $WORD") + "image = 'extended'\n";
    let build = ["image", "oci", "final.toml", "--out", "final", "--state", "state"];
    let refusal = setup.write("final.toml", &member).run(&build).failure(2);
    let vendor = refusal.split_once("it is signed by ").unwrap().1.split(';').next().unwrap();
    setup
        .write("final.toml", format!("[conclave]\nsigners = '{vendor}'\n{member}"))
        .run(&build)
        .success();

    run(&mut shell(
        &setup,
        "mkdir root; tar -C root -xf final/blobs/sha256/$(ls -S final/blobs/sha256 | head -1)",
    ))
    .success();
    let start = |state| setup.run(&["run", "root/.phoenix/conclave.toml", "--state", state]);
    start("state").success();
    assert_eq!(setup.run(&["attach", "app", "--state", "state"]).success(), "base more added\n");
    assert_contains(&start("vendor").failure(1), "not the state folder of the owner");
    let mut files = fs::read(setup.path("root/.phoenix/files")).unwrap();
    *files.last_mut().unwrap() ^= 1;
    setup.write("root/.phoenix/files", files);
    assert_contains(&start("state").failure(1), "the files were changed");
}
