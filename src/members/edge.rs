//! The edge, as a member.

use conclave::Member;
use manifest::Role;
use protocol::keyserver::Keyserver;

use super::{ADMIN, HTTP, LISTEN};
use crate::failure::Failure;

pub(super) async fn run(member: Member) -> Result<(), Failure> {
    let clock = super::time::clock(&member)?;
    let caller = member.clone();
    let keyserver = move || {
        let caller = caller.clone();
        Keyserver::new(move || {
            let caller = caller.clone();
            async move { caller.connect(Role::Keyserver).await }
        })
    };
    let named = |name| member.setup().listeners(name);
    let setup = edge::Setup {
        settings: super::settings(&member)?,
        listeners: edge::Listeners {
            listen: named(LISTEN)?,
            http: named(HTTP)?,
            admin: named(ADMIN)?,
        },
        cache_folder: member.setup().folders.first().cloned(),
        clock,
        simulated: true,
        attester: std::sync::Arc::new(member.clone()),
        keyserver: Box::new(keyserver),
    };
    Ok(edge::serve(setup, || member.ready(), member.stopping()).await?)
}
