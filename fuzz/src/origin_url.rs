//! An origin's URL: the form that an owner signs is the one that an edge reads.

use site::OriginUrl;

pub fn run(input: &[u8]) {
    if let Ok(url) = String::from_utf8_lossy(input).parse::<OriginUrl>() {
        let shown = url.to_string();
        assert!(shown.bytes().all(|byte| byte.is_ascii_graphic()), "{shown:?}");
        assert_eq!(shown.parse(), Ok(url));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "HTTPS://Origin.test.:443/",
        "http://[::1]:8080/my app/",
        "https://bücher.test/a%2Fb",
    ])
}
