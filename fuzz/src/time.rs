//! RFC 3339 times: printing one and reading it back changes nothing that is printed.

use clock::Time;

pub fn run(input: &[u8]) {
    if let Ok(time) = String::from_utf8_lossy(input).parse::<Time>() {
        let shown = time.to_string();
        assert_eq!(shown.parse::<Time>().map(|again| again.to_string()), Ok(shown));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&[
        "2030-01-31T12:00:00Z",
        "1970-01-01T00:00:00+01:00",
        "2028-02-29 23:59:60.123-08:00",
        "9999-12-31T23:59:59Z",
        "2030-01-31",
    ])
}
