//! The owner's calls, on the attested channel.

use std::error::Error;

use channel::{Call, Credential, Peer, Request, Response, Stream};
use protocol::FRAME_LIMIT;
use protocol::keys::owner::{Allow, Csr, Import, Reseal, Status, Unlock};
use protocol::keys::{Delete, Generate, List, Refusal};
use secret::PublicKey;

use super::{Keys, csr};

/// Proves this keyserver to whoever dialled, and answers them until they hang up.
///
/// Calls block, so give it a thread, and run it [`discreetly`](super::discreetly).
pub async fn serve_owner(
    keys: &Keys,
    stream: impl Stream,
    own: &Credential,
) -> Result<(), Box<dyn Error>> {
    let (link, Peer::Owner(peer)) = channel::accept(stream, own, &keys.clock).await? else {
        return Err("only an owner may call here".into());
    };
    let answer = |request| std::future::ready(answer(keys, peer.key(), request));
    Ok(channel::serve(link, FRAME_LIMIT, answer).await?)
}

fn answer(keys: &Keys, peer: PublicKey, request: Request) -> Response {
    let as_owner = || keys.store()?.opened_for(peer).map(|_| keys);
    match request.method() {
        Status::METHOD => run(request, |Status| keys.store()?.standing(peer)),
        Unlock::METHOD => {
            run(request, |call| keys.store()?.unlock(peer, call).map(|open| keys.load_from(&open)))
        }
        Reseal::METHOD => run(request, |Reseal(sealing)| keys.store()?.reseal(peer, sealing)),
        List::METHOD => run(request, |List| Ok(as_owner()?.list(|_| true))),
        Import::METHOD => run(request, |Import { key, rules }| as_owner()?.import(&key.0, rules)),
        Generate::METHOD => {
            run(request, |Generate { kind, rules }| as_owner()?.generate(kind, rules))
        }
        Allow::METHOD => run(request, |Allow { key, rules }| as_owner()?.allow(key, rules)),
        Delete::METHOD => run(request, |Delete(key)| as_owner()?.delete(key)),
        Csr::METHOD => {
            run(request, |Csr { key, names }| csr::write(&*as_owner()?.stored(key)?, names))
        }
        _ => request.unknown(),
    }
}

fn run<C: Call>(request: Request, work: impl FnOnce(C) -> Result<C::Reply, Refusal>) -> Response {
    request.answer_now(|call| work(call).map_err(|refusal| refusal.to_string()))
}
