//! A console's record as the host keeps it: only the events that were written come out, in order.

use secret::Key;
use startup::console::{Blocks, Event, Greeting};

pub fn run(mut input: &[u8]) {
    block_on(async {
        let Ok(greeting) = Greeting::receive(&mut input).await else { return };
        let (mut output, mut due) = (blocks(&greeting), 0);
        while let Ok(event) = output.receive(&mut input).await {
            assert_eq!(event, Event::Ended(due));
            due += 1;
        }
    });
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (greeting, mut record) = (Greeting::new("db".parse().expect("it is a name")), Vec::new());
    block_on(async {
        greeting.send(&mut record).await.expect("memory does not fail");
        let mut output = blocks(&greeting);
        for status in 0..3 {
            output.send(&mut record, &Event::Ended(status)).await.expect("memory does not fail");
        }
    });
    vec![record]
}

fn blocks(greeting: &Greeting) -> Blocks {
    let key = Key::try_from(secret::Secret::new(vec![7; 32])).expect("it has a key's length");
    let [output, _] = Blocks::pair(&key, greeting, greeting);
    output
}

fn block_on(work: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread().build().expect("a runtime").block_on(work);
}
