//! Tests that go through the whole engine, and what they share.

mod agreement;
mod bodies;
mod language;
mod loading;
mod plan;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};

use crate::{
    Block, Files, Firewall, Gatherer, Modes, Notice, Phase, Request, RuleSet, Transaction,
};

pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// SplitMix64.
pub(crate) struct Dice(u64);

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        usize::try_from((mixed ^ mixed >> 31) % bound as u64).unwrap()
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// One of the words between the `¦`s.
    fn word<'a>(&mut self, words: &'a str) -> &'a str {
        self.pick::<&str>(&words.split('¦').collect::<Vec<_>>())
    }

    /// Whole and broken escapes of every kind, run together.
    pub(crate) fn escaped_text(&mut self) -> Vec<u8> {
        let pieces = "%¦%u¦\\¦\\u¦\\x¦&¦&#¦&#x¦;¦lt¦amp¦quot¦nbsp¦ff¦1c¦3C¦00¦0¦7¦41¦0x¦a¦n¦Z¦/¦/¦.¦..¦/*¦*/¦--¦#¦<!--¦-->¦ ¦ ¦\t¦\n¦\r¦+¦=¦,¦(¦^¦'¦\"¦é¦€¦😀¦QUJD¦YQ==";
        let mut text = Vec::new();
        for _ in 0..=self.below(7) {
            if self.one_in(12) {
                text.push(*self.pick(b"\0\x0b\x80\xa0\xc0\xc2\xe0\xed\xf0\xf5\xff"));
            } else {
                text.extend(self.word(pieces).bytes());
            }
        }
        text
    }
}

struct Disk;

impl Files for Disk {
    fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        std::fs::read(path)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<OsString>> {
        std::fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect()
    }
}

fn compile(gatherer: Gatherer<'_>, modes: Modes) -> Result<(Arc<Firewall>, Vec<Notice>), Notice> {
    let (bundle, contents): (_, BTreeMap<_, _>) = gatherer.finish();
    let (rules, warnings) =
        RuleSet::compile(&bundle, |digest| contents.get(digest).map(Vec::as_slice))?;
    Ok((Firewall::new(rules, bundle, modes).into(), warnings))
}

fn from_files(paths: &[PathBuf]) -> Result<(Arc<Firewall>, Vec<Notice>), Notice> {
    let mut gatherer = Gatherer::new(&Disk);
    paths.iter().try_for_each(|path| gatherer.add(path))?;
    compile(gatherer, Modes::default())
}

fn from_text(rules: &str, modes: Modes) -> Result<(Arc<Firewall>, Vec<Notice>), Notice> {
    let mut gatherer = Gatherer::new(&Disk);
    gatherer.add_text("rules.conf", rules);
    compile(gatherer, modes)
}

fn firewall(rules: &str) -> Arc<Firewall> {
    from_text(rules, Modes::default()).unwrap().0
}

#[derive(Clone)]
struct Exchange {
    method: Vec<u8>,
    target: Vec<u8>,
    version: &'static str,
    headers: Vec<(Vec<u8>, Vec<u8>)>,
    body: Vec<u8>,
    status: u16,
    response: Vec<u8>,
}

struct Outcome {
    block: Option<Block>,
    transaction: Transaction,
}

impl Exchange {
    fn get(target: &str) -> Self {
        let (method, target, body, response) =
            (b"GET".into(), target.into(), Vec::new(), Vec::new());
        Self { method, target, version: "1.1", headers: Vec::new(), body, status: 200, response }
            .with("Host", "shop.example")
    }

    fn post(content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        Self { method: b"POST".into(), body: body.into(), ..Self::get("/") }
            .with("Content-Type", content_type)
    }

    fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    fn begin(&self, firewall: &Arc<Firewall>) -> Transaction {
        let protocol = format!("HTTP/{}", self.version);
        let request = Request {
            method: &self.method,
            target: &self.target,
            protocol: protocol.as_bytes(),
            client: ([192, 0, 2, 7], 50_000).into(),
            server_port: 443,
            id: b"5f3a9c",
            time: 1_700_000_000,
        };
        let headers =
            || self.headers.iter().map(|(name, value)| (name.as_slice(), value.as_slice()));
        Transaction::new(firewall.clone(), &request, headers)
    }

    fn finish(&self, mut transaction: Transaction) -> Outcome {
        let block = Phase::ALL[..4].iter().find_map(|phase| {
            match phase {
                Phase::RequestBody => transaction.set_request_body(&self.body, true),
                Phase::ResponseHeaders => transaction.set_response(
                    self.status,
                    [(&b"Content-Type"[..], &b"text/html"[..])].into_iter(),
                ),
                Phase::ResponseBody => transaction.set_response_body(&self.response, true),
                _ => {}
            }
            transaction.run(*phase)
        });
        assert_eq!(transaction.run(Phase::Logging), None);
        Outcome { block, transaction }
    }

    fn through(&self, firewall: &Arc<Firewall>) -> Outcome {
        self.finish(self.begin(firewall))
    }
}

impl Outcome {
    fn ids(&self) -> Vec<u32> {
        self.transaction
            .matches()
            .iter()
            .filter(|found| found.logged)
            .filter_map(|found| found.rule)
            .collect()
    }

    fn status(&self) -> Option<u16> {
        self.block.as_ref().map(|block| block.status)
    }
}
