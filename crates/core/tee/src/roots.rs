//! The vendors' root certificates. `roots/README.md` says where each came from.

use std::sync::{LazyLock, PoisonError, RwLock};

use crate::x509::Certificate;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Vendor {
    Intel,
    Amd,
}

static INTEL: LazyLock<Vec<Certificate>> =
    LazyLock::new(|| built_in(include_str!("../roots/intel.pem")));
static AMD: LazyLock<Vec<Certificate>> = LazyLock::new(|| {
    built_in(concat!(
        include_str!("../roots/amd-milan.pem"),
        include_str!("../roots/amd-genoa.pem"),
        include_str!("../roots/amd-turin.pem"),
    ))
});
static TEST: RwLock<Vec<Certificate>> = RwLock::new(Vec::new());

/// Makes this process take `der` for a vendor's root, so that tests can run with no hardware.
/// The `phoenix` binary never calls it, and clippy.toml keeps it so.
///
/// # Panics
/// If `der` is not a certificate.
pub fn trust_test_root(der: &[u8]) {
    let root = Certificate::from_der(der).expect("a test's root is a certificate");
    let mut roots = TEST.write().unwrap_or_else(PoisonError::into_inner);
    if !roots.contains(&root) {
        roots.push(root);
    }
}

impl Vendor {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Intel => "Intel",
            Self::Amd => "AMD",
        }
    }

    pub(crate) fn roots(self) -> Vec<Certificate> {
        let built_in = match self {
            Self::Intel => &*INTEL,
            Self::Amd => &*AMD,
        };
        [&built_in[..], &TEST.read().unwrap_or_else(PoisonError::into_inner)].concat()
    }
}

fn built_in(pem: &str) -> Vec<Certificate> {
    Certificate::read_all("built-in roots", pem.as_bytes()).expect("a test parses them")
}

#[cfg(test)]
mod tests {
    use secret::Digest;

    use super::*;

    #[test]
    fn each_root_signs_itself_and_has_the_hash_that_is_published_beside_it() {
        assert_eq!((INTEL.len(), AMD.len()), (1, 3));
        for root in INTEL.iter().chain(&*AMD) {
            assert!(root.is_signed_by(root), "{}", root.name());
            let hash = Digest::of(root.der()).to_string();
            assert!(include_str!("../roots/README.md").contains(&hash), "{}", root.name());
        }
    }
}
