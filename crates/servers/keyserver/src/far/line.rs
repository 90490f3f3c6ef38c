//! The attested channel to one far keyserver: dialled, watched, audited and dialled again.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use channel::{AttestedStream, Client, Credential, Session};
use clock::Clock;
use notation::resolver;
use protocol::feed::Problem;
use protocol::fleet::Challenge;
use protocol::keyless::{CheckKeys, FRAME_LIMIT, Reattest};
use site::rules::Network;
use site::{Address, SiteId};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep, timeout};

use super::{Expected, FarKeys, Route};

pub(super) struct Line {
    pub(super) far: Arc<FarKeys>,
    pub(super) route: Arc<Route>,
    pub(super) expected: watch::Receiver<Expected>,
    pub(super) credential: Credential,
    pub(super) networks: Option<Arc<[Network]>>,
    pub(super) clock: Clock,
}

const DEADLINE: Duration = Duration::from_secs(5);
const AUDIT_DEADLINE: Duration = Duration::from_secs(60);
/// Between two checks of the keys, which also find a dead link and keep a NAT's entry alive.
const HEARTBEAT: Duration = Duration::from_secs(2);
const HEARTBEAT_FOR_A_KEY: Duration = Duration::from_millis(2);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Of one name.
const MOST_ADDRESSES: usize = 4;
const LONGEST_CAUSE: usize = 512;

impl Line {
    pub(super) async fn keep(mut self) -> Infallible {
        let (route, mut pause) = (self.route.clone(), FIRST_PAUSE);
        let addresses = &route.keyserver.address;
        let mut causes = vec!["no answer yet".to_owned(); addresses.len()];
        self.warn_all(&causes);
        loop {
            for (index, address) in addresses.iter().enumerate() {
                let (started, mut was_open) = (Instant::now(), false);
                let Err(cause) = self.use_address(address, &mut was_open).await;
                self.far.open.send_if_modified(|open| open.remove(&route).is_some());
                causes[index] = cause;
                self.warn_all(&causes);
                // One that accepts and hangs up must not have us make evidence in a tight loop.
                if was_open && started.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                }
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    async fn use_address(
        &mut self,
        address: &Address,
        was_open: &mut bool,
    ) -> Result<Infallible, String> {
        let stream = self.dial(address).await?;
        let (session, client) = (stream.session().clone(), Client::new(stream, FRAME_LIMIT));
        let (credential, route) = (self.credential.clone(), self.route.clone());
        let checks = async {
            loop {
                let keys = self.expected.borrow_and_update().clone();
                let refusals = self.check(&client, &keys).await?;
                // It hangs up on an edge for which it has nothing, and another address may do better.
                if let Some((_, cause)) = refusals.first().filter(|_| refusals.len() == keys.len())
                {
                    return Err(format!("it refuses: {cause}"));
                }
                if !std::mem::replace(was_open, true) {
                    self.far
                        .open
                        .send_modify(|open| drop(open.insert(route.clone(), client.clone())));
                }
                let problem = |(site, cause)| Problem {
                    site,
                    cause: format!("the keyserver at {address} refuses: {cause}"),
                };
                self.warn(refusals.into_iter().map(problem).collect());
                let count = u32::try_from(keys.len()).unwrap_or(u32::MAX);
                let pause = HEARTBEAT + HEARTBEAT_FOR_A_KEY * count;
                let _ = timeout(pause, self.expected.changed()).await;
            }
        };
        tokio::select! {
            ended = checks => ended,
            ended = reattest(&client, &session, &credential) => ended,
            cause = client.closed() => Err(cause),
        }
    }

    async fn dial(&self, address: &Address) -> Result<AttestedStream, String> {
        let mut found = resolve(address).await?;
        found.retain(|it| Network::admit(self.networks.as_deref(), it.ip().to_canonical()));
        let mut last = "it is outside the operator's `origin_networks`".to_owned();
        for address in found.into_iter().take(MOST_ADDRESSES) {
            let connected = timeout(DEADLINE, TcpStream::connect(address)).await;
            let connected = connected.unwrap_or_else(|elapsed| Err(elapsed.into()));
            match connected.and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => {
                    let pins = &self.route.keyserver.identity;
                    match channel::dial_pinned(stream, &self.credential, pins, &self.clock).await {
                        Ok(stream) => return Ok(stream),
                        Err(error) => last = error.to_string(),
                    }
                }
                Err(error) => last = error.to_string(),
            }
        }
        Err(last)
    }

    /// Asks even with no keys, since the answer shows that the line is alive.
    async fn check(
        &self,
        client: &Client,
        expected: &Expected,
    ) -> Result<Vec<(SiteId, String)>, String> {
        let mut refusals = Vec::new();
        for some in expected.chunks(CheckKeys::MOST).chain(expected.is_empty().then_some(&[][..])) {
            let keys = some.iter().map(|&(_, key)| key).collect();
            let call = CheckKeys { owner: self.route.owner, keys };
            let causes = client.call(&call, DEADLINE).await.map_err(|error| error.to_string())?;
            let each = some.iter().zip(causes);
            refusals
                .extend(each.filter_map(|(&(site, _), cause)| Some((site, cut(&cause?).into()))));
        }
        Ok(refusals)
    }

    /// `causes` has one entry for each address.
    fn warn_all(&self, causes: &[String]) {
        let each = self.route.keyserver.address.iter().zip(causes);
        let each: Vec<_> = each.map(|(at, cause)| format!("at {at}: {}", cut(cause))).collect();
        let cause = format!("an edge cannot use the keyserver {}", each.join("; "));
        let problem = |&(site, _): &_| Problem { site, cause: cause.clone() };
        let problems = self.expected.borrow().iter().map(problem).collect();
        self.warn(problems);
    }

    fn warn(&self, problems: Vec<Problem>) {
        self.far.warnings.send_if_modified(|all| {
            let known = all.entry(self.route.clone()).or_default();
            std::mem::replace(known, problems) != *known
        });
    }
}

async fn reattest(
    client: &Client,
    session: &Session,
    credential: &Credential,
) -> Result<Infallible, String> {
    loop {
        sleep(Reattest::EVERY).await;
        attest_again(client, session, credential).await?;
    }
}

pub(crate) async fn attest_again(
    client: &Client,
    session: &Session,
    credential: &Credential,
) -> Result<(), String> {
    let nonce = client.call(&Challenge, AUDIT_DEADLINE).await.map_err(|error| error.to_string())?;
    let proof = session.prove(credential, &nonce).await.map_err(|error| error.to_string())?;
    client.call(&Reattest(proof), AUDIT_DEADLINE).await.map_err(|error| error.to_string())
}

async fn resolve(address: &Address) -> Result<Vec<SocketAddr>, String> {
    // A lookup holds a thread and cannot be cancelled. The runtime needs some for other work.
    static LOOKUPS: Semaphore = Semaphore::const_new(128);
    if let (Some(ip), Some(port)) = (address.host.ip(), address.port) {
        return Ok(vec![(ip, port).into()]);
    }
    let (name, turn) = (address.to_string(), LOOKUPS.acquire().await);
    let lookup = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        resolver::resolve(&name)
    });
    let found = lookup.await.unwrap_or_else(|stopped| Err(stopped.into()));
    found.map_err(|error| format!("its name has no address: {error}"))
}

/// The far end chooses these words.
fn cut(cause: &str) -> &str {
    &cause[..cause.floor_char_boundary(LONGEST_CAUSE)]
}
