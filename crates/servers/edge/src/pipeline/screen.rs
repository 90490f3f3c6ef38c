//! The firewall's step, between the owner's rules and the cache.

use std::rc::Rc;
use std::sync::Arc;

use clock::Time;
use http::Request;
use http_body::Body;

use super::course::Course;
use super::{Progress, obtain};
use crate::connection::Connection;
use crate::firewall::Inspection;
use crate::refusal::Refusal;
use crate::tenant::Tenant;
use crate::upload::Upload;

/// Goes on to [`obtain`] only with a request that the site's firewall, if it has one, lets through.
pub(super) fn screen(
    connection: &Rc<Connection>,
    tenant: &Arc<Tenant>,
    mut request: Request<Upload>,
    course: Course,
    now: Time,
) -> Result<Progress, Refusal> {
    if tenant.firewall.is_none() {
        return obtain(connection, tenant, request, course, now, None);
    }
    let (worker, client) = (&connection.worker, connection.client());
    let port = worker.settings().public_port.map_or(worker.edge.https_port, u16::from);
    let mut inspection = Inspection::begin(tenant, &request, client, port, now);
    if let Some(begun) = &mut inspection
        && request.body().is_end_stream()
        && begun.screen_briefly()?
    {
        return obtain(connection, tenant, request, course, now, inspection);
    }

    let limits = &worker.settings().limits;
    let place =
        worker.edge.floods.admit_waiting(connection.limited(), &tenant.usage.waiting, limits)?;
    let (connection, tenant) = (connection.clone(), tenant.clone());
    Ok(Progress::Waiting(Box::pin(async move {
        if let (None, Some(firewall)) = (&inspection, &tenant.firewall) {
            firewall.wait_for_rules().await;
            inspection = Inspection::begin(&tenant, &request, client, port, now);
        }
        let inspection = inspection.ok_or(Refusal::NoFirewall)?.screen(request.body_mut()).await?;
        drop(place);
        let now = connection.worker.edge.clock.now();
        match obtain(&connection, &tenant, request, course, now, Some(inspection))? {
            Progress::Answered(response) => Ok(response),
            Progress::Waiting(outcome) => outcome.await,
        }
    })))
}
