//! The client certificate that a site shows to its origins. Its key is in the keyserver too.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use outbound::{Handshake, Identity};
use rustls::sign::CertifiedKey;
use site::{Chain, KeyId, SiteId};
use tokio::task::JoinSet;

use super::{certificates, fibre, sign};
use crate::worker::Worker;

#[derive(Debug)]
pub(crate) struct ClientCertificate {
    site: SiteId,
    key: KeyId,
    certified: Arc<CertifiedKey>,
}

impl ClientCertificate {
    pub(crate) fn new(site: SiteId, chain: &Chain) -> Self {
        let certified = certificates::with_remote_key(chain.certificates(), 0, chain.key_kind());
        Self { site, key: chain.key_id(), certified }
    }
}

impl Identity for ClientCertificate {
    fn certificate(&self) -> Arc<CertifiedKey> {
        self.certified.clone()
    }

    fn run(&self, mut handshake: Handshake) -> Handshake {
        let Self { site, key, .. } = *self;
        // A fibre cannot leave its thread, so it gets a task. Dropping the set ends that task.
        let mut task = JoinSet::new();
        task.spawn_local(async move {
            let worker = Worker::current().ok_or(io::ErrorKind::Unsupported)?;
            let scope = worker.sites().get(&site).ok_or(io::ErrorKind::NotFound)?.scope;
            let signer = worker.signer(scope);
            let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
            loop {
                let waker = waker.clone();
                let step =
                    move || (handshake.as_mut().poll(&mut Context::from_waker(&waker)), handshake);
                let turn = signer.handshakes.acquire().await;
                let polled;
                (polled, handshake) = fibre::run(step, async |unsigned| {
                    sign(&worker, scope, site, key, unsigned).await
                })
                .await?;
                drop(turn);
                match polled {
                    Poll::Ready(outcome) => return outcome,
                    Poll::Pending => until_woken().await,
                }
            }
        });
        Box::pin(async move { task.join_next().await.ok_or(io::ErrorKind::Interrupted)?? })
    }
}

/// For a task whose waker is already with whatever it waits for.
async fn until_woken() {
    let mut has_waited = false;
    poll_fn(
        |_| if std::mem::replace(&mut has_waited, true) { Poll::Ready(()) } else { Poll::Pending },
    )
    .await;
}
