//! Fuzz targets, one a module. Each has `run`, which must not panic whatever its input, and
//! `seeds`, the well-formed inputs that mutation starts from. README.md says how to add one.

pub mod archive;
pub mod cached_reply;
pub mod conclave_file;
pub mod config;
pub mod config_disk;
pub mod console;
pub mod dhcp_reply;
pub mod dns_reply;
pub mod domain;
pub mod elf;
pub mod evidence;
pub mod file_system;
pub mod firmware;
pub mod frame;
pub mod greeting;
pub mod intel_quote;
pub mod kernel;
pub mod key_calls;
pub mod key_file;
pub mod key_stub;
pub mod layer;
pub mod line;
pub mod origin_reply;
pub mod origin_url;
pub mod policy_file;
pub mod proof;
pub mod proxy_header;
pub mod quantity;
pub mod reply;
pub mod roughtime;
pub mod rule;
pub mod segment_calls;
pub mod signed_site;
pub mod site_file;
pub mod snp_report;
pub mod time;
pub mod tpm_quote;
pub mod volume;
pub mod waf_body;
pub mod waf_rules;

#[cfg(test)]
mod mutation;

#[derive(Debug)]
pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident,)*) => {
        pub const TARGETS: &[Target] =
            &[$(Target { name: stringify!($name), run: $name::run, seeds: $name::seeds }),*];

        #[cfg(test)]
        mod survives_mutated_seeds {
            $(#[test]
            fn $name() {
                crate::mutation::exercise(crate::$name::run, &crate::$name::seeds());
            })*
        }
    };
}

targets! {
    archive,
    cached_reply,
    conclave_file,
    config,
    config_disk,
    console,
    dhcp_reply,
    dns_reply,
    domain,
    elf,
    evidence,
    file_system,
    firmware,
    frame,
    greeting,
    intel_quote,
    kernel,
    key_calls,
    key_file,
    key_stub,
    layer,
    line,
    origin_reply,
    origin_url,
    policy_file,
    proof,
    proxy_header,
    quantity,
    reply,
    roughtime,
    rule,
    segment_calls,
    signed_site,
    site_file,
    snp_report,
    time,
    tpm_quote,
    volume,
    waf_body,
    waf_rules,
}

fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_bytes().to_vec()).collect()
}
