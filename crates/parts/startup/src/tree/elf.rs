//! What a program asks of the loader (System V ABI, chapter 5).

const LOAD: u64 = 1;
const DYNAMIC: u64 = 2;
const INTERPRETER: u64 = 3;

const NEEDED: u64 = 1;
const STRINGS: u64 = 5;
const RPATH: u64 = 15;
const RUNPATH: u64 = 29;

const MOST_ENTRIES: usize = 4096;
const LONGEST_NAME: usize = 64 * 1024;

struct Segment {
    kind: u64,
    offset: u64,
    address: u64,
    size: u64,
}

/// The loader and libraries that a 64-bit, little-endian ELF file names, and its search path.
/// Any other file gives `None`.
pub fn needs(image: &[u8]) -> Option<(Vec<&[u8]>, &[u8])> {
    image.strip_prefix(b"\x7fELF\x02\x01")?;
    let from = |offset: u64| image.get(usize::try_from(offset).ok()?..);
    let text = |offset| {
        let rest = from(offset)?;
        rest.iter().take(LONGEST_NAME).position(|&byte| byte == 0).map(|end| &rest[..end])
    };
    let headers = from(number(image, 32, 8)?)?.chunks_exact(56);
    let headers = headers.take(usize::try_from(number(image, 56, 2)?).ok()?);
    let segments = headers.map(|header| {
        let [offset, address, size] = [8, 16, 32].map(|at| number(header, at, 8));
        Some(Segment {
            kind: number(header, 0, 4)?,
            offset: offset?,
            address: address?,
            size: size?,
        })
    });
    let segments: Vec<Segment> = segments.collect::<Option<_>>()?;
    let of_kind = |kind| segments.iter().filter(move |segment| segment.kind == kind);

    let loader = of_kind(INTERPRETER).take(1).map(|segment| text(segment.offset));
    let mut names: Vec<&[u8]> = loader.collect::<Option<_>>()?;
    let Some(dynamic) = of_kind(DYNAMIC).next() else { return Some((names, b"")) };
    let entries = from(dynamic.offset)?.chunks_exact(16).take(MOST_ENTRIES);
    let entries = entries
        .map_while(|entry| number(entry, 0, 8).filter(|&tag| tag != 0).zip(number(entry, 8, 8)));
    let entries: Vec<(u64, u64)> = entries.collect();
    let values =
        |wanted| entries.iter().filter(move |(tag, _)| *tag == wanted).map(|entry| entry.1);

    let address = values(STRINGS).next()?;
    let strings = of_kind(LOAD).find_map(|segment| {
        let within =
            address.checked_sub(segment.address).filter(|&within| within < segment.size)?;
        segment.offset.checked_add(within)
    })?;
    let string = |index| text(strings.checked_add(index)?);
    for index in values(NEEDED) {
        names.push(string(index)?);
    }
    let search = values(RUNPATH).chain(values(RPATH)).next();
    Some((names, search.map_or(Some(&b""[..]), string)?))
}

fn number(bytes: &[u8], at: usize, length: usize) -> Option<u64> {
    Some(bytes.get(at..at + length)?.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}
