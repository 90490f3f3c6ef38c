//! A whole edge on loopback, between real clients, a real origin and a stand-in keyserver.

mod client;
mod compartments;
mod compression;
mod evidence;
mod floods;
mod http1;
mod http2;
mod keyserver;
mod lifecycle;
mod listeners;
mod origin;
mod rules;
mod streams;
mod tls;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use client::Client;
use clock::{Clock, Time};
use fixtures::{Ca, KeyType, PATIENCE};
use keyserver::FakeKeyserver;
use notation::ConfigFile;
use origin::Origin;
use secret::{Certificate, Signer};
use site::{Content, OriginUrl, Site, SiteId};
use tokio::runtime::Runtime;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::{Listeners, Settings, Setup};

static CA: LazyLock<Ca> = LazyLock::new(Ca::generate);
static OWNER: LazyLock<Signer> = LazyLock::new(Signer::generate);
const LEASE: Duration = Duration::from_secs(24 * 3600);

/// It starts with the site `a.test`, whose origin is `origin`.
struct Rig {
    address: SocketAddr,
    http: SocketAddr,
    admin: SocketAddr,
    keyserver: Arc<FakeKeyserver>,
    origin: Origin,
    clock: Clock,
    advance: Box<dyn Fn(Duration) + Send + Sync>,
    settings: watch::Sender<Settings>,
    owners: watch::Sender<Vec<secret::PublicKey>>,
    /// What every owner's link leads to.
    owners_keyserver: Arc<FakeKeyserver>,
    stop: Option<oneshot::Sender<()>>,
    served: JoinHandle<std::io::Result<()>>,
    runtime: Runtime,
}

fn settings(text: &str) -> Settings {
    let mut settings: Settings =
        ConfigFile::new("edge.toml".as_ref(), text.as_bytes()).parse().unwrap();
    settings.workers = settings.workers.or(1.try_into().ok());
    settings
}

impl Rig {
    fn start() -> Self {
        Self::with("")
    }

    /// `text` is the `[edge]` table.
    fn with(text: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let (clock, advance) = Clock::manual(Time::from_secs(Clock::host().now().as_secs()));
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, http, admin] =
            listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        let keyserver = FakeKeyserver::new(runtime.handle().clone());
        let settings = watch::Sender::new(settings(text));
        let owners_keyserver = FakeKeyserver::new(runtime.handle().clone());
        let (linked, owners) =
            ([keyserver.clone(), owners_keyserver.clone()], watch::Sender::default());
        let setup = Setup {
            cache_folder: None,
            settings: settings.subscribe(),
            listeners: {
                let [listen, http, admin] = listeners.map(|listener| vec![listener]);
                Listeners { listen, http, admin }
            },
            clock: clock.clone(),
            simulated: true,
            attester: evidence::attester(),
            keyserver: Box::new(move |scope| {
                linked[usize::from(scope != Default::default())].client()
            }),
            owners: owners.subscribe(),
        };
        let ((stop, stopped), (say_ready, ready)) =
            (oneshot::channel(), std::sync::mpsc::channel());
        let served =
            runtime.spawn(crate::serve(setup, move || say_ready.send(()).unwrap(), stopped));
        let origin = Origin::start(runtime.handle());
        let (advance, stop) = (Box::new(advance), Some(stop));
        let rig = Self {
            address,
            http,
            admin,
            keyserver,
            origin,
            clock,
            advance,
            settings,
            owners,
            owners_keyserver,
            stop,
            served,
            runtime,
        };
        rig.publish("a", &["a.test"], |_| {});
        ready.recv_timeout(PATIENCE).unwrap();
        rig
    }

    /// Adds or replaces a site, and waits until it is served.
    fn publish(&self, name: &str, domains: &[&str], change: impl FnOnce(&mut Content)) -> SiteId {
        self.publish_with(name, domains, &[KeyType::P256], change)
    }

    fn publish_with(
        &self,
        name: &str,
        domains: &[&str],
        keys: &[KeyType],
        change: impl FnOnce(&mut Content),
    ) -> SiteId {
        let leaves: Vec<_> = keys.iter().map(|&key| CA.issue(domains, key)).collect();
        let chain =
            |leaf: &fixtures::Leaf| Certificate::read_all(&leaf.cert).unwrap().try_into().unwrap();
        let mut content = Content {
            domains: domains.iter().map(|domain| domain.parse().unwrap()).collect(),
            chains: leaves.iter().map(chain).collect(),
            origins: vec![origin_at(self.origin.address)],
            ..Content::default()
        };
        change(&mut content);
        let site = Site {
            log_reader: secret::Recipient::of(&secret::Key::generate()),
            owner: OWNER.public_key(),
            name: name.into(),
            version: 1,
            expires: None,
            lease: Site::DEFAULT_LEASE,
            policy: Default::default(),
            content,
        };
        let verified = site.sign(&OWNER).verify(|_| Some(error_page())).unwrap();
        self.keyserver.lease(verified, &leaves, self.clock.now() + LEASE);
        site.id()
    }

    /// Gives `a.test` these `[[rule]]` tables. `PAGE` stands for [`error_page`].
    fn set_rules(&self, text: &str) {
        #[derive(serde::Deserialize)]
        struct Tables {
            rule: Vec<site::rules::Rule>,
        }
        let page = error_page().digest();
        let text = text.replace("PAGE", &format!("{{ file = '{page}', kind = 'text' }}"));
        let tables: Tables =
            ConfigFile::new("rules.toml".as_ref(), text.as_bytes()).parse().unwrap();
        self.publish("a", &["a.test"], |site| {
            (site.rules, site.files) = (tables.rule, [page].into())
        });
    }

    /// The value of the one sample whose line starts with `phoenix_` and `name`, and holds `label`.
    fn metric(&self, name: &str, label: &str) -> f64 {
        let page = client::plain(self.admin, "GET /metrics HTTP/1.0\r\n\r\n");
        let wanted = |line: &&str| {
            let rest = line.strip_prefix("phoenix_").and_then(|line| line.strip_prefix(name));
            rest.is_some_and(|rest| rest.starts_with([' ', '{']) && rest.contains(label))
        };
        let [line] = page.lines().filter(wanted).collect::<Vec<_>>()[..] else {
            panic!("{name}: {page}")
        };
        line.rsplit_once(' ').unwrap().1.parse().unwrap()
    }

    fn connect(&self, name: &str) -> Client {
        Client::connect(self.address, name, Arc::new(CA.client_config())).unwrap()
    }

    fn get(&self, path: &str) -> client::Reply {
        self.connect("a.test").get(path)
    }

    fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(PATIENCE, work).await.unwrap() })
    }
}

fn error_page() -> site::File {
    bytes::Bytes::from_static(b"the owner's page").into()
}

fn origin_at(address: SocketAddr) -> site::Origin {
    let url: OriginUrl = format!("http://{address}").parse().unwrap();
    site::Origin { allow_plain: true, ..url.into() }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.stop.take();
    }
}
