//! A keyserver's link: it joins, reads leases, passes audits and delivers logs.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use channel::{AttestedPeer, AttestedStream, Call, Nonce, Peer, Proof, Request, Response, Session};
use clock::Time;
use manifest::Role;
use notation::log;
use parking_lot::Mutex;
use protocol::FRAME_LIMIT;
use protocol::feed::{Applied, Changes, Lease, Reader, Stake, Warn, Watch, Withheld};
use protocol::fleet::{Audit, Challenge, Edge, EdgeStatus, Join, Revocation};
use protocol::logs::Append;
use protocol::provisioner::{Grant, Holder};
use protocol::tenancy::Scope;
use protocol::traffic::Report;
use site::SiteId;

use crate::Provisioner;
use crate::fleet::Fleet;
use crate::registry::Held;

/// The keyservers that are connected to this replica.
#[derive(Debug, Default)]
pub(crate) struct Conclaves(Mutex<Vec<Weak<Mutex<Option<Standing>>>>>);

/// What is known of a keyserver that has joined.
#[derive(Clone, Debug)]
struct Standing {
    peer: AttestedPeer,
    audited: Time,
    edge: Edge,
    scope: Scope,
}

struct Link<'a> {
    provisioner: &'a Arc<Provisioner>,
    session: Session,
    peer: AttestedPeer,
    opened: Time,
    standing: Arc<Mutex<Option<Standing>>>,
    nonce: Mutex<Option<Nonce>>,
    reader: Reader<Held>,
}

const REVOKED_PATIENCE: Duration = Duration::from_secs(5);

pub(super) async fn serve(
    provisioner: &Arc<Provisioner>,
    stream: AttestedStream,
    peer: AttestedPeer,
) {
    let (now, mut current) = (provisioner.clock.now(), provisioner.current.subscribe());
    // The operator's say in who may connect at all. It releases nothing.
    let admitted = match peer.key() {
        Some(token) if provisioner.fleet.borrow().tokens.contains_key(&token) => Ok(()),
        Some(_) => Err("its join token is not known".to_owned()),
        None => {
            peer.admit(&provisioner.settings.conclaves, now).map(drop).map_err(|e| e.to_string())
        }
    };
    if !*current.borrow_and_update() {
        return super::refuse(stream, "this replica is cut off from its store").await;
    } else if let Err(cause) = admitted {
        return super::refuse(stream, &format!("this conclave is not admitted here: {cause}"))
            .await;
    }
    let (session, reader) = (stream.session().clone(), provisioner.board.reader());
    let (standing, nonce) = Default::default();
    let link = Link { provisioner, session, peer, opened: now, standing, nonce, reader };
    provisioner.conclaves.add(&link.standing);
    tokio::select! {
        _ = channel::serve(stream, FRAME_LIMIT, |request| link.answer(request)) => {}
        _ = current.wait_for(|current| !current) => {}
        () = link.stalls_while_revoked() => {}
    }
}

