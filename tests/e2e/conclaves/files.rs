//! The file shield, and what is measured.

use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn each_path_is_protected_by_its_longest_prefix_and_all_else_is_read_only_or_in_memory() {
    let Some(setup) = stage() else { return };
    let marker = canary();
    setup.write("pages/page", "page").write("seed/seed", "seed").write("marker", &marker);
    let lines = "cat /data/pages/page /data/scratch/*; echo; ls /data/kept /data/open /tmp; cd /
        for folder in data/kept data/open data/scratch data/pages tmp etc usr/bin . proc/sys dev; do
            mkdir -p $folder 2>/dev/null
            test $folder = data/open && from=/data/pages/page || from=/run/secrets/marker
            cp $from $folder/new 2>/dev/null && echo wrote $folder
        done; true";
    let file = script("app", lines)
        + "secrets = 'marker'\nvolumes = ['scratch', 'open', 'data', 'pages']\n"
        + &volume("data", "/data", "vericrypt")
        + &volume("open", "/data/open", "plain")
        + "from = 'open'\n"
        + &volume("pages", "/data/pages", "authenticated")
        + "from = 'pages'\n"
        + &volume("scratch", "/data/scratch", "ephemeral")
        + "from = 'seed'\n";
    let wrote = "wrote data/kept\nwrote data/open\nwrote data/scratch\nwrote tmp\n";
    assert_eq!(
        finish(&setup, &file, "app").success(),
        format!("pageseed\n/data/open:\n\n/tmp:\n{wrote}")
    );
    let second = format!("pageseed\n/data/kept:\nnew\n\n/data/open:\nnew\n\n/tmp:\n{wrote}");
    assert_eq!(finish(&setup, &file, "app").success(), second);
    assert_eq!(fs::read_to_string(setup.path("open/new")).unwrap(), "page");
    fs::remove_file(setup.path("marker")).unwrap();
    assert!(!hosts_files(&setup).holds(&marker));
}

#[test]
fn a_volume_in_anothers_place_is_refused_until_it_is_accepted_and_a_removed_one_starts_anew() {
    let Some(setup) = stage() else { return };
    let file = script("app", "cat /a/name 2>/dev/null; echo a >/a/name; echo b >/b/name")
        + "volumes = ['a', 'b']\n"
        + &volume("a", "/a", "vericrypt")
        + &volume("b", "/b", "vericrypt");
    assert_eq!(finish(&setup, &file, "app").success(), "");
    let [a, b] = ["state/data/a", "state/data/b"].map(|folder| setup.path(folder));
    fs::remove_dir_all(&a).and_then(|()| fs::rename(&b, &a)).unwrap();
    assert_contains(&setup.run(&RUN).failure(1), "another volume has taken the place");
    setup.run(&["volume", "accept", "state/data/a", "--state", "state"]).success();
    assert_eq!(finish(&setup, &file, "app").success(), "b\n");
    // Earlier builds kept no record of a volume's place.
    let mut records = files_under(&setup.path("state/volumes"));
    records.retain(|path| path.extension().is_some_and(|it| it == "place"));
    assert_eq!(records.len(), 2);
    records.iter().for_each(|record| fs::remove_file(record).unwrap());
    assert_eq!(finish(&setup, &file, "app").success(), "a\n");
    let changed = setup.write("conclave.toml", file.replace("vericrypt", "crypt")).run(&RUN);
    assert_contains(&changed.failure(1), "another `protection`");
}

#[test]
fn root_in_a_conclave_cannot_undo_its_mounts_or_see_the_host_or_another_members_files() {
    let Some(setup) = stage() else { return };
    let lines = format!(
        "mount -o remount,rw / && echo remounted; unshare -Um true && echo unshared
         mknod /tmp/disk b 7 0 && echo made a device; ls /proc/1/root/ && echo entered
         ls {} /theirs/. /run/secrets/ca.pem; ls /proc | grep -c '^{}$'; true",
        setup.state().display(),
        std::process::id()
    );
    let file = script("app", &lines)
        + &script("other", "")
        + "secrets = 'ca.pem'\nvolumes = 'v'\n"
        + &volume("v", "/theirs", "ephemeral");
    assert_eq!(finish(&setup, &file, "app").success(), "0\n");
}

