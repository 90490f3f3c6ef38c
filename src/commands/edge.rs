//! `phoenix edge`: serves the sites of a fleet.

use std::path::Path;
use std::sync::Arc;

use manifest::Role;
use notation::{ConfigError, ConfigFile, List, Spanned};
use protocol::fleet::{Join, JoinToken};

use super::server::{self, Arguments};
use crate::config::Tables;
use crate::failure::Failure;
use crate::front::Front;
use crate::host::Host;
use crate::output::log;
use crate::state::State;
use crate::tenancy::Tenants;
use crate::{listen, signals};

pub(crate) async fn run(arguments: Arguments, state: State) -> Result<(), Failure> {
    let (mut stop, mut hangup) = signals::listen()?;
    let (file, Tables { edge, time, .. }) = Tables::read(&arguments.file)?;
    if arguments.print_policy {
        let host = Host::in_fleet(&state, &edge.platform, time)?;
        return server::print_policy(&host.policy(&[Role::Edge]).await?);
    }
    let (settings, keyserver) = membership(&file, edge)?;
    let _lock = state.lock()?;
    let host = Arc::new(Host::in_fleet(&state, &settings.platform, time)?);
    let start = async {
        let listeners = Front::bind(&settings)?;
        host.policy(&[Role::Edge]).await?;
        log(format!("joining as {}", keyserver.join.name));
        Tenants::start(host.clone(), &state, listeners, settings, keyserver).await
    };
    let Some(mut tenants) = stop.unless_asked(start).await.transpose()? else { return Ok(()) };
    server::announce(tenants.listeners())?;

    let serve = async {
        loop {
            tokio::select! {
                _ = hangup.recv() => signals::report_reload(reload(&arguments.file, &host, &mut tenants).await),
                news = tenants.news() => match news {
                    Ok(()) => tenants.follow().await.unwrap_or_else(log),
                    Err(failure) => return failure,
                },
            }
        }
    };
    match stop.unless_asked(serve).await {
        Some(failure) => Err(failure),
        None => stop.finish(tenants.stop()).await,
    }
}

async fn reload(path: &Path, host: &Host, tenants: &mut Tenants) -> Result<(), Failure> {
    let (file, Tables { edge, time, .. }) = Tables::read(path)?;
    let (settings, keyserver) = membership(&file, edge)?;
    host.check_reload(&settings.platform, time.as_ref())?;
    tenants.reload(settings, keyserver).await
}

/// Splits `[edge]` into the edge's part and the keyserver's.
pub(crate) fn membership(
    file: &ConfigFile,
    mut edge: edge::Settings,
) -> Result<(edge::Settings, keyserver::Settings), ConfigError> {
    let source = |provisioners: &Spanned<List<String>>, token: &JoinToken, domains| {
        let addresses = listen::resolve(provisioners.get_ref())
            .map_err(|e| file.error(provisioners.span(), e))?;
        Ok(keyserver::Source { addresses, token: Some(token.clone()), domains })
    };
    let (Some(provisioners), Some(token)) = (&edge.provisioners, &edge.join_token) else {
        let cause = "[edge] needs `provisioners`, and a `join_token` from `phoenix fleet token`";
        return Err(ConfigError::in_file(file.path(), cause));
    };
    let others = edge
        .other_fleets
        .iter()
        .map(|other| source(&other.provisioners, &other.join_token, other.domains.to_vec()));
    let sources = [source(provisioners, token, Vec::new())]
        .into_iter()
        .chain(others)
        .collect::<Result<_, _>>()?;
    let (name, labels) = (edge.name.take().unwrap_or_else(crate::host::name), edge.labels.to_vec());
    let join = Join { name, labels, scope: edge.tenancy.own_scope() };
    join.check().map_err(|cause| ConfigError::in_file(file.path(), cause))?;
    edge.origin_networks.get_or_insert_default();
    Ok((edge, keyserver::Settings { sources, join, ..Default::default() }))
}