impl Link<'_> {
    async fn answer(&self, request: Request) -> Response {
        match request.method() {
            Join::METHOD => request.answer(|call| self.join(call)).await,
            Watch::<Grant>::METHOD => request.answer(|call| self.watch(call)).await,
            Challenge::METHOD => {
                request.answer_now(|Challenge| Ok(*self.nonce.lock().insert(Nonce::generate())))
            }
            Audit::METHOD => request.answer(|call| self.audit(call)).await,
            Append::METHOD => request.answer(|call| self.append(call)).await,
            Report::METHOD => request.answer_now(|Report(counts)| {
                self.provisioner.traffic.add(self.for_its_sites(counts)?);
                Ok(())
            }),
            Applied::METHOD => request.answer_now(|applied| {
                self.reader.applied(applied);
                Ok(())
            }),
            Warn::METHOD => request.answer_now(|warn| {
                self.reader.warn(warn);
                Ok(())
            }),
            _ => request.unknown(),
        }
    }

    async fn join(&self, join: Join) -> Result<(), String> {
        join.check()?;
        let Join { name, mut labels, scope } = join;
        if let Scope::Owner(owner) = scope {
            self.reader.declare(Stake::Owner(owner));
        }
        let (claims, token) = (self.peer.claims(), self.peer.key());
        let given =
            token.and_then(|token| self.provisioner.fleet.borrow().tokens.get(&token).cloned());
        labels.extend(given.unwrap_or_default());
        labels.sort();
        labels.dedup();
        let edge = Edge {
            name,
            labels,
            token,
            platform: claims.platform,
            identity: claims.identity,
            hardware: claims.hardware.clone(),
            version: claims.release.as_ref().map(|release| release.version),
        };
        let is_revoked =
            |token| self.provisioner.fleet.borrow().revocations.contains(&Revocation::Token(token));
        if token.is_some_and(|token| !is_revoked(token)) {
            let edge = edge.clone();
            self.provisioner.change(move |registry| Ok((registry.enrol(&edge)?, ()))).await?;
        }
        let (peer, audited) = (self.peer.clone(), self.opened);
        self.standing.lock().get_or_insert(Standing { peer, audited, edge, scope });
        self.reader.audited(self.standing()?.audited);
        Ok(())
    }

    async fn watch(&self, watch: Watch<Grant>) -> Result<Changes<Grant>, String> {
        let (provisioner, Standing { edge, scope, .. }) = (self.provisioner, self.standing()?);
        let release = |lease: &Lease<Held>| {
            let standing = self.standing.lock();
            standing.as_ref().ok_or(Withheld::Elsewhere)?.release(provisioner, lease)
        };
        let locked = || {
            let (fleet, locked) = (provisioner.fleet.borrow().clone(), provisioner.locked.borrow());
            let placed = |owner| {
                scope.covers(owner)
                    && provisioner.is_owner(owner)
                    && fleet.places(owner, &edge.labels)
            };
            let kept = locked
                .iter()
                .filter(|(_, owner)| placed(*owner) && fleet.revocation_of(&edge).is_none());
            kept.map(|(&site, _)| site).collect()
        };
        let mut changes = self.reader.next_keeping(watch, release, locked).await;
        changes.note_retracted(|site| provisioner.retracted.borrow().get(site).copied());
        changes.draining = provisioner.fleet.borrow().drained.contains(&edge.name);
        let (standing, now) = (self.standing()?, provisioner.clock.now());
        let leases = changes.released().filter_map(|site| provisioner.board.get(&site));
        let released: Vec<_> = leases.map(|lease| (standing.holder(&lease), lease)).collect();
        // A full disk must not stop service. The owner sees the lost entries as a gap.
        if !released.is_empty() {
            let noted =
                provisioner.on_disk(move |this| Ok(this.logs.note_releases(&released, now)?));
            noted.await.unwrap_or_else(|cause| log(format!("provisioner: {cause}")));
        }
        Ok(changes)
    }

    /// Fresh evidence in both directions. Leases run from the last audit that was passed.
    async fn audit(&self, Audit { proof, nonce }: Audit) -> Result<Proof, String> {
        let (ours, now) = (self.nonce.lock().take(), self.provisioner.clock.now());
        let ours = ours.ok_or("ask for a challenge first")?;
        let verified = self.session.verify(&proof, &ours, &[Role::Keyserver], now);
        let peer = match verified.map_err(|refusal| refusal.to_string())? {
            Peer::Attested(peer) if peer.claims().identity == self.peer.claims().identity => peer,
            _ => return Err("the evidence is not that of the conclave which joined".into()),
        };
        // A renewal does not send keys again, so the feed must start over without the shared one.
        if let Ok(before) = self.standing() {
            let loses = |held: &Held| {
                held.shares_with(&before.peer, before.audited) && !held.shares_with(&peer, now)
            };
            if self.provisioner.board.look(|all| all.values().any(|it| loses(&it.secrets))) {
                return Err("a policy no longer accepts it for a shared key; join again".into());
            }
        }
        if let Some(standing) = self.standing.lock().as_mut() {
            (standing.peer, standing.audited) = (peer, now);
        }
        self.reader.audited(now);
        self.session.prove(&self.provisioner.credential, &nonce).await.map_err(|e| e.to_string())
    }

    async fn append(&self, Append(blocks): Append) -> Result<(), String> {
        let blocks = self.for_its_sites(blocks)?;
        self.provisioner.on_disk(move |this| Ok(this.logs.append(&blocks)?)).await
    }

    /// A keyserver speaks only for the sites that it holds.
    fn for_its_sites<T>(&self, mut items: Vec<(SiteId, T)>) -> Result<Vec<(SiteId, T)>, String> {
        let (provisioner, standing) = (self.provisioner, self.standing()?);
        let holds = |lease: Lease<Held>| standing.release(provisioner, &lease).is_ok();
        items.retain(|(site, _)| provisioner.board.get(site).is_some_and(holds));
        Ok(items)
    }

    /// A revoked edge stays connected to be told so, but may not keep others' changes waiting.
    async fn stalls_while_revoked(&self) {
        loop {
            let revision = self.provisioner.board.revision();
            tokio::time::sleep(REVOKED_PATIENCE).await;
            let revoked =
                |it: Standing| self.provisioner.fleet.borrow().revocation_of(&it.edge).is_some();
            if !self.reader.has_applied(revision) && self.standing().is_ok_and(revoked) {
                return;
            }
        }
    }

    fn standing(&self) -> Result<Standing, &'static str> {
        self.standing.lock().clone().ok_or("join first")
    }
}

