//! The operator's calls. None of them returns more of a site than a visitor can see.

use std::collections::BTreeMap;
use std::sync::Arc;

use channel::{Call, Request, Response};
use protocol::fleet::{CheckUpgrade, FleetStatus, Order, Survey};
use secret::PublicKey;
use tee::{Policy, Rule};

use crate::Provisioner;

pub(super) const METHODS: [&str; 3] = [Order::METHOD, Survey::METHOD, CheckUpgrade::METHOD];

pub(super) async fn answer(
    provisioner: &Arc<Provisioner>,
    caller: PublicKey,
    request: Request,
) -> Response {
    match request.method() {
        _ if provisioner.settings.operator != Some(caller) => {
            Response::failure(format!("{caller} is not this provisioner's `operator_key`"))
        }
        Order::METHOD => {
            request.answer(|order: Order| provisioner.change(move |it| it.order(&order))).await
        }
        Survey::METHOD => request.answer(|Survey| provisioner.survey()).await,
        _ => request.answer_now(|CheckUpgrade(builds)| Ok(refusers(provisioner, &builds))),
    }
}

impl Provisioner {
    /// This replica's view. Only the edges that are connected to it count as connected.
    pub(crate) async fn survey(self: &Arc<Self>) -> Result<FleetStatus, String> {
        let mut sites = self.with_registry(|registry| Ok(registry.list_all())).await?;
        sites.iter_mut().filter_map(|site| site.summary.as_mut()).for_each(|it| it.name.clear());
        sites.sort_by_cached_key(|site| site.summary.as_ref().map(|it| it.domains.clone()));
        Ok(FleetStatus { sites, ..self.glance() })
    }

    /// The same without the sites.
    pub(crate) fn glance(&self) -> FleetStatus {
        let fleet = self.fleet.borrow().clone();
        FleetStatus {
            change: self.position.borrow().number,
            current: *self.current.borrow(),
            edges: self.conclaves.survey(self, &fleet),
            owners: fleet.owners.clone(),
            revocations: fleet.revocations.clone(),
            sites: Vec::new(),
            traffic: self.traffic.totals(|site| self.board.get(site).is_some()),
        }
    }
}

/// The sites whose policies do not name every one of these builds.
fn refusers(provisioner: &Provisioner, builds: &Policy) -> <CheckUpgrade as Call>::Reply {
    let mut owners = BTreeMap::<_, Vec<_>>::new();
    provisioner.board.look(|leases| {
        for site in leases.values().map(|lease| &lease.site) {
            let Policy { provisioner, conclave } = &site.policy;
            if !names_all(provisioner, &builds.provisioner)
                || !names_all(conclave, &builds.conclave)
            {
                owners.entry(site.owner).or_default().extend(site.content.domains.first().cloned());
            }
        }
    });
    owners
}

/// A build is written as the policy entry that would accept it, with its version as `min_version`.
fn names_all(rules: &[Rule], builds: &[Rule]) -> bool {
    builds.iter().all(|build| {
        let candidates =
            || rules.iter().filter(|it| (it.platform, &it.root) == (build.platform, &build.root));
        let signed =
            |it: &Rule| it.release_key == build.release_key && it.min_version <= build.min_version;
        let named = |identity| candidates().any(|rule| rule.identity.contains(identity));
        (build.release_key.is_some() && candidates().any(signed))
            || (!build.identity.is_empty() && build.identity.iter().all(named))
    })
}