#[test]
fn a_program_and_its_library_are_measured_and_a_change_after_the_start_does_not_reach_them() {
    let Some(setup) = stage() else { return };
    let build = |word: &str, ending: &str| {
        setup.write("word.c", format!("const char *word(void) {{ return \"{word}\"; }}"));
        setup.write("app.c", format!("#include <stdio.h>\nconst char *word(void);\nint main(void) {{ return printf(\"%s{ending}\", word()) < 0; }}"));
        let line =
            "cc -shared -fPIC word.c -o libword.so && cc app.c -o app -L. -lword -Wl,-rpath,$PWD";
        run(setup.program("sh").args(["-c", line])).success();
    };
    let identity = || setup.run(&[&RUN[..], &["--print-policy"]].concat()).success();
    setup.write(
        "conclave.toml",
        script("app", "read go; ./app; ls 2>&1") + "files = 'app'\nonly_measured = true\n",
    );
    let builds = [("changed", "!"), ("first", "?"), ("first", "!")];
    let [library, program, first] =
        builds.map(|(word, ending)| (build(word, ending), identity()).1);
    assert!(first != library && first != program && first == identity());

    let _conclave = start(&setup);
    build("changed", "?");
    let printed = type_in(&setup, &["app", "--state", "state"], "go\n").stdout;
    assert!(printed.starts_with("first!"), "{printed}");
    assert_contains(&printed, "ls: not found");
}

#[test]
fn a_plain_volume_leads_to_nothing_that_is_protected() {
    let Some(setup) = stage() else { return };
    setup.write("pass", "secret").write("open/file", "plain\n");
    std::os::unix::fs::symlink("/run/secrets/pass", setup.path("open/link")).unwrap();
    let file = |from: &str| {
        script("app", "cat /open/file /open/link /open/members/app/run/secrets/pass; true")
            + "secrets = 'pass'\nvolumes = 'open'\n"
            + &volume("open", "/open", "plain")
            + &format!("from = '{from}'\n")
    };
    assert_eq!(finish(&setup, &file("open"), "app").success(), "plain\n");
    assert_eq!(finish(&setup, &file("state/stage"), "app").success(), "");
    let refusal = setup.write("conclave.toml", file("/proc")).run(&RUN).failure(1);
    assert_contains(&refusal, "one of the kernel's own");
}

#[test]
fn a_measured_folder_leaves_out_keys_secrets_and_state_and_does_not_depend_on_the_umask() {
    let Some(setup) = stage() else { return };
    setup.write("pass", "secret").write("page", "same").write("twin", "same");
    let lines = "ls -d pass site.key state conclave.toml site.crt; stat -c '%a %h' page";
    let file = script("app", lines)
        + "secrets = 'pass'\nexpose = { port = 1, listen = '127.0.0.1:0', cert = 'site.crt', key = 'site.key' }\n";
    assert_eq!(
        finish(&setup, &(file.clone() + "files = '.'"), "app").success(),
        "site.crt\n644 2\n"
    );

    let identity = |mode| {
        fs::set_permissions(setup.path("page"), PermissionsExt::from_mode(mode)).unwrap();
        setup.run(&[&RUN[..], &["--print-policy"]].concat()).success()
    };
    setup.write("conclave.toml", file.clone() + "files = 'page'");
    assert!(identity(0o600) == identity(0o664) && identity(0o664) != identity(0o700));
    let refusal = setup.write("conclave.toml", file + "files = 'site.key'").run(&RUN).failure(2);
    assert_contains(&refusal, "cannot be a measured file");
}
