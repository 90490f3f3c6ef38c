//! Sizes and durations: what is accepted prints as text that means the same.

use notation::{Period, Size};

pub fn run(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(size) = text.parse::<Size>() {
        assert_eq!(size.to_string().parse(), Ok(size));
    }
    if let Ok(period) = text.parse::<Period>() {
        assert_eq!(period.to_string().parse(), Ok(period));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    crate::texts(&["256MiB", "1.5 GB", "18446744073709551615", "30s", "1h 30m", "99y 1.5ms"])
}
