//! The keyserver, as a member.

use std::sync::Arc;
use std::thread;

use conclave::Member;
use keyserver::Keyserver;
use protocol::tenancy::Scope;

use crate::failure::Failure;
use crate::output::log;

pub(super) async fn run(member: Member) -> Result<(), Failure> {
    let clock = super::time::clock(&member)?;
    let keyserver = Keyserver::new(clock);
    let settings = super::settings::<keyserver::Settings>(&member)?;
    let is_an_owners = matches!(settings.borrow().join.scope, Scope::Owner(_));
    let announce = async {
        // An owner's admission is acknowledged only once a push of theirs would be served.
        if is_an_owners {
            keyserver.served().await;
        }
        member.ready();
        std::future::pending().await
    };
    tokio::select! {
        never = keyserver.follow(settings, Arc::new(member.clone())) => never,
        never = announce => never,
        never = answer(&member, &keyserver) => never,
        _ = member.stopping() => Ok(()),
    }
}

/// Init connects only the members that the manifest names. Each link gets a thread.
async fn answer(member: &Member, keyserver: &Keyserver) -> ! {
    loop {
        let ((caller, link), keyserver) = (member.accept().await, keyserver.clone());
        let serve = move || {
            if let Err(error) = crate::block_on(async { Ok(keyserver.serve(link).await?) }) {
                log(format!("keyserver: the link from the {caller} failed: {error}"));
            }
        };
        if let Err(error) = thread::Builder::new().name("signer".into()).spawn(serve) {
            log(format!("keyserver: cannot start a thread: {error}"));
        }
    }
}
