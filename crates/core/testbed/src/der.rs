//! Enough DER to write certificates that no ordinary library would.

use clock::Time;

pub(crate) fn value(tag: u8, contents: &[u8]) -> Vec<u8> {
    let header = match u16::try_from(contents.len()).unwrap().to_be_bytes() {
        [0, short @ ..0x80] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, contents].concat()
}

pub(crate) fn sequence(members: &[Vec<u8>]) -> Vec<u8> {
    value(0x30, &members.concat())
}

pub(crate) fn integer(number: u8) -> Vec<u8> {
    value(0x02, &[0, number][usize::from(number < 0x80)..])
}

pub(crate) fn octets(bytes: &[u8]) -> Vec<u8> {
    value(0x04, bytes)
}

pub(crate) fn bits(bytes: &[u8]) -> Vec<u8> {
    value(0x03, &[&[0], bytes].concat())
}

pub(crate) fn oid(dotted: &str) -> Vec<u8> {
    let mut arcs: Vec<u32> = dotted.split('.').map(|arc| arc.parse().unwrap()).collect();
    let first = arcs.remove(0);
    arcs[0] += first * 40;
    let digits = |arc: u32| {
        let shifts = [21, 14, 7, 0].into_iter().filter(move |&by| by == 0 || arc >> by != 0);
        shifts.map(move |by| (arc >> by & 0x7f) as u8 | if by == 0 { 0 } else { 0x80 })
    };
    value(0x06, &arcs.into_iter().flat_map(digits).collect::<Vec<_>>())
}

pub(crate) fn time(time: Time) -> Vec<u8> {
    let digits: String = time.to_string().chars().filter(char::is_ascii_digit).take(14).collect();
    value(0x18, format!("{digits}Z").as_bytes())
}
