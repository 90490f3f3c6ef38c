//! The bytes that the calling side of a link receives.

use std::io::Cursor;
use std::time::Duration;

use channel::{Call, Client};
use notation::{Format, Size};
use tokio::io::{join, sink};

#[derive(serde::Serialize, serde::Deserialize)]
struct Echo(Vec<String>);

impl Call for Echo {
    const METHOD: &'static str = "echo";
    type Reply = Vec<String>;
}

const LIMIT: Size = Size::kib(32);

pub fn run(input: &[u8]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    let peer = join(Cursor::new(input.to_vec()), sink());
    runtime.expect("a runtime").block_on(async {
        let _ = Client::new(peer, LIMIT).call(&Echo(Vec::new()), Duration::from_secs(1)).await;
    });
}

pub fn seeds() -> Vec<Vec<u8>> {
    let frame = |kind: u8, id: u64, payload: &[u8]| {
        let length = u32::try_from(payload.len()).expect("a short payload");
        [&[1, kind][..], &id.to_be_bytes(), &length.to_be_bytes(), payload].concat()
    };
    let words = Format::new("message", 1).encode(&["a", "b"]);
    vec![[frame(1, 0, &words), frame(1, 1, &words)].concat(), frame(2, 1, b"refused")]
}
