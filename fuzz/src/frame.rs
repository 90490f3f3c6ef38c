//! The bytes that the answering side of a link receives.

use std::io::Cursor;

use channel::{Call, serve};
use notation::Size;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Echo(String);

impl Call for Echo {
    const METHOD: &str = "echo";
    type Reply = String;
}

const LIMIT: usize = 64;

pub fn run(input: &[u8]) {
    let stream = tokio::io::join(Cursor::new(input.to_vec()), tokio::io::sink());
    let link = serve(stream, Size(LIMIT as u64), async |request| {
        request.answer_now(|Echo(text)| {
            assert!(text.len() < LIMIT.min(input.len()));
            Ok(text)
        })
    });
    _ = tokio::runtime::Builder::new_current_thread().build().expect("a runtime").block_on(link);
}

pub fn seeds() -> Vec<Vec<u8>> {
    let call = b"\x01\x00\0\0\0\0\0\0\0\x07\0\0\0\x09\x04echo\x01\x62hi";
    vec![call.to_vec(), call.repeat(3)]
}
