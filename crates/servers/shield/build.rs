//! Builds the library that gives a conclave's programs the trusted time.

use std::path::Path;

fn main() {
    println!("cargo::rerun-if-changed=src/clock.c");
    let library = Path::new(&std::env::var_os("OUT_DIR").expect("Cargo sets it")).join("clock.so");
    let mut compiler = cc::Build::new().opt_level(2).debug(false).get_compiler().to_command();
    // It names no C library, so it loads beside whichever one the program has.
    compiler.args([
        "-shared",
        "-fPIC",
        "-nostdlib",
        "-fno-stack-protector",
        "-U_FORTIFY_SOURCE",
        "-s",
    ]);
    let status = compiler.arg("src/clock.c").arg("-o").arg(library).status();
    assert!(status.is_ok_and(|status| status.success()), "the C compiler failed on src/clock.c");
}
