//! The edge, as a member.

use conclave::Member;
use manifest::Role;
use protocol::keyserver::Keyserver;
use protocol::tenancy::Scope;
use secret::PublicKey;

use crate::failure::Failure;

/// What the parent gives the edge: its table, the owners who have keyservers of their own, and
/// whether the platform is `sim`. A host that lies about that changes only the demo page.
type Given = (edge::Settings, Vec<PublicKey>, bool);

pub(super) async fn run(member: Member) -> Result<(), Failure> {
    let clock = super::time::clock(&member)?;
    let caller = member.clone();
    let keyserver = move |scope| {
        let caller = caller.clone();
        let extra = if let Scope::Owner(owner) = scope { Some(owner) } else { None };
        Keyserver::new(move || {
            let caller = caller.clone();
            async move { caller.connect_to(Role::Keyserver, extra.map(|it| it.to_string())).await }
        })
    };
    let setup = edge::Setup {
        settings: super::part_of_settings(&member, |given: Given| given.0)?,
        owners: super::part_of_settings(&member, |given: Given| given.1)?,
        listeners: crate::listen::by_name(&member.setup().listeners)?,
        cache_folder: member.setup().folders.first().cloned(),
        clock,
        simulated: *super::part_of_settings(&member, |given: Given| given.2)?.borrow(),
        attester: std::sync::Arc::new(member.clone()),
        keyserver: Box::new(keyserver),
    };
    Ok(edge::serve(setup, || member.ready(), member.stopping()).await?)
}
