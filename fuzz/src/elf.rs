//! A program's headers: each name that is found lies in the file.

pub fn run(input: &[u8]) {
    if let Some((names, search)) = startup::needs(input) {
        for name in names.into_iter().chain([search]) {
            assert!(name.len() < input.len() && !name.contains(&0));
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let segment = |kind, offset, size| words(&[kind, offset, offset, 0, size, size, 0]);
    let image = [
        b"\x7fELF\x02\x01\0\0".to_vec(),
        words(&[0, 0, 0, 64, 0, 0, 3]),
        segment(1, 0, 400),
        segment(2, 232, 64),
        segment(3, 296, 7),
        words(&[5, 296, 1, 7, 29, 17, 0, 0]),
        b"/ld.so\0libc.so.6\0$ORIGIN\0".to_vec(),
    ]
    .concat();
    assert_eq!(startup::needs(&image), Some((vec![&b"/ld.so"[..], b"libc.so.6"], &b"$ORIGIN"[..])));
    vec![image]
}
