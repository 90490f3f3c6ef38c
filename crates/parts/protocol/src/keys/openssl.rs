//! The configuration that has OpenSSL load libphoenix as a provider.

use std::path::Path;

/// `module` is the library.
pub fn openssl_config(module: &Path) -> Vec<u8> {
    let lines = [
        &b"# Written by Phoenix at each start.\n\
           openssl_conf = phoenix_init\n\n\
           [phoenix_init]\nproviders = phoenix_providers\n\n\
           [phoenix_providers]\ndefault = phoenix_default\nphoenix = phoenix_provider\n\n\
           [phoenix_default]\nactivate = 1\n\n\
           [phoenix_provider]\nmodule = "[..],
        &escaped(module),
        b"\nactivate = 1\n",
    ];
    lines.concat()
}

/// As a value in OpenSSL's config(5), where `$`, `#`, quotes and spaces have meanings.
fn escaped(path: &Path) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'\n' => b"\\n".to_vec(),
        b'\r' => b"\\r".to_vec(),
        b'$' | b'#' | b'\\' | b'"' | b'\'' | b'`' | b' ' | b'\t' => vec![b'\\', byte],
        _ => vec![byte],
    };
    path.as_os_str().as_encoded_bytes().iter().flat_map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_one_plain_value() {
        assert_eq!(escaped(Path::new("/a b/$HOME#\n[x]")), br"/a\ b/\$HOME\#\n[x]");
    }
}
