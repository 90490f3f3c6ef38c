use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use notation::Size;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::{Mutex, Semaphore, mpsc};

use super::server::MOST_CALLS;
use crate::{Call, CallError, Client, LocalStream, serve};

const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_millis(20);
const LIMIT: Size = Size::mib(2);

macro_rules! call {
    ($name:ident($field:ty) -> $reply:ty, $method:literal $(, $extra:item)?) => {
        #[derive(Serialize, Deserialize)]
        struct $name($field);

        impl Call for $name {
            const METHOD: &str = $method;
            $($extra)?
            type Reply = $reply;
        }
    };
}

call!(Double(String) -> String, "double");
call!(Retried(String) -> String, "double", const REPEATABLE: bool = true;);
call!(Newer(String) -> String, "double", const VERSION: u8 = 2;);
call!(Mistyped(u8) -> String, "double");
call!(Wait(()) -> (), "wait");
call!(Fail(String) -> (), "fail");
call!(Missing(()) -> (), "missing");

/// Each permit of the semaphore lets one `Wait` return.
fn answer(stream: LocalStream) -> Arc<Semaphore> {
    let gate = Arc::new(Semaphore::new(0));
    let permits = gate.clone();
    tokio::spawn(serve(stream, LIMIT, move |request| {
        let gate = gate.clone();
        async move {
            match request.method() {
                Double::METHOD => request.answer_now(|Double(text)| Ok(text.repeat(2))),
                Fail::METHOD => request.answer_now(|Fail(text)| Err(text)),
                Wait::METHOD => {
                    let wait = |Wait(())| async {
                        gate.acquire().await.unwrap().forget();
                        Ok(())
                    };
                    request.answer(wait).await
                }
                _ => request.unknown(),
            }
        }
    }));
    permits
}

fn linked() -> (Client, Arc<Semaphore>) {
    let (near, far) = LocalStream::pair().unwrap();
    (Client::new(near, LIMIT), answer(far))
}

/// Each use of the function lets the client connect once, and returns the far end.
fn reconnecting() -> (Client, impl Fn() -> LocalStream) {
    let (offer, offers) = mpsc::unbounded_channel();
    let offers = Arc::new(Mutex::new(offers));
    let client = Client::reconnecting(LIMIT, move || {
        let offers = offers.clone();
        async move { offers.lock().await.try_recv().map_err(|_| "nobody listens") }
    });
    (client, move || {
        let (near, far) = LocalStream::pair().unwrap();
        offer.send(near).unwrap();
        far
    })
}

async fn still_works(client: &Client) {
    assert_eq!(client.call(&Double("a".into()), LONG).await.unwrap(), "aa");
}

#[tokio::test]
async fn each_of_many_calls_gets_its_own_reply() {
    let (client, _) = linked();
    let texts = (0..500).map(|n| n.to_string().repeat(if n % 100 == 1 { 200_000 } else { 1 }));
    join_all(texts.map(async |text| {
        assert!(client.call(&Double(text.clone()), LONG).await.unwrap() == text.repeat(2));
    }))
    .await;
}

#[tokio::test]
async fn a_waiting_call_does_not_hold_up_others() {
    let (client, gate) = linked();
    let (waited, ()) = tokio::join!(client.call(&Wait(()), LONG), async {
        still_works(&client).await;
        gate.add_permits(1);
    });
    assert_eq!(waited, Ok(()));
}

#[tokio::test]
async fn a_reply_after_the_deadline_is_dropped() {
    let (client, gate) = linked();
    assert_eq!(client.call(&Wait(()), SHORT).await, Err(CallError::Deadline(SHORT)));
    gate.add_permits(1);
    still_works(&client).await;
}

