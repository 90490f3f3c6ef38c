//! Init: holds the platform, and starts and stops the members in the manifest's order.

use std::collections::BTreeMap;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use channel::{Post, Sender};
use futures_util::future::join_all;
use manifest::{Manifest, Role};
use notation::log;
use platform::Choice;
use tee::Platform;

use crate::extras::Chores;
use crate::message::{FromParent, NO_ROLE, ToParent};
use crate::process::enter;
use crate::supervise::{Members, Seat};
use crate::{Setup, identity, randomness};

/// The whole of `phoenix internal init`. Call it on the main thread: members die with the thread
/// that started them.
pub fn run_init() -> ExitCode {
    let result = enter("init").and_then(|socket| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(async {
            let post = Post::new(socket, Sender::Parent)?;
            let Err(error) = run(&post).await else { return Ok(ExitCode::SUCCESS) };
            _ = post.send(&ToParent::Failed(error.to_string()), &[]).await;
            Ok(ExitCode::FAILURE)
        });
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error: io::Error| {
        log(format_args!("init: {error}"));
        ExitCode::FAILURE
    })
}

/// Returns only when no member is left.
async fn run(post: &Post) -> io::Result<()> {
    let Some(members) = receive_start(post).await? else { return Ok(()) };
    randomness::require(members.platform.kind()).map_err(io::Error::other)?;
    let supervising = join_all(members.seats.iter().map(|seat| members.supervise(seat)));
    let announcing = async {
        for seat in &members.seats {
            seat.was_ready().await;
        }
        _ = post.send(&ToParent::Ready, &[]).await;
    };
    tokio::select! {
        results = supervising => results.into_iter().collect::<Result<(), _>>().map_err(io::Error::other),
        never = async { tokio::join!(announcing, obey(post, &members)); std::future::pending().await } => never,
    }
}

async fn receive_start(post: &Post) -> io::Result<Option<Members>> {
    let mut setups = BTreeMap::<Role, Arc<Setup>>::new();
    loop {
        match post.receive().await? {
            (FromParent::Setup(role, setup), sockets) => {
                setups.insert(role, setup.unpack(sockets)?);
            }
            (FromParent::Probe(manifest, choice), _) => {
                let platform = open(&manifest, *choice).await?;
                let evidence = tokio::task::spawn_blocking(move || platform.evidence(&NO_ROLE));
                let evidence = evidence.await?.map_err(io::Error::other)?;
                return post.send(&ToParent::Evidence(evidence.into()), &[]).await.and(Ok(None));
            }
            (FromParent::Start(manifest, choice), _) => {
                let platform = open(&manifest, *choice).await?;
                let seats = manifest.members().iter().map(|entry| {
                    Seat::new(entry.clone(), setups.remove(&entry.role).unwrap_or_default())
                });
                let (seats, extras) = (seats.collect(), Default::default());
                return Ok(Some(Members { seats, extras, manifest, platform }));
            }
            (FromParent::Extra(..) | FromParent::Dismiss(..), _) => {
                return Err(io::Error::other("an extra member came before the start"));
            }
            (FromParent::Stop(_), _) => return Err(io::Error::other("stopped before the start")),
        }
    }
}

async fn open(manifest: &Manifest, choice: Choice) -> io::Result<Arc<dyn Platform>> {
    let build = identity(manifest).map_err(io::Error::other)?;
    tokio::task::spawn_blocking(move || choice.open(build)).await?.map_err(io::Error::other)
}

/// Goes on listening during a drain, because the parent's death must cut that short.
async fn obey(post: &Post, members: &Members) {
    let (stop, mut stops) = tokio::sync::mpsc::unbounded_channel::<Duration>();
    let (chores, doing_chores) = Chores::new(members, post);
    let listening = async {
        while let Ok((letter, sockets)) = post.receive().await {
            match letter {
                FromParent::Setup(role, setup) => match (members.seat(role), setup.unpack(sockets))
                {
                    (Some(seat), Ok(setup)) => seat.reload(setup),
                    (_, Err(error)) => log(format_args!("the {role} keeps its settings: {error}")),
                    (None, _) => {}
                },
                FromParent::Extra(role, name, setup) => match setup.unpack(sockets) {
                    Ok(setup) => chores.set(role, name, setup),
                    Err(error) => log(format_args!("the {role} of {name} is not set up: {error}")),
                },
                FromParent::Dismiss(role, name, grace) => chores.dismiss(role, name, grace),
                FromParent::Stop(grace) => _ = stop.send(grace),
                FromParent::Start(..) | FromParent::Probe(..) => break,
            }
        }
        members.kill();
    };
    let draining = async {
        let Some(grace) = stops.recv().await else { return };
        for seat in members.seats.iter().rev() {
            // Init ends with the last of the manifest's own members.
            let extras = members.extras.of(seat.role());
            join_all(extras.iter().map(|extra| extra.stop(grace))).await;
            seat.stop(grace).await;
        }
    };
    tokio::join!(listening, draining, doing_chores);
}
