//! The provisioner, as the one member of its conclave.

use std::io;

use conclave::Member;
use provisioner::{Provisioner, Settings};
use tokio::net::TcpListener;

use super::{ADMIN, LISTEN};
use crate::failure::Failure;

pub(super) async fn run(member: Member) -> Result<(), Failure> {
    let clock = super::time::clock(&member)?;
    let settings = super::settings::<Settings>(&member)?.borrow().clone();
    let folder = member.setup().folders.first().cloned();
    let folder = folder.ok_or(Failure::new("the provisioner needs a folder"))?;
    let sealing_key = member.sealing_key().await?;
    let opened = Provisioner::open(settings, &folder, member.clone(), sealing_key, clock);
    let provisioner =
        opened.map_err(|error| Failure::new(format!("{}: {error}", folder.display())))?;
    let listeners = |name| -> io::Result<Vec<_>> {
        member.setup().listeners(name)?.into_iter().map(TcpListener::from_std).collect()
    };
    for listener in listeners(ADMIN)? {
        tokio::spawn(provisioner.clone().serve_page(listener));
    }
    member.ready();
    tokio::select! {
        never = provisioner.serve(listeners(LISTEN)?) => match never {},
        _ = member.stopping() => Ok(()),
    }
}