#[tokio::test]
async fn a_bad_call_fails_alone_and_says_why() {
    let (client, _) = linked();
    let text = |bytes: usize| Double("x".repeat(bytes));
    for (error, cause) in [
        (client.call(&Fail("no\x1b[2J".into()), LONG).await.unwrap_err(), "no\\u{1b}[2J"),
        (client.call(&Missing(()), LONG).await.unwrap_err(), "no method `missing`"),
        (client.call(&Newer("a".into()), LONG).await.unwrap_err(), "format version 2"),
        (client.call(&Mistyped(1), LONG).await.unwrap_err(), "double: the message is damaged"),
        (client.call(&text(2 << 20), LONG).await.unwrap_err(), "the request has 2097165 bytes"),
        (client.call(&text(1 << 20), LONG).await.unwrap_err(), "the reply has 2097158 bytes"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
    }
    still_works(&client).await;
}

#[tokio::test]
async fn calls_beyond_the_limit_are_turned_away() {
    let (client, _gate) = linked();
    for _ in 0..MOST_CALLS {
        let client = client.clone();
        tokio::spawn(async move { client.call(&Wait(()), LONG).await });
    }
    let last = tokio::spawn(async move { client.call(&Wait(()), LONG).await });
    assert_eq!(last.await.unwrap(), Err(CallError::Remote("too many calls in flight".into())));
}

#[tokio::test]
async fn a_peer_that_does_not_read_cannot_fill_the_memory() {
    let (near, _far) = LocalStream::pair().unwrap();
    let (client, call) = (Client::new(near, LIMIT), Double("x".repeat(1 << 20)));
    for _ in 0..12 {
        _ = client.call(&call, Duration::ZERO).await;
    }
    assert_eq!(client.call(&call, LONG).await, Err(CallError::Backlog));
}

#[tokio::test]
async fn a_lost_link_fails_its_calls_at_once() {
    let (near, mut far) = LocalStream::pair().unwrap();
    let client = Client::new(near, LIMIT);
    tokio::spawn(async move { far.read_u8().await });
    assert_eq!(client.call(&Wait(()), LONG).await, Err(CallError::Lost));
    let cause = client.closed().await;
    assert_eq!(cause, "the peer closed the link");
    assert_eq!(client.call(&Wait(()), LONG).await, Err(CallError::Unreachable(cause)));
}

#[tokio::test]
async fn dropping_the_last_client_ends_the_server() {
    let (near, far) = LocalStream::pair().unwrap();
    drop(Client::new(near, LIMIT));
    serve(far, LIMIT, async |request| request.unknown()).await.unwrap();
}

#[tokio::test]
async fn a_call_waits_for_a_connection_up_to_its_deadline() {
    let (client, listen) = reconnecting();
    let unreachable = CallError::Unreachable("nobody listens".into());
    assert_eq!(client.call(&Wait(()), SHORT).await, Err(unreachable));
    tokio::join!(still_works(&client), async { answer(listen()) });
}

#[tokio::test]
async fn only_a_repeatable_call_is_sent_again() {
    let (client, listen) = reconnecting();
    let (once, again) = (Double("a".into()), Retried("b".into()));
    let crash = async {
        listen().read_u8().await.unwrap();
        answer(listen());
    };
    let (once, again, ()) =
        tokio::join!(client.call(&once, LONG), client.call(&again, LONG), crash);
    assert_eq!((once, again), (Err(CallError::Lost), Ok("bb".into())));
}

#[tokio::test]
async fn a_peer_that_hangs_up_is_dialled_with_pauses() {
    let dials = Arc::new(AtomicUsize::new(0));
    let counter = dials.clone();
    let started = std::time::Instant::now();
    let client = Client::reconnecting(LIMIT, move || {
        counter.fetch_add(1, Ordering::Relaxed);
        async { LocalStream::pair().map(|(near, _)| near) }
    });
    client.call(&Retried("a".into()), 5 * SHORT).await.unwrap_err();
    let most = 1 + started.elapsed().as_millis() / 10;
    assert!((1..=most).contains(&(dials.load(Ordering::Relaxed) as u128)));
}
