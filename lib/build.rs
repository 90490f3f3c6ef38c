fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libphoenix.so");
    // OpenSSL unloads a provider with its last context, and would leak our statics each time.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
