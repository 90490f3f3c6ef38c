//! Tells the provisioner how much each site was asked for, for the operator's status page.

use std::convert::Infallible;
use std::time::Duration;

use protocol::keyserver::Keyserver;
use protocol::tenancy::Scope;
use protocol::traffic::{Report, Traffic};

use crate::Edge;

const ROUND: Duration = Duration::from_secs(2);

/// What a round cannot deliver goes with the next.
pub(crate) async fn report(edge: &Edge, scope: Scope, keyserver: Keyserver) -> Infallible {
    loop {
        tokio::time::sleep(ROUND).await;
        let sites = edge.sites.borrow().clone();
        let own = sites.all().filter(|tenant| tenant.scope == scope);
        let all = own.map(|tenant| (tenant, tenant.usage.unreported()));
        let news = all.filter(|(_, traffic)| *traffic != Traffic::default());
        let (usages, news): (Vec<_>, Vec<_>) =
            news.map(|(it, traffic)| ((it.usage.clone(), traffic), (it.id, traffic))).unzip();
        drop(sites);
        if !news.is_empty() && keyserver.report(&Report(news)).await.is_ok() {
            usages.into_iter().for_each(|(usage, traffic)| usage.reported.lock().add(traffic));
        }
    }
}
