//! The provisioner, as the one member of its conclave.

use conclave::Member;
use provisioner::{Provisioner, Settings};
use tokio::net::TcpListener;

use super::LISTEN;
use crate::failure::Failure;

pub(super) async fn run(member: Member) -> Result<(), Failure> {
    let clock = super::time::clock(&member)?;
    let settings = super::settings::<Settings>(&member)?.borrow().clone();
    let (listener, folder) = {
        let setup = member.setup();
        (setup.listeners(LISTEN)?.pop(), setup.folders.first().cloned())
    };
    let (Some(listener), Some(folder)) = (listener, folder) else {
        return Err(Failure::new("the provisioner needs a listener and a folder"));
    };
    let sealing_key = member.sealing_key().await?;
    let opened = Provisioner::open(settings, &folder, member.clone(), sealing_key, clock);
    let provisioner =
        opened.map_err(|error| Failure::new(format!("{}: {error}", folder.display())))?;
    let listener = TcpListener::from_std(listener)?;
    member.ready();
    tokio::select! {
        never = provisioner.serve(listener) => match never {},
        _ = member.stopping() => Ok(()),
    }
}