impl Standing {
    /// The operator may say no. Only the site's policy can say yes.
    fn release(
        &self,
        provisioner: &Provisioner,
        lease: &Lease<Held>,
    ) -> Result<Arc<Grant>, Withheld> {
        let (fleet, site) = (provisioner.fleet.borrow(), &lease.site);
        if !self.scope.covers(&site.owner)
            || !fleet.places(&site.owner, &self.edge.labels)
            || fleet.revocation_of(&self.edge).is_some()
        {
            return Err(Withheld::Elsewhere);
        }
        if let Some(domain) = provisioner.ungranted(&fleet, site) {
            return Err(Withheld::Because(format!("the operator no longer grants you {domain}")));
        }
        let now = provisioner.clock.now();
        match self.peer.admit(&site.policy, now) {
            Ok(admitted) => Ok(lease.secrets.release(&admitted, now)),
            Err(refusal) => {
                Err(Withheld::Because(format!("the site's policy refuses a conclave: {refusal}")))
            }
        }
    }

    fn holder(&self, lease: &Lease<Held>) -> Holder {
        let Edge { name, platform, identity, .. } = &self.edge;
        let (edge, lease_end) = (lease.secrets.pseudonym(name), lease.site.lease_end(self.audited));
        Holder { edge, platform: *platform, identity: *identity, audited: self.audited, lease_end }
    }
}

impl Conclaves {
    fn add(&self, standing: &Arc<Mutex<Option<Standing>>>) {
        let mut all = self.0.lock();
        all.retain(|known| known.strong_count() > 0);
        all.push(Arc::downgrade(standing));
    }

    fn joined(&self) -> Vec<Standing> {
        self.0.lock().iter().filter_map(|known| known.upgrade()?.lock().clone()).collect()
    }

    pub(super) fn holders(&self, provisioner: &Provisioner, lease: &Lease<Held>) -> Vec<Holder> {
        let holding = self.joined().into_iter().filter(|it| it.release(provisioner, lease).is_ok());
        holding.map(|standing| standing.holder(lease)).collect()
    }

    /// Every edge that has ever joined.
    pub(super) fn survey(&self, provisioner: &Provisioner, fleet: &Fleet) -> Vec<EdgeStatus> {
        let status = |edge: &Edge| EdgeStatus {
            edge: edge.clone(),
            audited: None,
            sites: 0,
            first_lease_end: None,
            drained: fleet.drained.contains(&edge.name),
            revoked: fleet.revocation_of(edge).is_some(),
        };
        let mut edges: HashMap<_, _> =
            fleet.edges.iter().map(|(name, it)| (name.clone(), status(it))).collect();
        let leases: Vec<_> = provisioner.board.look(|leases| leases.values().cloned().collect());
        for standing in self.joined() {
            let edge =
                edges.entry(standing.edge.name.clone()).or_insert_with(|| status(&standing.edge));
            edge.audited = edge.audited.max(Some(standing.audited));
            for lease in leases.iter().filter(|lease| standing.release(provisioner, lease).is_ok())
            {
                let end = lease.site.lease_end(standing.audited);
                edge.first_lease_end =
                    Some(edge.first_lease_end.map_or(end, |first| first.min(end)));
                edge.sites += 1;
            }
        }
        let mut edges: Vec<_> = edges.into_values().collect();
        edges.sort_by(|a, b| a.edge.name.cmp(&b.edge.name));
        edges
    }
}
